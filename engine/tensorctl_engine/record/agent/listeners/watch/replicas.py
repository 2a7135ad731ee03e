"""Telling the supervisor what each rank's replicated parameters hold, for it to compare.

A collective of our own could deadlock the program, so the checksums go by way of files.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ...sources import running_line
from . import files
from .tensors import Tensors

# The replicas of these optimizers are meant to differ between their averagings.
_LOCAL_OPTIMIZERS = ("PostLocalSGDOptimizer", "LocalSGDOptimizer")


class Replicas:
    def __init__(self, tensors: Tensors, prefix: str) -> None:
        self._tensors, self._prefix = tensors, prefix
        self._groups: list[tuple[list[int], dict[str, weakref.ref[Any]]]] = []
        self._updates = 0

    def add(self, parameters: Mapping[str, Any], ranks: Sequence[int]) -> None:
        if len(ranks) > 1:
            held = {name: weakref.ref(each) for name, each in parameters.items()}
            self._groups.append((list(ranks), held))

    def publish(self, optimizer: Any, step: int, rank: int | None) -> None:
        """Those that this optimizer has just updated."""
        if not self._groups or type(optimizer).__name__ in _LOCAL_OPTIMIZERS:
            return
        self._updates += 1
        updated = {id(each) for each in self._tensors.updated_by(optimizer)}
        # A launcher may restart its ranks, and a script may run one job after another.
        job = [os.getenv(name) for name in ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")]
        for number, (ranks, held) in enumerate(self._groups):
            parameters = {name: ref() for name, ref in held.items() if id(ref()) in updated}
            body = {
                "moment": repr((job, ranks, number, self._updates)),
                "step": step,
                "rank": rank,
                "source": running_line(),
                "checksums": {name: self._checksum(each) for name, each in parameters.items()},
            }
            files.put(f"{self._prefix}-{self._updates}-{number}{files.CHECKSUMS}", body)

    def _checksum(self, parameter: Any) -> float | None:
        tensor = self._tensors.floats(parameter)
        return None if tensor is None else self._tensors.checksum(tensor)
