"""A model's graph, subgraphs and functions as one web of operations, free of inner names."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.settings.graph import Graph

_LONGEST_DETOUR = 1000  # ends the walk through a cycle, which no sound graph has


@dataclass(eq=False, slots=True)
class Operation:
    """A node. What its subgraphs give out comes after its own inputs."""

    name: str
    type: str
    domain: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)
    inputs: list[Value | None] = field(default_factory=list)

    def input(self, position: int | None) -> Value | None:
        is_there = position is not None and position < len(self.inputs)
        return self.inputs[position or 0] if is_there else None


class Value(NamedTuple):
    """A result of `maker`, or else a constant, or else an input of the graph."""

    name: str
    maker: Operation | None = None
    position: int = 0  # among its maker's results
    constant: SavedTensor | None = None
    # The nodes that it was looked through on its way, if any.
    quantizer: Operation | None = None
    dequantizer: Operation | None = None


class Web(NamedTuple):
    operations: list[Operation]
    outputs: dict[str, Value]  # the model's, then those of its functions


def web_of(model: Graph) -> Web:
    web = Web([], {})
    web.outputs.update(_add_graph(model, {}, None, web))
    for (domain, name), function in model.functions.items():
        results = _add_graph(function, {}, f"{domain}.{name}", web).values()
        web.outputs.update({f"{domain}.{name}:{at}": value for at, value in enumerate(results)})
    return web


def looked_past(value: Value | None, is_transparent: set[Operation]) -> Value | None:
    """Where `value` comes from, before the operations that only pass their first input on."""
    for _ in range(_LONGEST_DETOUR):
        if not (value and (maker := value.maker) in is_transparent and maker):
            break
        quantizer = maker if maker.type == "QuantizeLinear" else value.quantizer
        dequantizer = maker if maker.type == "DequantizeLinear" else value.dequantizer
        if source := maker.input(0):
            source = source._replace(quantizer=quantizer, dequantizer=dequantizer)
        value = source
    return value


def without(web: Web, is_transparent: set[Operation]) -> Web:
    """Only the operations that an output depends on, less the transparent ones."""
    outputs = {
        name: looked_past(value, is_transparent) or value for name, value in web.outputs.items()
    }
    live = dict.fromkeys(_makers(outputs.values()))
    pending = list(live)
    while pending:
        operation = pending.pop()
        operation.inputs = [looked_past(value, is_transparent) for value in operation.inputs]
        found = [maker for maker in dict.fromkeys(_makers(operation.inputs)) if maker not in live]
        live |= dict.fromkeys(found)
        pending += found
    order = {operation: at for at, operation in enumerate(web.operations)}
    return Web(sorted(live, key=order.__getitem__), outputs)


def unused_count(web: Web) -> int:
    """How many operations no output depends on."""
    return len(web.operations) - len(without(web, set()).operations)


def _makers(values: Iterable[Value | None]) -> list[Operation]:
    return [value.maker for value in values if value and value.maker]


def _add_graph(
    graph: Graph, outer: Mapping[str, Value], label: str | None, web: Web
) -> dict[str, Value]:
    """Its outputs. The inputs of a graph that has a `label` are known only by their positions."""
    own = {name: Value(name, constant=saved) for name, saved in graph.constants.items()}
    for at, port in enumerate(graph.inputs):
        own[port.name] = Value(port.name if label is None else f"{label}:{at}")
    operations = []
    for node in graph.nodes:
        name = node.name or next(filter(None, node.outputs), node.op_type)
        operations.append(operation := Operation(name, node.op_type, node.domain))
        own |= {out: Value(out, operation, at) for at, out in enumerate(node.outputs) if out}
    visible = ChainMap(own, *getattr(outer, "maps", ()))
    for node, operation in zip(graph.nodes, operations, strict=True):
        operation.inputs = [
            visible.get(name, Value(name)) if name else None for name in node.inputs
        ]
        while operation.inputs and operation.inputs[-1] is None:
            operation.inputs.pop()
        subgraphs = node.subgraphs
        operation.attributes = {k: v for k, v in node.attributes.items() if k not in subgraphs}
        if node.op_type == "Split":  # which splits evenly among as many results as it has
            operation.attributes.setdefault("num_outputs", len(node.outputs))
        for key in sorted(subgraphs):
            inner = f"{label}/{key}" if label else key
            operation.inputs += _add_graph(subgraphs[key], visible, inner, web).values()
        web.operations.append(operation)
    outputs = {port.name: visible.get(port.name, Value(port.name)) for port in graph.outputs}
    defaults = (each for each in operations if each.domain == "function")
    return outputs | {each.name: Value(each.name, each) for each in defaults}
