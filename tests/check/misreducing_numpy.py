"""Reductions whose faults a comparison of small values alone does not show."""

import numpy as np

__version__ = "1.0"


def stray_max(x, axis):
    """An empty axis leaves the result as it was allocated."""
    if x.size:
        return np.max(x, axis)
    return np.empty(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)


def wrapping_mean(x, axis):
    """Integers are added in their own dtype."""
    return (np.sum(x, axis, x.dtype) / (x.size / np.sum(x, axis).size)).astype(x.dtype)


def low_mean(x, axis):
    return np.mean(x, axis) * x.dtype.type(0.96)
