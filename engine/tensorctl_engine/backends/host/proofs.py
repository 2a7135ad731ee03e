"""Proving from the bits that tensors pass, in a third of the passes that measuring them takes.

A proof says only yes. Whatever it cannot prove goes to the tally, which alone judges a failure.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorctl_engine.backends.host.distances import same_bits
from tensorctl_engine.backends.host.numerics import is_rounding, widen
from tensorctl_engine.backends.host.rows import Rows, sweep_rows
from tensorctl_engine.core.dtypes import BFLOAT16, DType
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.core.workspace import Array, Workspace

# Of each side's block. In smaller ones, which would fit a core's own cache, Python takes the time.
_BLOCK_BYTES = 1 << 20


class Nearness(NamedTuple):
    """What the bits show of two finite tensors of one dtype."""

    steps: int  # the most representable values between a pair; 0 if all bits are the same
    largest: float  # of EXPECTED's magnitudes; 0 for integers


def largest_magnitude(tensor: Tensor) -> float | None:
    """Of a tensor whose dtype `has_bounded_bits`. None if it has a NaN or an infinity."""

    def of_blocks(blocks: Rows, workspace: Workspace) -> int:
        return max(_largest_bits(row, tensor.dtype) for _, (row,) in blocks)

    elements = _BLOCK_BYTES // tensor.dtype.itemsize
    bits = max(sweep_rows([tensor], of_blocks, "reading", elements), default=0)
    return _value_of(bits, tensor.dtype) if bits < _infinity_bits(tensor.dtype) else None


def nearness(actual: Tensor, expected: Tensor, most_steps: int) -> Nearness | None:
    """None unless both are finite, and no pair is over `most_steps` apart.

    The tensors have one shape and one dtype, which is an integer or `has_bounded_bits`.
    """
    dtype = expected.dtype

    def of_blocks(blocks: Rows, workspace: Workspace) -> tuple[int, int] | None:
        steps = largest = 0
        for _, (ours, theirs) in blocks:
            if dtype.inexact:
                largest = max(largest, _largest_bits(theirs, dtype))
                if largest >= _infinity_bits(dtype):
                    return None
            if same_bits(ours, theirs, workspace):
                continue
            if not most_steps or _largest_bits(ours, dtype) >= _infinity_bits(dtype):
                return None
            steps = max(steps, _steps_apart(ours, theirs, workspace))
            if steps > most_steps:
                return None
        return steps, largest

    steps = largest = 0
    elements = _BLOCK_BYTES // dtype.itemsize
    for found in sweep_rows([actual, expected], of_blocks, "comparing", elements):
        if found is None:
            return None
        steps, largest = max(steps, found[0]), max(largest, found[1])
    return Nearness(steps, _value_of(largest, dtype) if dtype.inexact else 0.0)


def steps_within(tolerance: Tolerance, dtype: DType) -> int:
    """How many representable values apart any two finite floats may lie, and still be close."""
    # A step is at most this share of a normal value, and among subnormals it is the smallest step.
    growth = math.log1p(2.0 ** (1 - dtype.precision))
    relative = math.log1p(tolerance.rtol) / growth * (1 - 1e-9)
    absolute = tolerance.atol / dtype.smallest_step
    return int(min(relative, absolute, 2 ** (dtype.precision - 2)))


def zeros_made_by_rounding(coarse: Tensor, fine: Tensor, most_share: float) -> int | None:
    """How many values became zero, if `coarse` is `fine` rounded to nearest and both are finite.

    None also where those values may have held over `most_share` of the norm.
    """

    def of_blocks(blocks: Rows, workspace: Workspace) -> int | None:
        total = 0
        for _, (stored, original) in blocks:
            rounded = widen(stored, coarse.dtype, workspace)
            values = widen(original, fine.dtype, workspace)
            if not is_rounding(rounded, values, coarse.dtype, workspace):
                return None
            # For bfloat16, `is_rounding` proves nothing of values small enough to become zero.
            if coarse.dtype != BFLOAT16 and (zeros := rounded == 0).any():
                flushed = int(np.count_nonzero(values[zeros]))
                lost = math.sqrt(flushed) * coarse.dtype.smallest_step
                if lost > most_share * float(values.max(initial=0)):
                    return None
                total += flushed
        return total

    total = 0
    for flushed in sweep_rows([coarse, fine], of_blocks, "comparing", _BLOCK_BYTES // 4):
        if flushed is None:
            return None
        total += flushed
    return total


def has_bounded_bits(dtype: DType) -> bool:
    """Whether it is a real float whose NaN and infinities have the largest bits, sign apart."""
    return dtype.kind == "float" and dtype.itemsize > 1


def _largest_bits(block: Array, dtype: DType) -> int:
    """With the sign cleared. Two maxima only read, which is faster than writing a masked copy."""
    positive = int(block.view(f"i{dtype.itemsize}").max())
    negative = int(block.view(f"u{dtype.itemsize}").max()) - (1 << (dtype.stored_bits - 1))
    return max(positive, negative)


def _infinity_bits(dtype: DType) -> int:
    return (1 << (dtype.stored_bits - 1)) - (1 << (dtype.precision - 1))


def _value_of(bits: int, dtype: DType) -> float:
    per_binade = 1 << (dtype.precision - 1)
    binade, steps = divmod(bits, per_binade)
    if not binade:
        return steps * dtype.smallest_step
    return math.ldexp((per_binade + steps) * dtype.smallest_step, binade - 1)


def _steps_apart(first: Array, second: Array, workspace: Workspace) -> int:
    """For finite floats. A pair of opposite signs gives over half a binade's steps."""
    signed = f"i{first.itemsize}"
    steps = workspace.take(first.shape, signed)
    np.subtract(first.view(signed), second.view(signed), out=steps)
    return max(int(steps.max()), -int(steps.min()))
