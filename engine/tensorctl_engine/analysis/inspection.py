"""Everything that can be said of the tensors in some files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.schedule import run_jobs
from tensorctl_engine.analysis.selection import selected
from tensorctl_engine.analysis.statistics import Statistics, statistics_of_each
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.saved import SavedTensor

# Thousands of views of one flat buffer would otherwise make a report of quadratic size.
MAX_SHARERS_LISTED = 100


class Inspected(NamedTuple):
    saved: SavedTensor
    shares_storage_with: list[str | None]
    statistics: Statistics | None  # None where not asked for, or where it cannot be decoded
    histogram: list[int] | None


def inspect(
    entries: Sequence[SavedTensor],
    *,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    with_statistics: bool = True,
    with_histograms: bool = False,
) -> list[Inspected]:
    names = selected([entry.name for entry in entries], only, skip)
    chosen = [entry for entry in entries if entry.name in names]
    readable = [at for at, entry in enumerate(chosen) if isinstance(entry.content, Tensor)]
    tensors = [chosen[at].tensor for at in readable]
    measured: dict[int, Statistics] = {}
    histograms: dict[int, list[int] | None] = {}
    if with_statistics:
        measured = dict(zip(readable, statistics_of_each(tensors), strict=True))
    if with_statistics and with_histograms:
        from tensorctl_engine.analysis.histogram import histogram

        counts = run_jobs(
            lambda job: histogram(tensors[job], measured[readable[job]]),
            [[tensor] for tensor in tensors],
            "binning",
        )
        histograms = dict(zip(readable, counts, strict=True))

    def others(entry: SavedTensor) -> list[str | None]:
        group = entry.storage_views[: MAX_SHARERS_LISTED + 1]
        return [name for name in group if name != entry.name][:MAX_SHARERS_LISTED]

    return [
        Inspected(entry, others(entry), measured.get(at), histograms.get(at))
        for at, entry in enumerate(chosen)
    ]
