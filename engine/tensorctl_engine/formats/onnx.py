"""ONNX: the graph, with its initialisers and the weights that nodes hold as attributes."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.core.dtypes import DTYPES, DType
from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import (
    Checkpoint,
    MetadataValue,
    SavedTensor,
    Undecodable,
    text_or_blob,
)
from tensorctl_engine.formats.companions import open_companions
from tensorctl_engine.formats.settings.graph import Graph, Node, Port
from tensorctl_engine.formats.settings.numbers import plain_number
from tensorctl_engine.io.file_storage import little_endian_tensor
from tensorctl_engine.io.protobuf import Message, decode_varints, read_message
from tensorctl_engine.io.sources import ByteRange, ByteSource, StreamedSource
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
    NODE, INITIALIZER, INPUT, OUTPUT, SPARSE_INITIALIZER = 1, 5, 11, 12, 15


class _Function(IntEnum):
    NAME, INPUT, OUTPUT, NODE, DOMAIN, DEFAULTS, OVERLOAD = 1, 4, 5, 7, 10, 11, 13


class _Node(IntEnum):
    INPUT, OUTPUT, NAME, OP_TYPE, ATTRIBUTE, DOMAIN, OVERLOAD = 1, 2, 3, 4, 5, 7, 8


class _Attribute(IntEnum):
    NAME, FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS = 1, 2, 3, 4, 5, 6, 7, 8, 9
    TENSORS, GRAPHS, TYPE_PROTO, KIND, REFERENCE = 10, 11, 14, 20, 21
    SPARSE_TENSOR, SPARSE_TENSORS = 22, 23


class _Tensor(IntEnum):
    DIMS, DATA_TYPE, SEGMENT, FLOAT_DATA, INT32_DATA, STRING_DATA, INT64_DATA = 1, 2, 3, 4, 5, 6, 7
    NAME, RAW_DATA, DOUBLE_DATA, UINT64_DATA, EXTERNAL_DATA, DATA_LOCATION = 8, 9, 10, 11, 13, 14


class _Sparse(IntEnum):
    VALUES, DIMS = 1, 3


class _Type(IntEnum):
    TENSOR, SEQUENCE, MAP, SPARSE_TENSOR, OPTIONAL = 1, 4, 5, 8, 9


# Many small messages have these two: an operator set, a port, a tensor's type, an axis.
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
# By an attribute's kind, the value that a writer may leave out. Any other is an empty list.
_UNWRITTEN = {1: 0.0, 2: 0, 3: ""}


class _Stated(NamedTuple):
    """A tensor as the model states it."""

    scope: str  # the subgraph or function that it is in
    name: str
    type: str
    shape: Shape
    # Its bytes, or the keys of its external data, or why it is not decoded.
    data: ByteSource | dict[str, str] | str
    varints: bool = False
    texts: tuple[str, ...] | None = None  # the elements of a tensor of strings


class _Slot(NamedTuple):
    """Where in the graph a tensor goes, once all names and all external files are known."""

    holder: dict[str, Any]
    key: str
    stated: _Stated
    is_listed: bool  # whether it is among the file's tensors


def read(source: ByteSource) -> Checkpoint:
    file = source.name
    model = read_message(source, 0, source.size)
    needs_opset = model.integer(_Model.IR_VERSION) >= 3
    if _Model.GRAPH not in model or (needs_opset and _Model.OPSET_IMPORT not in model):
        raise damaged(file, "it ends without the graph or the operator sets of an ONNX model")
    walk = _Walk(file)
    graph = walk.graph(model.message(_Model.GRAPH), "", 0)
    functions = dict(map(walk.function, model.messages(_Model.FUNCTIONS)))
    for number, training in enumerate(model.messages(_Model.TRAINING_INFO)):
        for field, label in enumerate(("initialization", "algorithm"), 1):
            walk.graph(training.message(field), f"training.{number}.{label}/", 0)

    places = [slot.stated.data for slot in walk.slots if isinstance(slot.stated.data, dict)]
    external = _ExternalData(file, places)
    uses = Counter(slot.stated.name for slot in walk.slots if slot.is_listed)
    tensors = []
    for holder, key, stated, is_listed in walk.slots:
        # The branches of an If may each have a tensor of one name.
        name = stated.name if uses[stated.name] <= 1 else stated.scope + stated.name
        saved = _saved(file, name, stated, external)
        holder[key] = saved if is_listed else saved._replace(name=None)
        if is_listed:
            tensors.append(saved)
    nbytes = sum(saved.content.nbytes for saved in tensors if isinstance(saved.content, Tensor))
    check_expansion(nbytes, sum(s.size for s in (source, *external.files.values())), file)
    opsets = {
        _domain(opset.text(_Entry.KEY)): opset.integer(_Entry.VALUE)
        for opset in model.messages(_Model.OPSET_IMPORT)
    }
    return Checkpoint(
        tensors,
        _metadata(model),
        companions=[other.name for other in external.files.values()],
        graphs={"": graph._replace(opsets=opsets, functions=functions)},
    )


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
    """Makes the records of graphs, and notes in `slots` each tensor that they hold."""

    def __init__(self, file: str) -> None:
        self.slots: list[_Slot] = []
        self._file = file
        self._listed = 0

    def graph(self, graph: Message, scope: str, depth: int) -> Graph:
        if depth > MAX_NESTING:
            raise LimitError(
                f"{self._file} nests its graphs past the limit of {MAX_NESTING} levels"
            )
        constants: dict[str, Any] = {}
        for tensor in graph.messages(_Graph.INITIALIZER):
            name = tensor.text(_Tensor.NAME)
            self._add(constants, name, self._dense(tensor, scope, name))
        for sparse in graph.messages(_Graph.SPARSE_INITIALIZER):
            name = sparse.message(_Sparse.VALUES).text(_Tensor.NAME)
            self._add(constants, name, self._sparse(sparse, scope, name))
        nodes = self._nodes(graph.messages(_Graph.NODE), constants, scope, depth)
        ports = map(_port, graph.messages(_Graph.INPUT))
        inputs = [port for port in ports if port.name not in constants]
        return Graph(nodes, inputs, list(map(_port, graph.messages(_Graph.OUTPUT))), constants)

    def function(self, function: Message) -> tuple[tuple[str, str], Graph]:
        name = _overloaded(function.text(_Function.NAME), function.text(_Function.OVERLOAD))
        constants: dict[str, Any] = {}
        nodes = self._nodes(function.messages(_Function.NODE), constants, f"{name}/", 0)
        defaults: dict[str, Any] = {}
        for attribute in function.messages(_Function.DEFAULTS):
            self._attribute(attribute, defaults, f"{name}/", "defaults", 0, holds_weights=False)
        if defaults:  # as a node, so that whatever reads nodes meets them
            nodes.append(Node("defaults", "Defaults", "function", (), (), defaults))
        inputs = list(map(Port, function.texts(_Function.INPUT)))
        outputs = list(map(Port, function.texts(_Function.OUTPUT)))
        domain = _domain(function.text(_Function.DOMAIN))
        return (domain, name), Graph(nodes, inputs, outputs, constants)

    def _nodes(
        self, messages: Iterator[Message], constants: dict[str, Any], scope: str, depth: int
    ) -> list[Node]:
        """The values of Constant nodes go to `constants`."""
        nodes = []
        for node in messages:
            op_type = _overloaded(node.text(_Node.OP_TYPE), node.text(_Node.OVERLOAD))
            domain, outputs = _domain(node.text(_Node.DOMAIN)), tuple(node.texts(_Node.OUTPUT))
            output = outputs[0] if outputs else ""
            if op_type == "Constant" and (stated := self._constant(node, scope, output)):
                # Some exporters keep every weight in a Constant.
                self._add(constants, output, stated, _is_listed(stated, holds_weights=True))
                continue
            attributes: dict[str, Any] = {}
            for attribute in node.messages(_Node.ATTRIBUTE):
                # scikit-learn's models have no weights but these.
                self._attribute(attribute, attributes, scope, output, depth, domain == "ai.onnx.ml")
            inputs = tuple(node.texts(_Node.INPUT))
            nodes.append(Node(node.text(_Node.NAME), op_type, domain, inputs, outputs, attributes))
        return nodes

    def _constant(self, node: Message, scope: str, name: str) -> _Stated | None:
        """None where it holds text, or refers to an attribute of its function."""
        for attribute in node.messages(_Node.ATTRIBUTE):
            for _, stated in self._tensors(attribute, scope, name):
                return stated if stated.type != "string" else None
            if _Attribute.FLOAT in attribute:
                return _Stated(scope, name, "float32", (), attribute.packed(_Attribute.FLOAT))
            if _Attribute.INT in attribute:
                data = attribute.packed(_Attribute.INT)
                return _Stated(scope, name, "int64", (), data, varints=True)
            return _list_of_numbers(attribute, scope, name)
        return None

    def _attribute(
        self,
        attribute: Message,
        holder: dict[str, Any],
        scope: str,
        output: str,
        depth: int,
        holds_weights: bool,
    ) -> None:
        """Put it in `holder`. A list of tensors or of graphs gets a key for each member."""
        key = attribute.text(_Attribute.NAME)
        name = f"{output}.{key}"
        before = len(holder)
        for suffix, graph in _members(attribute, _Attribute.GRAPH, _Attribute.GRAPHS):
            holder[key + suffix] = self.graph(graph, f"{scope}{name}{suffix}/", depth + 1)
        for suffix, stated in self._tensors(attribute, scope, name):
            if stated.texts is not None:
                holder[key + suffix] = stated.texts
            else:
                self._add(holder, key + suffix, stated, _is_listed(stated, holds_weights))
        if len(holder) > before:
            return
        numbers = _list_of_numbers(attribute, scope, name)
        if numbers and _is_listed(numbers, holds_weights):
            self._add(holder, key, numbers)
        else:
            holder[key] = _plain_value(attribute)

    def _tensors(self, attribute: Message, scope: str, name: str) -> Iterator[tuple[str, _Stated]]:
        for suffix, tensor in _members(attribute, _Attribute.TENSOR, _Attribute.TENSORS):
            yield suffix, self._dense(tensor, scope, name + suffix)
        sparse_fields = _Attribute.SPARSE_TENSOR, _Attribute.SPARSE_TENSORS
        for suffix, tensor in _members(attribute, *sparse_fields):
            yield suffix, self._sparse(tensor, scope, name + suffix)

    def _dense(self, tensor: Message, scope: str, name: str) -> _Stated:
        shape = stated_shape(tensor.integers(_Tensor.DIMS), self._file, f"'{name}'")
        stated = _Stated(scope, name, _type_name(tensor), shape, "")
        if stated.type == "undefined":
            raise damaged(self._file, f"'{name}' has no dtype")
        if stated.type == "string":
            stated = stated._replace(texts=tuple(tensor.texts(_Tensor.STRING_DATA)))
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

    def _add(
        self, holder: dict[str, Any], key: str, stated: _Stated, is_listed: bool = True
    ) -> None:
        holder[key] = None  # keeps its place in the order
        self.slots.append(_Slot(holder, key, stated, is_listed))
        self._listed += is_listed
        check_tensor_count(self._listed, self._file)


def _is_listed(stated: _Stated, holds_weights: bool) -> bool:
    is_index = not stated.shape or stated.type in ("int64", "int32", "bool")
    return prod(stated.shape) > _FEW_ELEMENTS or (holds_weights and not is_index)


def _members(attribute: Message, one: int, many: int) -> Iterator[tuple[str, Message]]:
    """Each with what its name adds to the attribute's."""
    if one in attribute:
        yield "", attribute.message(one)
    if many in attribute:
        yield from ((f".{at}", member) for at, member in enumerate(attribute.messages(many)))


