"""The arithmetic that a rule can ask for. Each operation computes one block at a time.

Tools compute in different dtypes. So beside the exact value, an operation says how far the
roundings on the way can move it, for a tool that works in a given dtype.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from tensorctl_engine.backends.host.numerics import round_to
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import Box, Shape
from tensorctl_engine.core.workspace import Array, Workspace


class Block(Protocol):
    """A box of the tensor that an operation works on."""

    values: Array  # in float32 or float64, and not to be written to
    box: Box
    workspace: Workspace

    def operand(self, name: str, *box: slice) -> Array:
        """A box of another tensor that the operation names, in the dtype of `values`."""


class Operation(ABC):
    key: ClassVar[str]  # in a file of rules
    operand_fields: ClassVar[tuple[str, ...]] = ()  # those that hold the name of a tensor

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of the other tensors that it reads."""
        return tuple(filter(None, (getattr(self, field) for field in self.operand_fields)))

    def renamed(self, rename: Callable[[str], str]) -> Self:
        """This operation, with `rename` applied to the name of each operand."""
        names = {field: getattr(self, field) for field in self.operand_fields}
        this: Any = self
        changed: Self = replace(this, **{field: n and rename(n) for field, n in names.items()})
        return changed

    @property
    def wording(self) -> str:
        """What it does to values, as in "the values + 1"."""
        return str(self)

    def check(self, shape: Shape, operands: Mapping[str, Shape]) -> None:  # noqa: B027
        """Refuse a tensor of `shape`, or operands of those shapes, that do not fit together."""

    @abstractmethod
    def exact(self, block: Block) -> Array:
        """The result, as a new array in the dtype of the block's values."""

    def slack(self, block: Block, working: DType) -> Array | float:
        """How far off a tool that works in that dtype can be, before it rounds the result."""
        return 0.0


def unit_roundoff(dtype: DType) -> float:
    return 2.0**-dtype.precision


def _error_of(constant: float, working: DType) -> float:
    return abs(float(round_to(np.array(constant), working)) - constant)


@dataclass(frozen=True)
class Add(Operation):
    constant: float
    key = "add"

    def __str__(self) -> str:
        return f"{'-' if self.constant < 0 else '+'} {abs(self.constant):.9g}"

    def exact(self, block: Block) -> Array:
        return block.values + self.constant

    def slack(self, block: Block, working: DType) -> float:
        return _error_of(self.constant, working)


@dataclass(frozen=True)
class Multiply(Operation):
    constant: float
    key = "multiply"

    def __str__(self) -> str:
        return f"* {self.constant:.9g}"

    def exact(self, block: Block) -> Array:
        return block.values * self.constant

    def slack(self, block: Block, working: DType) -> Array | float:
        error = _error_of(self.constant, working)
        return error and np.abs(block.values) * error


@dataclass(frozen=True)
class SavedWhole(Multiply):
    """No change, to a tensor that an adapter brings. Merging may round it to another dtype."""

    constant: float = 1.0


@dataclass(frozen=True)
class NegativeExp(Operation):
    key = "negative_exp"

    def __str__(self) -> str:
        return "-exp"

    @property
    def wording(self) -> str:
        return "as minus their exponential"

    def exact(self, block: Block) -> Array:
        result: Array = -np.exp(block.values, dtype=np.float64)
        return result.astype(block.values.dtype)


# Folding rounds the norm's tensors, and then a sum, a root, a quotient and a product.
_ROUNDINGS_IN_A_FOLD = 6


def _norm_factors(block: Block, fold: FoldWeight | FoldBias, channels: slice) -> Array:
    deviation = np.sqrt(block.operand(fold.variance, channels).astype(np.float64) + fold.epsilon)
    factors: Array = (block.operand(fold.scale, channels) if fold.scale else 1.0) / deviation
    return factors.astype(block.values.dtype)


def _require_vectors(channels: int, operands: Mapping[str, Shape]) -> None:
    for name, shape in operands.items():
        if shape != (channels,):
            raise UsageError(f"{name} has the shape {list(shape)}, and must have [{channels}]")


@dataclass(frozen=True, kw_only=True)
class FoldWeight(Operation):
    """On a layer's weight: each output channel times `scale / sqrt(variance + epsilon)`."""

    scale: str | None = None
    variance: str
    epsilon: float = 1e-5
    axis: int = 0  # of the output channels
    key = "fold_weight"
    operand_fields = ("scale", "variance")

    def __str__(self) -> str:
        return f"folded with {self.variance}"

    def check(self, shape: Shape, operands: Mapping[str, Shape]) -> None:
        if not -len(shape) <= self.axis < len(shape):
            raise UsageError(f"the shape {list(shape)} has no axis {self.axis}")
        _require_vectors(shape[self.axis], operands)

    def exact(self, block: Block) -> Array:
        along_axis = [1] * block.values.ndim
        along_axis[self.axis] = -1
        factors = _norm_factors(block, self, block.box[self.axis])
        result: Array = block.values * factors.reshape(along_axis)
        return result

    def slack(self, block: Block, working: DType) -> Array:
        slack: Array = np.abs(self.exact(block)) * (_ROUNDINGS_IN_A_FOLD * unit_roundoff(working))
        return slack


