"""As much of an ONNX model as recording needs, read without the `onnx` package."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

# The numbers of fields in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_OUTPUT = 1, 5, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_TYPE, _NODE_ATTRIBUTE, _NODE_METADATA = (
    1,
    2,
    3,
    4,
    5,
    9,
)
_ATTRIBUTE_NAME, _ATTRIBUTE_INTEGER, _ATTRIBUTE_GRAPH = 1, 3, 6
_TENSOR_LENGTHS, _TENSOR_TYPE, _TENSOR_NAME, _TENSOR_BYTES = 1, 2, 8, 9
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_VALUE_NAME = 1

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}

_BYTE_TYPES = {2: "uint8", 3: "int8"}
# The relative error of rounding weights to a type, where their own spread is not at hand.
_USUAL_ROUNDING = {2: 0.02, 3: 0.02, 17: 0.03, 18: 0.03, 19: 0.06, 20: 0.06, 21: 0.12, 22: 0.12}
_MOST_ROUNDING = 0.25
_WEIGHTS_SAMPLED = 1 << 16
# For a node that gives codes: which of its inputs is their scale. The zero point is the next.
_SCALE_INPUT = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QGemm": 7,
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 3),
}


class Node(NamedTuple):
    name: str
    type: str
    inputs: list[str]
    outputs: list[str]
    module: str  # that it was exported from, where the exporter says
    has_subgraph: bool
    bits: int | None  # of the weights that it unpacks
    weight_rounding: float = 0.0

    @property
    def quantizer(self) -> list[str]:
        """The names of the scale, and of any zero point, of its first output."""
        if self.type == "DynamicQuantizeLinear":
            return self.outputs[1:]
        at = _SCALE_INPUT.get(self.type)
        return [] if at is None else list(filter(None, self.inputs[at : at + 2]))


def computing_nodes(model: bytes, inputs: Iterable[str]) -> list[Node]:
    """In order of execution, the nodes whose results depend on the graph's `inputs`."""
    graph = _fields(_fields(memoryview(model))[_MODEL_GRAPH][0])
    roundings = dict(map(_weight_rounding, graph[_GRAPH_INITIALIZER]))
    varying, found = set(inputs), []
    for node in map(_node, graph[_GRAPH_NODE]):
        rounding = max((roundings.get(name, 0.0) for name in node.inputs), default=0.0)
        if node.bits:
            rounding = min(2.0 ** (1 - node.bits), _MOST_ROUNDING)
        if node.has_subgraph or varying.intersection(node.inputs):
            varying.update(filter(None, node.outputs))
            found.append(node._replace(weight_rounding=rounding))
        else:
            roundings.update(dict.fromkeys(node.outputs, rounding))
    return found


def with_outputs(model: bytes, names: Iterable[str]) -> bytes:
    """Protobuf merges a message that is appended to another."""
    outputs = (_delimited(_GRAPH_OUTPUT, _delimited(_VALUE_NAME, name.encode())) for name in names)
    return model + _delimited(_MODEL_GRAPH, b"".join(outputs))


def _node(message: memoryview) -> Node:
    fields = _fields(message)
    attributes = {
        _text(each[_ATTRIBUTE_NAME]): each for each in map(_fields, fields[_NODE_ATTRIBUTE])
    }
    metadata = {_text(each[_ENTRY_KEY]): each for each in map(_fields, fields[_NODE_METADATA])}
    name = _text(fields[_NODE_NAME])
    module = ".".join(name.split("/")[1:-1])  # as in /encoder/layer.3/output/dense/Add
    if scopes := metadata.get("pkg.torch.onnx.name_scopes"):  # the last is the node's own
        module = "".join(re.findall(r"'(.*?)'", _text(scopes[_ENTRY_VALUE]))[-2:-1])
    bits = attributes["bits"][_ATTRIBUTE_INTEGER] if "bits" in attributes else []
    return Node(
        name=name,
        type=_text(fields[_NODE_TYPE]),
        inputs=[_text([each]) for each in fields[_NODE_INPUT]],
        outputs=[_text([each]) for each in fields[_NODE_OUTPUT]],
        module=module,
        has_subgraph=any(each[_ATTRIBUTE_GRAPH] for each in attributes.values()),
        bits=bits[0] if bits else None,
    )


def _weight_rounding(message: memoryview) -> tuple[str, float]:
    """A rounding errs by 1/sqrt(12) of a step. Zero points have at most one axis."""
    fields = _fields(message)
    name, kind = _text(fields[_TENSOR_NAME]), next(iter(fields[_TENSOR_TYPE]), 0)
    if len(fields[_TENSOR_LENGTHS]) < 2:
        return name, 0.0
    if kind in _BYTE_TYPES and fields[_TENSOR_BYTES]:
        codes = np.frombuffer(fields[_TENSOR_BYTES][0], _BYTE_TYPES[kind])
        sample = codes[:: codes.size // _WEIGHTS_SAMPLED | 1]
        if sample.size and (spread := float(sample.std())):
            return name, min(12**-0.5 / spread, _MOST_ROUNDING)
    return name, _USUAL_ROUNDING.get(kind, 0.0)


def _text(values: list[Any]) -> str:
    return bytes(values[0]).decode(errors="replace") if values else ""


def _fields(message: memoryview) -> dict[int, list[Any]]:
    """The values of each field: numbers, or else bytes."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            value, at = _varint(message, at)
            fields[number].append(value)
            continue
        length, at = (
            _varint(message, at) if wire_type == _DELIMITED else (_FIXED_WIDTHS[wire_type], at)
        )
        fields[number].append(message[at : at + length])
        at += length
    return fields


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte, at = message[at], at + 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at


def _delimited(number: int, content: bytes) -> bytes:
    length, encoded = len(content), bytearray([number * 8 + _DELIMITED])
    while length >= 0x80:
        length, low = divmod(length, 0x80)
        encoded.append(low | 0x80)
    return bytes([*encoded, length]) + content
