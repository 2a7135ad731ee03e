"""What every encoding reports: its values, its levels and scales, and what chose them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from math import prod
from typing import NamedTuple

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.storage import Storage
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings.levels import Levels

Group = tuple[int, int]  # the rows and the columns that share a scale


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """With every axis but the last joined into one."""
    return prod(shape[:-1]), prod(shape[-1:])


class Encoder(Enum):
    """What chose the scales and the codes, as far as the file tells."""

    RANGE = auto()  # each scale spans the values under it
    RANGE_OR_HALF = auto()  # perhaps with only half of the levels, as ONNX Runtime may use
    SEARCH = auto()  # smaller scales were tried too, for the least error
    GIVEN_SCALE = auto()  # the scale follows from others, as that of a bias does
    CALIBRATED = auto()  # the codes were chosen to suit some inputs, as by GPTQ
    BITSANDBYTES = auto()
    MLX = auto()
    TORCHAO = auto()
    GGML = auto()
    GGML_IMPORTANCE = auto()  # with an importance matrix


class Grid(NamedTuple):
    """Each value is `level * scale + offset`. These broadcast to the values, once in `shape`."""

    shape: tuple[int, int]
    scale: Array
    offset: Array | None = None
    # How far each scale may be from the encoder's own, where the scales are quantised too.
    scale_error: Array | None = None


class Patch(NamedTuple):
    """A decoded rectangle of an encoding's matrix."""

    rows: slice
    columns: slice
    values: Array  # float32, in C order
    grid: Grid | None = None
    # The least that the encoder's scale can have been, for each group that the patch touches.
    group_scales: Array | None = None


class Encoding(ABC):
    """A tensor that is stored as codes and scales, seen as a matrix of its rows."""

    encoder: Encoder
    levels: Levels | None  # None where several values at a time come from a codebook
    scale_dtype: DType
    # A patch's columns start at a multiple of this.
    alignment = 1

    def __init__(self, name: str, shape: Shape, group: Group, parts: Sequence[Storage]) -> None:
        self.name = name
        self.shape = shape
        self.rows, self.columns = matrix_shape(shape)
        self.group = group
        self.parts = parts
        self.stored_bytes = sum(part.nbytes for part in parts)

    @property
    def has_wide_groups(self) -> bool:
        """Whether a patch may hold only a part of a group."""
        return self.group != (1, self.alignment)

    @property
    def overall_scale(self) -> float | None:
        """The largest factor that multiplies many of the stored scales at once, as in NVFP4."""
        return None

    @abstractmethod
    def decode(self, rows: slice, columns: slice, workspace: Workspace) -> Patch:
        """Those values, in memory of the workspace. It has a grid where there are `levels`."""
