"""Where an ONNX graph reads constants as quantised values, and with which scales."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor

if TYPE_CHECKING:
    from tensorctl_engine.formats.settings.graph import Graph, Node

# What ONNX Runtime's quantisers add to a weight's name.
_ENDING = re.compile(r"(?<=.)(_Transposed)?(_quantized|(_DQ)?_Q\d)$")
# Chains of nodes are followed this far, so that a graph with a cycle ends.
_LONGEST_CHAIN = 16
# These move elements without changing them, so that one scale for all of them still holds.
_MOVES = ("Gather", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split")


class Operand(NamedTuple):
    """Which of a node's inputs are one quantised value."""

    codes: int
    scale: int | None  # None where it multiplies the node's result instead
    zero: int
    axis: int = -1  # along which several scales lie, unless an attribute says


_FIRST, _SECOND = Operand(0, 1, 2), Operand(3, 4, 5)
OPERANDS: Mapping[str, Sequence[Operand]] = {
    "DequantizeLinear": [_FIRST],
    "QLinearMatMul": [_FIRST._replace(axis=-2), _SECOND],
    "QLinearConv": [_FIRST, _SECOND._replace(axis=0)],
    "QGemm": [_FIRST, _SECOND],
    "QLinearAdd": [_FIRST, _SECOND],
    "QLinearMul": [_FIRST, _SECOND],
    "QLinearWhere": [Operand(codes=1, scale=2, zero=3), Operand(codes=4, scale=5, zero=6)],
    "MatMulInteger": [
        Operand(codes=0, scale=None, zero=2, axis=-2),
        Operand(codes=1, scale=None, zero=3),
    ],
    "ConvInteger": [Operand(codes=1, scale=None, zero=3, axis=0)],
    "DynamicQuantizeMatMul": [Operand(codes=1, scale=2, zero=3)],
    "MatMulIntegerToFloat": [Operand(codes=0, scale=2, zero=4), Operand(codes=1, scale=3, zero=5)],
    "MatMulNBits": [Operand(codes=1, scale=2, zero=3)],
    "GatherBlockQuantized": [Operand(codes=0, scale=2, zero=3)],
    "QAttention": [Operand(codes=0, scale=3, zero=6), Operand(codes=1, scale=4, zero=7)],
    "QEmbedLayerNormalization": [Operand(codes=n, scale=n + 6, zero=n + 11) for n in range(2, 7)],
    "DynamicQuantizeLSTM": [Operand(codes=1, scale=8, zero=9), Operand(codes=2, scale=10, zero=11)],
}
# The input that is an int32 bias, under the product of the two operands' scales.
BIASES = {"QLinearConv": 8, "QGemm": 6}
# The input that a product takes on its right.
_RIGHT_FACTORS = {
    **dict.fromkeys(("MatMul", "Gemm", "MatMulInteger", "MatMulNBits"), 1),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), 1),
    **dict.fromkeys(("QLinearMatMul", "QGemm"), 3),
}


def weight_stem(name: str) -> str:
    """The name of some codes, less what the quantiser added to that of their weight."""
    return _ENDING.sub("", name)


def operands_of(node: Node) -> Sequence[Operand]:
    if node.op_type == "QLinearConcat":
        return [Operand(at, at + 1, at + 2) for at in range(2, len(node.inputs), 3)]
    return OPERANDS.get(node.op_type, ())


def input_of(node: Node, position: int | None) -> str:
    """Empty for an optional one that is left out."""
    return node.inputs[position] if position is not None and position < len(node.inputs) else ""


class Flow:
    """One graph or subgraph, with the nodes that make and use each of its values."""

    def __init__(self, graph: Graph, constants: Mapping[str, SavedTensor]) -> None:
        self.nodes = graph.nodes
        self.constants = constants
        self.maker = {output: node for node in graph.nodes for output in node.outputs if output}
        self.users: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in dict.fromkeys(node.inputs):
                self.users[name].append(node)

    def source(self, value: str, through: Sequence[str]) -> tuple[SavedTensor | None, list[Node]]:
        """The constant that `value` comes from by nodes of those types, and these, last first."""
        passed: list[Node] = []
        while value not in self.constants and len(passed) < _LONGEST_CHAIN:
            node = self.maker.get(value)
            if node is None or node.op_type not in ("Identity", *through):
                break
            passed.append(node)
            value = input_of(node, 0)
        return self.constants.get(value), [node for node in passed if node.op_type != "Identity"]

    def constant(self, value: str) -> SavedTensor | None:
        return self.source(value, ())[0]

    def codes(self, value: str) -> tuple[SavedTensor | None, list[Node]]:
        """As `source`, for a quantised input. A float constant may be quantised on its way."""
        return self.source(value, (*_MOVES, "QuantizeLinear"))

    def scale(self, node: Node, operand: Operand) -> str:
        """The name of the operand's scale, or else nothing."""
        if operand.scale is not None:
            return input_of(node, operand.scale)
        quantizer = self.maker.get(input_of(node, 1 - operand.codes))
        theirs = quantizer and quantizer.op_type == "QuantizeLinear" and input_of(quantizer, 1)
        for product, value in islice(self._products_after(node), 2):
            factors = [name for name in product.inputs if name != value]
            if len(factors) == 1 and (inner := self.maker.get(factors[0])):
                factors = list(inner.inputs) if inner.op_type == "Mul" else factors
            if theirs in factors:
                factors.remove(theirs)
            if constants := list(filter(self.constant, factors)):
                return constants[0] if len(constants) == 1 else ""
        return ""

    def _products_after(self, node: Node) -> Iterator[tuple[Node, str]]:
        """Each Mul that the node's result goes through in turn, and the name it has there."""
        for _ in range(_LONGEST_CHAIN):
            value = node.outputs[0] if node.outputs else ""
            if len(users := self.users.get(value, [])) != 1:
                return
            (node,) = users
            if node.op_type == "Mul":
                yield node, value
            elif node.op_type != "Cast":
                return


def flows(checkpoint: Checkpoint) -> Iterator[tuple[str, Flow]]:
    """Every graph and subgraph, with what the names of its tensors start with."""
    for prefix, graph in checkpoint.graphs.items():
        for scope, constants in graph.scopes():
            yield prefix, Flow(scope, constants)


def scales_and_zero_points(flow: Flow) -> Iterator[SavedTensor]:
    """The constants that any quantised operator takes for such."""
    for node in flow.nodes:
        operands = operands_of(node)
        names = [flow.scale(node, operand) for operand in operands]
        names += [input_of(node, operand.zero) for operand in operands]
        if node.op_type.startswith(("QLinear", "QuantizeLinear", "QGemm")):
            values = {0, BIASES.get(node.op_type), *(operand.codes for operand in operands)}
            values -= {0} if node.op_type == "QLinearConcat" else set()
            names += [name for at, name in enumerate(node.inputs) if at not in values]
        yield from filter(None, map(flow.constant, names))


def right_factors(checkpoint: Checkpoint) -> dict[str, set[bool]]:
    """For each constant on the right of a matrix product, whether each product transposes it."""
    found: dict[str, set[bool]] = defaultdict(set)
    for prefix, flow in flows(checkpoint):
        for node in flow.nodes:
            value = input_of(node, _RIGHT_FACTORS.get(node.op_type))
            saved, _ = flow.source(value, ("DequantizeLinear", "QuantizeLinear", "Cast"))
            if saved and saved.name:
                found[prefix + saved.name].add(bool(node.attributes.get("transB")))
    return found
