"""Where the mismatches lie, on a coarse grid."""

from __future__ import annotations

import threading
from collections import deque
from math import prod
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.quantized import compare_quantized
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.rows import Rows, sweep_rows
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

    counts, lock = np.zeros(heights.size * widths.size, np.int64), threading.Lock()

    def add(wrong: Array) -> None:
        rows = wrong // width
        cells = rows // down * widths.size + (wrong - rows * width) // across
        found = np.bincount(cells, minlength=counts.size)
        with lock:
            counts[:] += found

    def count(blocks: Rows, workspace: Workspace) -> None:
        for (box, _), (first, second) in blocks:
            flags = judge.mismatches(judge.measure(first, second, workspace), workspace)
            if flags is None or not flags.any():
                continue
            positions = positions_in(tuple(box[axis] for axis in order), steps, np)
            add(positions.reshape(-1)[flags[0]])

    if judge.by_encoding:
        compare_quantized(actual, expected, add)
        judge = Judge(judge.dtypes)  # where no element is at fault by itself, all that differ are
    if not counts.any():
        deque(sweep_rows([actual, expected], count, "mapping"), maxlen=0)
    shares = counts.reshape(heights.size, widths.size) / np.outer(heights, widths)
    return MismatchMap(down, across, shares.tolist())
