"""From the messages of graphs and functions to plain records."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.formats.checkpoint import (
    text_or_blob,
)
from tensorctl_engine.formats.onnx.fields import (
    AttributeField,
    EntryField,
    FunctionField,
    GraphField,
    NodeField,
    SparseField,
    TensorField,
    TypeField,
)
from tensorctl_engine.formats.onnx.tensors import (
    Stated,
    stated_dense,
    stated_sparse,
    type_of_code,
)
from tensorctl_engine.formats.settings.graph import Graph, Node, Port
from tensorctl_engine.formats.settings.numbers import plain_number
from tensorctl_engine.io.protobuf import Message, decode_varints
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import (
    MAX_NESTING,
    check_tensor_count,
)

# Attributes with no more elements are taken for shapes, axes and the like.
_FEW_ELEMENTS = 32
# By an attribute's kind, the value that a writer may leave out. Any other is an empty list.
_UNWRITTEN = {1: 0.0, 2: 0, 3: ""}


class Slot(NamedTuple):
    """Where in the graph a tensor goes, once all names and all external files are known."""

    holder: dict[str, Any]
    key: str
    stated: Stated
    is_listed: bool  # whether it is among the file's tensors


class Walk:
    """Makes the records of graphs, and notes in `slots` each tensor that they hold."""

    def __init__(self, file: str) -> None:
        self.slots: list[Slot] = []
        self._file = file
        self._listed = 0

    def graph(self, graph: Message, scope: str, depth: int) -> Graph:
        if depth > MAX_NESTING:
            raise LimitError(
                f"{self._file} nests its graphs past the limit of {MAX_NESTING} levels"
            )
        constants: dict[str, Any] = {}
        for tensor in graph.messages(GraphField.INITIALIZER):
            name = tensor.text(TensorField.NAME)
            self._add(constants, name, stated_dense(self._file, tensor, scope, name))
        for sparse in graph.messages(GraphField.SPARSE_INITIALIZER):
            name = sparse.message(SparseField.VALUES).text(TensorField.NAME)
            self._add(constants, name, stated_sparse(self._file, sparse, scope, name))
        nodes = self._nodes(graph.messages(GraphField.NODE), constants, scope, depth)
        ports = map(_port, graph.messages(GraphField.INPUT))
        inputs = [port for port in ports if port.name not in constants]
        return Graph(nodes, inputs, list(map(_port, graph.messages(GraphField.OUTPUT))), constants)

    def function(self, function: Message) -> tuple[tuple[str, str], Graph]:
        name = _overloaded(function.text(FunctionField.NAME), function.text(FunctionField.OVERLOAD))
        constants: dict[str, Any] = {}
        nodes = self._nodes(function.messages(FunctionField.NODE), constants, f"{name}/", 0)
        defaults: dict[str, Any] = {}
        for attribute in function.messages(FunctionField.DEFAULTS):
            self._attribute(attribute, defaults, f"{name}/", "defaults", 0, holds_weights=False)
        if defaults:  # as a node, so that whatever reads nodes meets them
            nodes.append(Node("defaults", "Defaults", "function", (), (), defaults))
        inputs = list(map(Port, function.texts(FunctionField.INPUT)))
        outputs = list(map(Port, function.texts(FunctionField.OUTPUT)))
        domain = domain_name(function.text(FunctionField.DOMAIN))
        return (domain, name), Graph(nodes, inputs, outputs, constants)

    def _nodes(
        self, messages: Iterator[Message], constants: dict[str, Any], scope: str, depth: int
    ) -> list[Node]:
        """The values of Constant nodes go to `constants`."""
        nodes = []
        for node in messages:
            op_type = _overloaded(node.text(NodeField.OP_TYPE), node.text(NodeField.OVERLOAD))
            domain, outputs = (
                domain_name(node.text(NodeField.DOMAIN)),
                tuple(node.texts(NodeField.OUTPUT)),
            )
            output = outputs[0] if outputs else ""
            if op_type == "Constant" and (stated := self._constant(node, scope, output)):
                # Some exporters keep every weight in a Constant.
                self._add(constants, output, stated, _is_listed(stated, holds_weights=True))
                continue
            attributes: dict[str, Any] = {}
            for attribute in node.messages(NodeField.ATTRIBUTE):
                # scikit-learn's models have no weights but these.
                self._attribute(attribute, attributes, scope, output, depth, domain == "ai.onnx.ml")
            inputs = tuple(node.texts(NodeField.INPUT))
            nodes.append(
                Node(node.text(NodeField.NAME), op_type, domain, inputs, outputs, attributes)
            )
        return nodes

    def _constant(self, node: Message, scope: str, name: str) -> Stated | None:
        """None where it holds text, or refers to an attribute of its function."""
        for attribute in node.messages(NodeField.ATTRIBUTE):
            for _, stated in self._tensors(attribute, scope, name):
                return stated if stated.type != "string" else None
            if AttributeField.FLOAT in attribute:
                return Stated(scope, name, "float32", (), attribute.packed(AttributeField.FLOAT))
            if AttributeField.INT in attribute:
                data = attribute.packed(AttributeField.INT)
                return Stated(scope, name, "int64", (), data, varints=True)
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
        key = attribute.text(AttributeField.NAME)
        name = f"{output}.{key}"
        before = len(holder)
        for suffix, graph in _members(attribute, AttributeField.GRAPH, AttributeField.GRAPHS):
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

    def _tensors(self, attribute: Message, scope: str, name: str) -> Iterator[tuple[str, Stated]]:
        for suffix, tensor in _members(attribute, AttributeField.TENSOR, AttributeField.TENSORS):
            yield suffix, stated_dense(self._file, tensor, scope, name + suffix)
        sparse_fields = AttributeField.SPARSE_TENSOR, AttributeField.SPARSE_TENSORS
        for suffix, tensor in _members(attribute, *sparse_fields):
            yield suffix, stated_sparse(self._file, tensor, scope, name + suffix)

    def _add(
        self, holder: dict[str, Any], key: str, stated: Stated, is_listed: bool = True
    ) -> None:
        holder[key] = None  # keeps its place in the order
        self.slots.append(Slot(holder, key, stated, is_listed))
        self._listed += is_listed
        check_tensor_count(self._listed, self._file)


def _is_listed(stated: Stated, holds_weights: bool) -> bool:
    is_index = not stated.shape or stated.type in ("int64", "int32", "bool")
    return prod(stated.shape) > _FEW_ELEMENTS or (holds_weights and not is_index)


def _members(attribute: Message, one: int, many: int) -> Iterator[tuple[str, Message]]:
    """Each with what its name adds to the attribute's."""
    if one in attribute:
        yield "", attribute.message(one)
    if many in attribute:
        yield from ((f".{at}", member) for at, member in enumerate(attribute.messages(many)))


