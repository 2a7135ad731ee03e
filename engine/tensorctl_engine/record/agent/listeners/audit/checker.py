"""Checking one call: copy its inputs before it runs, then examine it and write the result."""

from __future__ import annotations

import importlib
import os
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...events import BACKWARD, Context, Operation
from .calls import Call, Slot, case_id, mapped
from .examination import Examination
from .inputs import CPU, CannotCheckError, Input
from .misses import Results
from .repro import write_repro

# Of a call's inputs together. Checking takes about 25 bytes for each.
MOST_ELEMENTS = 2**27
Row = dict[str, Any]


class Begun(NamedTuple):
    call: Call
    site: Row
    written: list[Any]  # the program's own tensors


class Checker:
    """`write` adds a line to the journal."""

    def __init__(self, context: Context, tensor_type: type, write: Callable[[Row], None]) -> None:
        self.framework: Any = importlib.import_module(f".{context.framework}", __package__)
        self._context, self._tensor_type, self._write = context, tensor_type, write
        self._due_for_gradients: deque[tuple[Call, Row]] = deque()
        self._has_repro: set[str] = set()

    def begin(self, operation: Operation) -> Begun | None:
        source, forward = operation.source, operation.forward
        site = {
            "framework": self._context.framework,
            "version": self.framework.version(),
            "module": operation.module,
            "file": source and source.file,
            "line": source and source.line,
            "backward_of": forward.name if forward and operation.phase == BACKWARD else None,
        }
        try:
            call, written = self._copied(operation)
        except CannotCheckError as why:
            operator, leaves = operation.operator, list[Any]()
            mapped([*operation.args, *operation.kwargs.values()], leaves.append)
            first = next(each for each in leaves if isinstance(each, self._tensor_type))
            row = {**site, "place": self.framework.place_of(first), "call": operator.full_name}
            self._write({**row, **_unchecked(operator.name, why)})
            return None
        self._write({**_row(call, site), "running": "program"})
        return Begun(call, site, written)

    def _copied(self, operation: Operation) -> tuple[Call, list[Any]]:
        framework, operator = self.framework, operation.operator
        habits = framework.habits(operator)
        if habits.unchecked:
            raise CannotCheckError(habits.unchecked)
        named = [
            *zip(framework.argument_names(operation), operation.args),
            *operation.kwargs.items(),
        ]
        if why := framework.why_unchecked(operator, dict(named)):
            raise CannotCheckError(why)
        writes: list[Any] = []
        mapped(operation.written, writes.append)
        found: list[tuple[str, Any]] = []

        def without_tensors(name: str, argument: Any) -> Any:
            first = len(found)

            def slot(leaf: Any) -> Any:
                if not isinstance(leaf, self._tensor_type):
                    return leaf
                found.append((name if leaf is argument else f"{name}[{len(found) - first}]", leaf))
                return Slot(len(found) - 1)

            return mapped(argument, slot)

        arguments = [(name, without_tensors(name, argument)) for name, argument in named]
        if sum(framework.size(tensor) for _, tensor in found) > MOST_ELEMENTS:
            raise CannotCheckError(f"its inputs have over {MOST_ELEMENTS:,} elements")
        inputs: list[Input] = []
        written: list[Any] = []
        for name, tensor in found:
            # In `x.add_(x)`, only the copy for the first place is written.
            is_written = _is_among(tensor, writes) and not _is_among(tensor, written)
            inputs.append(framework.copy_input(name, tensor)._replace(is_written=is_written))
            written += [tensor] * is_written
        call = Call(operator, habits, arguments, len(operation.args), inputs)
        return call, [framework.cells_of(each) for each in written]

    def end(self, operation: Operation) -> None:
        call, site, written = operation.state
        operation.state, result = None, operation.result
        self._examine(call, site, lambda: self.framework.results_of(call, result, written))
        if any(each.learns for each in call.inputs):
            due = [call._replace(checks_gradients=True)]

            def make_due() -> None:
                if due:  # a graph that is kept can run again
                    self._due_for_gradients.append((due.pop(), site))

            self.framework.after_its_backward(call, result, make_due)

    def check_gradients(self) -> None:
        """Of the calls that a backward pass has been through."""
        while self._due_for_gradients:
            call, site = self._due_for_gradients.popleft()
            self._examine(call, site, lambda: None)

    def _examine(self, call: Call, site: Row, found: Callable[[], Results | None]) -> None:
        row = _row(call, site)
        self._write({**row, "running": "copies"})
        try:
            with (
                self.framework.random_state_kept(call),
                np.errstate(all="ignore"),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                row.update(self._judged(call, row["id"], found()))
        except CannotCheckError as why:
            row.update(_unchecked(call.name, why))
        except Exception as error:  # such as too little memory for the copies
            row.update(
                _unchecked(call.name, f"checking it raised {type(error).__name__}: {error}"[:200])
            )
        self._write(row)

    def _judged(self, call: Call, name: str, found: Results | None) -> Row:
        if call.checks_gradients and any(each.is_written and each.learns for each in call.inputs):
            raise CannotCheckError("it works in place")
        verdict = Examination(self.framework, call).verdict(found)
        row: Row = {"status": verdict.status, "cause": verdict.cause, "reason": verdict.reason}
        if verdict.miss:
            row.update(got=verdict.miss.got, expected=verdict.miss.expected)
            row["expected_from"] = "float64" if verdict.reference.dtype else "dense"
        if (
            verdict.status == "fail"
            and self._context.settings["repros"]
            and name not in self._has_repro
        ):
            self._has_repro.add(name)
            file = f"{os.getpid()}-{self._context.framework}-{len(self._has_repro)}.npz"
            row["inputs"] = os.path.join(self._context.folder, file)
            row["repro"] = write_repro(self.framework, call, verdict, row["inputs"])
        return row


def _row(call: Call, site: Row) -> Row:
    place = next((each.place for each in call.inputs if each.place != CPU), CPU)
    return {**site, "id": case_id(call.name, call.kind), "place": place, "call": call.describe()}


def _unchecked(name: str, why: object) -> Row:
    """It has an id of its own, so that no call of its kind that passed can stand for it."""
    return {"id": case_id(name, str(why)), "status": "unsupported", "reason": str(why)}


def _is_among(tensor: Any, tensors: list[Any]) -> bool:
    return any(tensor is each for each in tensors)
