"""Tensors on real and simulated places, and the files that hold them. See docs/api.md.

Names are imported when first used, so that importing a value type does not import NumPy.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorctl_engine.analysis.diff.compare import compare as compare
    from tensorctl_engine.analysis.statistics import statistics as statistics
    from tensorctl_engine.core.dtypes import DType as DType
    from tensorctl_engine.core.errors import CopyRefusedError as CopyRefusedError
    from tensorctl_engine.core.errors import TensorctlError as TensorctlError
    from tensorctl_engine.core.place import Place as Place
    from tensorctl_engine.core.tensor import Tensor as Tensor
    from tensorctl_engine.core.tolerance import Tolerance as Tolerance
    from tensorctl_engine.formats import load as load
    from tensorctl_engine.formats import open_tensors as open_tensors
    from tensorctl_engine.formats.writing import save as save
    from tensorctl_engine.ops.creation import create as create
    from tensorctl_engine.ops.creation import new_tensor as new_tensor
    from tensorctl_engine.ops.dlpack import from_dlpack as from_dlpack
    from tensorctl_engine.ops.foreign import copy as copy
    from tensorctl_engine.ops.moveaxis import contiguous as contiguous
    from tensorctl_engine.ops.moveaxis import moveaxis as moveaxis
    from tensorctl_engine.ops.probe import probe as probe
    from tensorctl_engine.ops.probe import probe_places as probe_places
    from tensorctl_engine.ops.reduce import reduce as reduce
    from tensorctl_engine.ops.verify import verified_copy as verified_copy

_HOMES = {
    "CopyRefusedError": "core.errors",
    "DType": "core.dtypes",
    "Place": "core.place",
    "Tensor": "core.tensor",
    "TensorctlError": "core.errors",
    "Tolerance": "core.tolerance",
    "compare": "analysis.diff.compare",
    "contiguous": "ops.moveaxis",
    "copy": "ops.foreign",
    "create": "ops.creation",
    "from_dlpack": "ops.dlpack",
    "load": "formats",
    "moveaxis": "ops.moveaxis",
    "new_tensor": "ops.creation",
    "open_tensors": "formats",
    "probe": "ops.probe",
    "probe_places": "ops.probe",
    "reduce": "ops.reduce",
    "save": "formats.writing",
    "statistics": "analysis.statistics",
    "verified_copy": "ops.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if not isinstance(value, type):
        value = importlib.import_module(f"{__name__}.ops.foreign").for_any_tensor(value)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(_HOMES)
