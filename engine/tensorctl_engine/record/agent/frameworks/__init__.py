"""One file for each framework, named as it is imported, that has what `Framework` lists.

A runtime that has no modules needs only `HAS_OPERATIONS` and `install`, and what its listeners ask
of it. It may emit events of its own, since only a listener that names it will hear them.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

if TYPE_CHECKING:
    from ..hooks import Hooks

Call = Callable[..., Any]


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
    HAS_OPERATIONS: bool  # whether `operations/` has a file of the same name

    def install(self, hooks: Hooks) -> None:
        """With `hooks.replace`, send each real call of a module through `hooks.call_module`.

        Hooks on each module would be copied and pickled with it, and would turn off fused paths.
        """

    def loads_data(self) -> bool:
        """Whether this process is a worker of a data loader."""

    def rank(self) -> int | None:
        """This process's number in a parallel job, over all its machines."""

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


def load(name: str) -> Framework:
    return cast("Framework", importlib.import_module(f"{__name__}.{name}"))


def hide_this_frame(error: BaseException) -> None:
    """Keep a hook out of a traceback. For a handler that then has a bare `raise`."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
