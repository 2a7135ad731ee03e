"""The result of an operation, as a tensor whose blocks are computed when they are read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from tensorctl_engine.analysis.rules.operations import Operation, unit_roundoff
from tensorctl_engine.analysis.rules.views import BoxStorage, ReshapedStorage
from tensorctl_engine.backends.host.numerics import for_widening, round_to, widen
from tensorctl_engine.core.dtypes import FLOAT32, FLOAT64, DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import FRESH, Array, Workspace

# An operand of up to this many elements is read once, and not again for each block.
_LARGEST_KEPT_OPERAND = 1 << 20
# What the last steps of an operation can lose, ours and a tool's together, in units of roundoff.
_LAST_ROUNDINGS = 8


def computed(
    source: Tensor, operation: Operation, operands: Mapping[str, Tensor] = MappingProxyType({})
) -> Tensor:
    """`operation` applied to `source`, in float32, or in float64 if `source` is.

    `operands` holds a tensor for each name in `operation.operands`.
    """
    used = {name: operands[name] for name in operation.operands}
    for tensor in (source, *used.values()):
        if tensor.dtype.kind != "float":
            raise UsageError(f"{operation.key} works on floats, and not on {tensor.dtype}")
    operation.check(source.shape, {name: tensor.shape for name, tensor in used.items()})
    storage = ComputedStorage(source, operation, used)
    layout = Layout.dense(source.shape, storage.order)
    return Tensor(storage, layout, storage.dtype)


def computation_of(tensor: Tensor) -> ComputedStorage | None:
    """The computation that `tensor` is a view of, through any slices and rearrangements."""
    while isinstance(tensor.storage, ReshapedStorage):
        tensor = tensor.storage.inner
    return tensor.storage if isinstance(tensor.storage, ComputedStorage) else None


def with_operation(tensor: Tensor, operation: Operation) -> Tensor:
    """The same view of a computed tensor, had `operation` been applied to its source instead."""
    return _varied(tensor, operation=operation)


def as_worked_in(tensor: Tensor, working: DType, margin: int = 0) -> Tensor:
    """The same view of a computed tensor, as a tool that works in that dtype would give it.

    A `margin` of -1 gives the least that such a tool could arrive at, and 1 the greatest.
    """
    return _varied(tensor, working=working, margin=margin)


def _varied(tensor: Tensor, **changes: object) -> Tensor:
    if isinstance(tensor.storage, ReshapedStorage):
        storage: BoxStorage = ReshapedStorage(_varied(tensor.storage.inner, **changes))
    else:
        assert isinstance(tensor.storage, ComputedStorage)
        storage = copy(tensor.storage)
        vars(storage).update(changes)
    return Tensor(storage, tensor.layout, tensor.dtype)


class ComputedStorage(BoxStorage):
    """Its cells lie in the same order as those of `source`, so that a sweep reads long runs."""

    def __init__(self, source: Tensor, operation: Operation, operands: Mapping[str, Tensor]):
        self.order = source.layout.memory_order
        dtype = FLOAT64 if source.dtype == FLOAT64 else FLOAT32
        super().__init__(source.permuted(self.order), dtype)
        self.source, self.operation, self.operands = source, operation, operands
        self.working, self.margin = dtype, 0
        self._kept: dict[str, Array] = {}

    def release(self) -> None:
        self._kept.clear()
        for tensor in (self.source, *self.operands.values()):
            tensor.storage.release()

    def read_box(self, box: Box, dtype: DType, workspace: Workspace) -> Array:
        box = tuple(box[self.order.index(axis)] for axis in range(len(box)))
        with np.errstate(all="ignore"):  # a NaN that comes of it is a finding
            values = self._rounded(self._floats(self.source, box, workspace), workspace)
            block = _Block(values, box, workspace, self._operand)
            result = np.asarray(self.operation.exact(block))
            if self.margin:
                result = self._moved_by_slack(result, block)
            result = self._rounded(result, workspace)
        return np.asarray(result.transpose(self.order), order="C")

    def _moved_by_slack(self, exact: Array, block: _Block) -> Array:
        # Tools do each step on a narrower float in float32, and then round.
        roundoff = unit_roundoff(FLOAT64 if self.dtype == self.working == FLOAT64 else FLOAT32)
        slack = np.abs(exact, out=block.workspace.take(exact.shape, exact.dtype))
        slack *= _LAST_ROUNDINGS * roundoff
        slack += self.operation.slack(block, self.working)
        # An infinite result stays so, where an infinite slack would make it NaN.
        np.minimum(slack, np.finfo(slack.dtype).max, out=slack)
        move = np.add if self.margin > 0 else np.subtract
        moved: Array = move(exact, slack, out=exact)
        return moved

    def _rounded(self, values: Array, workspace: Workspace) -> Array:
        if self.working.itemsize >= self.dtype.itemsize:
            return values
        narrow = round_to(values, self.working, workspace)
        return widen(narrow, self.working, workspace).astype(self.dtype.numpy, copy=False)

    def _floats(self, tensor: Tensor, box: Box | None, workspace: Workspace) -> Array:
        stored = for_widening(tensor).read(box, workspace)
        return widen(stored, tensor.dtype, workspace).astype(self.dtype.numpy, copy=False)

    def _operand(self, name: str, box: Box, workspace: Workspace) -> Array:
        tensor = self.operands[name]
        if tensor.size > _LARGEST_KEPT_OPERAND:
            cuts = zip(box, tensor.shape, strict=True)
            return self._floats(tensor, tuple(slice(*c.indices(n)[:2]) for c, n in cuts), workspace)
        if (whole := self._kept.get(name)) is None:
            whole = self._kept[name] = self._floats(tensor, None, FRESH)
        return whole[box]


@dataclass
class _Block:
    values: Array
    box: Box
    workspace: Workspace
    read_operand: Callable[[str, Box, Workspace], Array]

    def operand(self, name: str, *box: slice) -> Array:
        return self.read_operand(name, box, self.workspace)
