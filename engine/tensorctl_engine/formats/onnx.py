"""ONNX: the initialisers of every graph, and the weights that nodes hold as attributes."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from math import prod
from typing import NamedTuple

from tensorctl_engine.core.dtypes import DTYPES, DType
from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import (
    Blob,
    Checkpoint,
    MetadataValue,
    SavedTensor,
    Undecodable,
    text_or_blob,
)
from tensorctl_engine.formats.companions import open_companions
from tensorctl_engine.io.file_storage import little_endian_tensor
from tensorctl_engine.io.protobuf import Message, decode_varints, read_message
from tensorctl_engine.io.sources import ByteRange, ByteSource, SourceFile, StreamedSource
from tensorctl_engine.io.validation import (
    MAX_NESTING,
    check_expansion,
    check_tensor_count,
    damaged,
    stated_shape,
)
from tensorctl_engine.runtime.progress import task


# The numbers of the fields, as onnx.proto gives them.
class _Model(IntEnum):
    IR_VERSION, PRODUCER_NAME, PRODUCER_VERSION, GRAPH, OPSET_IMPORT = 1, 2, 3, 7, 8
    METADATA_PROPS, TRAINING_INFO, FUNCTIONS = 14, 20, 25


class _Graph(IntEnum):
    NODE, INITIALIZER, SPARSE_INITIALIZER = 1, 5, 15


class _Function(IntEnum):
    NAME, NODE = 1, 7


class _Node(IntEnum):
    INPUT, OUTPUT, OP_TYPE, ATTRIBUTE, DOMAIN = 1, 2, 4, 5, 7


class _Attribute(IntEnum):
    NAME, TENSOR, GRAPH, FLOATS, INTS, TENSORS, GRAPHS = 1, 5, 6, 7, 8, 10, 11
    SPARSE_TENSOR, SPARSE_TENSORS = 22, 23


class _Tensor(IntEnum):
    DIMS, DATA_TYPE, SEGMENT, FLOAT_DATA, INT32_DATA, INT64_DATA, NAME = 1, 2, 3, 4, 5, 7, 8
    RAW_DATA, DOUBLE_DATA, UINT64_DATA, EXTERNAL_DATA, DATA_LOCATION = 9, 10, 11, 13, 14


class _Sparse(IntEnum):
    VALUES, DIMS = 1, 3


class _Entry(IntEnum):
    KEY, VALUE = 1, 2


# By their codes, from 0 on.
_TYPES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)
_NARROW_INTEGERS = {
    f"{kind}{bits}": (f"{kind}8", bits) for kind in ("int", "uint") for bits in (2, 4)
}
# Where the values are if they are not raw bytes. Every other type is in INT32_DATA.
_FLOAT_FIELDS = {"float32": _Tensor.FLOAT_DATA, "float64": _Tensor.DOUBLE_DATA}
_INTEGER_FIELDS = {
    "int64": _Tensor.INT64_DATA,
    "uint32": _Tensor.UINT64_DATA,
    "uint64": _Tensor.UINT64_DATA,
}
# Attributes with no more elements are taken for shapes, axes and the like.
_FEW_ELEMENTS = 32


class _Stated(NamedTuple):
    """A tensor as the model states it."""

    scope: str  # the subgraph or function that it is in
    name: str
    type: str
    shape: Shape
    # Its bytes, or the keys of its external data, or why it is not decoded.
    data: ByteSource | dict[str, str] | str
    varints: bool = False


def read(source: SourceFile) -> Checkpoint:
    file = source.name
    model = read_message(source, 0, source.size)
    needs_opset = model.integer(_Model.IR_VERSION) >= 3
    if _Model.GRAPH not in model or (needs_opset and _Model.OPSET_IMPORT not in model):
        raise damaged(file, "it ends without the graph or the operator sets of an ONNX model")
    walk = _Walk(file)
    walk.graph(model.message(_Model.GRAPH), "", 0)
    for function in model.messages(_Model.FUNCTIONS):
        for node in function.messages(_Function.NODE):
            walk.node(node, f"{function.text(_Function.NAME)}/", 0)
    for number, training in enumerate(model.messages(_Model.TRAINING_INFO)):
        for field, label in enumerate(("initialization", "algorithm"), 1):
            walk.graph(training.message(field), f"training.{number}.{label}/", 0)

    external = _ExternalData(file, [s.data for s in walk.found if isinstance(s.data, dict)])
    uses = Counter(stated.name for stated in walk.found)
    tensors = []
    for stated in walk.found:
        # The branches of an If may each have a tensor of one name.
        name = stated.name if uses[stated.name] == 1 else stated.scope + stated.name
        tensors.append(_saved(file, name, stated, external))
    nbytes = sum(saved.content.nbytes for saved in tensors if isinstance(saved.content, Tensor))
    check_expansion(nbytes, sum(s.size for s in (source, *external.files.values())), file)
    nodes = (ByteRange(source, span.start, len(span)) for span in walk.structure)
    graph = Blob.of(chunk for node in nodes for chunk in node.chunks())
    companions = [other.name for other in external.files.values()]
    return Checkpoint(tensors, {**_metadata(model), "graph": graph}, companions=companions)


def _metadata(model: Message) -> dict[str, MetadataValue]:
    metadata: dict[str, MetadataValue] = {"ir_version": model.integer(_Model.IR_VERSION)}
    for field in (_Model.PRODUCER_NAME, _Model.PRODUCER_VERSION):
        metadata[field.name.lower()] = text_or_blob(model.data(field))
    for opset in model.messages(_Model.OPSET_IMPORT):
        metadata[f"opset.{opset.text(_Entry.KEY) or 'ai.onnx'}"] = opset.integer(_Entry.VALUE)
    for entry in model.messages(_Model.METADATA_PROPS):
        metadata[f"props.{entry.text(_Entry.KEY)}"] = text_or_blob(entry.data(_Entry.VALUE))
    return metadata


class _Walk:
    """`found` gathers the weights, and `structure` the other bytes of the nodes."""

    def __init__(self, file: str) -> None:
        self.found: list[_Stated] = []
        self.structure: list[range] = []
        self._file = file

    def graph(self, graph: Message, scope: str, depth: int) -> None:
        if depth > MAX_NESTING:
            raise LimitError(
                f"{self._file} nests its graphs past the limit of {MAX_NESTING} levels"
            )
        for tensor in graph.messages(_Graph.INITIALIZER):
            self._add(self._dense(tensor, scope, tensor.text(_Tensor.NAME)))
        for sparse in graph.messages(_Graph.SPARSE_INITIALIZER):
            name = sparse.message(_Sparse.VALUES).text(_Tensor.NAME)
            self._add(self._sparse(sparse, scope, name))
        for node in graph.messages(_Graph.NODE):
            self.node(node, scope, depth)

    def node(self, node: Message, scope: str, depth: int) -> None:
        before = len(self.found)
        weightless: list[range] = []
        if _Node.ATTRIBUTE in node:
            output = (node.texts(_Node.OUTPUT) or [""])[0]
            is_constant = node.text(_Node.OP_TYPE) == "Constant"
            # Some exporters keep every weight in a Constant, and scikit-learn's has no others.
            holds_weights = is_constant or node.text(_Node.DOMAIN) == "ai.onnx.ml"
            for attribute in node.messages(_Node.ATTRIBUTE):
                earlier = len(self.found)
                name = output if is_constant else f"{output}.{attribute.text(_Attribute.NAME)}"
                for stated in self._values(attribute, scope, name):
                    is_index = not stated.shape or stated.type in ("int64", "int32", "bool")
                    if prod(stated.shape) > _FEW_ELEMENTS or (holds_weights and not is_index):
                        self._add(stated)
                for label, graph in _members(attribute, name, _Attribute.GRAPH, _Attribute.GRAPHS):
                    self.graph(graph, f"{label}/", depth + 1)
                if len(self.found) == earlier:
                    weightless += attribute.spans
        if len(self.found) == before:
            self.structure += node.spans
        else:
            for field in (_Node.INPUT, _Node.OUTPUT, _Node.OP_TYPE, _Node.DOMAIN):
                self.structure += node.spans_of(field)
            self.structure += weightless

    def _values(self, attribute: Message, scope: str, name: str) -> Iterator[_Stated]:
        for label, tensor in _members(attribute, name, _Attribute.TENSOR, _Attribute.TENSORS):
            yield self._dense(tensor, scope, label)
        sparse_fields = _Attribute.SPARSE_TENSOR, _Attribute.SPARSE_TENSORS
        for label, tensor in _members(attribute, name, *sparse_fields):
            yield self._sparse(tensor, scope, label)
        if _Attribute.FLOATS in attribute:
            data = attribute.packed(_Attribute.FLOATS)
            yield _Stated(scope, name, "float32", (data.size // 4,), data)
        if _Attribute.INTS in attribute:
            data = attribute.packed(_Attribute.INTS)
            if data.size > _FEW_ELEMENTS:
                count = sum(map(len, decode_varints(data)))
                yield _Stated(scope, name, "int64", (count,), data, varints=True)

    def _dense(self, tensor: Message, scope: str, name: str) -> _Stated:
        shape = stated_shape(tensor.integers(_Tensor.DIMS), self._file, f"'{name}'")
        stated = _Stated(scope, name, _type_name(tensor), shape, "")
        if stated.type == "undefined":
            raise damaged(self._file, f"'{name}' has no dtype")
        if not (dtype := _stored_as(stated.type)[0]):
            return stated._replace(data=f"the dtype {stated.type} is not supported")
        if _Tensor.SEGMENT in tensor:
            return stated._replace(data="it is one segment of a larger tensor")
        if tensor.integer(_Tensor.DATA_LOCATION):
            entries = tensor.messages(_Tensor.EXTERNAL_DATA)
            return stated._replace(data={e.text(_Entry.KEY): e.text(_Entry.VALUE) for e in entries})
        if _Tensor.RAW_DATA in tensor:
            return stated._replace(data=tensor.data(_Tensor.RAW_DATA))
        if field := _FLOAT_FIELDS.get(dtype.real.name):
            return stated._replace(data=tensor.packed(field))
        field = _INTEGER_FIELDS.get(dtype.name, _Tensor.INT32_DATA)
        return stated._replace(data=tensor.packed(field), varints=True)

    def _sparse(self, sparse: Message, scope: str, name: str) -> _Stated:
        shape = stated_shape(sparse.integers(_Sparse.DIMS), self._file, f"'{name}'")
        type_name = _type_name(sparse.message(_Sparse.VALUES))
        return _Stated(scope, name, type_name, shape, "it is sparse; export it dense")

    def _add(self, stated: _Stated) -> None:
        self.found.append(stated)
        check_tensor_count(len(self.found), self._file)


def _members(attribute: Message, name: str, one: int, many: int) -> Iterator[tuple[str, Message]]:
    if one in attribute:
        yield name, attribute.message(one)
    if many in attribute:
        yield from ((f"{name}.{at}", member) for at, member in enumerate(attribute.messages(many)))


def _type_name(tensor: Message) -> str:
    code = tensor.integer(_Tensor.DATA_TYPE)
    return _TYPES[code] if code in range(len(_TYPES)) else f"number {code}"


def _stored_as(type_name: str) -> tuple[DType | None, int]:
    """The dtype that holds this type's values, and the bits that each takes in a file."""
    name, bits = _NARROW_INTEGERS.get(type_name, (type_name, 0))
    dtype = DTYPES.get(name)
    return dtype, bits or (dtype.stored_bits if dtype else 0)


