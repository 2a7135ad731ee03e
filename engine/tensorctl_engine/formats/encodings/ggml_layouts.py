"""Where the commonest GGUF blocks keep their levels, scales and offsets.

gguf-py decodes all of these, but three times as slowly, and without giving up their scales.
Each function takes one row of bytes for each block.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from gguf import quants

from tensorctl_engine.core.workspace import Array

# The levels of two codes at a time, since a look-up costs the same for two bytes as for one.
_IQ4_PAIRS = (
    np.array(quants.IQ4_NL.kvalues, np.int8)
    .take(np.arange(0x1000, dtype=np.uint16).view(np.uint8), mode="clip")
    .view(np.uint16)
)


class Unpacked(NamedTuple):
    levels: Array | None  # None where the decoding is left to gguf-py
    scales: Array  # these two have one number for each sub-block
    offsets: Array | None = None


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Of each `run` bytes in turn: their lowest fields of `bits`, then their next, and so on."""
    whole_run = np.dtype((np.void, run))  # short runs are copied fastest as single elements
    runs = packed.view(whole_run).ravel().copy()
    fields = np.empty((runs.size, 8 // bits), whole_run)
    for place in range(8 // bits):
        fields[:, place] = ((runs.view(np.uint8) >> place * bits) & (2**bits - 1)).view(whole_run)
    return fields.view(np.uint8).reshape(len(packed), -1)


def _five_bits(blocks: Array, at: int) -> Array:
    packed = blocks[:, at : at + 4].view(np.uint32).copy().view(np.uint8)
    high = np.unpackbits(packed, bitorder="little")
    levels: Array = _fields(blocks[:, at + 4 :], 4, 16) | high.reshape(-1, 32) * 16
    return levels


def _iq4_levels(packed: Array) -> Array:
    return _IQ4_PAIRS.take(_fields(packed, 4, 16).view(np.uint16), mode="clip").view(np.int8)


def q8_0(blocks: Array) -> Unpacked:
    return Unpacked(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def q5_0(blocks: Array) -> Unpacked:
    return Unpacked(_five_bits(blocks, 2).view(np.int8) - 16, _half(blocks, 0))


def q5_1(blocks: Array) -> Unpacked:
    return Unpacked(_five_bits(blocks, 4), _half(blocks, 0), _half(blocks, 2))


def q4_0(blocks: Array) -> Unpacked:
    return Unpacked(_fields(blocks[:, 2:], 4, 16).view(np.int8) - 8, _half(blocks, 0))


def q4_1(blocks: Array) -> Unpacked:
    return Unpacked(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2))


def q6_k(blocks: Array) -> Unpacked:
    levels = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16
    scales = _half(blocks, 208) * blocks[:, 192:208].view(np.int8)
    return Unpacked(levels.view(np.int8) - 32, scales)


def q5_k(blocks: Array) -> Unpacked:
    levels = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * 16
    return _with_six_bit_scales(blocks, levels)


def q4_k(blocks: Array) -> Unpacked:
    return _with_six_bit_scales(blocks, _fields(blocks[:, 16:], 4, 32))


def _with_six_bit_scales(blocks: Array, levels: Array) -> Unpacked:
    """Four numbers are worked on at a time, as the bytes of a word."""
    words = blocks[:, 4:16].view(np.uint32)

    def numbers(which: int) -> Array:
        first_four, low_bits = words[:, which], words[:, 2] >> 4 * which
        last_four = low_bits & 0x0F0F0F0F | first_four >> 2 & 0x30303030
        return np.stack([first_four & 0x3F3F3F3F, last_four], axis=1).view(np.uint8)

    return Unpacked(levels, _half(blocks, 0) * numbers(0), -_half(blocks, 2) * numbers(1))


def q3_k(blocks: Array) -> Unpacked:
    levels = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) * 4
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) * 16
    return Unpacked(levels.view(np.int8) - 4, _half(blocks, 108) * (scales.view(np.int8) - 32))


def q2_k(blocks: Array) -> Unpacked:
    scales, minima = blocks[:, :16] & 15, blocks[:, :16] >> 4
    levels = _fields(blocks[:, 16:80], 2, 32)
    return Unpacked(levels, _half(blocks, 80) * scales, -(_half(blocks, 82) * minima))


def iq4_nl(blocks: Array) -> Unpacked:
    return Unpacked(_iq4_levels(blocks[:, 2:]), _half(blocks, 0))


def iq4_xs(blocks: Array) -> Unpacked:
    levels = _iq4_levels(blocks[:, 8:])
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) * 16
    return Unpacked(levels, _half(blocks, 0) * (scales.view(np.int8) - 32))


def mxfp4(blocks: Array) -> Unpacked:
    return Unpacked(None, 2 * quants.MXFP4.e8m0_to_fp32_half(blocks[:, :1]))


def nvfp4(blocks: Array) -> Unpacked:
    return Unpacked(None, 2 * quants.NVFP4.ue4m3_to_fp32(blocks[:, :4]).astype(np.float32))


def ternary(blocks: Array) -> Unpacked:
    return Unpacked(None, _half(blocks, blocks.shape[1] - 2))
