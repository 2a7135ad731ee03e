"""Taking in another library's memory through DLPack. `Tensor.__dlpack__` is the way out."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorctl_engine.backends import backend_for
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.place import CPU, PINNED, Place
from tensorctl_engine.core.tensor import Tensor, share_array

# DLDeviceType
_HOST_PLACES = {1: CPU, 3: PINNED}
_CUDA = 2


def from_dlpack(producer: Any) -> Tensor:
    """A tensor that shares the producer's memory, on its place and with its strides."""
    if isinstance(producer, Tensor):
        return producer.view(producer.layout)
    if not hasattr(producer, "__dlpack_device__"):
        raise UsageError(f"a {type(producer).__name__} does not offer DLPack")
    # PyTorch exports a lazily negated tensor's memory as if it held the values.
    if getattr(producer, "is_neg", lambda: False)():
        raise UsageError("this tensor's memory holds its negation; call resolve_neg() first")
    device_type, number = producer.__dlpack_device__()
    if device_type == _CUDA:
        from tensorctl_engine.backends.cuda.backend import CudaBackend

        backend = backend_for(Place("gpu", number))
        assert isinstance(backend, CudaBackend)
        return backend.share(producer)
    if device_type not in _HOST_PLACES:
        raise UsageError(f"DLPack device type {int(device_type)} is neither the host nor CUDA")
    try:
        return share_array(np.from_dlpack(producer), _HOST_PLACES[device_type])
    except (BufferError, RuntimeError) as error:
        raise UsageError(f"cannot import this tensor through DLPack: {error}") from error
