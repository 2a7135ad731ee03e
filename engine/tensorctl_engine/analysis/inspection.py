"""Everything that can be said of the tensors in some files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.fits import Fit, fits_of_each
from tensorctl_engine.analysis.histogram import histograms_of_each
from tensorctl_engine.analysis.selection import selected
from tensorctl_engine.analysis.statistics import Statistics, statistics_of_each
from tensorctl_engine.backends.host.proofs import has_bounded_bits, largest_magnitude
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import UsageError, option
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.runtime.schedule import LARGEST_STACKED, run_jobs

# Thousands of views of one flat buffer would otherwise make a report of quadratic size.
MAX_SHARERS_LISTED = 100


class Inspected(NamedTuple):
    saved: SavedTensor
    shares_storage_with: list[str | None]
    # The counts are 0 where it cannot be decoded.
    elements: int
    unique_elements: int  # those that no other of the tensors is counted for
    stored_bytes: int
    # These are None where not asked for, or where they do not apply.
    statistics: Statistics | None
    histogram: list[int] | None
    fit: Fit | None
    # Where its bits proved it finite, and so it has no statistics: its largest magnitude.
    proved_absmax: float | None = None

    @property
    def unique_bytes(self) -> int:
        return self.stored_bytes * self.unique_elements // (self.elements or 1)


class Totals(NamedTuple):
    tensors: int
    elements: int
    unique_elements: int
    bytes: int  # with shared storage counted once

    @classmethod
    def of(cls, items: Sequence[Inspected]) -> Totals:
        return cls(
            len(items),
            sum(item.elements for item in items),
            sum(item.unique_elements for item in items),
            sum(item.unique_bytes for item in items),
        )


def inspect(
    entries: Sequence[SavedTensor],
    *,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    with_statistics: bool = True,
    with_histograms: bool = False,
    fits: DType | None = None,
    only_if_nonfinite: bool = False,
) -> list[Inspected]:
    """One item for each entry whose name the globs in `only` and `skip` choose.

    fits: a float dtype to try each float tensor in
    only_if_nonfinite: a tensor that is finite needs no statistics, which is several times faster
    """
    names = selected([entry.name for entry in entries], only, skip)
    chosen = [entry for entry in entries if entry.name in names]
    tensors = {at: e.content for at, e in enumerate(chosen) if isinstance(e.content, Tensor)}
    fitted = {} if fits is None else _fits(chosen, fits)
    measured, histograms = {}, {}
    proved = _proved_finite(tensors) if with_statistics and only_if_nonfinite else {}
    if with_statistics:
        rest = {at: tensor for at, tensor in tensors.items() if at not in proved}
        measured = dict(zip(rest, statistics_of_each(list(rest.values())), strict=True))
    if with_statistics and with_histograms:
        counts = histograms_of_each(list(rest.values()), list(measured.values()))
        histograms = dict(zip(rest, counts, strict=True))
    unique = _unique_elements(chosen, tensors)
    return [
        Inspected(
            saved=entry,
            shares_storage_with=_sharers(entry),
            elements=tensors[at].size if at in tensors else 0,
            unique_elements=unique.get(at, 0),
            stored_bytes=stored_bytes(entry) if at in tensors else 0,
            statistics=measured.get(at),
            histogram=histograms.get(at),
            fit=fitted.get(at),
            proved_absmax=proved.get(at),
        )
        for at, entry in enumerate(chosen)
    ]


def _proved_finite(tensors: dict[int, Tensor]) -> dict[int, float]:
    """The largest magnitude of each that is. Small ones are left out: stacks of them are faster."""
    large = [
        at
        for at, tensor in tensors.items()
        if has_bounded_bits(tensor.dtype) and tensor.size > LARGEST_STACKED
    ]
    jobs = [[tensors[at]] for at in large]
    found = run_jobs(lambda job: largest_magnitude(*jobs[job]), jobs, "reading")
    return {at: absmax for at, absmax in zip(large, found, strict=True) if absmax is not None}


def stored_bytes(entry: SavedTensor) -> int:
    if entry.encoding:
        return entry.encoding.stored_bytes
    return -(-entry.tensor.size * entry.tensor.dtype.stored_bits // 8)


def _sharers(entry: SavedTensor) -> list[str | None]:
    group = entry.storage_views[: MAX_SHARERS_LISTED + 1]
    return [name for name in group if name != entry.name][:MAX_SHARERS_LISTED]


def _fits(entries: Sequence[SavedTensor], dtype: DType) -> dict[int, Fit]:
    """`entry.tensor` raises where one cannot be decoded, since it might be the one that fails."""
    if dtype.kind != "float":
        raise UsageError(f"{option('fits')} takes a float dtype, such as float16; got {dtype}")
    floats = {at: e.tensor for at, e in enumerate(entries) if e.tensor.dtype.kind == "float"}
    if not floats:
        raise UsageError(f"{option('fits')} is for float tensors, and there is none")
    return dict(zip(floats, fits_of_each(list(floats.values()), dtype), strict=True))


def _unique_elements(entries: Sequence[SavedTensor], readable: Iterable[int]) -> dict[int, int]:
    """How many elements each tensor adds to those of the other views of its storage.

    Views whose spans overlap hold the sum of their sizes, but no more than their joint span. That
    is exact for ties, for a whole with its parts, and for the slices of a fused or flat buffer.
    """
    unique = {}
    storages: dict[Hashable, list[tuple[int, int, int]]] = defaultdict(list)
    for at in readable:
        entry, tensor = entries[at], entries[at].tensor
        layout = tensor.layout
        unique[at] = (
            layout.size if layout.contiguous else min(layout.unbroadcast().size, len(layout.span))
        )
        if entry.storage_key is not None and tensor.size:
            span, width = tensor.layout.span, tensor.dtype.itemsize
            storages[entry.file, entry.storage_key].append(
                (span.start * width, -span.stop * width, at)
            )
    for views in storages.values():
        low = high = counted = 0
        seen = set()
        for start, minus_stop, at in sorted(views):
            width = entries[at].tensor.dtype.itemsize
            size = unique[at] * width
            if start >= high:
                low, counted = start, 0
            high = max(high, -minus_stop)
            added = 0 if (start, minus_stop, size) in seen else min(size, high - low - counted)
            seen.add((start, minus_stop, size))
            counted += added
            unique[at] = added // width
    return unique
