"""The frameworks' own tensors as ours: those of PyTorch, Paddle, JAX, NumPy and CuPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorctl_engine.core.errors import PlaceUnavailableError, UsageError
from tensorctl_engine.core.storage import HostStorage
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.ops.dlpack import from_dlpack


def is_tensor(value: object) -> bool:
    return isinstance(value, np.generic) or hasattr(type(value), "__dlpack__")


def as_tensor(value: Any) -> Tensor:
    """The same values on the same place, in the same memory unless that is lazily negated."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return share_array(np.asarray(value))
    if not is_tensor(value):
        raise UsageError(
            f"a {type(value).__name__} is not a tensor; give one of tensorctl, NumPy, PyTorch, "
            "Paddle, JAX or CuPy"
        )
    return from_dlpack(_after(value, "detach", "resolve_conj", "resolve_neg"))


def values_of(value: Any) -> Tensor:
    """As `as_tensor`, but its framework copies it to the host where its memory is out of reach."""
    try:
        return as_tensor(value)
    except (PlaceUnavailableError, UsageError):
        if hasattr(value, "cpu"):  # PyTorch and Paddle
            return as_tensor(_after(value, "detach", "to_dense", "cpu"))
        if is_tensor(value):  # CuPy has `get`, and JAX lets NumPy gather its shards
            return as_tensor(np.asarray(_after(value, "get")))
        raise


def as_destination(value: Any) -> Tensor:
    """A tensor whose writes reach `value`."""
    if isinstance(value, Tensor):
        return value
    shared = from_dlpack(_after(value, "detach"))
    storage = shared.storage
    read_only = isinstance(storage, HostStorage) and not storage.buffer.flags.writeable
    if read_only or type(value).__module__.startswith("jax"):
        raise UsageError(f"this {type(value).__name__} is read-only, so it is no destination")
    return shared


def _after(value: Any, *methods: str) -> Any:
    """The result of calling in turn those of the methods that it has."""
    for method in methods:
        if hasattr(value, method):
            value = getattr(value, method)()
    return value
