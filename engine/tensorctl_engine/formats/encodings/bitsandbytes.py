"""bitsandbytes: NF4 and FP4, whose scales may be quantised too, and int8."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.core.dtypes import FLOAT32, UINT8
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.encoding import Encoder
from tensorctl_engine.formats.encodings.fields import Field
from tensorctl_engine.formats.encodings.levels import Levels, TableLevels
from tensorctl_engine.formats.encodings.scaled import Parts, Scaled
from tensorctl_engine.formats.encodings.scheme import Scheme
from tensorctl_engine.formats.encodings.storage import decoded_tensor
from tensorctl_engine.io.validation import parse_json, stated_shape

_TABLES = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}
_LEVELS = {kind: TableLevels(table) for kind, table in _TABLES.items()}
_HIGH_HALF_FIRST = (1, 0)
_LONGEST_STATE = 1 << 16


class Bitsandbytes4(Scheme):
    """`X` as a column of bytes, with `X.absmax`, and a state that is JSON in a tensor."""

    methods = ("bitsandbytes",)

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        return name if any(_state_name(name, kind) in tensors for kind in _TABLES) else None

    def join(self, weight: str) -> Tensor:
        kind = next(kind for kind in _TABLES if self.has(_state_name(weight, kind)))
        is_other = self.config.get("load_in_8bit") or self.config.get("load_in_4bit") is False
        if is_other or self.config.get("bnb_4bit_quant_type", kind) != kind:
            raise self.misfit(f"it does not state the {kind} of '{weight}'")
        state = self._state(_state_name(weight, kind))
        table = self.take(f"{weight}.quant_map", "float32", shape=(16,)).numpy()
        if state.get("quant_type") != kind or not np.allclose(table, _TABLES[kind], 1e-6, 0):
            raise self.refusal(f"its state and its quant_map are not those of {kind}")
        shape = stated_shape(state.get("shape"), self.file, f"'{weight}'")
        size, count = self.count(state.get("blocksize"), "blocksize"), prod(shape)
        # Blocks run through the whole weight, so they may cross the ends of its rows.
        in_rows = bool(count and shape) and shape[-1] % size == shape[-1] % 2 == 0
        rows, columns = (count // shape[-1], shape[-1]) if in_rows else (1, count)
        stored = self.take(weight, "uint8", "int8", "float", "bfloat")  # any of them holds bytes
        codes = self._matrix_of(weight, stored.split_into(UINT8), (rows, -(-columns // 2)))
        is_nested = self.has(f"{weight}.nested_absmax")
        absmax = self.take(f"{weight}.absmax", "uint8" if is_nested else "float32")
        absmax = self._matrix_of(f"{weight}.absmax", absmax, (rows, -(-columns // size)))
        parts = Parts(Field(codes, _TABLES[kind], _HIGH_HALF_FIRST), Field(absmax))
        nested = self._nested(weight, state, absmax.size) if is_nested else None
        return decoded_tensor(_FourBits(kind, (rows, columns), size, parts, nested), shape)

    def _matrix_of(self, name: str, part: Tensor, shape: Shape) -> Tensor:
        return self.reshaped(self.sized(part, prod(shape), name), shape)

    def _state(self, name: str) -> dict[str, Any]:
        text = self.take(name, "uint8")
        if text.size <= _LONGEST_STATE:
            state = parse_json(text.numpy().tobytes(), self.file, f"'{name}'")
            if isinstance(state, dict):
                return state
        raise self.refusal(f"'{name}' is not a state")

    def _nested(self, weight: str, state: dict[str, Any], count: int) -> _Nested:
        size = self.count(state.get("nested_blocksize"), "nested_blocksize")
        if type(offset := state.get("nested_offset")) is not float:
            raise self.refusal(f"its nested_offset is {offset!r}")
        return _Nested(
            table=self.take(f"{weight}.nested_quant_map", "float32", shape=(256,)),
            absmax=self.take(f"{weight}.nested_absmax", "float32", shape=(-(-count // size),)),
            block_size=min(size, count),
            offset=offset,
        )


class Bitsandbytes8(Scheme):
    """`X.weight` as int8, with the largest magnitude of each row in `X.SCB`."""

    methods = ("bitsandbytes",)

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        found = name.endswith("weight") and f"{name.removesuffix('weight')}SCB" in tensors
        return name if found else None

    def join(self, weight: str) -> Tensor:
        if self.config.get("load_in_4bit") or self.config.get("load_in_8bit") is False:
            raise self.misfit(f"it does not state the int8 of '{weight}'")
        codes = self.matrix(self.take(weight, "int8"))
        rows, columns = codes.shape
        peaks = self.take(f"{weight.removesuffix('weight')}SCB", "float32", shape=(rows,))
        if self.has(order := f"{weight}_format") and self.take(order, "uint8").numpy().any():
            raise self.refusal("its codes are in the tiles of one kind of GPU")
        parts = Parts(Field(codes), Field(self.reshaped(peaks, (rows, 1))), divisor=127)
        levels, encoder = Levels(-127, 127), Encoder.BITSANDBYTES
        return decoded_tensor(
            Scaled("int8 per row", codes.shape, (1, columns), parts, levels, encoder)
        )


def _state_name(weight: str, kind: str) -> str:
    return f"{weight}.quant_state.bitsandbytes__{kind}"


class _Nested(NamedTuple):
    """Each scale is `table[code] * absmax + offset`, with an absmax for each block of scales."""

    table: Tensor
    absmax: Tensor
    block_size: int
    offset: float


class _FourBits(Scaled):
    def __init__(
        self, kind: str, shape: Shape, size: int, parts: Parts, nested: _Nested | None
    ) -> None:
        name, group = f"{kind.upper()} group {size}", (1, min(size, shape[1]))
        super().__init__(name, shape, group, parts, _LEVELS[kind], Encoder.BITSANDBYTES)
        self.scale_dtype = FLOAT32
        self.stored_bytes += nested.absmax.nbytes if nested else 0
        self._nested = nested

    @cached_property
    def _nested_table(self) -> tuple[Array, Array]:
        """Each level of a scale, and half of the wider gap beside it."""
        assert self._nested is not None
        table = self._nested.table.numpy()
        gaps = np.abs(np.diff(table, prepend=-1, append=1))
        # The table stops half a gap short of -1, which is therefore rounded all that way.
        gaps[0] *= 2
        return table, (np.maximum(gaps[:-1], gaps[1:]) / 2).astype(np.float32)

    def _scales(self, rows: slice, columns: slice) -> tuple[Array, Array | None]:
        if self._nested is None:
            return super()._scales(rows, columns)
        stored = self._parts.scales.tensor
        codes = stored.read((rows, columns))
        starts = np.arange(rows.start, rows.stop)[:, np.newaxis] * stored.shape[1]
        blocks = (starts + np.arange(columns.start, columns.stop)) // self._nested.block_size
        first, last = int(blocks[0, 0]), int(blocks[-1, -1])
        absmax = self._nested.absmax.read((slice(first, last + 1),)).take(blocks - first)
        table, half_gaps = self._nested_table
        scales = table.take(codes) * absmax + self._nested.offset
        return scales, half_gaps.take(codes) * np.abs(absmax)
