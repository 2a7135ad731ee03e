"""Whether a tensor holds a NaN."""

from __future__ import annotations

from typing import Any

from ... import frameworks

_BFLOAT16_MAGNITUDE = 0x7FFF
_BFLOAT16_INFINITY = 0x7F80


def holds_nan(framework: str, tensor: Any) -> bool:
    if framework == "torch":  # on its own device, and without NumPy, which it may lack
        return not tensor.is_meta and bool(tensor.detach().isnan().any())
    import numpy as np

    values = frameworks.load(framework).values(tensor)
    dtype = values.dtype.rpartition(".")[2]
    if dtype == "bfloat16":
        magnitudes = np.frombuffer(values.data, np.uint16) & _BFLOAT16_MAGNITUDE
        return bool((magnitudes > _BFLOAT16_INFINITY).any())
    is_numpys = dtype in ("float16", "float32", "float64", "complex64", "complex128")
    return is_numpys and bool(np.isnan(np.frombuffer(values.data, dtype)).any())
