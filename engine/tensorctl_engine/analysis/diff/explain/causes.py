"""Why two tensors differ: the first cause that holds on every element, and not by chance."""

from __future__ import annotations

from tensorctl_engine.analysis.diff.explain.arithmetic import explain_arithmetic
from tensorctl_engine.analysis.diff.explain.casts import explain_cast
from tensorctl_engine.analysis.diff.explain.order import explain_order
from tensorctl_engine.analysis.diff.explain.part import explain_part
from tensorctl_engine.analysis.diff.explain.permuted import explain_permutation
from tensorctl_engine.analysis.diff.verdict import Why, WhyKind
from tensorctl_engine.backends import backend_for
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.layout import Index, ravel
from tensorctl_engine.core.tensor import Tensor

# A few scattered mismatches often all lie in the second half.
_BY_CHANCE = 1e-3


def explain_shapes(actual: Tensor, expected: Tensor, judge: Judge) -> Why | None:
    """For tensors of two shapes, neither of them empty."""
    if actual.size == expected.size:
        return explain_order(actual, expected, judge, None)
    return explain_part(actual, expected, judge)


def explain_values(actual: Tensor, expected: Tensor, judge: Judge, found: Tally) -> Why | None:
    """For tensors of one shape, with mismatches."""
    if found.clashes == found.mismatches:
        return Why(WhyKind.NONFINITE, "only NaN or infinity differ; all finite pairs match")
    for explain in (explain_order, explain_cast, explain_arithmetic, explain_permutation):
        if why := explain(actual, expected, judge, found):
            return _or_arithmetic(why, actual, expected, found)
    detail = _confinement(actual, found)
    return Why(WhyKind.CONFINED, detail) if detail else None


def _or_arithmetic(why: Why, actual: Tensor, expected: Tensor, found: Tally) -> Why:
    """Weight decay on bfloat16 weights also rounds back to them, but one constant says more."""
    dtypes = actual.dtype, expected.dtype
    if why.kind == WhyKind.CAST and all(dtype.inexact and dtype.itemsize >= 4 for dtype in dtypes):
        return explain_arithmetic(actual, expected, Judge(dtypes), found) or why
    return why


def _confinement(tensor: Tensor, found: Tally) -> str | None:
    assert found.first_at is not None
    length = tensor.size - ravel(found.first_at, tensor.shape)
    tail = f"a tail of {length} of {tensor.size} elements"
    fixed = {
        axis: index
        for axis, index in enumerate(found.confined_to)
        if index is not None and tensor.shape[axis] > 1
    }
    if fixed:
        where = ", ".join(str(fixed.get(axis, ":")) for axis in range(len(tensor.shape)))
        axes = " and ".join(f"index {index} of axis {axis}" for axis, index in fixed.items())
        return f"every mismatch is in [{where}], at {axes}"
    if not any(each.actual for each in found.worst) and _is_zero_from(tensor, found.first_at):
        return f"ACTUAL ends in {tail} that are all zero, and matches before it"
    share = length / tensor.size
    telling = 2 * found.mismatches >= length or share**found.mismatches < _BY_CHANCE
    return f"every mismatch is in {tail}" if telling and share <= 0.5 else None


def _is_zero_from(tensor: Tensor, start: Index) -> bool:
    """From that element to the end, in C order."""
    parts = [
        tensor[start],
        *(tensor[(*start[:n], slice(at + 1, None))] for n, at in enumerate(start)),
    ]
    summarise = backend_for(tensor.place).summarise
    return all(summarise(part).zeros == part.size for part in reversed(parts))
