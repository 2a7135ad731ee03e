"""One file for each framework, named as it is imported, that has what `Framework` lists."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, cast

Call = Callable[..., Any]
Calls = dict[type, Call]


class Values(NamedTuple):
    dtype: str
    shape: Sequence[int]
    place: str
    strides: Sequence[int]
    data: memoryview  # bytes, in C order
    owner: object  # keeps `data` alive


class Framework(Protocol):
    Module: Any  # the class of all modules
    Tensor: Any

    def intercept(self, original: Call, recorded: Call, note: Callable[[str], None]) -> Calls:
        """What takes the place of `__call__` in `Module`, and in any other class.

        A module's calls `recorded`, or `original` where the framework is tracing the call or
        repeating it for its own ends. `note` tells the user of modules that are missed that way.
        """

    def bystander(self) -> bool:
        """Whether this process loads data, or is not the first on its machine in a parallel job."""

    def submodules(self, module: Any) -> Iterable[tuple[str, Any]]:
        """Every module inside this one, at any depth, once each, with its dotted name."""

    def sealed(self, module: Any) -> str | None:
        """`compiled` or `scripted`, if that hides the calls of the modules inside this one."""

    def values(self, tensor: Any) -> Values:
        """Raises for a tensor that has no dense values."""

    def wants_gradient(self, tensor: Any) -> bool:
        """Whether `tensor.register_hook` may be called."""


def names() -> list[str]:
    files = sorted(os.listdir(os.path.dirname(__file__)))
    return [file[:-3] for file in files if file.endswith(".py") and file[0] != "_"]


def load(name: str) -> Framework:
    return cast("Framework", importlib.import_module(f"{__name__}.{name}"))


def hide_this_frame(error: BaseException) -> None:
    """Keep the recorder out of a traceback. For a handler that then has a bare `raise`."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
