"""The listener of `audit`. It checks the first few calls of each kind, and writes a line for each.

Each line of a process's journal is a JSON object. One with `running` says what is about to run,
so that a death there can be named. One with `note` is for the report. Any other is a result.
"""

from __future__ import annotations

import importlib
import json
import os
import threading
from collections.abc import Hashable
from functools import cached_property
from typing import Any

from ...events import Context, Listener, Operation

# How often one call is checked.
TIMES = 3
# On the same tensors. Further flags are more likely a count of steps than an axis.
MOST_SETS_OF_FLAGS = 32
_FLAGS = (int, bool, str, type(None))


class Auditor(Listener):
    wants_operations = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._times: dict[Hashable, dict[Hashable, int]] = {}
        self._has_run_backward = False
        self._notes: set[str] = set()
        self._lock = threading.Lock()

    @cached_property
    def _checker(self) -> Any:
        """Imported late, since it needs NumPy and every Python process loads this module."""
        module = importlib.import_module(".checker", __name__)
        return module.Checker(self.context, self.framework.Tensor, self._write)

    def before_operation(self, operation: Operation) -> None:
        checker = self._checker
        if checker.framework.habits(operation.operator).is_ignored:
            return
        tensors: list[Hashable] = []
        flags = self._flags([*operation.args, *operation.kwargs.values()], tensors)
        if not tensors:
            return
        circumstances = checker.framework.circumstances(operation)
        has_run_backward = circumstances and self._has_run_backward
        key = operation.operator.full_name, circumstances, has_run_backward, *tensors
        times = self._times.setdefault(key, {})
        if times.get(flags, 0) < TIMES and (flags in times or len(times) < MOST_SETS_OF_FLAGS):
            times[flags] = times.get(flags, 0) + 1
            operation.state = checker.begin(operation)

    def _flags(self, values: Any, tensors: list[Hashable]) -> Hashable:
        """The axes, flags and dtypes among `values`. The traits of each tensor go to `tensors`."""
        flags: list[Hashable] = []
        for value in values:
            if isinstance(value, self.framework.Tensor):
                tensors.append(self._checker.framework.traits(value))
            elif isinstance(value, _FLAGS):
                flags.append(value)
            elif isinstance(value, (list, tuple)):
                flags.append(self._flags(value, tensors))
            elif not (isinstance(value, float) or hasattr(value, "shape")):
                flags.append(str(value))
        return tuple(flags)

    def after_operation(self, operation: Operation) -> None:
        if operation.state is not None:
            self._checker.end(operation)

    def backward_ended(self) -> None:
        self._has_run_backward = True
        self._checker.check_gradients()

    def close(self) -> None:
        if self._times:
            self._checker.check_gradients()

    def out_of_sight(self, what: str) -> None:
        self._note(f"{what} is out of sight")

    def failed(self, error: Exception) -> None:
        self._note(f"some calls were missed: {type(error).__name__}: {error}"[:300])

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._write({"note": text})

    def _write(self, line: dict[str, Any]) -> None:
        name = f"{os.getpid()}-{self.context.framework}.jsonl"
        with (
            self._lock,
            open(os.path.join(self.context.folder, name), "a", encoding="ascii") as file,
        ):
            file.write(json.dumps(line) + "\n")


LISTENER = Auditor
