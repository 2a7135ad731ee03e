"""DLPack hands over the right values or refuses: in, out, and to the framework itself."""

from collections.abc import Iterator
from itertools import product

from tensorctl_engine.check.case import Case, case_id
from tensorctl_engine.check.cases.operand import NUMPY_DTYPES, Operand, assorted, ndarray_operands
from tensorctl_engine.check.framework import Target


def cases(target: Target) -> Iterator[Case]:
    importers = target.group("dlpack") if target.place.kind == "cpu" else {}
    for (name, operation), operand in product(importers.items(), ndarray_operands(target)):
        if operand.dtype in NUMPY_DTYPES:
            steps = [
                f"data = {operand.data()}",
                f"x = {target.code(operation, x=operand.view('data'))}",
                f"got = {target.read('x')}",
            ]
            yield handed_over(f"{name}_numpy", operand, steps)
    for (name, operation), operand in product(target.group("roundtrip").items(), assorted(target)):
        read = target.read(target.code(operation, x="x"), operand.dtype)
        yield handed_over(name, operand, [*operand.steps(target), f"got = {read}"])
    for operand in assorted(target):
        if importers and operand.dtype in NUMPY_DTYPES:
            steps = [*operand.steps(target), "got = np.from_dlpack(x)"]
            yield handed_over("to_numpy", operand, steps)


def handed_over(name: str, operand: Operand, steps: list[str]) -> Case:
    reason = None if operand == Operand() else "DLPack lets either side refuse a layout or dtype"
    steps = [*steps, f"expected = {operand.view('data')}"]
    return Case(case_id("dlpack", name, operand), steps, may_refuse=reason)
