"""What `watch` asks of a tensor: one file for each framework, that has what `Tensors` lists.

Each answer comes from the framework's own reductions, on the tensor's own device.
"""

from __future__ import annotations

import importlib
from collections.abc import Hashable, Iterable, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast


class Tensors(Protocol):
    def quietly(self) -> AbstractContextManager[object]:
        """A block that autograd, autocast and the program's own modes do not see."""

    def floats(self, value: Any) -> Any:
        """A dense tensor of real floats with the values of this one.

        None for any other value, and for a tensor that is empty, has integers or cannot be read.
        """

    def is_finite(self, tensor: Any) -> bool:
        """This is the one pass that most operations cost."""

    def extremes(self, tensor: Any) -> tuple[float, float]:
        """The least and the greatest value. Both are NaN if any value is."""

    def norm(self, tensor: Any) -> float: ...

    def checksum(self, tensor: Any) -> float:
        """The same for the same bits, whatever the number of threads."""

    def widened(self, tensor: Any) -> Any:
        """In a dtype for which every comparison exists."""

    def memory(self, tensor: Any) -> Hashable:
        """A key of `new_table()`, which a tensor shares with its views."""

    def fills_memory(self, tensor: Any) -> bool:
        """Whether its memory holds no other values."""

    def new_table(self) -> MutableMapping[Hashable, Any]:
        """It keeps no memory alive, and does not grow for ever."""

    def updated_by(self, optimizer: Any) -> Iterable[Any]:
        """The optimizer's parameters."""


def load(framework: str) -> Tensors:
    return cast("Tensors", importlib.import_module(f"{__name__}.{framework}"))
