"""A call that the program made, with copies of its tensors."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...events import Operator
from .inputs import Input, Trial

MOST_LISTED = 6


class Habits(NamedTuple):
    """What has to be known of an operator to check it fairly."""

    is_ignored: bool = False  # it computes no values, as a view or an allocation
    unchecked: str | None = None  # why it must not or cannot run again
    keeps_dtype: bool = False  # it has no float64 kernel on the CPU that would give the same
    saves_state: bool = False  # the results after its first are for its own backward pass
    has_ties: bool = False  # it orders or picks elements, and may take any of equal ones
    overwrites: bool = False  # any of several writes to one cell may be the last


class Slot(NamedTuple):
    """Where a tensor stood among the arguments."""

    position: int


class Source(str):
    """Text that `repr` leaves as it is."""

    def __repr__(self) -> str:
        return str(self)


def mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    """Lists and tuples, with each leaf changed."""
    if isinstance(nest, (list, tuple)) and not isinstance(nest, Slot):
        members = [mapped(member, change) for member in nest]
        return members if isinstance(nest, list) else tuple(members)
    return change(nest)


class Call(NamedTuple):
    operator: Operator
    habits: Habits
    arguments: Sequence[tuple[str, Any]]  # by name, with a `Slot` for each tensor
    positional: int  # how many of them were given without their names
    inputs: Sequence[Input]
    checks_gradients: bool = False  # the results that count are its inputs' gradients

    @property
    def as_made(self) -> Trial:
        return Trial(self.inputs)

    @property
    def name(self) -> str:
        return self.operator.name + "_backward" * self.checks_gradients

    def filled(
        self, tensors: Sequence[Any], change: Callable[[str, Any], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Its arguments and keywords, with these `tensors`, after `change(name, argument)`."""

        def put(leaf: Any) -> Any:
            return tensors[leaf.position] if isinstance(leaf, Slot) else leaf

        pairs = [(name, mapped(change(name, value), put)) for name, value in self.arguments]
        return [value for _, value in pairs[: self.positional]], dict(pairs[self.positional :])

    def spelled(
        self, function: str, tensors: Sequence[str], change: Callable[[str, Any], Any]
    ) -> str:
        """As `filled`, but as the source of a call of `function`."""
        args, kwargs = self.filled([Source(each) for each in tensors], change)
        words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return f"{function}({', '.join(words)})"

    def describe(self) -> str:
        tensors = [self._describe(each) for each in self.inputs]
        text = self.spelled(self.operator.full_name, tensors, lambda name, value: _shortened(value))
        return f"backward of {text}" if self.checks_gradients else text

    def name_of_result(self, index: int, count: int) -> str | None:
        """Which of `count` results this is, where there are several."""
        named = [x for x in self.inputs if (x.learns if self.checks_gradients else x.is_written)]
        first = count - len(named)
        if index < first:
            return f"result {index}" if first > 1 else None
        return named[index - first].name if len(named) > 1 else None

    def _describe(self, tensor: Input) -> str:
        remarks = [f"strides {list(tensor.strides)}"] if tensor.strides else []
        remarks += ["offset"] * bool(tensor.offset)
        remarks += [tensor.place] * any(each.place != "cpu" for each in self.inputs)
        remarks += ["frozen"] * self.is_frozen(tensor)
        shape = ",".join(map(str, tensor.array.shape))
        return f"{tensor.dtype}[{shape}]" + (f"<{', '.join(remarks)}>" if remarks else "")

    def is_frozen(self, tensor: Input) -> bool:
        return self.checks_gradients and tensor.can_learn and not tensor.learns

    @property
    def kind(self) -> str:
        """All that tells it from other calls but sizes and numbers, which vary from run to run."""
        flags: list[object] = []
        for _, value in self.arguments:
            mapped(value, lambda leaf: isinstance(leaf, (bool, str)) and flags.append(leaf))  # type: ignore[func-returns-value]
        tensors = {
            (
                re.sub(r"\[\d+\]", "", x.name),
                x.dtype,
                x.array.ndim,
                x.layout,
                x.place,
                self.is_frozen(x),
            )
            for x in self.inputs
        }
        return repr((self.operator.full_name, flags, sorted(tensors)))


def _shortened(argument: Any) -> Any:
    """An optimizer's step lists every weight of the model."""
    if isinstance(argument, list) and len(argument) > MOST_LISTED:
        return [*argument[: MOST_LISTED // 2], Source(f"{len(argument) - MOST_LISTED // 2} more")]
    return argument


def case_id(name: str, kind: str) -> str:
    digest = hashlib.sha256(kind.encode()).hexdigest()[:8]
    return f"program/{re.sub('[^a-z0-9_]', '_', name.lower())}-{digest}"
