"""Where the mismatches lie, on a coarse grid."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.tally import Rows, sweep_rows
from tensorctl_engine.core.blocks import positions_in
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace

_MAX_ROWS, _MAX_COLUMNS = 16, 64


class MismatchMap(NamedTuple):
    """The last axis runs across, and the others, flattened, run down."""

    rows_per_cell: int
    columns_per_cell: int
    shares: list[list[float]]  # of each cell's elements that mismatch


def mismatch_map(actual: Tensor, expected: Tensor, judge: Judge) -> MismatchMap:
    shape = actual.shape or (1,)
    height, width = prod(shape[:-1]), shape[-1]
    down, across = -(-height // _MAX_ROWS), -(-width // _MAX_COLUMNS)
    heights = np.diff([*range(0, height, down), height])
    widths = np.diff([*range(0, width, across), width])
    order = actual.layout.memory_order
    steps = Layout.dense(actual.shape).permuted(order).strides

    def count(blocks: Rows, workspace: Workspace) -> Array:
        counts = np.zeros(heights.size * widths.size, np.int64)
        for (box, _), (first, second) in blocks:
            flags = judge.mismatches(judge.measure(first, second, workspace), workspace)
            if flags is None or not flags.any():
                continue
            positions = positions_in(tuple(box[axis] for axis in order), steps, np)
            wrong = positions.reshape(-1)[flags[0]]
            rows = wrong // width
            cells = rows // down * widths.size + (wrong - rows * width) // across
            counts += np.bincount(cells, minlength=counts.size)
        return counts

    counts = sum(sweep_rows([actual, expected], count, "mapping"), np.zeros((), np.int64))
    shares = counts.reshape(heights.size, widths.size) / np.outer(heights, widths)
    return MismatchMap(down, across, shares.tolist())
