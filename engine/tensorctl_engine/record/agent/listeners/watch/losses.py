"""Telling a loss that the program computes by hand, and never differentiates, from a metric.

Both are scalars, and a healthy run's metric may be NaN. But a count, such as a precision, is made
of integers, and a loss is made of the model's own floats. Of those, one is surely a loss if it is
called so, if the lines that made it also make the training loss, or if it is the `-log` of 0.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...events import Operation
from ...sources import Source, running_frame, running_line
from .causes import INFINITY, LOG_OF_ZERO, NAN
from .origins import Birth, Origins
from .tensors import Tensors

_LOSS = re.compile(r"loss|criterion|objective|(?<![a-z])(nll|cost)(?![a-z])")


class Scalar(NamedTuple):
    """One that is not finite."""

    value: str
    birth: Birth
    source: Source | None = None
    is_loss: bool = True


class Losses:
    def __init__(self, tensors: Tensors, origins: Origins) -> None:
        self._tensors, self._origins = tensors, origins
        # For memory that was computed from a model's output, the lines that did so.
        self._lines = tensors.new_table()
        self._training_lines: set[Source | None] = set()
        # By the id of its birth, each scalar that the program may yet drop, as with `nan_to_num`.
        self._waiting: dict[int, Scalar] = {}
        self._undecided: Scalar | None = None

    @property
    def undecided(self) -> Scalar | None:
        """The first that may be a loss, and may be a metric."""
        return self._undecided or next(iter(self._waiting.values()), None)

    def model_gave(self, tensors: Iterable[Any]) -> None:
        for tensor in self._origins.floats(tensors):
            self._derived(tensor, frozenset())

    def trained_on(self, loss: Any) -> None:
        self._training_lines.update(self._lines.get(self._tensors.memory(loss), ()))

    def backward_ended(self) -> None:
        """This step's loss is known, so the other scalars are metrics, or that loss scaled."""
        self._waiting.clear()

    def after(self, operation: Operation) -> None:
        """For an operation of the forward pass that is outside any module."""
        origins, memory = self._origins, self._tensors.memory
        inputs = origins.floats([operation.args, *operation.kwargs.values()])
        outputs = origins.floats([operation.result])
        earlier = [lines for each in inputs if (lines := self._lines.get(memory(each))) is not None]
        if self._waiting and outputs and not any(map(origins.noted, outputs)):
            for each in inputs:
                self._waiting.pop(id(origins.noted(each)), None)
        for output in outputs:
            if earlier:
                self._derived(output, frozenset([running_line()]).union(*earlier))
                continue
            self._lines.pop(memory(output), None)  # Paddle has used its memory again
            if not inputs and any(0 in getattr(each, "shape", ()) for each in operation.args):
                # A mean over no values, of which nothing says where they were chosen from.
                self._judge(output, frozenset([running_line()]), only_losses=True)

    def _derived(self, tensor: Any, lines: frozenset[Source | None]) -> None:
        self._lines[self._tensors.memory(tensor)] = lines
        self._judge(tensor, lines)

    def _judge(
        self, tensor: Any, lines: frozenset[Source | None], only_losses: bool = False
    ) -> None:
        if not (found := self._spoilt_scalar(tensor)):
            return
        value, birth = found
        # An infinity that the program wrote itself may be a best loss so far, or a masked score.
        is_computed = birth.is_fault or birth.cause.kind == LOG_OF_ZERO
        is_loss = (
            (bool(lines) and lines <= self._training_lines)
            or (is_computed and _is_said_to_be_a_loss())
            or (value == INFINITY and not birth.is_fault and birth.site.operation == "log")
        )
        earlier = self._waiting.get(id(birth))
        if not (earlier and earlier.is_loss) and (is_loss or (birth.is_fault and not only_losses)):
            self._waiting[id(birth)] = Scalar(value, birth, running_line(), is_loss)

    def _spoilt_scalar(self, tensor: Any) -> tuple[str, Birth] | None:
        birth = self._origins.noted(tensor) if all(each == 1 for each in tensor.shape) else None
        value = birth and self._origins.value_in(tensor)
        return (value, birth) if birth and value else None

    def that_is_read(self, scalar: Any, wants_gradient: bool) -> Scalar | None:
        """A program may log its loss with `item`, and then skip the backward pass."""
        tensor = self._tensors.floats(scalar)
        if tensor is None or not (found := self._spoilt_scalar(tensor)):
            return None
        value, birth = found
        is_trained = value == NAN and wants_gradient
        is_named = birth.is_fault and self._is_in_a_variable_for_a_loss(tensor)
        return Scalar(value, birth) if is_trained or is_named else None

    def _is_in_a_variable_for_a_loss(self, tensor: Any) -> bool:
        frame, memory = running_frame(), self._tensors.memory
        variables = dict(frame.f_locals) if frame else {}
        named = (each for name, each in variables.items() if _names_a_loss(name))
        return any(
            each is not None and not each.shape and memory(each) == memory(tensor)
            for each in map(self._tensors.floats, named)
        )

    def settle(self) -> Scalar | None:
        """The program has gone on without dropping them. Returns a loss among them."""
        waiting = list(self._waiting.values())
        self._undecided, self._waiting = self.undecided, {}
        return next((each for each in waiting if each.is_loss), None)


def _is_said_to_be_a_loss() -> bool:
    """By the running function's name, or by what its line assigns to or appends to."""
    frame = running_frame()
    if frame is None:
        return False
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    target = re.match(r"""\s*([\w.\[\]"'/]+)\s*([-+]?=|\.append\()""", line)
    return _names_a_loss(target[1] if target else frame.f_code.co_name)


def _names_a_loss(name: str) -> bool:
    """A scaled loss may overflow, which only makes the scaler skip a step."""
    return bool(_LOSS.search(name.lower())) and "scale" not in name.lower()
