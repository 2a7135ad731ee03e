"""A stored tensor beside a computed one.

For each dtype that a tool might work in, every computed element has a least and a greatest
value. The one between them that is nearest to the stored element stands for the original, and
the pair is then judged as any rounding or quantisation is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.quantized import is_quantized
from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria
from tensorctl_engine.analysis.rules.computed import (
    ComputedStorage,
    as_worked_in,
    computation_of,
    with_operation,
)
from tensorctl_engine.analysis.rules.operations import Operation
from tensorctl_engine.analysis.rules.views import BoxStorage, prefetch_share
from tensorctl_engine.backends.host.numerics import for_widening, is_rounding, widen
from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace

SAMPLE_ELEMENTS = 1 << 14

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

    @property
    def computation(self) -> ComputedStorage:
        computation = computation_of(self.computed)
        assert computation is not None
        return computation

    @property
    def is_quantized(self) -> bool:
        return is_quantized(self.stored, self.computed)

    def working_dtypes(self) -> list[DType]:
        """Those that a tool may have computed in, the finest first."""
        dtypes = {self.computed.dtype, self.computation.source.dtype, self.stored.dtype}
        possible = [dtype for dtype in dtypes if dtype.kind == "float" and dtype.itemsize > 1]
        finest = self.computed.dtype.precision
        possible = [dtype for dtype in possible if dtype.precision <= finest]
        return sorted(possible, key=lambda dtype: -dtype.precision)

    def sample(self, elements: int = SAMPLE_ELEMENTS) -> ComputedPair:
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
        least, usual, greatest = (
            as_worked_in(self.computed, working, margin).permuted(order) for margin in (-1, 0, 1)
        )
        storage = _NearestStorage(self.stored.permuted(order), least, usual, greatest)
        return Tensor(storage, Layout.dense(self.stored.shape, order), self.computed.dtype)

    def passes(self, compare: Compare) -> bool:
        dtypes = self.working_dtypes()
        return any(self.judged(self.nearest(working), compare).passed for working in dtypes)


class _NearestStorage(BoxStorage):
    """Each element of `inner`, brought within its two bounds."""

    def __init__(self, inner: Tensor, least: Tensor, usual: Tensor, greatest: Tensor) -> None:
        super().__init__(inner, usual.dtype)
        self.least, self.usual, self.greatest = least, usual, greatest
        self.sequential = self.sequential or usual.storage.sequential

    def prefetch(self, start: int, stop: int) -> None:
        prefetch_share(self.usual, start, stop, self.nbytes)

    def read_box(self, box: Box, dtype: DType, workspace: Workspace) -> Array:
        stored = widen(for_widening(self.inner).read(box, workspace), self.inner.dtype, workspace)
        with np.errstate(all="ignore"):
            # Most blocks of a narrow dtype are the plain rounding, and need no bounds.
            if self.inner.dtype.itemsize == 2:
                usual = self.usual.read(box, workspace)
                if is_rounding(stored, usual, self.inner.dtype, workspace):
                    return np.asarray(usual, order="C")
            nearest = workspace.take(stored.shape, self.dtype.numpy)
            # A stored NaN takes the bound, and a bound that is NaN stays so.
            np.fmax(stored, self.least.read(box, workspace), out=nearest)
            return np.minimum(nearest, self.greatest.read(box, workspace), out=nearest)
