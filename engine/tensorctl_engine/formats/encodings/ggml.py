"""The block types of GGUF."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from gguf import quants

from tensorctl_engine.core.dtypes import FLOAT16, FLOAT32, UINT8, DType
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.storage import Storage
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings import ggml_layouts as layouts
from tensorctl_engine.formats.encodings.encoding import Encoder, Encoding, Grid, Patch
from tensorctl_engine.formats.encodings.levels import FP4_LEVELS, Levels, TableLevels
from tensorctl_engine.formats.encodings.scaled import E4M3, E8M0
from tensorctl_engine.formats.encodings.storage import decoded_tensor
from tensorctl_engine.io.validation import damaged

# gguf-py makes several temporary arrays, which at this size stay in cache.
_DECODED_AT_ONCE = 1 << 16


class _BlockType(NamedTuple):
    levels: Levels | None = None  # None where several values at a time come from a codebook
    unpack: Callable[[Array], layouts.Unpacked] | None = None
    scale_dtype: DType = FLOAT16


_IQ4_LEVELS = TableLevels(quants.IQ4_NL.kvalues)
_CODEBOOK_TYPES = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
BLOCK_TYPES = {
    "Q8_0": _BlockType(Levels(-127, 127), layouts.q8_0),
    "Q5_0": _BlockType(Levels(-16, 15), layouts.q5_0),
    "Q5_1": _BlockType(Levels(0, 31), layouts.q5_1),
    "Q4_0": _BlockType(Levels(-8, 7), layouts.q4_0),
    "Q4_1": _BlockType(Levels(0, 15), layouts.q4_1),
    "Q6_K": _BlockType(Levels(-32, 31), layouts.q6_k),
    "Q5_K": _BlockType(Levels(0, 31), layouts.q5_k),
    "Q4_K": _BlockType(Levels(0, 15), layouts.q4_k),
    "Q3_K": _BlockType(Levels(-4, 3), layouts.q3_k),
    "Q2_K": _BlockType(Levels(0, 3), layouts.q2_k),
    "IQ4_NL": _BlockType(_IQ4_LEVELS, layouts.iq4_nl),
    "IQ4_XS": _BlockType(_IQ4_LEVELS, layouts.iq4_xs),
    "MXFP4": _BlockType(FP4_LEVELS, layouts.mxfp4, E8M0),
    "NVFP4": _BlockType(FP4_LEVELS, layouts.nvfp4, E4M3),
    "TQ2_0": _BlockType(Levels(-1, 1), layouts.ternary),
    "TQ1_0": _BlockType(Levels(-1, 1), layouts.ternary),
    **dict.fromkeys(_CODEBOOK_TYPES, _BlockType()),
}


@cache
def _decoder(name: str) -> Any:
    decoder = getattr(quants, name)
    decoder.init_grid()
    return decoder


class GgmlBlocks(Encoding):
    def __init__(self, name: str, blocks: Storage, shape: Shape, weighted: bool) -> None:
        """`name` is the type's, and `weighted` says that the encoder had an importance matrix."""
        self._decoder = _decoder(name)
        self.alignment = self._decoder.block_size
        super().__init__(name, shape, (1, self.alignment), [blocks])
        self.levels, self._unpack, self.scale_dtype = BLOCK_TYPES[name]
        self.encoder = Encoder.GGML_IMPORTANCE if weighted else Encoder.GGML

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


class _ScaledNvfp4(GgmlBlocks):
    def __init__(self, blocks: Storage, shape: Shape, factors: Tensor) -> None:
        """`factors` has one number for the whole, or one for each matrix of a stack."""
        super().__init__("NVFP4", blocks, shape, weighted=False)
        self.parts = [blocks, factors.storage]
        self.stored_bytes += factors.nbytes
        self._stored_factors = factors

    @cached_property
    def _factors(self) -> Array:
        return self._stored_factors.numpy().ravel()

    @property
    def overall_scale(self) -> float:
        return float(np.abs(self._factors).max())

    def decode(self, rows: slice, columns: slice, workspace: Workspace) -> Patch:
        patch = super().decode(rows, columns, workspace)
        assert patch.grid is not None
        matrices = np.arange(rows.start, rows.stop) // (self.rows // self._factors.size)
        factors = self._factors[matrices, np.newaxis]
        np.multiply(patch.values, factors, out=patch.values)
        scale = patch.grid.scale.reshape(len(factors), -1) * factors
        return patch._replace(grid=patch.grid._replace(scale=scale.reshape(-1, 1)))


def with_scale_tensors(tensors: Sequence[SavedTensor]) -> list[SavedTensor]:
    """A GGUF's tensors, with each `X.scale` joined to the NVFP4 `X.weight` that it multiplies."""
    by_name = {saved.name: saved for saved in tensors}
    joined, taken = {}, set()
    for saved in tensors:
        is_nvfp4 = saved.encoding and saved.encoding.name == "NVFP4" and saved.tensor.size
        scale_name = f"{(saved.name or '').removesuffix('.weight')}.scale"
        if saved.encoding and is_nvfp4 and scale_name in by_name:
            shape, factors = saved.tensor.shape, by_name[scale_name].tensor
            if factors.dtype != FLOAT32 or factors.size not in (1, prod(shape[:-2])):
                cause = f"'{scale_name}' is not one float32 for each matrix of '{saved.name}'"
                raise damaged(saved.file, cause)
            encoding = _ScaledNvfp4(saved.encoding.parts[0], shape, factors)
            joined[saved.name] = saved._replace(content=decoded_tensor(encoding), encoding=encoding)
            taken.add(scale_name)
    return [joined.get(saved.name, saved) for saved in tensors if saved.name not in taken]
