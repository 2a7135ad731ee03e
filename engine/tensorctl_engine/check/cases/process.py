"""A tensor keeps its values on the way to another process."""

import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorctl_engine.check.case import EQUAL, Case, case_id
from tensorctl_engine.check.cases.create import ways
from tensorctl_engine.check.cases.operand import DEGENERATE, Operand, assorted, operands
from tensorctl_engine.check.framework import Target


def cases(target: Target) -> Iterator[Case]:
    for operand in assorted(target):
        steps = operand.steps_through(target, "pickle.loads(pickle.dumps(x))")
        yield Case(case_id("process", "pickle", operand), steps, preamble=["import pickle"])
    # A spawned child imports the framework anew, which takes seconds: one layout has to do.
    yield sent_to_child(target, "spawn", Operand("transposed"))
    if not target.offers("fork"):
        return
    if target.on_card:  # CUDA does not survive a fork
        yield from built_in_forked_child(target)
        return
    others = [Operand(dtype=dtype) for dtype in target.dtypes("int64", "bfloat16", "complex64")]
    for operand in (*operands(target), *others, *DEGENERATE):
        yield sent_to_child(target, "fork", operand)


def sent_to_child(target: Target, method: str, operand: Operand) -> Case:
    child = ["def child(x):", f"    return {target.read('x', operand.dtype)}"]
    steps = [*operand.steps(target), f"expected = {operand.view('data')}"]
    return in_child(target, case_id("process", "queue", method, operand), method, child, steps)


def built_in_forked_child(target: Target) -> Iterator[Case]:
    """Once the parent has used the card, any start of CUDA in a forked child is an error."""
    for way, made in ways(target.on_host()).items():
        child = ["def child(_):", f"    {made}", '    return "built"']
        steps = [f"on_card = {target.tensor('[1.0]')}", "x = None", 'expected = "built"']
        case = in_child(target, case_id("process", "fork_builds_on_cpu", way), "fork", child, steps)
        yield replace(case, verdict=EQUAL, cards=1)


def in_child(
    target: Target, name: str, method: str, child: Sequence[str], steps: Sequence[str]
) -> Case:
    """A case whose `got` is `child(x)`. A pool uses the same queues, and notices a death."""
    preamble = [
        *([target.code("share")] if target.offers("share") else []),
        "from concurrent.futures import ProcessPoolExecutor",
        "from multiprocessing import get_context",
        "",
        *child,
    ]
    send = [
        f'with ProcessPoolExecutor(1, get_context("{method}")) as pool:',
        "    got = pool.submit(child, x).result()",
    ]
    lacking = method not in multiprocessing.get_all_start_methods()
    skip = f"this system has no {method}" if lacking else None
    return Case(name, [*steps, *send], preamble=preamble, alone=True, skip=skip)
