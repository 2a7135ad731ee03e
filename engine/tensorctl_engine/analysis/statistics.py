"""The statistics of whole tensors, with the position of the first NaN or infinity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorctl_engine.backends import backend_for
from tensorctl_engine.backends.host.numerics import for_widening
from tensorctl_engine.backends.host.summarise import summarise_stack
from tensorctl_engine.backends.summary import Summary
from tensorctl_engine.core.layout import Index
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, borrowed_workspace
from tensorctl_engine.ops.moments import moments
from tensorctl_engine.ops.reduce import reduce
from tensorctl_engine.runtime.checksums import checksums_deferred
from tensorctl_engine.runtime.schedule import read_stack, run_stacked


class Statistics(NamedTuple):
    """`min` to `std` cover the finite elements (moduli, if complex), and are None without any."""

    nan: int
    inf: int
    zeros: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    first_nonfinite: Index | None = None

    @property
    def finite(self) -> bool:
        return not (self.nan or self.inf)

    @property
    def absmax(self) -> float | None:
        return None if self.min is None or self.max is None else max(abs(self.min), self.max)


@checksums_deferred()
def statistics(tensor: Tensor) -> Statistics:
    """Computed where the tensor is: a GPU's values are not downloaded."""
    return _of_alike([tensor])[0]


def statistics_of_each(tensors: Sequence[Tensor]) -> list[Statistics]:
    """What `statistics` gives for each, on all cores."""

    def of_group(group: list[int]) -> list[Statistics]:
        return _of_alike([tensors[at] for at in group])

    return run_stacked(of_group, [[tensor] for tensor in tensors], lambda at: None, "reading")


def _of_alike(tensors: Sequence[Tensor]) -> list[Statistics]:
    """One tensor, or several small ones of one dtype and shape."""
    backend = backend_for(tensors[0].place)
    if len(tensors) == 1:
        summaries = [backend.summarise(tensors[0])]
    else:
        with borrowed_workspace() as workspace:
            stack = read_stack(list(map(for_widening, tensors)), workspace)
            summaries = summarise_stack(stack, tensors[0].dtype, workspace)

    def sum_again(centers: Array, scale: float, wanted: Array) -> tuple[Array, Array]:
        sums = np.zeros((2, len(tensors)))
        for at in np.flatnonzero(wanted).tolist():
            center = centers[at].item()
            if not tensors[at].dtype.inexact:
                center = min(max(round(center), summaries[at].low), summaries[at].high)
            again = backend.summarise(tensors[at], center, scale)
            sums[:, at] = again.total, again.squares
        return sums[0], sums[1]

    counts = np.array([each.finite for each in summaries], np.float64)
    totals = np.array([each.total for each in summaries])
    squares = np.array([each.squares for each in summaries])
    varying = np.array([each.low < each.high for each in summaries])
    with np.errstate(all="ignore"):
        means, deviations = moments(
            np,
            counts,
            (totals, squares),
            sum_again,
            varying,
            to_the_last_bits=tensors[0].dtype.precision > 24,
        )
    return list(map(_finished, tensors, summaries, means.tolist(), deviations.tolist()))


def _finished(tensor: Tensor, found: Summary, mean: float, std: float) -> Statistics:
    low, high = found.low, found.high
    counts = Statistics(
        nan=found.nan, inf=found.inf, zeros=found.zeros, first_nonfinite=found.first_nonfinite
    )
    if not found.finite:
        return counts
    if low == high:
        std = 0.0
    elif not tensor.dtype.inexact and max(-low, high) * found.finite > 1 << 53:
        mean = reduce(tensor, "mean").tolist()  # float64 did not hold the sum
    return counts._replace(min=low, max=high, mean=float(min(max(mean, low), high)), std=std)
