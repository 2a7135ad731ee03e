"""The frameworks' own tensors as ours: those of PyTorch, Paddle, JAX, NumPy and CuPy."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import PlaceUnavailableError, UsageError, choose
from tensorctl_engine.core.storage import HostStorage
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.ops import copy as copying
from tensorctl_engine.ops.dlpack import from_dlpack


def is_tensor(value: object) -> bool:
    return isinstance(value, np.generic) or hasattr(type(value), "__dlpack__")


def as_tensor(value: Any) -> Tensor:
    """The same values on the same place, in the same memory unless that is lazily negated."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic):
        if np.any(getattr(value, "mask", False)):
            raise UsageError("a masked array's mask would be ignored; give array.filled(np.nan)")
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
        if not is_tensor(value) or isinstance(value, np.ndarray):
            raise
    if hasattr(value, "place"):  # Paddle gives the bits of a dtype that NumPy lacks as integers
        array = (value.to_dense() if value.is_sparse() else value).numpy()
        if array.shape != tuple(value.shape):
            raise UsageError("this tensor has no values yet; initialize() it first")
        return as_tensor(array.view(DType.parse(value.dtype).numpy))
    if hasattr(value, "cpu"):  # PyTorch
        if value.is_meta:
            raise UsageError("a tensor on the meta device has no values")
        if getattr(value, "is_nested", False):
            raise UsageError("a nested tensor has no one shape, unlike the parts of its unbind()")
        return as_tensor(value.detach().cpu().to_dense())
    # CuPy has `get`, and JAX lets NumPy gather its shards.
    return as_tensor(np.asarray(_after(value, "get")))


def copy(source: Any, destination: Any, mode: str = "strict") -> copying.Copied:
    """Write the source's values into the destination, which keeps its memory unless it is ours."""
    source, mode = as_tensor(source), choose(mode, copying.MODES, "mode")
    if not isinstance(destination, Tensor):
        destination = _writable(destination)
        if copying.moves_as_it_lies(source, destination.place, destination.layout, mode):
            mode = "strided"
    return copying.copy(source, destination, mode)


def _writable(value: Any) -> Tensor:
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


def _data(value: Any) -> Any:
    """Numbers, lists and NumPy's arrays are data already."""
    is_foreign = is_tensor(value) and not isinstance(value, np.ndarray | np.generic)
    return values_of(value) if is_foreign else value


# The parameters of each public function that take tensors.
_CONVERSIONS: dict[str, dict[str, Callable[[Any], Any]]] = {
    "compare": {"actual": values_of, "expected": values_of},
    "contiguous": {"tensor": as_tensor},
    "moveaxis": {"tensor": as_tensor},
    "new_tensor": {"data": _data},
    "reduce": {"tensor": as_tensor},
    "save": {"tensor": values_of},
    "statistics": {"tensor": values_of},
    "verified_copy": {"source": as_tensor},
}


def for_any_tensor(function: Callable[..., Any]) -> Callable[..., Any]:
    """A public function that takes the frameworks' tensors wherever it takes ours."""
    if not (conversions := _CONVERSIONS.get(function.__name__)):
        return function
    positions = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def converting(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        for name, convert in conversions.items():
            if name in kwargs:
                kwargs[name] = convert(kwargs[name])
            elif (at := positions.index(name)) < len(given):
                given[at] = convert(given[at])
        return function(*given, **kwargs)

    converting.__module__ = "tensorctl_engine"  # where pickle finds it
    return converting
