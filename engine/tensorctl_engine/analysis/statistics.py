"""One-pass statistics of whole tensors, with the position of the first NaN or infinity."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.positions import Index, corner, earlier, first_true, unravel
from tensorctl_engine.analysis.schedule import sweep_one
from tensorctl_engine.analysis.stacking import read_stack, run_stacked
from tensorctl_engine.analysis.summary import Summary, summarise, summarise_rows
from tensorctl_engine.backends import backend_for
from tensorctl_engine.blocks import memory_boxes
from tensorctl_engine.layout import inverse
from tensorctl_engine.numerics import widen
from tensorctl_engine.rearrange import packed
from tensorctl_engine.sweep import Blocks
from tensorctl_engine.tensor import Tensor

Found = tuple[Summary, Index | None]


class Statistics(NamedTuple):
    """`min` to `std` cover the finite elements (moduli, if complex), and are None without any."""

    nan: int
    inf: int
    zeros: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    first_nonfinite: Index | None

    @property
    def finite(self) -> bool:
        return not (self.nan or self.inf)


def statistics(tensor: Tensor) -> Statistics:
    """Computed where the tensor is: a card's values are not downloaded."""
    parts = _on_host(tensor) if tensor.place.on_host else _on_card(tensor)
    return _finished(*_merged(parts))


def statistics_of_each(tensors: Sequence[Tensor]) -> list[Statistics]:
    def of_group(group: list[int]) -> list[Statistics]:
        return _of_stack([tensors[at] for at in group])

    return run_stacked(of_group, [[tensor] for tensor in tensors], lambda at: None, "reading")


def _of_stack(tensors: Sequence[Tensor]) -> list[Statistics]:
    """The tensors have one dtype and shape."""
    first = tensors[0]
    if len(tensors) == 1:
        return [statistics(first)]
    with np.errstate(all="ignore"):
        rows = widen(read_stack(tensors, "stack"), first.dtype, "statistics")
        results = []
        for tensor, row, summary in zip(tensors, rows, summarise_rows(rows), strict=True):
            index = None
            if summary.nan or summary.inf:
                index = unravel(int(np.isfinite(row).argmin()), tensor.shape)
            results.append(_finished(summary, index))
    return results


def _on_host(tensor: Tensor) -> Iterable[Found]:
    order = tensor.layout.memory_order

    def summarise_blocks(blocks: Blocks) -> Found:
        total, first = Summary(), None
        with np.errstate(all="ignore"):
            for box, (block,) in blocks:
                values = widen(packed(block, "packed", order), tensor.dtype, "statistics")
                (summary,) = summarise_rows(values.reshape(1, -1))
                total = total.merged(summary)
                if summary.finite < values.size and (first is None or corner(box) < first):
                    flags = ~np.isfinite(values.transpose(inverse(order)))
                    first = earlier(first, first_true(flags, box))
        return total, first

    return sweep_one(tensor, summarise_blocks, "reading")


def _on_card(tensor: Tensor) -> Iterable[Found]:
    backend = backend_for(tensor.place)
    for box in memory_boxes(tensor.layout, backend.chunk_elements):
        window, first = tensor.window(box), None
        with backend.active(), np.errstate(all="ignore"):
            values = backend.values(window)
            summary = summarise(backend.xp, values)
            if summary.finite < values.size:
                first = first_true(~backend.xp.isfinite(values).reshape(window.shape), box)
        yield summary, first


def _merged(parts: Iterable[Found]) -> Found:
    total, first = Summary(), None
    for summary, index in parts:
        total, first = total.merged(summary), earlier(first, index)
    return total, first


def _finished(summary: Summary, first: Index | None) -> Statistics:
    counts = summary.nan, summary.inf, summary.zeros
    if not summary.finite:
        return Statistics(*counts, None, None, None, None, first)
    return Statistics(*counts, summary.low, summary.high, float(summary.mean), summary.std, first)