def _saved(file: str, name: str, stated: _Stated, external: _ExternalData) -> SavedTensor:
    data, (dtype, bits) = stated.data, _stored_as(stated.type)
    if isinstance(data, str) or not dtype:
        return SavedTensor(file, name, Undecodable(str(data), stated.type, stated.shape))
    if stated.varints and bits == 6:  # these have a number each, where narrower types share one
        bits = 8
    nbytes, key = -(-prod(stated.shape) * bits // 8), None
    if isinstance(data, dict):
        data, key = external.locate(name, data, nbytes)
    elif stated.varints:
        data = _from_varints(data, name, nbytes, dtype.itemsize)
    if data.size != nbytes:
        raise damaged(file, f"'{name}' needs {nbytes:,} bytes, but has {data.size:,}")
    tensor = little_endian_tensor(data, 0, stated.shape, dtype, bits)
    saved = SavedTensor(file, name, tensor, storage_key=key)
    if stated.type == dtype.name:
        return saved
    return saved._replace(note=f"{stated.type} is read as {dtype}", narrow_bits=bits)


def _from_varints(data: ByteSource, name: str, nbytes: int, width: int) -> ByteSource:
    def decode() -> Iterator[bytes]:
        return (values.astype(f"<u{width}").tobytes() for values in decode_varints(data))

    if not (count := nbytes // width) <= data.size <= 10 * count:
        raise damaged(data.name, f"'{name}' does not have the {count:,} numbers that it needs")
    return StreamedSource(f"{data.name}::{name}", nbytes, decode, sequential=True)


class _ExternalData:
    def __init__(self, file: str, entries: list[dict[str, str]]) -> None:
        if not all(entry.get("location") for entry in entries):
            raise damaged(file, "a tensor has external data, but names no file")
        self.files = open_companions(file, (entry["location"] for entry in entries))
        self._file = file
        checksums = {(e["location"], e["checksum"].lower()) for e in entries if e.get("checksum")}
        for location, checksum in checksums:
            source, digest = self.files[location], hashlib.sha1(usedforsecurity=False)
            with task("checking", source.size) as advance:
                for chunk in source.chunks():
                    digest.update(chunk)
                    advance(len(chunk))
            if digest.hexdigest() != checksum:
                raise damaged(source.name, f"its bytes do not match the checksum in {file}")

    def locate(self, name: str, entry: dict[str, str], nbytes: int) -> tuple[ByteSource, object]:
        """The tensor's bytes, and a key that is the same for tensors that share them."""
        source = self.files[entry["location"]]
        numbers = entry.get("offset", "0"), entry.get("length", str(nbytes))
        if not all(number.isdecimal() and len(number) < 20 for number in numbers):
            raise damaged(self._file, f"the offset or the length of '{name}' makes no sense")
        start, length = map(int, numbers)
        if length == nbytes:
            source.check_reaches(start + length, f"'{name}'")
        return ByteRange(source, start, length), (source, start) if length else None
