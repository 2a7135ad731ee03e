"""The parameters and buffers of a program's models, and whether a fault has reached them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ...events import FORWARD, OPTIMIZER
from ...sources import running_line
from .causes import ARRIVAL, INFINITY, NAN, Cause
from .origins import Birth, Origins, Site
from .tensors import Tensors


class Weight(NamedTuple):
    name: str
    kind: str  # parameter or buffer
    tensor: Any


class Spoilt(NamedTuple):
    what: str
    value: str
    birth: Birth


class Weights:
    def __init__(self, tensors: Tensors, origins: Origins) -> None:
        self._tensors, self._origins = tensors, origins
        self._models: dict[int, weakref.ref[Any]] = {}
        self._optimizers: dict[int, weakref.ref[Any]] = {}
        # Held from a fault until the next check, so that a program's end cannot hide one.
        self._held: list[Any] | None = None
        self._by_values = False
        # Those that held a fault before any step, as a weight that is never used may.
        self.spoilt_at_start: dict[str, str] = {}
        self._excused: set[int] = set()

    def add_model(self, model: Any, label: str) -> None:
        if _is_known(self._models, model):
            return
        for weight in _weights_of(model):
            tensor = self._tensors.floats(weight.tensor)
            value = None if tensor is None else self._origins.value_in(tensor)
            if value:
                self._note_arrival(weight, tensor, value, label)

    def _note_arrival(self, weight: Weight, tensor: Any, value: str, label: str) -> None:
        site = Site(weight.kind, weight.name.rpartition(".")[0] or label, running_line(), FORWARD)
        birth = arrived(self._origins.birth_of(tensor, value, site), "weights", weight.name)
        self._origins.note(tensor, birth)
        if birth.is_fault:
            self._excused.add(id(weight.tensor))
            if weight.kind == "parameter":
                self.spoilt_at_start[weight.name] = value

    def add_optimizer(self, optimizer: Any) -> None:
        _is_known(self._optimizers, optimizer)

    def _all(self) -> Iterator[Weight]:
        seen: set[int] = set()
        weights = [each for model in _alive(self._models) for each in _weights_of(model)]
        for optimizer in _alive(self._optimizers):
            for at, tensor in enumerate(self._tensors.updated_by(optimizer)):
                weights.append(Weight(f"{at} of {type(optimizer).__name__}", "parameter", tensor))
        for weight in weights:
            if id(weight.tensor) not in seen:
                seen.add(id(weight.tensor))
                yield weight

    def gradients(self) -> list[Any]:
        """Of the optimizers' parameters, or of the models' while there is no optimizer."""
        lists = [self._tensors.updated_by(each) for each in _alive(self._optimizers)]
        lists = lists or [model.parameters() for model in _alive(self._models)]
        parameters = {id(each): each for listed in lists for each in listed}.values()
        found = (self._tensors.floats(each.grad) for each in parameters if each.is_leaf)
        return [each for each in found if each is not None]

    def suspect(self, by_values: bool = False) -> None:
        """Have the next `check` look: `by_values`, also at those that no seen fault has reached."""
        self._by_values = self._by_values or by_values
        if self._held is None:
            self._held = [*_alive(self._models), *_alive(self._optimizers)]

    def check(self) -> Spoilt | None:
        if self._held is None:
            return None
        spoilt = next(filter(None, map(self._judged, self._all())), None)
        self._held, self._by_values = None, False
        return spoilt

    def blamed(self, birth: Birth) -> Birth:
        """A birth that was not seen, put down to a weight if one was written out of sight."""
        for weight in self._all():
            tensor = self._tensors.floats(weight.tensor)
            is_unexplained = tensor is not None and self._origins.noted(tensor) is None
            if is_unexplained and self._origins.value_in(tensor):
                return arrived(birth, "weights", weight.name)
        return birth

    def _judged(self, weight: Weight) -> Spoilt | None:
        tensor, origins = self._tensors.floats(weight.tensor), self._origins
        if tensor is None or id(weight.tensor) in self._excused:
            return None
        noted = origins.noted(tensor)
        if not (self._by_values or (noted and noted.is_fault)):
            return None
        value = origins.value_in(tensor)
        if value is None:
            return None
        phase = OPTIMIZER if weight.kind == "parameter" and value == NAN else FORWARD
        site = Site(weight.kind, weight.name.rpartition(".")[0] or None, running_line(), phase)
        birth = origins.birth_of(tensor, value, site)
        return Spoilt(f"the {weight.kind} {weight.name}", value, birth) if birth.is_fault else None


def arrived(birth: Birth, source: str, name: str) -> Birth:
    """A birth from before a model's call, which came in its data or its weights."""
    why = f"it came in with the {source}, in {name}"
    if birth.cause.kind != ARRIVAL:
        why = f"{why}: {birth.cause.why}"
    is_fault = birth.is_fault or (source == "data" and birth.value == INFINITY)
    return replace(birth, cause=Cause(birth.cause.kind, why), is_fault=is_fault)


def _weights_of(model: Any) -> Iterator[Weight]:
    yield from (Weight(name, "parameter", each) for name, each in model.named_parameters())
    yield from (Weight(name, "buffer", each) for name, each in model.named_buffers())


def _is_known(known: dict[int, weakref.ref[Any]], thing: Any) -> bool:
    """It is from now on. By id, since a module may define equality."""
    key = id(thing)
    if key in known:
        return True
    known[key] = weakref.ref(thing, lambda _: known.pop(key, None))
    return False


def _alive(known: dict[int, weakref.ref[Any]]) -> list[Any]:
    return [each for each in (ref() for ref in list(known.values())) if each is not None]
