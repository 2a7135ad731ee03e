"""moveaxis follows NumPy's rules for every dtype, and leaves its arguments alone."""

from collections.abc import Iterator

from tensorctl_engine.check.case import EQUAL, Case, case_id, raises
from tensorctl_engine.check.cases.operand import Operand, assorted
from tensorctl_engine.check.framework import Target

CUBE = Operand(given_shape=(2, 3, 4))
MOVES = {
    "first_to_last": (0, -1),
    "last_to_first": (-1, 0),
    "in_place": (1, 1),
    "two": ((0, 1), (-1, -2)),
    "two_crossed": ((2, 0), (0, 1)),
    "every_axis": ((0, 1, 2), (1, 2, 0)),
    "lists": ([0, -1], [-1, 1]),
}
BAD_MOVES = {
    "source_repeated": ((0, 0), (1, 2)),
    "source_aliased": ((2, -1), (0, 1)),
    "destination_repeated": ((0, 1), (2, 2)),
    "destination_aliased": ((0, 1), (2, -1)),
    "source_too_high": (3, 0),
    "source_too_low": (-4, 0),
    "destination_too_high": (0, 3),
    "destination_too_low": (0, -4),
    "unequal_lengths": ((0, 1), (2,)),
}


def cases(target: Target) -> Iterator[Case]:
    if not target.offers("moveaxis"):
        return
    for operand in assorted(target):
        if operand.shape:
            yield moved(target, case_id("moveaxis", "values", operand), operand, 0, -1)
    for name, (source, destination) in MOVES.items():
        yield moved(target, case_id("moveaxis", "axes", name), CUBE, source, destination)
    for name, (source, destination) in BAD_MOVES.items():
        steps = [*CUBE.steps(target), call(target, (0, 1), (1, 2))]
        verdict = raises(call(target, source, destination))
        yield Case(case_id("moveaxis", "bad_axes", name), steps, verdict)
    steps = [
        *CUBE.steps(target),
        "source, destination = [-1], [-2]",
        call(target, "source", "destination"),
        "got = [source, destination]",
        "expected = [[-1], [-2]]",
    ]
    yield Case("moveaxis/arguments-unchanged", steps, EQUAL)


def call(target: Target, source: object, destination: object) -> str:
    return target.code("moveaxis", x="x", source=source, destination=destination)


def moved(target: Target, name: str, operand: Operand, source: object, destination: object) -> Case:
    steps = [
        *operand.steps(target),
        f"expected = np.moveaxis({operand.view('data')}, {source}, {destination})",
        f"got = {target.read(call(target, source, destination), operand.dtype)}",
    ]
    return Case(name, steps)
