"""Python numbers and nested lists as host arrays, with the same default dtypes on every OS."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorctl_engine.backends.host.numerics import convert
from tensorctl_engine.core.dtypes import BOOL, COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INT64, DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import MAX_RANK, Shape, checked_shape
from tensorctl_engine.core.workspace import Array

# From the narrowest to the widest: the widest type that is present decides.
_DEFAULT_DTYPES = {bool: BOOL, int: INT64, float: FLOAT32, complex: COMPLEX64}


def array_from_data(data: Any, dtype: DType | None = None) -> Array:
    shape, numbers = _flattened(data)
    types = set(map(type, numbers))
    if not types <= _DEFAULT_DTYPES.keys():
        numbers = [_python_number(number) for number in numbers]
        types = set(map(type, numbers))
    present = [default for kind, default in _DEFAULT_DTYPES.items() if kind in types]
    dtype = dtype or (present[-1] if present else FLOAT32)
    if not dtype.inexact:
        return np.array([_whole(number, dtype) for number in numbers], dtype.numpy).reshape(shape)
    wide = COMPLEX128 if complex in types else FLOAT64
    if int in types and dtype.real != FLOAT64:
        numbers = [_rounded_to_odd(n) if type(n) is int else n for n in numbers]
    try:
        values = np.array(numbers, wide.numpy)
    except OverflowError:
        raise UsageError(f"{dtype} cannot hold an integer that large") from None
    return convert(values, wide, dtype).reshape(shape)


def _flattened(data: Any) -> tuple[Shape, list[Any]]:
    shape: list[int] = []
    level = [data]
    while len(shape) <= MAX_RANK and any(map(_is_sequence, level)):
        lengths = {len(item) if _is_sequence(item) else None for item in level}
        if len(lengths) > 1:
            raise UsageError(f"the data is ragged: its lists differ in length on axis {len(shape)}")
        shape.append(len(level[0]))
        level = [inner for item in level for inner in item]
    return checked_shape(shape), level


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or (type(item) is np.ndarray and item.ndim > 0)


def _python_number(item: Any) -> Any:
    number = item.item() if isinstance(item, np.generic | np.ndarray) else item
    if type(number) not in _DEFAULT_DTYPES:
        raise UsageError(f"a tensor holds numbers, not {type(item).__name__}")
    return number


def _whole(number: Any, dtype: DType) -> int:
    """Checked in Python, where an integer beside a float keeps all its digits."""
    real = number.real
    if number.imag or (isinstance(real, float) and not real.is_integer()):
        why = "is not a whole number"
    elif int(real) in dtype.integer_range:
        return int(real)
    else:
        why = "is out of range"
    raise UsageError(f"{dtype} cannot hold {number}, which {why}; choose another dtype")


def _rounded_to_odd(number: int) -> int:
    """An integer that float64 holds exactly, and that rounds to a narrower float as this does."""
    spare = max(0, number.bit_length() - 52)
    return (number >> spare | bool(number & ((1 << spare) - 1))) << spare
