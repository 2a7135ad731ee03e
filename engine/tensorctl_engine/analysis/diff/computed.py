"""The verdict on a pair of which one side is computed: could a tool have arrived at the other?"""

from __future__ import annotations

from collections.abc import Sequence

from tensorctl_engine.analysis.diff.computed_pair import SAMPLE_ELEMENTS, Compare, ComputedPair
from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria, Verdict, Why, WhyKind
from tensorctl_engine.analysis.lora.causes import merge_cause
from tensorctl_engine.analysis.rules.operations import (
    Add,
    AddLowRank,
    Multiply,
    SavedWhole,
)
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.tensor import Tensor


def compare_computed(
    actual: Tensor, expected: Tensor, criteria: Criteria, explain: bool, compare: Compare
) -> Comparison:
    """For a pair of which one side is computed. `compare` must take both sides as stored ones."""
    pair = ComputedPair.of(actual, expected)
    by_default = criteria._replace(cast=False) == Criteria()
    fits = actual.shape == expected.shape and actual.size and pair.stored.dtype.kind == "float"
    if not (by_default and fits):
        return compare(actual, expected, criteria._replace(cast=True), explain)
    failures = []
    for working in _likely_dtypes(pair, compare):
        found = pair.judged(pair.nearest(working), compare)
        if found.passed:
            quantized = found.verdict == Verdict.QUANTIZED
            return found._replace(verdict=Verdict.QUANTIZED if quantized else Verdict.ROUNDED)
        failures.append(found)
    # The finest dtype gives the truest distances, unless a coarser one explains most elements.
    fewest = min(map(_mismatches, failures))
    found = next(each for each in failures if _mismatches(each) <= 2 * fewest)
    return found._replace(why=_cause(pair, compare) or found.why) if explain else found


def _mismatches(found: Comparison) -> int:
    return found.tally.mismatches if found.tally else 0


def _likely_dtypes(pair: ComputedPair, compare: Compare) -> Sequence[DType]:
    """A dtype under which a sample fails is not worth a pass over the whole."""
    dtypes = pair.working_dtypes()
    if len(dtypes) == 1 or pair.stored.size <= SAMPLE_ELEMENTS or pair.is_quantized:
        return dtypes
    sample = pair.sample()
    for at, working in enumerate(dtypes):
        if sample.judged(sample.nearest(working), compare).passed:
            return dtypes[at:]
    return dtypes[:1]


def _cause(pair: ComputedPair, compare: Compare) -> Why | None:
    operation = pair.computation.operation
    if isinstance(operation, SavedWhole):
        return Why(WhyKind.LORA, "the adapter has a whole new copy of it, which this is not")
    if isinstance(operation, AddLowRank):
        if why := merge_cause(pair, operation, compare):
            return why
    elif pair.with_operation(Multiply(1)).passes(compare):
        kind = WhyKind.SHIFTED if isinstance(operation, Add) else WhyKind.SCALED
        return Why(kind, f"it holds the original values, and should hold them {operation.wording}")
    return pair.judged(pair.computed, compare, explain=True).why
