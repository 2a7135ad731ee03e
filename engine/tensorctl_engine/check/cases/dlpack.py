"""DLPack hands over the right values or refuses: in, out, and to the framework itself."""

from collections.abc import Iterator
from itertools import product

from tensorctl_engine.check.case import Case, case_id
from tensorctl_engine.check.cases.operand import (
    FLOAT8_DTYPES,
    Operand,
    assorted,
    in_each_dtype,
    ndarray_operands,
)
from tensorctl_engine.check.framework import Target


def cases(target: Target) -> Iterator[Case]:
    on_host = target.place.kind == "cpu"
    importers = target.group("dlpack").items()
    sizes = (Operand("transposed", size="large"), Operand(size="empty"), Operand(size="0d"))
    arrays = (*ndarray_operands(), *in_each_dtype(target), *sizes) if on_host else ()
    for (name, operation), operand in product(importers, arrays):
        if operand.dtype not in ("bfloat16", *FLOAT8_DTYPES):  # NumPy's DLPack has none
            steps = [
                f"data = {operand.data()}",
                f"x = {target.code(operation, x=operand.view('data'))}",
                f"got = {target.read('x')}",
            ]
            yield handed_over(f"{name}_numpy", operand, steps)
    for (name, operation), operand in product(target.group("roundtrip").items(), assorted(target)):
        read = target.read(target.code(operation, x="x"), operand.dtype)
        yield handed_over(name, operand, [*operand.steps(target), f"got = {read}"])
    for operand in assorted(target) if on_host and importers else ():
        if operand.dtype not in ("bfloat16", *FLOAT8_DTYPES):  # NumPy's DLPack has none
            steps = [*operand.steps(target), "got = np.from_dlpack(x)"]
            yield handed_over("to_numpy", operand, steps)


def handed_over(name: str, operand: Operand, steps: list[str]) -> Case:
    reason = None if operand == Operand() else "DLPack lets either side refuse a layout or dtype"
    steps = [*steps, f"expected = {operand.view('data')}"]
    return Case(case_id("dlpack", name, operand), steps, may_refuse=reason)
