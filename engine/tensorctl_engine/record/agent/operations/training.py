"""Events of a training step, which are the same in each framework but for the names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..frameworks import Call, hide_this_frame
from ..hooks import Hooks


class Training:
    """Wraps a framework's methods.

    They give no events while `is_compiling()`. `switch_compiler` sets what compiles the functions
    that are called from then on, and returns the one before. The hooks run with None.
    """

    def __init__(
        self,
        hooks: Hooks,
        is_scalar: Callable[[Any], bool],
        is_compiling: Callable[[], bool] = lambda: False,
        switch_compiler: Callable[[Any], Any] = lambda _: None,
    ) -> None:
        self._hooks, self._is_scalar = hooks, is_scalar
        self._is_compiling, self._switch_compiler = is_compiling, switch_compiler
        self._loss_was_scaled = False
        self._backward_depth = 0  # a checkpoint runs one backward pass inside another

    @property
    def in_backward(self) -> bool:
        return self._backward_depth > 0

    def wrap(self, owner: Any, name: str, around: Call) -> None:
        self._hooks.replace(owner, name, self.wrapped(getattr(owner, name), around))

    def wrapped(self, original: Call, around: Call) -> Call:
        """A function that calls `around(original, *args, **kwargs)`."""
        hooks, is_compiling, switch = self._hooks, self._is_compiling, self._switch_compiler

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or hooks.thread.muted or not hooks.is_attached:
                return original(*args, **kwargs)
            compiler = switch(None)
            try:
                resumed = functools.partial(self._compiled, compiler, original)
                return around(resumed if compiler else original, *args, **kwargs)
            except BaseException as error:
                hide_this_frame(error)
                hide_this_frame(error)  # and that of `around`
                raise
            finally:
                switch(compiler)

        return wrapper

    def _compiled(self, compiler: Any, function: Call, /, *args: Any, **kwargs: Any) -> Any:
        switch = self._switch_compiler
        switch(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            switch(None)

    def run_backward(self, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        """For a function whose first argument is the loss, or a list of losses."""
        hooks, outermost = self._hooks, not self.in_backward
        if outermost and args and not self._loss_was_scaled:
            self._give(args[0])
        self._backward_depth += 1
        try:
            result = original(*args, **kwargs)
        finally:
            self._backward_depth -= 1
        if outermost:
            self._loss_was_scaled, hooks.thread.has_new_gradients = False, True
            hooks.emit("backward_ended")
        return result

    def scale(self, original: Call, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A scaled loss may overflow, which only makes the scaler skip a step."""
        self._give([*args, *kwargs.values()][0])
        self._loss_was_scaled = True
        return original(scaler, *args, **kwargs)

    def _give(self, losses: Any) -> None:
        for loss in losses if isinstance(losses, (tuple, list)) else [losses]:
            if self._hooks.safely(self._is_scalar, loss):
                self._hooks.emit("loss_given", loss)

    def step(self, original: Call, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and callable(args[0]):
            args = (functools.partial(self._run_closure, args[0]), *args[1:])
        if callable(kwargs.get("closure")):
            kwargs["closure"] = functools.partial(self._run_closure, kwargs["closure"])
        with _Step(self._hooks, optimizer):
            return original(optimizer, *args, **kwargs)

    def _run_closure(self, closure: Call, /, *args: Any, **kwargs: Any) -> Any:
        """An optimizer may call the forward and backward passes itself, as under Lightning."""
        thread = self._hooks.thread
        outside, thread.in_optimizer = thread.in_optimizer, False
        try:
            return closure(*args, **kwargs)
        finally:
            thread.in_optimizer = outside

    def scaled_step(self, original: Call, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _Step(self._hooks, args[0] if args else kwargs.get("optimizer")):
            return original(scaler, *args, **kwargs)


class _Step:
    """One optimizer may step another, and only the outermost gives events."""

    def __init__(self, hooks: Hooks, optimizer: Any) -> None:
        self._hooks, self._optimizer = hooks, optimizer
        self._outermost = not hooks.thread.in_optimizer

    def __enter__(self) -> None:
        if self._outermost:
            self._hooks.emit("optimizer_entered", self._optimizer)
            self._hooks.thread.in_optimizer = True

    def __exit__(self, kind: object, *error: object) -> None:
        if self._outermost:
            thread = self._hooks.thread
            thread.in_optimizer = thread.has_new_gradients = False
            if kind is None:
                self._hooks.emit("optimizer_left", self._optimizer)


def subclasses(kind: type) -> list[type]:
    """`kind`, and every class that is derived from it."""
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in subclasses(child))]
