"""Any error is within half a step if the scale is large enough, so each scale is tested too."""

from __future__ import annotations

import math

import numpy as np

from tensorctl_engine.analysis.diff.quantized.compared import Compared
from tensorctl_engine.analysis.diff.quantized.limits import Rounding
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings.encoding import Group


def peaks_of(pair: Compared, group: Group, rounding: Rounding, workspace: Workspace) -> Array:
    """The largest original of each group that the patch touches, in units of the group's scale.

    It is 0 where the originals are negligible, and infinite where the scale is.
    """
    scales = pair.patch.group_scales
    assert scales is not None
    with workspace:
        sizes = np.abs(pair.original, out=workspace.take(pair.original.shape, np.float32))
        sizes = sizes.view(np.int32)  # which are in the same order, and quicker to compare
        for axis, cut in enumerate((pair.patch.rows, pair.patch.columns)):
            if (length := group[axis]) >= sizes.shape[axis] + cut.start % length:
                sizes = sizes.max(axis, keepdims=True)
            elif length > 1:
                starts = np.arange(-(cut.start % length), sizes.shape[axis], length).clip(0)
                sizes = np.maximum.reduceat(sizes, starts, axis)
        sizes = sizes.view(np.float32)
        peaks = np.where(scales > rounding.smallest_scale, sizes / scales, math.inf)
        return np.where(sizes > rounding.negligible, peaks, 0)


def are_too_low(peaks: Array, rounding: Rounding) -> Array:
    flags: Array = (peaks > 0) & (peaks < rounding.least_peak)
    return flags
