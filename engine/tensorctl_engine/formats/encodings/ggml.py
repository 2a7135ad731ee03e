"""The block types of GGUF. gguf-py decodes them; this adds what their encoders promise."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gguf import quants

from tensorctl_engine.core.dtypes import DTYPES, UINT8
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.storage import Storage
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings.encoding import (
    Encoding,
    FloatLevels,
    Grid,
    Levels,
    Noise,
    Patch,
    Rounding,
    TableLevels,
)

# From blocks of bytes to the scale, and perhaps the offset, of each of their sub-blocks.
Scales = Callable[[Array], tuple[Array, Array | None]]

# gguf-py makes several temporary arrays, which at this size stay in cache.
_DECODED_AT_ONCE = 1 << 16
# A scale is stored as float16, and so may the model have been on its way to llama-quantize.
_SLACK = 2.0**-10
_HALF_SMALLEST_FLOAT16 = 2.0**-25


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _fields(packed: Array, bits: int, axis: int) -> Array:
    """The bytes' fields of `bits`: for axis 1 all the lowest come first, for 2 a byte's own."""
    shifted = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(shifted, axis).reshape(len(packed), -1)


def _first_half(blocks: Array) -> tuple[Array, None]:
    return _half(blocks, 0), None


def _last_half(blocks: Array) -> tuple[Array, None]:
    return _half(blocks, blocks.shape[1] - 2), None


def _half_and_minimum(blocks: Array) -> tuple[Array, Array]:
    return _half(blocks, 0), _half(blocks, 2)


def _q2_k(blocks: Array) -> tuple[Array, Array]:
    return _half(blocks, 80) * (blocks[:, :16] & 15), -_half(blocks, 82) * (blocks[:, :16] >> 4)


def _q3_k(blocks: Array) -> tuple[Array, None]:
    scales = _fields(blocks[:, 96:104], 4, 1) | _fields(blocks[:, 104:108], 2, 1) << 4
    return _half(blocks, 108) * (scales.view(np.int8) - 32), None


def _q4_k(blocks: Array) -> tuple[Array, Array]:
    scales, minima = quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minima


def _q6_k(blocks: Array) -> tuple[Array, None]:
    return _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _iq4_xs(blocks: Array) -> tuple[Array, None]:
    scales = _fields(blocks[:, 4:8], 4, 2) | _fields(blocks[:, 2:4], 2, 2) << 4
    return _half(blocks, 0) * (scales.view(np.int8) - 32), None


def _mxfp4(blocks: Array) -> tuple[Array, None]:
    return 2 * quants.MXFP4.e8m0_to_fp32_half(blocks[:, :1]), None


def _nvfp4(blocks: Array) -> tuple[Array, None]:
    return 2 * quants.NVFP4.ue4m3_to_fp32(blocks[:, :4]).astype(np.float32), None


class _BlockType(NamedTuple):
    reach: float  # the largest value, in units of the block's float16 scale
    noise: Noise
    levels: Levels | None = None  # None where eight values at a time come from a codebook
    scales: Scales = _first_half
    overshoot: float = math.inf  # a search for the best scale may clip by any amount
    # With an importance matrix, where the encoder then no longer rounds to nearest.
    weighted: Noise | None = None


_IQ4 = TableLevels(quants.IQ4_NL.kvalues)
_FP4 = FloatLevels(DTYPES["float4_e2m1fn"])
N = Noise(1, 1, 1)
BLOCK_TYPES = {
    "Q8_0": _BlockType(127, N, Levels(-127, 127), overshoot=0),
    "Q5_0": _BlockType(16, N, Levels(-16, 15), overshoot=1, weighted=N),
    "Q5_1": _BlockType(32, N, Levels(0, 31), _half_and_minimum, 0, N),
    "Q4_0": _BlockType(8, N, Levels(-8, 7), overshoot=1, weighted=N),
    "Q4_1": _BlockType(16, N, Levels(0, 15), _half_and_minimum, 0, N),
    "Q6_K": _BlockType(128 * 32, N, Levels(-32, 31), _q6_k),
    "Q5_K": _BlockType(63 * 32, N, Levels(0, 31), _q4_k),
    "Q4_K": _BlockType(63 * 16, N, Levels(0, 15), _q4_k),
    "Q3_K": _BlockType(32 * 4, N, Levels(-4, 3), _q3_k),
    "Q2_K": _BlockType(15 * 4, N, Levels(0, 3), _q2_k),
    "IQ4_NL": _BlockType(127, N, _IQ4),
    "IQ4_XS": _BlockType(32 * 127, N, _IQ4, _iq4_xs),
    "MXFP4": _BlockType(0, N, _FP4, _mxfp4, 2),
    "NVFP4": _BlockType(0, N, _FP4, _nvfp4),
    "TQ2_0": _BlockType(1, N, Levels(-1, 1), _last_half, 0),
    "TQ1_0": _BlockType(1, N, Levels(-1, 1), _last_half, 0),
    "IQ3_S": _BlockType(31 * 15, N),
    "IQ3_XXS": _BlockType(8 * 62, N),
    "IQ2_S": _BlockType(4 * 43, N),
    "IQ2_XS": _BlockType(4 * 43, N),
    "IQ2_XXS": _BlockType(4 * 43, N),
    "IQ1_M": _BlockType(17, N),
    "IQ1_S": _BlockType(17, N),
}


@cache
def _decoder(name: str) -> Any:
    decoder = getattr(quants, name)
    decoder.init_grid()
    return decoder


class GgmlBlocks(Encoding):
    def __init__(self, name: str, blocks: Storage, shape: Shape, weighted: bool) -> None:
        """`weighted` says that the encoder had an importance matrix."""
        self._decoder = _decoder(name)
        self.alignment = self._decoder.block_size
        super().__init__(name, shape, (1, self.alignment), [blocks])
        kind = BLOCK_TYPES[name]
        self._scales = kind.scales
        self.floor = kind.reach * _HALF_SMALLEST_FLOAT16
        self.noise = kind.noise
        if weighted and kind.weighted:
            self.noise = kind.weighted
        elif kind.levels:
            self.rounding = Rounding(kind.levels, kind.overshoot, _SLACK)

    def decode(self, rows: slice, columns: slice, workspace: Workspace, with_grid: bool) -> Patch:
        size, nbytes = self._decoder.block_size, self._decoder.type_size
        stored = Layout.dense((self.rows, self.columns // size, nbytes))
        box = rows, slice(columns.start // size, columns.stop // size), slice(0, nbytes)
        blocks = self.parts[0].read(stored.window(box), UINT8, workspace).reshape(-1, nbytes)
        values = workspace.take((len(blocks), size), np.float32)
        for start in range(0, len(blocks), step := _DECODED_AT_ONCE // size):
            some = slice(start, start + step)
            values[some] = self._decoder.dequantize_blocks(blocks[some])
        grid = None
        if with_grid and self.rounding:
            scale, offset = self._scales(blocks)
            shape = scale.size, values.size // scale.size
            offset = None if offset is None else offset.reshape(-1, 1)
            grid = Grid(shape, scale.reshape(-1, 1), offset)
        return Patch(rows, columns, values.reshape(rows.stop - rows.start, -1), grid)
