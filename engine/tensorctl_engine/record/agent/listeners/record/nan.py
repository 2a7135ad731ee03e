"""Whether a tensor holds a NaN or an infinity."""

from __future__ import annotations

from typing import Any

from ... import frameworks


def nonfinite_kinds(framework: str, tensor: Any) -> set[str]:
    """Those of NaN, inf and -inf that it holds."""
    values = tensor.detach() if framework == "torch" else _as_array(framework, tensor)
    if values is None or getattr(values, "is_meta", False):
        return set()
    if framework == "torch":
        values = values.float() if values.element_size() == 1 else values  # float8 has no sum
        if values.sum().isfinite():
            return set()
    infinity = float("inf")
    tests = {"NaN": values != values, "inf": values == infinity, "-inf": values == -infinity}
    return {kind for kind, found in tests.items() if found.any()}


def _as_array(framework: str, tensor: Any) -> Any:
    """Not for PyTorch, whose tensors stay on their device, and which may lack NumPy."""
    import numpy as np

    values = frameworks.load(framework).values(tensor)
    dtype = values.dtype.rpartition(".")[2]
    if dtype == "bfloat16":
        return (np.frombuffer(values.data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    is_numpys = dtype in ("float16", "float32", "float64", "complex64", "complex128")
    return np.frombuffer(values.data, dtype) if is_numpys else None
