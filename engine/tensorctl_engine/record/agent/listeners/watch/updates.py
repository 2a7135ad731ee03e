"""The steps of a framework's own optimizers, which are many small operations on one line.

Hearing them all is a third of what watching costs. So a step that has no likely way to do harm
goes unheard, and is judged by the parameters that it leaves.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ...events import OPTIMIZER
from ...sources import running_line
from .causes import INVALID, Cause, dtype_of
from .origins import Birth, Origins, Site
from .tensors import Tensors

# Far from the gradients whose squares overflow.
_LARGEST_SAFE_NORM = 1e12
_IN_THE_UPDATE = "the gradients are finite, so look at the optimizer's state and its learning rate"


class Updates:
    def __init__(self, tensors: Tensors, origins: Origins) -> None:
        self._tensors, self._origins = tensors, origins
        self._sound: set[int] = set()  # the optimizers whose last step left all values finite
        self._faults_at_safe_gradients: int | None = None
        self._parameters: list[Any] = []
        self._is_unheard = False

    def optimizer_made(self, optimizer: Any) -> None:
        self._sound.discard(id(optimizer))

    def gradients_made(self, norm: float) -> None:
        is_safe = norm < _LARGEST_SAFE_NORM
        self._faults_at_safe_gradients = self._origins.faults_written if is_safe else None

    def begin(self, optimizer: Any) -> None:
        floats = map(self._tensors.floats, self._tensors.updated_by(optimizer))
        self._parameters = [each for each in floats if each is not None]
        self._origins.parameters_in_update = set(map(self._tensors.memory, self._parameters))

    def skips(self, optimizer: Any) -> bool:
        self._is_unheard = (
            bool(self._parameters)
            and id(optimizer) in self._sound
            and self._faults_at_safe_gradients == self._origins.faults_written
            and all(map(_has_safe_settings, optimizer.param_groups))
        )
        return self._is_unheard

    def end(self, optimizer: Any) -> bool:
        """Whether a step that went unheard has spoilt a parameter."""
        parameters, was_unheard = self._parameters, self._is_unheard
        self._parameters, self._is_unheard, self._origins.parameters_in_update = [], False, None
        if not (was_unheard or self._may_become_sound(optimizer, parameters)):
            return False
        if all(map(self._tensors.is_finite, parameters)):
            self._sound.add(id(optimizer))
            return False
        self._sound.discard(id(optimizer))
        for parameter in self._tensors.updated_by(optimizer) if was_unheard else ():
            self._explain(parameter)
        return was_unheard

    def _may_become_sound(self, optimizer: Any, parameters: list[Any]) -> bool:
        """In float16, an optimizer's state may underflow at any time."""
        is_new = hasattr(optimizer, "param_groups") and id(optimizer) not in self._sound
        return is_new and all(dtype_of(each) != "float16" for each in parameters)

    def _explain(self, parameter: Any) -> None:
        origins = self._origins
        tensor, gradient = map(self._tensors.floats, (parameter, parameter.grad))
        if tensor is None or origins.noted(tensor) or not (value := origins.value_in(tensor)):
            return
        site = Site("step", None, running_line(), OPTIMIZER)
        birth = Birth(value, site, Cause(INVALID, _IN_THE_UPDATE), origins.step)
        if gradient is not None and (given := origins.value_in(gradient)):
            birth = replace(origins.birth_of(gradient, given, site), is_fault=True)
        origins.note(tensor, birth)


def _has_safe_settings(group: dict[str, Any]) -> bool:
    numbers = (each for each in group.values() if isinstance(each, float))
    return group.get("eps") != 0 and all(map(math.isfinite, numbers))
