"""Inputs for the benchmarks, and reading answers back."""

import math
import os
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
GIB = 1 << 30


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def noise(shape: tuple[int, ...], dtype: str = "float32", seed: int = 0) -> Array:
    """Normal values about 0.1. A prime number of them is repeated, since drawing is slow."""
    count = math.prod(shape)
    drawn = np.random.default_rng(seed).standard_normal(min(count, 1_000_003), np.float32) + 0.1
    if numpy_dtype(dtype).kind in "iub":
        drawn = np.abs(drawn * 20).round()
    return np.resize(drawn.astype(numpy_dtype(dtype)), shape)


def saved(path: Path, array: Array) -> Path:
    np.save(path, array)
    # Otherwise the kernel writes it out during someone's timing.
    os.sync()
    return path


def answer(path: Path, dtype: np.dtype[Any]) -> Array:
    """The one tensor in a file, whose bfloat16 may have been saved as bare 16-bit words."""
    if path.suffix == ".npy":
        array: Array = np.load(path)
    else:
        from safetensors.numpy import load_file

        (array,) = load_file(path).values()
    return array.view(dtype) if array.dtype.kind == "V" or array.dtype == np.int16 else array
