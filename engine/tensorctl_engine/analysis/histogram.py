"""Counting a tensor's finite values into equal bins between their minimum and maximum."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from tensorctl_engine.analysis.statistics import Statistics
from tensorctl_engine.backends.host.numerics import widen
from tensorctl_engine.backends.host.rows import Rows, sweep_rows
from tensorctl_engine.backends.host.summarise import magnitudes, terms
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.runtime.schedule import run_jobs

BINS = 16
_BLOCK_ELEMENTS = 1 << 16


def histograms_of_each(
    tensors: Sequence[Tensor], known: Sequence[Statistics]
) -> list[list[int] | None]:
    jobs = [[tensor] for tensor in tensors]
    return run_jobs(lambda at: histogram(tensors[at], known[at]), jobs, "binning")


def histogram(tensor: Tensor, known: Statistics) -> list[int] | None:
    """None where no value is finite. Equal values all fall into the first bin."""
    low, high = known.min, known.max
    if low is None or high is None:
        return None
    scale = 2.0**-8 if max(-low, high) > 1e300 else 1.0
    width = high * scale - low * scale if tensor.dtype.inexact else high - low

    def count_block(row: Array, workspace: Workspace) -> Array:
        values = widen(row[0], tensor.dtype, workspace)
        if not known.finite:
            values = values[np.isfinite(values)]
        if tensor.dtype.kind == "complex":
            values = np.minimum(magnitudes(values), sys.float_info.max)
        bins = terms(values, low, scale, workspace) * BINS
        bins /= width or 1
        return np.bincount(np.minimum(bins, BINS - 1).astype(np.intp), minlength=BINS)

    def count_blocks(blocks: Rows, workspace: Workspace) -> Array:
        counts: Array = np.sum([count_block(row, workspace) for _, (row,) in blocks], axis=0)
        return counts

    parts = sweep_rows([tensor], count_blocks, "binning", _BLOCK_ELEMENTS)
    counts: list[int] = sum(parts, np.zeros(BINS, np.int64)).tolist()
    return counts
