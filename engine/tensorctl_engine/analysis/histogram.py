"""Counting a tensor's finite values into equal bins between their minimum and maximum."""

from __future__ import annotations

import sys

import numpy as np

from tensorctl_engine.analysis.schedule import ANALYSIS_THREADS
from tensorctl_engine.analysis.statistics import Statistics
from tensorctl_engine.analysis.summary import distances, magnitudes
from tensorctl_engine.numerics import widen
from tensorctl_engine.rearrange import packed
from tensorctl_engine.scratch import Array
from tensorctl_engine.sweep import Blocks, sweep
from tensorctl_engine.tensor import Tensor

BINS = 16
_BLOCK_ELEMENTS = 1 << 16


def histogram(tensor: Tensor, known: Statistics) -> list[int] | None:
    """None where no value is finite. Equal values all fall into the first bin."""
    low, high = known.min, known.max
    if low is None or high is None:
        return None
    order = tensor.layout.memory_order

    def count_block(block: Array) -> Array:
        values = widen(packed(block, "packed", order), tensor.dtype, "statistics").reshape(-1)
        if not known.finite:
            values = values[np.isfinite(values)]
        if tensor.dtype.kind == "complex":
            values = np.minimum(magnitudes(np, values), sys.float_info.max)
        terms, scale = distances(values, low, max(-low, high))
        width = high * scale - low * scale if tensor.dtype.inexact else high - low
        terms *= BINS
        terms /= width or 1
        return np.bincount(np.minimum(terms, BINS - 1).astype(np.intp), minlength=BINS)

    def count_blocks(blocks: Blocks) -> Array:
        with np.errstate(all="ignore"):
            counts: Array = np.sum([count_block(block) for _, (block,) in blocks], axis=0)
        return counts

    parts = sweep(
        [tensor],
        count_blocks,
        label="binning",
        elements=_BLOCK_ELEMENTS,
        max_threads=ANALYSIS_THREADS,
    )
    counts: list[int] = sum(parts, np.zeros(BINS, np.int64)).tolist()
    return counts
