"""Whether tensors would survive a cast to a narrower float."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.diff.judges import MAX_FLUSHED_SHARE, flushed_share
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.numerics import round_to, widen
from tensorctl_engine.backends.host.tally import tally
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.side import ACTUAL
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.runtime.schedule import run_jobs


class Fit(NamedTuple):
    overflow: int  # values beyond the dtype's range, and NaN or infinities that it lacks
    underflow: int  # values that become zero
    fits: bool  # whether `compare` would pass the cast as a rounding


def fits_of_each(tensors: Sequence[Tensor], dtype: DType) -> list[Fit]:
    """For tensors of real floats, and a real float dtype."""
    return run_jobs(lambda at: _fit(tensors[at], dtype), [[each] for each in tensors], "casting")


def _fit(tensor: Tensor, dtype: DType) -> Fit:
    if tensor.dtype == dtype:
        return Fit(0, 0, True)

    def cast(first: Array, second: Array, workspace: Workspace) -> tuple[Array, Array]:
        return round_to(widen(first, tensor.dtype, workspace), dtype, workspace), second

    judge = Judge((dtype, tensor.dtype), coarser=ACTUAL, by_rounding=True)
    found = tally(tensor, tensor, judge, cast)
    fits = not found.mismatches and flushed_share(found) <= MAX_FLUSHED_SHARE
    return Fit(found.mismatches, found.rounded_to_zero, fits)
