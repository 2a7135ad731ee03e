"""Comparing the results of one job that ran on two places."""

from __future__ import annotations

from tensorctl_engine.analysis.diff.compare import compare
from tensorctl_engine.analysis.diff.verdict import Comparison
from tensorctl_engine.backends.host.tally import mean_magnitude
from tensorctl_engine.core.errors import choose
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import EXACT, Tolerance, default_tolerance
from tensorctl_engine.ops.reductions import REDUCTIONS


def compare_reductions(
    result: Tensor, reference: Tensor, op: str, inputs: Tensor, tolerance: Tolerance | None
) -> Comparison:
    """The order of a sum may move a rounded result, by an amount that follows the input's size."""
    if not (REDUCTIONS[choose(op, REDUCTIONS, "reduction")].rounds and result.dtype.inexact):
        # By value, since the order decides which zero or which NaN a minimum returns.
        return compare(result, reference, EXACT)
    return compare(
        result, reference, tolerance or default_tolerance(result.dtype, mean_magnitude(inputs))
    )
