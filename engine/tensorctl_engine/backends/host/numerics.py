"""Moving blocks of host values between dtypes: widening exactly, and rounding once."""

from __future__ import annotations

import math
import sys
from functools import cache
from typing import Any

import numpy as np

from tensorctl_engine.core.dtypes import BFLOAT16, BOOL, FLOAT16, DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import inverse
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.core.workspace import FRESH, Array, Workspace, outer_first


@cache
def float32_table(dtype: DType) -> Array:
    """The value of every bit pattern of an 8-bit or 16-bit float."""
    patterns = np.arange(1 << (8 * dtype.itemsize), dtype=dtype.bits.numpy)
    with np.errstate(invalid="ignore"):
        return patterns.view(dtype.numpy).astype(np.float32)


def widen(block: Array, dtype: DType, workspace: Workspace = FRESH) -> Array:
    """The same values in a dtype that NumPy computes on quickly and correctly.

    Floats narrower than 32 bits become float32, and bool becomes uint8 0 or 1, in the
    workspace. Any other block is returned as it is.
    """
    if dtype == BOOL:
        truth = workspace.take_like(block, np.bool_)
        np.not_equal(block.view(np.uint8), 0, out=truth)
        return truth.view(np.uint8)
    if dtype.kind != "float" or dtype.itemsize > 2:
        return block
    bits = block.view(dtype.bits.numpy)
    if dtype == BFLOAT16:
        return _widen_bfloat16(bits, workspace)
    wide = workspace.take_like(block, np.float32)
    wide_bits = wide.view(np.uint32)
    if dtype == FLOAT16 and _all_finite_halves(bits):
        # Sign-extend, move the fields into place, then mend the exponent's bias by multiplying.
        np.copyto(wide.view(np.int32), bits.view(np.int16))
        wide_bits <<= 13
        wide_bits &= 0x8FFFFFFF
        wide *= np.float32(2.0**112)
    else:
        np.take(float32_table(dtype), bits, out=wide, mode="wrap")
    return wide


def _widen_bfloat16(bits: Array, workspace: Workspace) -> Array:
    """Each becomes the upper half of a word, by being written as a word two bytes off."""
    order = outer_first(bits)
    arranged = bits.transpose(order)
    words = workspace.take((bits.size + 16,), np.uint32)
    words[0] = 0
    offset = 2 if sys.byteorder == "little" else 0
    np.copyto(np.ndarray(arranged.shape, np.uint32, words, offset), arranged)
    if not offset:
        words <<= 16
    return words[: bits.size].view(np.float32).reshape(arranged.shape).transpose(inverse(order))


def for_widening(tensor: Tensor) -> Tensor:
    """A view whose blocks `widen` takes for the tensor's own: bfloat16 as bare bits.

    To name that dtype NumPy needs ml_dtypes, which takes longer to import than 1 GB to examine.
    """
    plain = tensor.dtype == BFLOAT16 and not tensor.storage.decodes
    return tensor.view(tensor.layout, BFLOAT16.bits) if plain else tensor


def stored_as_tensor(block: Array, dtype: DType) -> Tensor:
    """A tensor of `dtype` that shares a block which was read through `for_widening`."""
    tensor = share_array(block)
    return tensor.view(tensor.layout, dtype)


def printable_values(tensor: Tensor) -> Array:
    """All of a small tensor, in a dtype that NumPy itself has."""
    values = for_widening(tensor).numpy()
    return widen(values, tensor.dtype) if tensor.dtype.from_ml_dtypes else values


def _all_finite_halves(bits: Array) -> bool:
    return bool(bits.view(np.int16).max(initial=0) < 0x7C00 and bits.max(initial=0) < 0xFC00)


def in_float64(values: Array) -> Array:
    """A copy in float64, or in complex128."""
    return values.astype(np.promote_types(values.dtype, np.float64))


def python_number(scalar: Any) -> Any:
    """An element, or a 0-d array, of any of our dtypes as a bool, int, float or complex."""
    return scalar.item() if scalar.dtype.kind in "biuc" else float(scalar)


def round_to(values: Array, dtype: DType, workspace: Workspace = FRESH) -> Array:
    """Values of a NumPy dtype, rounded once, to nearest, to a float or complex `dtype`."""
    with np.errstate(all="ignore"):
        if dtype.from_ml_dtypes and values.dtype != np.float32:
            # ml_dtypes goes by way of float32, which would round twice.
            values = _float32_without_false_ties(values, workspace)
        return values.astype(dtype.numpy, copy=False)


