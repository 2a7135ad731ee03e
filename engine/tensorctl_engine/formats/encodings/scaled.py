"""The arithmetic of every scheme but GGUF's: `(code - zero) * scale + offset`, group by group."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import FRESH, Array, Workspace
from tensorctl_engine.formats.encodings.encoding import Encoder, Encoding, Grid, Group, Patch
from tensorctl_engine.formats.encodings.fields import Field
from tensorctl_engine.formats.encodings.levels import Levels

E4M3 = DTYPES["float8_e4m3fn"]
E8M0 = DTYPES["float8_e8m0fnu"]
# A patch holds whole groups that are at most this wide.
_WIDEST_ALIGNED = 1024


class Parts(NamedTuple):
    """All but the codes have one number for each group."""

    codes: Field
    scales: Field
    zeros: Field | None = None  # taken from the codes
    offsets: Field | None = None  # added to the values
    # Each column's group, where the columns of one need not adjoin.
    column_groups: Tensor | None = None
    divisor: float | None = None  # of every scale

    @property
    def tensors(self) -> list[Tensor]:
        fields = filter(None, (self.codes, self.scales, self.zeros, self.offsets))
        return [*(field.tensor for field in fields), *filter(None, [self.column_groups])]


class Scaled(Encoding):
    levels: Levels

    def __init__(
        self, name: str, shape: Shape, group: Group, parts: Parts, levels: Levels, encoder: Encoder
    ) -> None:
        super().__init__(name, shape, group, [tensor.storage for tensor in parts.tensors])
        self.stored_bytes = sum(each.size * each.dtype.stored_bits // 8 for each in parts.tensors)
        self.levels = levels
        self.encoder = encoder
        self.scale_dtype = parts.scales.tensor.dtype
        self.alignment = group[1] if group[1] <= _WIDEST_ALIGNED else 1
        self._parts = parts

    @property
    def overall_scale(self) -> float | None:
        divisor = self._parts.divisor
        return 1 / divisor if divisor and self.scale_dtype == E4M3 else None

    def decode(self, rows: slice, columns: slice, workspace: Workspace) -> Patch:
        groups = _Groups(self.group, rows, columns, self._parts.column_groups)
        scales, errors = self._scales(groups.rows, groups.columns)
        scale = groups.spread(scales, workspace)
        zero, offset = (
            field and groups.spread(field.read(groups.rows, groups.columns, FRESH), workspace)
            for field in (self._parts.zeros, self._parts.offsets)
        )
        values = np.ascontiguousarray(self._parts.codes.read(rows, columns, workspace))
        grouped = values.reshape(groups.grid_shape)
        self._to_steps(grouped, scale, zero)
        grouped *= scale
        if offset is not None:
            grouped += offset
        elif zero is not None:
            offset = -zero * scale
        if errors is None:
            return Patch(rows, columns, values, Grid(grouped.shape, scale, offset), np.abs(scales))
        grid = Grid(grouped.shape, scale, offset, groups.spread(errors, workspace))
        return Patch(rows, columns, values, grid, np.abs(scales) - errors)

    def _scales(self, rows: slice, columns: slice) -> tuple[Array, Array | None]:
        """Those of some groups, and how far each may be off if the scales are quantised too."""
        scales = self._parts.scales.read(rows, columns, FRESH)
        if self._parts.divisor is not None:
            scales /= self._parts.divisor
        return scales, None

    def _to_steps(self, codes: Array, scale: Array, zero: Array | None) -> None:
        """Turn what is stored, in place, into the number of steps of `scale`."""
        if zero is not None and zero.any():
            codes -= zero


class RoundedOnLoad(Scaled):
    """Stored as floats, which the runtime rounds to integer codes before it uses them."""

    def _to_steps(self, codes: Array, scale: Array, zero: Array | None) -> None:
        np.rint(np.divide(codes, scale, out=codes), out=codes)
        shift = 0 if zero is None else zero
        codes.clip(self.levels.low - shift, self.levels.high - shift, out=codes)


class _Groups:
    """The groups that a patch touches: `rows` and `columns` of the matrix of scales."""

    def __init__(self, group: Group, rows: slice, columns: slice, of_column: Tensor | None) -> None:
        height, width = group
        down = np.arange(rows.start, rows.stop) // height
        across = np.arange(columns.start, columns.stop) // width
        if of_column is not None:
            across = of_column.read((columns,))
        self.rows = slice(int(down[0]), int(down[-1]) + 1)
        self.columns = slice(int(across.min()), int(across.max()) + 1)
        self._down, self._across = down - self.rows.start, across - self.columns.start
        whole = of_column is None and columns.start % width == across.size % width == 0
        # With a row for each group's run of columns, a scale need not be repeated for each value.
        self._in_runs = whole and 1 < width < across.size
        self.grid_shape = down.size, across.size
        if self._in_runs:
            self.grid_shape = down.size * across.size // width, width

    def spread(self, numbers: Array, workspace: Workspace) -> Array:
        """From one number for each group to an array that broadcasts to `grid_shape`."""
        if len(numbers) < self._down.size and (len(numbers) > 1 or self._in_runs):
            numbers = numbers.take(self._down, axis=0)
        if self._in_runs:
            return numbers.reshape(-1, 1)
        if numbers.shape[1] == 1:
            return numbers
        spread = workspace.take((len(numbers), self._across.size), np.float32)
        return numbers.take(self._across, axis=1, out=spread, mode="clip")
