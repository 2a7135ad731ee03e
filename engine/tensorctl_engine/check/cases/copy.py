"""A copy fills the destination's own cells, for every pair of layouts and of places."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tensorctl_engine.check.case import Case, case_id
from tensorctl_engine.check.cases.operand import (
    DEGENERATE,
    Operand,
    assorted,
    in_each_dtype,
    operands,
)
from tensorctl_engine.check.framework import Target

Pair = tuple[Operand, Operand]


def cases(target: Target) -> Iterator[Case]:
    yield from on_one_place(target)
    yield from across_places(target)
    yield from moves(target)
    yield from clones(target)


def layout_pairs(target: Target) -> Iterator[Pair]:
    for source, destination in product(operands(target), operands(target, writable=True)):
        shape = max(source.shape, destination.shape, key=len)
        yield (
            replace(source, given_shape=shape),
            replace(destination, given_shape=shape, dtype=source.dtype),
        )
    for layouts in (("dense", "dense"), ("transposed", "dense"), ("stepped", "transposed")):
        yield Operand(layouts[0], size="large"), Operand(layouts[1], size="large")


def copied(operation: str, pair: Pair, origin: Target | None, into: Target, *suffix: str) -> Case:
    """Copy from a tensor on `origin`, or from an ndarray, and look at the destination's base."""
    source, destination = pair
    ndarray = source.view("values")
    steps = [
        *destination.steps_with_base(into),
        f"values = {source.data(start=101)}",
        f"source = {source.tensor(origin, 'values') if origin else ndarray}",
        f"{destination.view('expected')}[...] = {ndarray}",
        into.code(operation, x="x", source="source"),
        f"got = {into.read('base', destination.dtype)}",
    ]
    method = operation.partition(":")[2]
    return Case(case_id("copy", method, source.layout, "into", destination, *suffix), steps)


def on_one_place(target: Target) -> Iterator[Case]:
    others = [*in_each_dtype(target), *DEGENERATE]
    pairs = [*layout_pairs(target), *((operand, operand) for operand in others)]
    for operation, pair in product(target.group("copy").values(), pairs):
        yield copied(operation, pair, target, target)
    for operation, pair in product(target.group("upload").values(), layout_pairs(target)):
        if pair[0].layout in ("dense", "transposed", "reversed"):
            yield copied(operation, pair, None, target)


def across_places(target: Target) -> Iterator[Case]:
    jobs = product(target.neighbours().items(), target.group("transfer").values())
    for (role, other), operation in jobs:
        for pair in layout_pairs(target):
            both_ways = [copied(operation, pair, other, target, "from", role)]
            if role != "card":  # the other card's own run covers that way
                both_ways.append(copied(operation, pair, target, other, "to", role))
            yield from (replace(case, cards=target.cards(other)) for case in both_ways)


def duplicated(name: str, operand: Operand, origin: Target, call: str, cards: int = 0) -> Case:
    """`call` makes a new tensor from `x`."""
    preamble = ["import copy"] if call.startswith("copy.") else []
    return Case(name, operand.steps_through(origin, call), preamble=preamble, cards=cards)


def moves(target: Target) -> Iterator[Case]:
    if not target.offers("move"):
        return
    for (role, other), operand in product(target.neighbours().items(), operands(target)):
        for way, origin, goal in (("from", other, target), ("to", target, other)):
            name = case_id("copy", "move", operand, way, role)
            yield duplicated(name, operand, origin, goal.code("move", x="x"), target.cards(other))


def clones(target: Target) -> Iterator[Case]:
    for (name, operation), operand in product(target.group("clone").items(), assorted(target)):
        call = target.code(operation, x="x")
        yield duplicated(case_id("copy", name, operand), operand, target, call)
