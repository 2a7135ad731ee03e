"""What the runtimes that hand out NumPy's arrays have in common."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from . import Values


def values_of(array: Any, place: str = "cpu") -> Values:
    array = np.asarray(array)
    if array.dtype.kind in "OSU":
        raise TypeError("it holds text")
    dense = np.ascontiguousarray(array).reshape(-1)
    strides = [stride // array.itemsize for stride in array.strides]
    return Values(array.dtype.name, array.shape, place, strides, dense.view(np.uint8).data, dense)


def loads_data() -> bool:
    return False


def rank() -> int | None:
    number = os.environ.get("RANK", "")
    return int(number) if number.isdecimal() else None


def bystander() -> bool:
    return os.environ.get("LOCAL_RANK", "0") not in ("0", "-1")