def _list_of_numbers(attribute: Message, scope: str, name: str) -> _Stated | None:
    if _Attribute.FLOATS in attribute:
        data = attribute.packed(_Attribute.FLOATS)
        return _Stated(scope, name, "float32", (data.size // 4,), data)
    if _Attribute.INTS in attribute:
        data = attribute.packed(_Attribute.INTS)
        count = sum(map(len, decode_varints(data)))
        return _Stated(scope, name, "int64", (count,), data, varints=True)
    return None


def _plain_value(attribute: Message) -> object:
    if _Attribute.REFERENCE in attribute:
        return f"@{attribute.text(_Attribute.REFERENCE)}"
    if _Attribute.INT in attribute:
        return attribute.integer(_Attribute.INT)
    if _Attribute.INTS in attribute:
        return tuple(attribute.integers(_Attribute.INTS))
    if _Attribute.FLOAT in attribute:
        return (0.0, *_floats(attribute.packed(_Attribute.FLOAT)))[-1]
    if _Attribute.FLOATS in attribute:
        return _floats(attribute.packed(_Attribute.FLOATS))
    if _Attribute.STRING in attribute:
        return text_or_blob(attribute.data(_Attribute.STRING))
    if _Attribute.STRINGS in attribute:
        return tuple(attribute.texts(_Attribute.STRINGS))
    if _Attribute.TYPE_PROTO in attribute:
        return _typed("", attribute.message(_Attribute.TYPE_PROTO)).type
    return _UNWRITTEN.get(attribute.integer(_Attribute.KIND), ())


def _floats(data: ByteSource) -> tuple[float, ...]:
    values = np.frombuffer(data.read(0, data.size), "<f4", data.size // 4)
    return tuple(map(plain_number, values))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _overloaded(name: str, overload: str) -> str:
    return f"{name}:{overload}" if overload else name


def _port(value: Message) -> Port:
    return _typed(value.text(_Entry.KEY), value.message(_Entry.VALUE))


def _typed(name: str, stated: Message) -> Port:
    words = []
    for _ in range(MAX_NESTING):
        wrappers = (_Type.SEQUENCE, _Type.OPTIONAL, _Type.MAP)
        if not (wrapper := next((field for field in wrappers if field in stated), None)):
            break
        words.append(f"{wrapper.name.lower()} of ")
        stated = stated.message(wrapper).message(
            _Entry.VALUE if wrapper is _Type.MAP else _Entry.KEY
        )
    tensor = stated.message(_Type.TENSOR if _Type.TENSOR in stated else _Type.SPARSE_TENSOR)
    if code := tensor.integer(_Entry.KEY):
        words.append(_type_of_code(code))
    if _Entry.VALUE not in tensor:
        return Port(name, "".join(words))
    shape = tuple(
        axis.integer(_Entry.KEY) if _Entry.KEY in axis else axis.text(_Entry.VALUE) or None
        for axis in tensor.message(_Entry.VALUE).messages(_Entry.KEY)
    )
    return Port(name, "".join(words), shape)


def _type_name(tensor: Message) -> str:
    return _type_of_code(tensor.integer(_Tensor.DATA_TYPE))


def _type_of_code(code: int) -> str:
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
