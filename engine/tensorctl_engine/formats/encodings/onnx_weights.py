"""An ONNX model's quantised weights, decoded as its graph decodes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.encodings.config import cannot_dequantize
from tensorctl_engine.formats.encodings.encoding import Encoder, Group, matrix_shape
from tensorctl_engine.formats.encodings.fields import Field, counting
from tensorctl_engine.formats.encodings.levels import Levels, float_levels, integer_levels
from tensorctl_engine.formats.encodings.onnx_graph import (
    BIASES,
    Flow,
    Operand,
    flows,
    input_of,
    operands_of,
    right_factors,
    weight_stem,
)
from tensorctl_engine.formats.encodings.scaled import Parts, RoundedOnLoad, Scaled
from tensorctl_engine.formats.encodings.scheme import Joined, dtype_name, encoding_name
from tensorctl_engine.formats.encodings.storage import decoded_tensor

if TYPE_CHECKING:
    from tensorctl_engine.formats.settings.graph import Node

_NARROW = ("int8", "uint8", "float8", "float6", "float4")
_FLOAT_TYPE_CODES = (1, 10, 11, 16)


class _Use(NamedTuple):
    """A constant that a node reads as a quantised value."""

    flow: Flow
    node: Node
    operand: Operand
    codes: SavedTensor
    passed: list[Node]  # those between the constant and the node
    is_bias: bool = False  # then `operand` is the weight that it goes with


def has_quantized_weights(checkpoint: Checkpoint) -> bool:
    """Whether its graphs read any of its tensors, as they now are, as quantised values."""
    return any(_listed_uses(checkpoint)) or any(_unknown_uses(checkpoint))


def joined_weights(checkpoint: Checkpoint) -> dict[str, Joined]:
    """Each weight that a graph of the checkpoint dequantises, by the name of its codes."""
    joined: dict[str, Joined] = {}
    first_readers: dict[str, _Reader] = {}
    for prefix, use in _listed_uses(checkpoint):
        reader, name = _Reader(use), f"{prefix}{use.codes.name}"
        tensor = reader.decoded()
        if not first_readers.setdefault(name, reader).agrees_with(reader):
            raise reader.refusal("two nodes decode it in different ways")
        parts = [prefix + part.name for part in reader.parts if part.name]
        earlier = joined.get(name, Joined(prefix + _weight_name(use), tensor, []))
        joined[name] = earlier._replace(parts=[*earlier.parts, *parts])
    known = {part for weight in joined.values() for part in weight.parts}
    for name, saved, node in _unknown_uses(checkpoint):
        if name not in known:
            cause = f"it feeds a {node.op_type}, whose way of scaling it is not known"
            raise cannot_dequantize(saved.reference, cause)
    return joined


def turned_like(decoded: Checkpoint, original: Checkpoint) -> Checkpoint:
    """With each weight transposed that its quantiser transposed, as it made a MatMul of a Gemm."""
    theirs = right_factors(original)
    ours = {weight_stem(name): ways for name, ways in right_factors(decoded).items()}
    turned = {name for name, ways in ours.items() if (ways, theirs.get(name)) == ({False}, {True})}
    tensors = [
        saved._replace(content=saved.tensor.permuted((1, 0)))
        if saved.encoding and saved.name in turned and len(saved.tensor.shape) == 2
        else saved
        for saved in decoded.tensors
    ]
    return decoded._replace(tensors=tensors)


def _undecoded_names(checkpoint: Checkpoint) -> set[str | None]:
    return {saved.name for saved in checkpoint.tensors if not saved.encoding}


def _listed_uses(checkpoint: Checkpoint) -> Iterator[tuple[str, _Use]]:
    names = _undecoded_names(checkpoint) if checkpoint.graphs else set()
    for prefix, flow in flows(checkpoint):
        for use in _uses(flow):
            if use.codes.name and prefix + use.codes.name in names and use.codes.tensor.size:
                yield prefix, use


def _uses(flow: Flow) -> Iterator[_Use]:
    for node in flow.nodes:
        for operand in (operands := operands_of(node)):
            codes, passed = flow.codes(input_of(node, operand.codes))
            if codes:
                yield _Use(flow, node, operand, codes, passed)
        if bias := flow.constant(input_of(node, BIASES.get(node.op_type))):
            yield _Use(flow, node, operands[1], bias, [], is_bias=True)


def _unknown_uses(checkpoint: Checkpoint) -> Iterator[tuple[str, SavedTensor, Node]]:
    """Matrices of bytes that go into another domain's operator, or are made floats and scaled."""
    names = _undecoded_names(checkpoint) if checkpoint.graphs else set()
    for prefix, flow in flows(checkpoint):
        for node in flow.nodes:
            scaled = node.op_type == "Cast" and node.attributes.get("to") in _FLOAT_TYPE_CODES
            users = (user for output in node.outputs for user in flow.users.get(output, ()))
            scaled = scaled and any(user.op_type in ("Mul", "Div", "Sub") for user in users)
            if not (scaled or (node.domain and not operands_of(node))):
                continue
            for saved in filter(None, (flow.codes(name)[0] for name in node.inputs)):
                is_codes = dtype_name(saved).startswith(_NARROW) and saved.tensor.size > 1
                if is_codes and f"{prefix}{saved.name}" in names:
                    yield f"{prefix}{saved.name}", saved, node