def _list_of_numbers(attribute: Message, scope: str, name: str) -> Stated | None:
    if AttributeField.FLOATS in attribute:
        data = attribute.packed(AttributeField.FLOATS)
        return Stated(scope, name, "float32", (data.size // 4,), data)
    if AttributeField.INTS in attribute:
        data = attribute.packed(AttributeField.INTS)
        count = sum(map(len, decode_varints(data)))
        return Stated(scope, name, "int64", (count,), data, varints=True)
    return None


def _plain_value(attribute: Message) -> object:
    if AttributeField.REFERENCE in attribute:
        return f"@{attribute.text(AttributeField.REFERENCE)}"
    if AttributeField.INT in attribute:
        return attribute.integer(AttributeField.INT)
    if AttributeField.INTS in attribute:
        return tuple(attribute.integers(AttributeField.INTS))
    if AttributeField.FLOAT in attribute:
        return (0.0, *_floats(attribute.packed(AttributeField.FLOAT)))[-1]
    if AttributeField.FLOATS in attribute:
        return _floats(attribute.packed(AttributeField.FLOATS))
    if AttributeField.STRING in attribute:
        return text_or_blob(attribute.data(AttributeField.STRING))
    if AttributeField.STRINGS in attribute:
        return tuple(attribute.texts(AttributeField.STRINGS))
    if AttributeField.TYPE_PROTO in attribute:
        return _typed("", attribute.message(AttributeField.TYPE_PROTO)).type
    return _UNWRITTEN.get(attribute.integer(AttributeField.KIND), ())


def _floats(data: ByteSource) -> tuple[float, ...]:
    values = np.frombuffer(data.read(0, data.size), "<f4", data.size // 4)
    return tuple(map(plain_number, values))


def domain_name(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _overloaded(name: str, overload: str) -> str:
    return f"{name}:{overload}" if overload else name


def _port(value: Message) -> Port:
    return _typed(value.text(EntryField.KEY), value.message(EntryField.VALUE))


def _typed(name: str, stated: Message) -> Port:
    words = []
    for _ in range(MAX_NESTING):
        wrappers = (TypeField.SEQUENCE, TypeField.OPTIONAL, TypeField.MAP)
        if not (wrapper := next((field for field in wrappers if field in stated), None)):
            break
        words.append(f"{wrapper.name.lower()} of ")
        stated = stated.message(wrapper).message(
            EntryField.VALUE if wrapper is TypeField.MAP else EntryField.KEY
        )
    tensor = stated.message(
        TypeField.TENSOR if TypeField.TENSOR in stated else TypeField.SPARSE_TENSOR
    )
    if code := tensor.integer(EntryField.KEY):
        words.append(type_of_code(code))
    if EntryField.VALUE not in tensor:
        return Port(name, "".join(words))
    shape = tuple(
        axis.integer(EntryField.KEY)
        if EntryField.KEY in axis
        else axis.text(EntryField.VALUE) or None
        for axis in tensor.message(EntryField.VALUE).messages(EntryField.KEY)
    )
    return Port(name, "".join(words), shape)
