"""Copies of the tensors that a recording of a finding would need."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from ...events import BACKWARD, Operation
from ...frameworks import Framework
from ...nests import dotted, leaves
from .origins import Birth

# Healthy programs make NaNs too, so only so many births keep their inputs.
_LATEST_BIRTHS = 32


class Copy(NamedTuple):
    facts: dict[str, Any]
    data: bytes


class Evidence:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._batches: dict[str, list[Copy]] = {}  # by outermost module
        self._step = 0
        self._births: deque[Birth] = deque()

    def keep_batch(self, step: int, model: str, inputs: Iterable[tuple[str, Any]]) -> None:
        """The first model of a step has its inputs under their own names."""
        if step != self._step:
            self._step, self._batches = step, {}
        prefix = "" if model == next(iter(self._batches), model) else model
        self._batches[model] = self._copies((dotted(prefix, name), each) for name, each in inputs)

    def keep_inputs(self, birth: Birth, operation: Operation) -> None:
        name = birth.site.operation + "_backward" * (operation.phase == BACKWARD)
        overwritten = {id(each) for _, each in leaves(operation.written)}
        birth.inputs = self._copies(
            (f"{key}.overwritten" if id(each) in overwritten else key, each)
            for nest in (operation.args, operation.kwargs)
            for key, each in leaves(nest, f"{name}.input")
        )
        self._births.append(birth)
        if len(self._births) > _LATEST_BIRTHS:
            self._births.popleft().inputs = []

    def _copies(self, named: Iterable[tuple[str, Any]]) -> list[Copy]:
        copies = []
        for name, tensor in named:
            if isinstance(tensor, self._framework.Tensor):
                with suppress(TypeError):  # it has no dense values
                    values = self._framework.values(tensor)
                    facts = {
                        "name": name,
                        "dtype": values.dtype,
                        "shape": list(values.shape),
                        "place": values.place,
                        "strides": list(values.strides),
                        "nbytes": values.data.nbytes,
                    }
                    copies.append(Copy(facts, bytes(values.data)))
        return copies

    def write(self, path: str, birth: Birth) -> list[dict[str, Any]]:
        """Put the batch and the birth's inputs end to end in a file, and list them."""
        copies = [*(each for batch in self._batches.values() for each in batch), *birth.inputs]
        with open(path, "wb") as file:
            file.writelines(each.data for each in copies)
        return [each.facts for each in copies]
