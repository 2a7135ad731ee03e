"""The block types of GGUF, and what llama.cpp's encoder promises for each."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gguf import quants

from tensorctl_engine.core.dtypes import UINT8
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.storage import Storage
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings import ggml_layouts as layouts
from tensorctl_engine.formats.encodings.encoding import (
    HALF_SMALLEST_FLOAT16,
    Encoding,
    FloatLevels,
    Grid,
    Levels,
    Noise,
    Patch,
    Rounding,
    TableLevels,
)

# gguf-py makes several temporary arrays, which at this size stay in cache.
_DECODED_AT_ONCE = 1 << 16
# A scale is stored as float16, and so may the model have been on its way to llama-quantize.
_SLACK = 2.0**-10


class _BlockType(NamedTuple):
    # The largest value in units of the block's float16 scale, which says what its underflow costs.
    reach: float
    noise: Noise
    weighted: Noise | None = None  # with an importance matrix, where that makes a difference
    levels: Levels | None = None  # None where several values at a time come from a codebook
    unpack: Callable[[Array], layouts.Unpacked] | None = None
    overshoot: float | None = None


_IQ4 = TableLevels(quants.IQ4_NL.kvalues)
_FP4 = FloatLevels(6, 1, 2)
# The limits lie about a third above the worst that ggml's own encoders gave on the matrices of
# four real models and on heavy-tailed noise. An importance matrix lets them give up on a block.
# fmt: off
BLOCK_TYPES = {
    "Q8_0": _BlockType(127, Noise(0.016, 0.02, 0.026), None, Levels(-127, 127),
                       layouts.q8_0, overshoot=0),
    "Q5_0": _BlockType(16, Noise(0.09, 0.14, 0.18), Noise(0.09, 0.2, 0.85, (0.985, 1.01), -1),
                       Levels(-16, 15), layouts.q5_0, overshoot=1),
    "Q5_1": _BlockType(32, Noise(0.08, 0.12, 0.19), Noise(0.08, 0.15, 0.85, (0.988, 1.009), -1),
                       Levels(0, 31), layouts.q5_1, overshoot=0),
    "Q4_0": _BlockType(8, Noise(0.17, 0.24, 0.36), Noise(0.17, 0.3, 0.85, (0.981, 1.017), -1),
                       Levels(-8, 7), layouts.q4_0, overshoot=1),
    "Q4_1": _BlockType(16, Noise(0.16, 0.23, 0.38), Noise(0.16, 0.25, 0.85, (0.985, 1.014), -1),
                       Levels(0, 15), layouts.q4_1, overshoot=0),
    "Q6_K": _BlockType(128 * 32, Noise(0.036, 0.05, 0.08), Noise(0.05, 0.15, 0.8),
                       Levels(-32, 31), layouts.q6_k),
    "Q5_K": _BlockType(63 * 32, Noise(0.065, 0.09, 0.14), Noise(0.08, 0.16, 0.8),
                       Levels(0, 31), layouts.q5_k),
    "Q4_K": _BlockType(63 * 16, Noise(0.125, 0.17, 0.24), Noise(0.14, 0.25, 0.8),
                       Levels(0, 15), layouts.q4_k),
    "Q3_K": _BlockType(32 * 4, Noise(0.25, 0.33, 0.45), Noise(0.27, 0.4, 0.85),
                       Levels(-4, 3), layouts.q3_k),
    "Q2_K": _BlockType(15 * 4, Noise(0.5, 0.7, 0.97), None, Levels(0, 3), layouts.q2_k),
    "IQ4_NL": _BlockType(127, Noise(0.14, 0.19, 0.3), Noise(0.15, 0.28, 0.99),
                         _IQ4, layouts.iq4_nl),
    "IQ4_XS": _BlockType(32 * 127, Noise(0.14, 0.19, 0.26), Noise(0.15, 0.28, 0.85),
                         _IQ4, layouts.iq4_xs),
    "MXFP4": _BlockType(0, Noise(0.19, 0.3, 0.4), None, _FP4, layouts.mxfp4, overshoot=2),
    # Its scale is a float8, which underflows 2^15 times sooner.
    "NVFP4": _BlockType(6 << 15, Noise(0.18, 0.25, 0.4), None, _FP4, layouts.nvfp4, overshoot=0.4),
    "TQ2_0": _BlockType(1, Noise(0.95, 0.98, 0.995), None, Levels(-1, 1), layouts.ternary, 0),
    "TQ1_0": _BlockType(1, Noise(0.95, 0.98, 0.995), None, Levels(-1, 1), layouts.ternary, 0),
    "IQ3_S": _BlockType(31 * 15, Noise(0.46, 0.62, 0.7, (1.013, 1.038), lean=0.16),
                        Noise(0.46, 0.62, 0.9, (0.94, 1.035), lean=0.16)),
    "IQ3_XXS": _BlockType(8 * 62, Noise(0.54, 0.72, 0.8, (0.975, 1.009), lean=0.4),
                          Noise(0.54, 0.72, 1.2, (0.89, 1.005), lean=0.4)),
    "IQ2_S": _BlockType(4 * 43, Noise(0.85, 0.95, 1.5, (0.99, 1.04), lean=0.18),
                        Noise(0.85, 0.95, 1.5, (0.82, 1.04), lean=0.18)),
    "IQ2_XS": _BlockType(4 * 43, Noise(0.6, 0.95, 1.5, (0.81, 1.02), lean=0.18)),
    "IQ2_XXS": _BlockType(4 * 43, Noise(0.75, 1.5, 2.2, (0.75, 1.0), lean=0.18)),
    "IQ1_M": _BlockType(17, Noise(0.75, 0.9, 2, (0.72, 1.14))),
    "IQ1_S": _BlockType(17, Noise(0.8, 1.1, 2, (0.7, 1.02))),
}
# fmt: on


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
        self._unpack = kind.unpack
        self.floor = kind.reach * HALF_SMALLEST_FLOAT16
        self.noise = kind.weighted if weighted and kind.weighted else kind.noise
        if kind.levels and not self.noise.slope:
            self.rounding = Rounding(
                kind.levels, kind.overshoot, _SLACK, binary_scales=name == "MXFP4"
            )

    def decode(self, rows: slice, columns: slice, workspace: Workspace) -> Patch:
        size, nbytes = self._decoder.block_size, self._decoder.type_size
        stored = Layout.dense((self.rows, self.columns // size, nbytes))
        box = rows, slice(columns.start // size, columns.stop // size), slice(0, nbytes)
        blocks = self.parts[0].read(stored.window(box), UINT8, workspace).reshape(-1, nbytes)
        values = workspace.take((rows.stop - rows.start, columns.stop - columns.start), np.float32)
        levels, grid = None, None
        if self._unpack:
            levels, scales, offsets = self._unpack(blocks)
            shape = scales.size, values.size // scales.size
            offset = None if offsets is None else offsets.reshape(-1, 1)
            grid = Grid(shape, scales.reshape(-1, 1), offset)
        if grid and levels is not None:
            np.copyto(values.reshape(levels.shape), levels)
            sub_blocks = values.reshape(grid.shape)
            sub_blocks *= grid.scale
            if grid.offset is not None:
                sub_blocks += grid.offset
        else:
            for start in range(0, len(blocks), step := _DECODED_AT_ONCE // size):
                some = slice(start, start + step)
                values.reshape(-1, size)[some] = self._decoder.dequantize_blocks(blocks[some])
        return Patch(rows, columns, values, grid)
