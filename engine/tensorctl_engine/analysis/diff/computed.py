"""The verdict on a pair of which one side is computed: could a tool have arrived at the other?

For each dtype that a tool might work in, every computed element has a least and a greatest
value. The one between them that is nearest to the stored element stands for the original, and
the pair is then judged as any rounding or quantisation is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria, Verdict, Why, WhyKind
from tensorctl_engine.analysis.rules.computed import as_worked_in, computation_of, with_operation
from tensorctl_engine.analysis.rules.operations import Add, Multiply, Operation
from tensorctl_engine.analysis.rules.views import BoxStorage
from tensorctl_engine.backends.host.numerics import for_widening, widen
from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace

_SAMPLE_ELEMENTS = 1 << 14

# Judges ACTUAL against EXPECTED as stored tensors. The flag says whether to look for a cause.
Compare = Callable[[Tensor, Tensor, Criteria, bool], Comparison]


class ComputedPair(NamedTuple):
    stored: Tensor
    computed: Tensor
    computed_side: Side

    @classmethod
    def of(cls, actual: Tensor, expected: Tensor) -> ComputedPair:
        if computation_of(expected):
            return cls(actual, expected, Side.EXPECTED)
        return cls(expected, actual, Side.ACTUAL)

    def working_dtypes(self) -> list[DType]:
        """Those that a tool may have computed in, the finest first."""
        computation = computation_of(self.computed)
        assert computation is not None
        dtypes = {self.computed.dtype, computation.source.dtype, self.stored.dtype}
        possible = [dtype for dtype in dtypes if dtype.kind == "float" and dtype.itemsize > 1]
        finest = self.computed.dtype.precision
        possible = [dtype for dtype in possible if dtype.precision <= finest]
        return sorted(possible, key=lambda dtype: -dtype.precision)

    def sample(self, elements: int = _SAMPLE_ELEMENTS) -> ComputedPair:
        box = next(memory_boxes(self.stored.layout, elements))
        return self._replace(stored=self.stored.window(box), computed=self.computed.window(box))

    def with_operation(self, operation: Operation) -> ComputedPair:
        return self._replace(computed=with_operation(self.computed, operation))

    def judged(self, original: Tensor, compare: Compare, explain: bool = False) -> Comparison:
        """The stored side as a rounding or a quantisation of `original`."""
        if self.computed_side == Side.EXPECTED:
            return compare(self.stored, original, Criteria(cast=True), explain)
        return compare(original, self.stored, Criteria(cast=True), explain)

    def nearest(self, working: DType) -> Tensor:
        """Of all that a tool working in that dtype could compute, the nearest to what is stored."""
        order = self.stored.layout.memory_order
        bounds = [as_worked_in(self.computed, working, margin) for margin in (-1, 1)]
        storage = _ClippedStorage(*(tensor.permuted(order) for tensor in (self.stored, *bounds)))
        return Tensor(storage, Layout.dense(self.stored.shape, order), self.computed.dtype)

    def passes(self, compare: Compare) -> bool:
        dtypes = self.working_dtypes()
        return any(self.judged(self.nearest(working), compare).passed for working in dtypes)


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
    found = min(failures, key=lambda each: each.tally.mismatches if each.tally else 0)
    return found._replace(why=_cause(pair, compare) or found.why) if explain else found


def _likely_dtypes(pair: ComputedPair, compare: Compare) -> Sequence[DType]:
    """A dtype under which a sample fails is not worth a pass over the whole."""
    dtypes = pair.working_dtypes()
    if len(dtypes) == 1 or pair.stored.size <= _SAMPLE_ELEMENTS or pair.stored.storage.encoding:
        return dtypes
    sample = pair.sample()
    for at, working in enumerate(dtypes):
        if sample.judged(sample.nearest(working), compare).passed:
            return dtypes[at:]
    return dtypes[:1]


def _cause(pair: ComputedPair, compare: Compare) -> Why | None:
    computation = computation_of(pair.computed)
    assert computation is not None
    operation = computation.operation
    if pair.with_operation(Multiply(1)).passes(compare):
        kind = WhyKind.SHIFTED if isinstance(operation, Add) else WhyKind.SCALED
        return Why(kind, f"it holds the original values, and should hold them {operation.wording}")
    return pair.judged(pair.computed, compare, explain=True).why


class _ClippedStorage(BoxStorage):
    """Each element of `inner`, brought within its two bounds."""

    def __init__(self, inner: Tensor, least: Tensor, greatest: Tensor) -> None:
        super().__init__(inner, least.dtype)
        self.least, self.greatest = least, greatest
        self.sequential = self.sequential or least.storage.sequential

    def release(self) -> None:
        self.least.storage.release()

    def read_box(self, box: Box, dtype: DType, workspace: Workspace) -> Array:
        clipped = workspace.take(self.inner.layout.window(box).shape, self.dtype.numpy)
        with workspace, np.errstate(all="ignore"):
            stored = for_widening(self.inner).read(box, workspace)
            least = self.least.read(box, workspace)
            # A stored NaN takes the bound, and a bound that is NaN stays so.
            np.fmax(widen(stored, self.inner.dtype, workspace), least, out=clipped)
            np.minimum(clipped, self.greatest.read(box, workspace), out=clipped)
        return clipped
