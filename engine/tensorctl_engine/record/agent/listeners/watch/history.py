"""How a run got where it is: its latest losses, gradients and sizes, in memory that stays flat."""

from __future__ import annotations

import math
import statistics
from array import array
from collections import deque
from typing import Any

STEPS = 1000
# A module has grown if it ends so many times above its usual size. It began to grow when it last
# rose past the second factor. See tools/calibration/watch.py.
_GROWN, _RISING = 10, 3
_FEWEST_STEPS = 3


class _Step:
    def __init__(self, number: int) -> None:
        self.number = number
        self.loss: float | None = None
        self.gradient_norm: float | None = None
        # The largest output of each module, by its column. 0 where it did not run.
        self.sizes = array("f")


class History:
    def __init__(self) -> None:
        self._steps: deque[_Step] = deque(maxlen=STEPS)
        self._columns: dict[str, int] = {}  # modules, in the order in which they first ended

    def at(self, number: int) -> _Step:
        if self._steps and number < self._steps[-1].number:  # training has begun, and counts anew
            self._steps.clear()
        if not self._steps or number > self._steps[-1].number:
            self._steps.append(_Step(number))
        return self._steps[-1]

    def add_size(self, number: int, module: str, size: float) -> None:
        sizes, column = self.at(number).sizes, self._columns.setdefault(module, len(self._columns))
        sizes.extend([0] * (column + 1 - len(sizes)))
        sizes[column] = max(sizes[column], min(size, 3e38))

    def unscale(self, scale: float) -> None:
        """The latest gradients were those of a loss times `scale`."""
        latest = next((each for each in reversed(self._steps) if each.gradient_norm), None)
        if latest and latest.gradient_norm and scale:
            latest.gradient_norm /= scale

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"step": each.number, "loss": each.loss, "gradient_norm": each.gradient_norm}
            for each in list(self._steps)
            if each.loss is not None or each.gradient_norm is not None
        ]

    def first_to_grow(self) -> dict[str, Any] | None:
        steps = list(self._steps)
        grown = [
            {"module": module, **growth}
            for module, column in list(self._columns.items())
            if (growth := _growth(steps, column))
        ]
        if not grown:
            return None
        # What follows a growing module grows with it, and may pass the mark a little sooner.
        earliest = min(each["step"] for each in grown)
        slack = math.ceil((steps[-1].number - earliest) / 4)
        return next(each for each in grown if each["step"] <= earliest + slack)


def _growth(steps: list[_Step], column: int) -> dict[str, Any] | None:
    ran = [each for each in steps if column < len(each.sizes) and each.sizes[column]]
    if len(ran) < _FEWEST_STEPS:
        return None
    sizes = [each.sizes[column] for each in ran]
    usual = statistics.median(sizes[: max(1, len(sizes) // 4)])
    if sizes[-1] < _GROWN * usual:
        return None
    last_usual = max(at for at, size in enumerate(sizes) if size <= _RISING * usual)
    return {"step": ran[last_usual + 1].number, "usual": usual, "last": sizes[-1]}