@dataclass(frozen=True, kw_only=True)
class FoldBias(Operation):
    """On a norm's bias: plus `(layer_bias - mean) * scale / sqrt(variance + epsilon)`."""

    scale: str | None = None
    mean: str
    variance: str
    epsilon: float = 1e-5
    layer_bias: str | None = None
    key = "fold_bias"
    operand_fields = ("scale", "mean", "variance", "layer_bias")

    def __str__(self) -> str:
        return f"folded with {self.mean}"

    def check(self, shape: Shape, operands: Mapping[str, Shape]) -> None:
        if len(shape) != 1:
            raise UsageError(f"a norm's bias has one axis, and not the shape {list(shape)}")
        _require_vectors(shape[0], operands)

    def exact(self, block: Block) -> Array:
        bias, mean, factors = self._terms(block)
        result: Array = block.values + (bias - mean) * factors
        return result

    def slack(self, block: Block, working: DType) -> Array:
        bias, mean, factors = map(np.abs, self._terms(block))
        # Our own float32 arithmetic errs as much again, where the terms cancel.
        roundoff = unit_roundoff(working) + float(np.finfo(mean.dtype).eps)
        slack: Array = (bias + mean) * factors * (_ROUNDINGS_IN_A_FOLD * roundoff)
        return slack

    def _terms(self, block: Block) -> tuple[Array, Array, Array]:
        mean = block.operand(self.mean, *block.box)
        bias = block.operand(self.layer_bias, *block.box) if self.layer_bias else 0 * mean
        return bias, mean, _norm_factors(block, self, block.box[0])


@dataclass(frozen=True, kw_only=True)
class AddLowRank(Operation):
    """On a matrix: plus `scale * up @ down`, or the transpose of that."""

    up: str
    down: str
    scale: float = 1.0
    transposed: bool = False
    key = "add_low_rank"
    operand_fields = ("up", "down")

    def __str__(self) -> str:
        return f"+ {self.scale:.9g} * ({self.up} @ {self.down}){'.T' * self.transposed}"

    def check(self, shape: Shape, operands: Mapping[str, Shape]) -> None:
        up, down = operands[self.up], operands[self.down]
        product = shape[::-1] if self.transposed else shape
        if not (len(up) == len(down) == 2 and up[1] == down[0] and (up[0], down[1]) == product):
            raise UsageError(
                f"{self.up} of shape {list(up)} times {self.down} of shape {list(down)} "
                f"does not give {list(product)}"
            )

    def exact(self, block: Block) -> Array:
        result = block.workspace.take(block.values.shape, block.values.dtype)
        np.matmul(*self._factors(block), out=result)
        result += block.values
        return result

    def slack(self, block: Block, working: DType) -> Array | float:
        left, right = self._factors(block)
        # No element of the product, and no partial sum, is larger than this.
        largest = np.linalg.norm(left, axis=1).max() * np.linalg.norm(right, axis=0).max()
        in_sums = float(largest * (4 + len(right) ** 0.5) * np.finfo(left.dtype).eps)
        if not math.isfinite(in_sums):
            return 0.0
        if working.itemsize >= left.itemsize:
            return in_sums
        # Both factors may have been rounded. Those errors add up like noise, of which this is
        # eight standard deviations. Then the product is rounded, scaled and rounded again.
        slack: Array = 5 * np.sqrt(np.square(left) @ np.square(right)) + 2 * np.abs(left @ right)
        slack *= unit_roundoff(working)
        slack += in_sums + working.smallest_step * max(1.0, abs(self.scale))
        return slack

    def _factors(self, block: Block) -> tuple[Array, Array]:
        """Two matrices whose product is the block's share of the change."""
        outputs, inputs = block.box[::-1] if self.transposed else block.box
        up = block.operand(self.up, outputs, slice(None)) * self.scale
        down = block.operand(self.down, slice(None), inputs)
        return (down.T, up.T) if self.transposed else (up, down)


OPERATIONS: dict[str, type[Operation]] = {
    operation.key: operation
    for operation in (Add, Multiply, NegativeExp, FoldWeight, FoldBias, AddLowRank)
}
