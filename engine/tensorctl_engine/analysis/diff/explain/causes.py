"""Why two tensors differ: the first explanation that holds on every element."""

from __future__ import annotations

from tensorctl_engine.analysis.diff.explain.evidence import Why
from tensorctl_engine.analysis.diff.explain.order import explain_order
from tensorctl_engine.analysis.diff.explain.values import explain_values
from tensorctl_engine.analysis.judge import Judge
from tensorctl_engine.analysis.tally import Tally
from tensorctl_engine.core.layout import ravel
from tensorctl_engine.core.tensor import Tensor


def explain(actual: Tensor, expected: Tensor, judge: Judge, found: Tally | None) -> Why | None:
    """`found` is None where the shapes differ. The sizes are equal, and not 0."""
    if found is None:
        return explain_order(actual, expected, judge, ())
    if found.clashes == found.mismatches:
        return Why("nonfinite", "only NaN or infinity differ; all finite pairs match")
    return (
        explain_order(actual, expected, judge, [mismatch.at for mismatch in found.worst])
        or explain_values(actual, expected, judge, found.worst)
        or _confined(actual, found)
    )


def _confined(tensor: Tensor, found: Tally) -> Why | None:
    fixed = {
        axis: index
        for axis, index in enumerate(found.confined_to)
        if index is not None and tensor.shape[axis] > 1
    }
    if fixed:
        where = ", ".join(str(fixed.get(axis, ":")) for axis in range(len(tensor.shape)))
        axes = " and ".join(f"index {index} of axis {axis}" for axis, index in fixed.items())
        return Why("confined", f"every mismatch is in [{where}], at {axes}")
    assert found.first_at is not None
    tail = tensor.size - ravel(found.first_at, tensor.shape)
    if 2 * tail <= tensor.size:
        return Why("confined", f"every mismatch is in a tail of {tail} of {tensor.size} elements")
    return None
