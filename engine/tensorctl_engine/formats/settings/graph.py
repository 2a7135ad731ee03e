"""An ONNX model's graph, as plain records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple


class Node(NamedTuple):
    name: str  # often empty
    op_type: str
    domain: str  # empty for ONNX's own operators
    inputs: tuple[str, ...]  # an optional one that is left out is empty
    outputs: tuple[str, ...]
    # Those that the file states: a number, text, a tuple of either, a SavedTensor or a Graph.
    attributes: Mapping[str, Any]

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {key: value for key, value in self.attributes.items() if isinstance(value, Graph)}


class Port(NamedTuple):
    """An input or an output of a graph."""

    name: str
    type: str = ""  # such as "float32" or "sequence of int64"; empty where it is not stated
    # Each axis is a size, a symbol, or None. The whole is None where it is not stated.
    shape: tuple[int | str | None, ...] | None = None


class Graph(NamedTuple):
    nodes: Sequence[Node]  # all but the Constant nodes, whose values are in `constants`
    inputs: Sequence[Port]  # all but those that have an initialiser
    outputs: Sequence[Port]
    # SavedTensors, by the names that nodes use. Each one's own `name` is the one that it has among
    # the file's tensors, or None for a small one that is not listed there.
    constants: Mapping[str, Any]
    # Only a model's main graph has these two. Both have "" for ONNX's own domain.
    opsets: Mapping[str, int] = MappingProxyType({})
    functions: Mapping[tuple[str, str], Graph] = MappingProxyType({})  # by domain and op_type

    def scopes(self) -> Iterator[tuple[Graph, Mapping[str, Any]]]:
        """This graph, its subgraphs and its functions, each with the constants that it sees."""
        pending = [(graph, graph.constants) for graph in (*self.functions.values(), self)]
        while pending:
            graph, visible = pending.pop()
            yield graph, visible
            for node in graph.nodes:
                pending += [(sub, {**visible, **sub.constants}) for sub in node.subgraphs.values()]