def _weight_name(use: _Use) -> str:
    """The codes' name, less the quantiser's ending. No name has a say in how they are decoded."""
    codes = use.codes.name or ""
    output = use.node.outputs[0] if use.node.outputs else ""
    if use.node.op_type == "DequantizeLinear" and output and codes.startswith(output):
        return output
    return weight_stem(codes)


class _Grouping(NamedTuple):
    matrix: Shape  # the codes' elements in C order, so that each group is a rectangle
    group: Group
    scales: Shape


class _Reader:
    """Decodes one use. `parts` gathers the constants that it reads, the codes first."""

    def __init__(self, use: _Use) -> None:
        self._use = use
        self._node = use.node
        self.parts = [use.codes]
        self._method: tuple[object, ...] = ()

    def agrees_with(self, other: _Reader) -> bool:
        if self._method != other._method or len(self.parts) != len(other.parts):
            return False
        return all(map(_same_values, self.parts, other.parts))

    def refusal(self, cause: str) -> FileError:
        return cannot_dequantize(self._use.codes.reference, cause)

    def decoded(self) -> Tensor:
        use, op_type = self._use, self._node.op_type
        scales = self._part(use.flow.scale(use.node, use.operand), "scale")
        if scales is None or scales.dtype.kind != "float":
            raise self.refusal(f"the {op_type} that reads it has no constant scale")
        if use.is_bias:
            return self._bias(scales)
        zeros = self._part(input_of(use.node, use.operand.zero), "zero point")
        is_bytes = dtype_name(use.codes) == "uint8" and not use.codes.narrow_bits
        if op_type == "MatMulNBits" or (op_type == "GatherBlockQuantized" and is_bytes):
            return self._packed(scales, zeros)
        if op_type == "DynamicQuantizeLSTM":
            return self._lstm(scales, zeros)
        return self._linear(scales, zeros)

    def _linear(self, scales: Tensor, zeros: Tensor | None) -> Tensor:
        codes, block = self._use.codes.tensor, self._attribute("block_size", 0)
        if self._node.op_type == "GatherBlockQuantized":
            block = block or 128
        axis = None if scales.size == 1 and not block else self._axis()
        grouping = self._grouping(codes.shape, scales.shape, axis, block)
        encoder = Encoder.RANGE if block else Encoder.RANGE_OR_HALF
        if codes.dtype.name == "int32":
            encoder = Encoder.GIVEN_SCALE
        encoding = self._encoding(grouping, scales, zeros, encoder)
        if len(codes.shape) > 2 and axis is not None and not block:
            encoding.name = f"{encoding.name.split()[0]} per channel"
        return decoded_tensor(encoding, codes.shape)

    def _bias(self, scales: Tensor) -> Tensor:
        codes = self._use.codes.tensor
        inputs = self._use.flow.constant(input_of(self._node, 1))
        if inputs is None or inputs.tensor.size != 1 or not inputs.tensor.dtype.inexact:
            raise self.refusal("the scale of the input that it is added to is not one constant")
        with np.errstate(divide="ignore"):
            divisor = float(1 / inputs.tensor.numpy().astype(np.float64).ravel()[0])
        axis = None if scales.size == 1 else len(codes.shape) - 1
        grouping = self._grouping(codes.shape, scales.shape, axis, 0)
        encoding = self._encoding(grouping, scales, None, Encoder.GIVEN_SCALE, divisor)
        return decoded_tensor(encoding, codes.shape)

    def _lstm(self, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Each direction's matrix is stored transposed, with a scale for all or for each column."""
        shape = self._use.codes.tensor.shape
        if len(shape) != 3 or scales.shape not in ((), (1,), shape[:1], shape[::2]):
            raise self.refusal(f"scales of {list(scales.shape)} do not fit {list(shape)}")
        down, across = (*scales.shape, 1, 1)[:2]
        rows, columns = matrix_shape(shape)
        grouping = _Grouping((rows, columns), (rows // down, columns // across), (down, across))
        encoding = self._encoding(grouping, scales, zeros, Encoder.RANGE_OR_HALF)
        return decoded_tensor(encoding, shape).permuted((0, 2, 1))

    def _encoding(
        self,
        grouping: _Grouping,
        scales: Tensor,
        zeros: Tensor | None,
        encoder: Encoder,
        divisor: float | None = None,
    ) -> Scaled:
        stored, is_rounded = self._use.codes, self._is_rounded_on_load()
        if is_rounded and (zeros is None or zeros.dtype.inexact):
            raise self.refusal("no zero point says which integers it is rounded to")
        kind, levels = self._levels(self.parts[-1] if is_rounded else stored)
        parts = Parts(
            codes=Field(self._shaped(stored.tensor, grouping.matrix)),
            scales=Field(self._shaped(scales, grouping.scales)),
            divisor=divisor,
        )
        if zeros is not None:
            parts = parts._replace(zeros=Field(self._shaped(zeros, grouping.scales, repeats=True)))
        name = encoding_name(kind, scales.dtype, grouping.group, grouping.matrix)
        self._method = grouping, divisor, is_rounded
        arithmetic = RoundedOnLoad if is_rounded else Scaled
        encoding = arithmetic(name, grouping.matrix, grouping.group, parts, levels, encoder)
        encoding.stored_bytes = sum(map(_stored_bytes, self.parts))
        return encoding

    def _packed(self, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Bytes that each hold several codes of a row, whose last block is padded."""
        stored, is_product = self._use.codes.tensor, self._node.op_type == "MatMulNBits"
        bits, size = self._attribute("bits", 4), self._attribute("block_size", 128)
        if bits not in (2, 4, 8) or size < 1 or stored.dtype.name != "uint8" or self._use.passed:
            raise self.refusal(f"{bits}-bit codes in blocks of {size} are not known in this form")
        if is_product:
            shape: Shape = self._attribute("N", 0), self._attribute("K", 0)
        elif stored.shape and self._axis() == len(stored.shape) - 1:
            shape = *stored.shape[:-1], stored.shape[-1] * 8 // bits
        else:
            raise self.refusal("its codes are not packed along its last axis")
        if min(shape) < 1 or self._node.attributes.get("weight_prepacked"):
            raise self.refusal("its node does not state a plain N by K matrix")
        rows, columns = matrix_shape(shape)
        blocks = -(-columns // size)
        width = blocks * size * bits // 8 if is_product else stored.shape[-1]
        codes = self._shaped(stored, (rows, max(width, -(-columns * bits // 8))))
        parts = Parts(Field(codes, counting(bits)), Field(self._shaped(scales, (rows, blocks))))
        levels, encoder = integer_levels(bits, signed=False), Encoder.RANGE
        if zeros is None:
            levels = integer_levels(bits)
            parts = parts._replace(codes=Field(codes, counting(bits, start=int(levels.low))))
        elif zeros.dtype.inexact:  # as HQQ fits them
            parts = parts._replace(zeros=Field(self._shaped(zeros, (rows, blocks))))
            encoder = Encoder.SEARCH
        else:
            zeros = self._shaped(zeros, (rows, -(-blocks * bits // 8)))
            parts = parts._replace(zeros=Field(zeros, counting(bits)))
        if is_product and input_of(self._node, 4):
            raise self.refusal("its columns are reordered by a g_idx")
        self._method = shape, bits, size
        name = encoding_name(f"uint{bits}", scales.dtype, (1, size), shape)
        tensor = decoded_tensor(
            Scaled(name, shape, (1, min(size, columns)), parts, levels, encoder)
        )
        return tensor.permuted((1, 0)) if is_product else tensor

    def _grouping(self, shape: Shape, scales: Shape, axis: int | None, block: int) -> _Grouping:
        rows, columns = matrix_shape(shape)
        if axis is None:
            return _Grouping((rows, columns), (rows, columns), (1, 1))
        outer, length, inner = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])
        is_last = axis == len(shape) - 1
        if block > 0:
            count, block = -(-length // block), min(block, length)
            if scales == (*shape[:axis], count, *shape[axis + 1 :]):
                if is_last:
                    return _Grouping((outer, length), (1, block), (outer, count))
                if outer == 1 or length % block == 0:
                    return _Grouping((outer * length, inner), (block, 1), (outer * count, inner))
        elif prod(scales) == length == max(scales, default=1):
            if outer == 1 and not is_last:
                return _Grouping((length, inner), (1, inner), (length, 1))
            return _Grouping((outer, length * inner), (outer, inner), (1, length))
        raise self.refusal(f"scales of {list(scales)} do not fit axis {axis} of {list(shape)}")

    def _axis(self) -> int:
        """The axis of the stored codes along which the node takes several scales."""
        rank = len(self._use.codes.tensor.shape)
        match self._node.op_type:
            case "DequantizeLinear":
                axis = self._attribute("axis", 1)
            case "GatherBlockQuantized":
                axis = self._attribute("quantize_axis", 1)
            case "QGemm":
                axis = 1 - bool(self._attribute("transB", 0))
            case _:
                axis = self._use.operand.axis
        if not -rank <= axis < rank:
            raise self.refusal(f"it has no axis {axis}")
        for node in self._use.passed:
            order = node.attributes.get("perm", tuple(reversed(range(rank))))
            is_order = isinstance(order, tuple) and len(order) == rank
            if node.op_type == "Transpose" and is_order and set(order) == set(range(rank)):
                axis = int(order[axis])
            elif node.op_type != "QuantizeLinear":
                raise self.refusal(f"it goes through a {node.op_type} before its scales apply")
        return axis % rank

    def _is_rounded_on_load(self) -> bool:
        quantizers = [node for node in self._use.passed if node.op_type == "QuantizeLinear"]
        if not quantizers:
            return False
        (first, *more), flow = quantizers, self._use.flow
        theirs = list(filter(None, map(flow.constant, first.inputs[1:])))
        alike = len(theirs) == len(self.parts) - 1 and all(
            map(_same_values, theirs, self.parts[1:])
        )
        if alike and theirs[0].tensor.size > 1:
            alike = self._node.op_type == "DequantizeLinear" and first is self._use.passed[0]
            for key, default in (("axis", 1), ("block_size", 0)):
                alike &= first.attributes.get(key, default) == self._attribute(key, default)
        if more or not alike:
            raise self.refusal("the graph quantises it with one scale, and decodes it with another")
        return True

    def _levels(self, codes: SavedTensor) -> tuple[str, Levels]:
        """The name of the codes' type, and what they can stand for."""
        dtype = codes.tensor.dtype
        bits = codes.narrow_bits or dtype.stored_bits
        if dtype.kind in ("int", "uint"):
            return f"{dtype.kind}{bits}", integer_levels(bits, signed=dtype.kind == "int")
        if not dtype.name.startswith(_NARROW):
            raise self.refusal(f"codes of {dtype} are not known")
        return f"fp{bits}", float_levels(dtype)

    def _part(self, value: str, role: str) -> Tensor | None:
        if not value:
            return None
        if (saved := self._use.flow.constant(value)) is None:
            raise self.refusal(f"its {role} '{value}' is not a constant")
        if saved.tensor.dtype.kind not in ("int", "uint", "float"):
            raise self.refusal(f"its {role} '{value}' is {saved.tensor.dtype}")
        self.parts.append(saved)
        return saved.tensor

    def _shaped(self, part: Tensor, shape: Shape, *, repeats: bool = False) -> Tensor:
        """`repeats` lets one number stand for all."""
        if repeats and part.size == 1:
            return part.view(Layout(shape, (0, 0), part.offset))
        if part.size != prod(shape):
            raise self.refusal(f"a part of {list(part.shape)} cannot be the {list(shape)} it needs")
        return part.view(Layout.dense(shape)._replace(offset=part.offset))

    def _attribute(self, name: str, default: int) -> int:
        attributes: Mapping[str, object] = self._node.attributes
        if type(value := attributes.get(name, default)) is not int:
            raise self.refusal(f"the {name} of its {self._node.op_type} is not an integer")
        return value


def _same_values(one: SavedTensor, other: SavedTensor) -> bool:
    return one is other or np.array_equal(one.tensor.numpy(), other.tensor.numpy())


def _stored_bytes(saved: SavedTensor) -> int:
    return saved.tensor.size * (saved.narrow_bits or saved.tensor.dtype.stored_bits) // 8