def bfloat16_bits(values: Array, workspace: Workspace) -> Array:
    """`round_to` for bfloat16, as words that need no ml_dtypes. See `for_widening`."""
    if values.dtype != np.float32:
        values = _float32_without_false_ties(values, workspace)
    bits = values.view(np.uint32)
    words: Array = np.right_shift(bits, 16, out=workspace.take(bits.shape, np.uint32))
    words &= 1  # so that a tie goes to the even side
    words += bits
    words += 0x7FFF
    words >>= 16
    words[np.isnan(values)] = 0x7FC0
    return words


def is_rounding(coarse: Array, fine: Array, dtype: DType, workspace: Workspace) -> bool:
    """A quick proof, for finite widened values, that `coarse` is `fine` rounded to `dtype`.

    False proves nothing. Adding and subtracting a large number rounds as a conversion would.
    """
    if fine.dtype != np.float32 or dtype.itemsize > 2 or dtype.precision == 1:
        return False
    with workspace:
        large, rounded = (workspace.take(fine.shape, np.float32) for _ in range(2))
        np.bitwise_and(fine.view(np.int32), 0x7F800000, out=large.view(np.int32))
        if dtype != BFLOAT16:  # whose subnormals, if it has any, fail the proof
            np.clip(large, dtype.smallest_step * 2 ** (dtype.precision - 1), np.inf, out=large)
        large *= 1.5 * 2 ** (24 - dtype.precision)
        np.add(fine, large, out=rounded)
        rounded -= large
        return bool(np.equal(rounded, coarse, out=workspace.take(fine.shape, np.bool_)).all())


def saturates(values: Array, dtype: DType) -> Array | None:
    """Where a float with no NaN or infinity turns a value that is too large into its largest."""
    if dtype.stored_bits >= 8:
        return None
    largest = float(float32_table(dtype).max())
    half_step = 2.0 ** (math.floor(math.log2(largest)) - dtype.precision)
    flags: Array = ~(np.abs(values, dtype=np.float64) < largest + half_step)
    return flags


def _float32_without_false_ties(values: Array, workspace: Workspace) -> Array:
    """Round to float32, but step off any value that a second rounding could take for a tie."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        sticky = np.where(values & 0x7FF, values >> 11 << 11 | 0x800, values)
        values = np.where(np.abs(values.astype(np.float64)) < 2.0**53, values, sticky)
    wide = values.astype(np.float64, copy=False).reshape(-1)
    narrow = workspace.take(wide.shape, np.float32)
    np.copyto(narrow, wide)
    bits = narrow.view(np.uint32)
    could_tie = np.left_shift(bits, 17, out=workspace.take(wide.shape, np.uint32)) == 0
    suspects = np.flatnonzero(could_tie & (narrow != wide))
    exact, rounded = np.abs(wide[suspects]), np.abs(narrow[suspects])
    bits[suspects] = bits[suspects] + (exact > rounded) - (exact < rounded)
    return narrow.reshape(values.shape)


def convert(block: Array, source: DType, target: DType, workspace: Workspace = FRESH) -> Array:
    """A block as another dtype. Floats may round; a value that does not fit is an error."""
    if source == target:
        return block
    values = widen(block, source, workspace)
    if source.kind == "complex" and target.kind != "complex":
        _refuse(values, values.imag != 0, target, "has an imaginary part")
        values = values.real
    if target.inexact:
        if (too_large := saturates(values, target)) is not None:
            _refuse(values, too_large, target, "is out of range")
        result = round_to(values, target, workspace)
        wide = widen(result, target, workspace)
        if not np.isfinite(wide).all():
            lost = np.isfinite(values.real) & ~np.isfinite(wide.real)
            lost |= np.isfinite(values.imag) & ~np.isfinite(wide.imag)
            _refuse(
                values,
                lost | (np.isinf(values) & ~np.isinf(wide)),
                target,
                "is too large" if target.precision > 1 else "is out of range",
            )
        return result
    low, stop = target.integer_range.start, target.integer_range.stop
    if source.inexact:
        with np.errstate(invalid="ignore"):
            _refuse(values, values != np.trunc(values), target, "is not a whole number")
    # The bounds are powers of two, which every float type here holds exactly.
    _refuse(values, (values < low) | (values >= stop), target, "is out of range")
    return values.astype(target.numpy)


def _refuse(values: Array, offending: Array, target: DType, why: str) -> None:
    if offending.any():
        value = values[offending].flat[0]
        raise UsageError(f"{target} cannot hold {value!s}, which {why}; choose another dtype")
