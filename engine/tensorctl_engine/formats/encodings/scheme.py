"""What a scheme is given: the tensors of a checkpoint by name, and its quantization_config."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import MetadataValue, SavedTensor
from tensorctl_engine.formats.encodings.config import cannot_dequantize, config_misfit
from tensorctl_engine.formats.encodings.encoding import Group, matrix_shape
from tensorctl_engine.formats.encodings.scaled import E4M3, E8M0
from tensorctl_engine.formats.encodings.targets import Targets


class Joined(NamedTuple):
    """A weight that was stored as several tensors."""

    name: str
    tensor: Tensor
    parts: Sequence[str]  # their names
    note: str | None = None  # something that had to be assumed


class Scheme(ABC):
    """One way to store a weight as several tensors. An instance joins one weight."""

    methods: Sequence[str]  # as config.json's quant_method spells it

    def __init__(
        self,
        codes: str,
        tensors: Mapping[str, SavedTensor],
        targets: Targets,
        metadata: Mapping[str, MetadataValue],
    ) -> None:
        """`codes` is the name that `weight_name` claimed. The rest is of the whole checkpoint."""
        self.metadata = metadata
        self.codes_name = codes
        self.file = tensors[codes].file
        self.targets = targets
        self.config = targets.config
        self.taken: list[str] = []
        self.note: str | None = None
        self._tensors = tensors

    @classmethod
    @abstractmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        """The name of the joined weight, if the tensor `name` holds this scheme's codes."""

    @abstractmethod
    def join(self, weight: str) -> Tensor:
        """The decoded weight. Whatever is not understood is refused."""

    def has(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *dtypes: str, shape: Shape | None = None) -> Tensor:
        """A part of the weight, whose dtype's name must start with one of `dtypes`."""
        if name not in self._tensors:
            raise self.refusal(f"'{name}' is missing")
        tensor = self._tensors[name].tensor
        if not tensor.dtype.name.startswith(dtypes):
            raise self.refusal(f"'{name}' is {tensor.dtype}, which is of no scheme that is known")
        if shape not in (None, tensor.shape):
            raise self.refusal(f"'{name}' is {list(tensor.shape)}, not {list(shape or ())}")
        if not tensor.size:
            raise self.refusal(f"'{name}' is empty")
        self.taken.append(name)
        return tensor

    def require_input_scale(self, weight: str, names: Sequence[str] = ()) -> None:
        """The weight's layer must have one of `names`, as it must where all scales are static."""
        if self.config.get("activation_scheme") == "static":
            names = "input_scale", "activation_scale"
        stem = weight.removesuffix("weight")
        if names and stem != weight and not any(self.has(stem + name) for name in names):
            raise self.misfit(f"its inputs have static scales, but there is no '{stem}{names[0]}'")

    def take_scales(self, name: str) -> Tensor:
        """Bytes are the exponents of powers of two, as files hold E8M0 that have no name for it."""
        scales = self.take(name, "float", "bfloat", "uint8")
        return scales if scales.dtype.inexact else scales.view(scales.layout, E8M0)

    def oriented(self, scales: Tensor, shape: Shape) -> Tensor:
        """A vector of scales for a matrix has one for each row, or one for each column."""
        if len(scales.shape) != 1 or len(shape) != 2 or scales.size == 1:
            return scales
        if scales.size not in shape or (shape[0] == shape[1] and not self.config):
            raise self.refusal(
                f"scales of {list(scales.shape)} for {list(shape)} leave the grouping in doubt"
            )
        return self.reshaped(scales, (scales.size, 1)) if scales.size == shape[0] else scales

    def take_column_groups(self, name: str, columns: int, groups: int) -> Tensor:
        indices = self.take(name, "int32", "int64", shape=(columns,))
        values = indices.numpy()
        if values.min() < 0 or values.max() >= groups:
            raise self.refusal(f"'{name}' names a group that is not one of its {groups}")
        return indices

    def sized(self, tensor: Tensor, size: int, name: str) -> Tensor:
        if tensor.size != size:
            raise self.refusal(f"'{name}' has {tensor.size:,} elements, not {size:,}")
        return tensor

    def matrix(self, tensor: Tensor) -> Tensor:
        if len(tensor.shape) == 2:
            return tensor
        return self.reshaped(tensor, matrix_shape(tensor.shape))

    def reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        if not tensor.contiguous:
            raise self.refusal("one of its parts is a view with strides of its own")
        return tensor.view(Layout.dense(shape)._replace(offset=tensor.offset))

    def group(self, shape: Shape, scales: Shape, stated: Sequence[Group] = ()) -> Group:
        """The one group that gives these scales: among those `stated`, or else by the shapes."""
        rows, columns = prod(shape[-2:-1]), prod(shape[-1:])
        if prod(scales) == 1 and not stated:
            return matrix_shape(shape)
        down, across = (1, 1, *scales)[-2:]
        if not stated:
            # Only squares of a power of two are ever ragged at their ends.
            squares = [(1 << n, 1 << n) for n in range(1, 10) if 1 < down < rows or down == 1]
            squares = [side for side in squares if _counts(shape, side) == (down, across)]
            stated = squares or [(rows // down, columns // across)] * (
                rows % down == columns % across == 0
            )
        fitting = {
            (min(height, rows), min(width, columns))
            for height, width in stated
            if _counts(shape, (height, width)) == (down, across)
        }
        if len(fitting) == 1 and prod(scales) == 1:
            return matrix_shape(shape)
        if len(fitting) != 1 or scales[:-2] != shape[:-2]:
            source = "the groups that config.json states" if self.config else "any one grouping"
            raise self.refusal(f"scales of {list(scales)} for {list(shape)} do not fit {source}")
        (group,) = fitting
        if prod(shape[:-2]) > 1 and rows % group[0]:
            raise self.refusal("it is a stack of matrices whose last blocks are ragged")
        return group

    def count(self, value: object, what: str) -> int:
        if type(value) is not int or value < 1:
            raise self.refusal(f"its {what} is stated as {value!r}")
        return value

    def block(self, value: object, what: str) -> Group:
        if not isinstance(value, list) or len(value) != 2:
            raise self.refusal(f"its {what} is stated as {value!r}")
        return self.count(value[0], what), self.count(value[1], what)

    def misfit(self, cause: str) -> FileError:
        return config_misfit(self.file, cause)

    def refusal(self, cause: str) -> FileError:
        return cannot_dequantize(self._tensors[self.codes_name].reference, cause)


def _counts(shape: Shape, group: Group) -> Group:
    return -(-prod(shape[-2:-1]) // group[0]), -(-prod(shape[-1:]) // group[1])


def is_bytes(saved: SavedTensor) -> bool:
    return isinstance(saved.content, Tensor) and saved.content.dtype.itemsize == 1


def dtype_name(saved: SavedTensor) -> str:
    return saved.content.dtype.name if isinstance(saved.content, Tensor) else ""


def layer_of(weight: str) -> str:
    """The name that a config has for the layer of this weight, without the folder that it is in."""
    return weight.rpartition("/")[2].removesuffix(".weight")


def encoding_name(codes: str, scales: DType, group: Group, shape: Shape) -> str:
    """Such as `int4 group 64`, `fp8 block 128x128` or `MXFP4`."""
    rows, columns = matrix_shape(shape)
    if scales == E8M0 and group == (1, 32) and codes.startswith("fp"):
        return f"MX{codes.upper()}"
    if scales == E4M3 and group == (1, 16) and codes == "fp4":
        return "NVFP4"
    if whole := {(1, columns): "row", (rows, 1): "column", (rows, columns): "tensor"}.get(group):
        return f"{codes} per {whole}"
    return f"{codes} group {group[1]}" if group[0] == 1 else f"{codes} block {group[0]}x{group[1]}"
