"""What the hooks tell a listener.

A listener is a subclass of `Listener` in a module of `listeners/`, which names it `LISTENER`.
Each process has one for each framework that it imports, and a forked process gets new ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from . import frameworks
from .sources import Source, running_line

if TYPE_CHECKING:
    from .models import Model

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
# Whether a listener wants the events of an operation. They cost more than a small one does.
ALWAYS, NEVER, BY_ITS_RESULT = "always", "never", "by its result"


class Context(NamedTuple):
    framework: str  # as it is imported
    folder: str  # where results go; all the program's processes share it
    settings: Mapping[str, Any]
    depth: int = 0  # how many Python processes lie between the supervisor and this one


class ModuleCall:
    """One call of a module. `state` is the listener's own."""

    __slots__ = ("model", "module", "name", "outer", "repeated", "state")

    def __init__(
        self, model: Model, name: str, module: Any, outer: ModuleCall | None, repeated: bool
    ) -> None:
        self.model = model
        self.name = name  # dotted; empty for the model itself
        self.module = module
        self.outer = outer  # None for an outermost call
        self.repeated = repeated  # by a checkpoint, in the backward pass; it gives no events
        self.state: Any = None

    @property
    def label(self) -> str:
        return self.name or self.model.label


class Operator(NamedTuple):
    """What is the same in each call of one of the framework's functions."""

    name: str  # as a user would say it: `softmax` for `aten._softmax`, and `add` for `add_`
    full_name: str  # the framework's own
    function: Callable[..., Any] | None  # None for a step of Paddle's backward pass
    # The arguments that it writes: the position and the keyword of each.
    writes: Sequence[tuple[int, str]] = ()
    is_view: bool = False  # always, and so it computes nothing


class ForwardCall(NamedTuple):
    """The operation whose gradient is being computed."""

    name: str
    module: str | None
    source: Source | None


class Operation:
    """One call of an operator. `state` is the listener's own; do not keep the rest."""

    __slots__ = ("args", "call", "find_forward", "kwargs", "operator", "phase", "result", "state")

    def __init__(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        phase: str,
        call: ModuleCall | None,
        find_forward: Callable[[], ForwardCall | None] | None = None,
    ) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.phase = phase
        self.call = call  # of the innermost module that is running
        self.find_forward = find_forward
        self.result: Any = None
        self.state: Any = None

    @property
    def forward(self) -> ForwardCall | None:
        """In the backward pass, the operation whose gradient this is a part of."""
        return self.find_forward() if self.find_forward else None

    @property
    def module(self) -> str | None:
        """In the backward pass, the forward call's."""
        forward = self.forward
        if forward is not None:
            return forward.module
        return self.call.label if self.call else None

    @property
    def source(self) -> Source | None:
        """The program's line. In the backward pass it is the forward call's, unless the program's
        own code is running there, as in a hook or a custom function.
        """
        forward = self.forward
        if forward is None:
            return running_line()
        return running_line(within_backward=True) or forward.source or running_line()

    @property
    def written(self) -> list[Any]:
        """The arguments that it writes. Each is a tensor, a list of them, or None."""
        args, kwargs = self.args, self.kwargs
        return [args[at] if at < len(args) else kwargs.get(key) for at, key in self.operator.writes]


class StopProgram(SystemExit):
    """Raised by a listener to end the program. An `Exception` of a listener never reaches it."""


class Listener:
    """Each method is an event. What a listener itself computes gives no events.

    `__init__` must not fail, and so should not touch `framework`. Events come from any thread.
    """

    frameworks: Sequence[str] = ("torch", "paddle")
    # Whether to hook operations, backward passes and optimizers too. Read once, after `__init__`.
    wants_operations = False

    def __init__(self, context: Context) -> None:
        self.context = context

    @cached_property
    def framework(self) -> Any:
        """This framework's module in `frameworks/`."""
        return frameworks.load(self.context.framework)

    def attached(self) -> None:
        """The hooks are in place. Not sent again in a forked process."""

    def module_entered(self, call: ModuleCall, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        pass

    def module_left(self, call: ModuleCall, result: Any) -> None:
        pass

    def module_raised(self, call: ModuleCall, error: BaseException) -> None:
        pass

    def interest(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Asked in PyTorch, of an operation inside a module or a backward pass.

        With `BY_ITS_RESULT`, both of its events come after the call.
        """
        return ALWAYS

    def is_eventful(self, result: Any) -> bool:
        """Whether an operation whose interest is `BY_ITS_RESULT` is to be heard."""
        return True

    def before_operation(self, operation: Operation) -> None:
        """Not sent for the steps of Paddle's backward pass."""

    def after_operation(self, operation: Operation) -> None:
        """It has its `result` now. Not sent if it raised."""

    def loss_given(self, loss: Any) -> None:
        """A backward pass is about to start from this scalar. A scaler has not yet scaled it."""

    def backward_ended(self) -> None:
        pass

    def optimizer_made(self, optimizer: Any) -> None:
        """It may not have its parameters yet. Sent again when one is unpickled or restored."""

    def optimizer_entered(self, optimizer: Any) -> None:
        """Also sent for a step that a gradient scaler will skip."""

    def skips_update(self, optimizer: Any) -> bool:
        """Whether the operations of the update that PyTorch now begins may go unheard."""
        return False

    def optimizer_left(self, optimizer: Any) -> None:
        pass

    def scaler_updated(self, scale: float, skipped: bool) -> None:
        """A gradient scaler has ended a step, in which it used this `scale`."""

    def replicated(self, parameters: Mapping[str, Any], ranks: Sequence[int]) -> None:
        """The framework is to keep these parameters, by name, the same on these ranks."""

    def compiled_function_left(self, name: str, result: Any) -> None:
        """One that was called outside any module. The modules that it calls give no events."""

    def out_of_sight(self, what: str) -> None:
        """Some modules give no events: `what` is, say, "code that torch.compile compiled"."""

    def failed(self, error: Exception) -> None:
        """A hook, or another of these methods, has raised. Events go on coming."""

    def close(self) -> None:
        """The hooks are gone. A process that is killed or was forked may never get here."""
