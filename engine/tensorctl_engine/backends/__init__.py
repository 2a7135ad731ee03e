"""One backend for each kind of place, imported when that place is first asked for."""

from __future__ import annotations

import importlib
from functools import cache

from tensorctl_engine.backends.base import Backend
from tensorctl_engine.core.errors import PlaceUnavailableError
from tensorctl_engine.core.place import Place

_BACKENDS = {
    "cpu": ("host.backend", "HostBackend"),
    "gpu": ("cuda.backend", "CudaBackend"),
    "gpu_pinned": ("cuda.backend", "PinnedBackend"),
    "sim": ("simulated", "SimulatedBackend"),
}


@cache
def backend_for(place: Place) -> Backend:
    if place.kind not in _BACKENDS:
        raise PlaceUnavailableError(
            f"{place} can be named and compared, but tensorctl cannot allocate on it; "
            "use cpu, gpu:N, gpu_pinned or sim:N",
            hardware_missing=False,
        )
    module, name = _BACKENDS[place.kind]
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), name)(place)
    return backend
