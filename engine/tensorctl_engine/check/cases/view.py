"""A view reads as NumPy's does, and a write through it changes its own cells of the base."""

from collections.abc import Iterator
from itertools import product

from tensorctl_engine.check.case import EQUAL, Case, case_id
from tensorctl_engine.check.cases.operand import Operand, assorted, operands
from tensorctl_engine.check.framework import Target

# Braces mark an ndarray, which becomes a tensor on the framework's side.
INDICES = {
    "slice": ":, 1:",
    "integer": "1",
    "element": "1, 2",
    "list": "[1]",
    "tensor": "{np.array([1])}",
    "int32_tensor": "{np.array([1], 'int32')}",
    "mask": "{mask}",
}
# What each in-place operation does, in NumPy. Adapters spell theirs as `write:NAME`.
WRITES = {
    "fill": "{x}[...] = 77",
    "zero": "{x}[...] = 0",
    "add": "{x}[...] += other",
    "multiply": "{x}[...] *= other",
    "scale": "{x}[...] *= 2",
    "negate": "{x}[...] *= -1",
    "clip": "{x}[...] = np.clip({x}, 3, 5)",
    "masked_fill": "{x}[mask] = 77",
    "index_fill": "{x}[1] = 77",
    "index_add": "{x}[1] += other[0]",
    "cumsum": "{x}[...] = np.cumsum({x}, axis=0)",
    "tril": "{x}[...] = np.tril({x})",
    "fill_diagonal": "np.fill_diagonal({x}, 77)",
}
MATRIX_ONLY = ("fill_diagonal",)


def cases(target: Target) -> Iterator[Case]:
    yield from reads(target)
    yield from assignments(target)
    yield from in_place(target)


def reads(target: Target) -> Iterator[Case]:
    for operand in assorted(target):
        steps = [*operand.steps(target), f"expected = {operand.view('data')}"]
        read = f"got = {target.read('x', operand.dtype)}"
        yield Case(case_id("view", "read", operand), [*steps, read])
    for (reader, operation), operand in product(target.group("list").items(), operands(target)):
        yield listed(target, case_id("view", reader, operand), operand, operation)


def listed(target: Target, name: str, operand: Operand, operation: str) -> Case:
    got = f"got = {target.code(operation, x='x')}"
    steps = [*operand.steps(target), got, f"expected = {operand.view('data')}.tolist()"]
    return Case(name, steps, EQUAL)


def inputs(operand: Operand, source: str) -> list[str]:
    """Steps for the `mask` and the `other` operand, where the source uses them."""
    numbers = Operand(given_shape=operand.shape).data(start=101)
    made = {"mask": f"mask = {numbers} % 3 == 0", "other": f"other = {numbers}"}
    return [step for name, step in made.items() if name in source]


def written(target: Target, name: str, operand: Operand, theirs: str, oracle: str) -> Case:
    steps = [*operand.steps_with_base(target), *inputs(operand, oracle), oracle]
    if theirs.startswith("x = "):  # an immutable array answers with a new one
        steps += [f"expected = {operand.view('expected')}", theirs, f"got = {target.read('x')}"]
    else:
        steps += [theirs, f"got = {target.read('base')}"]
    return Case(name, steps)


def assignments(target: Target) -> Iterator[Case]:
    if not target.offers("assign"):
        return
    views = [*operands(target, writable=True), *operands(target, ("transposed",), "large")]
    for (kind, index), operand, value in product(INDICES.items(), views, ("scalar", "tensor")):
        plain_index = index.strip("{}")
        their_index = target.tensor(plain_index) if index != plain_index else index
        number = "77" if value == "scalar" else f"other[{plain_index}]"
        their_value = number if value == "scalar" else target.tensor(f"np.array({number})")
        yield written(
            target,
            case_id("view", f"assign_{kind}", value, operand),
            operand,
            target.code("assign", x="x", index=their_index, value=their_value),
            f"{operand.view('expected')}[{plain_index}] = {number}",
        )


def in_place(target: Target) -> Iterator[Case]:
    arguments = {
        "other": target.tensor("other"),
        "row": target.tensor("other[:1]"),
        "mask": target.tensor("mask"),
        "index": target.tensor("np.array([1])"),
    }
    writes = target.group("write").items()
    for (name, operation), operand in product(writes, operands(target, writable=True)):
        if len(operand.shape) == 2 or name not in MATRIX_ONLY:
            theirs = target.code(operation, x="x", **arguments)
            oracle = WRITES[name].format(x=operand.view("expected"))
            yield written(target, case_id("view", name, operand), operand, theirs, oracle)
