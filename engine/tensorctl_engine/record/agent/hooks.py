"""What the hooks of every framework share: naming modules, phases, and shielding the program."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from . import frameworks
from .events import BACKWARD, FORWARD, OPTIMIZER, Listener, ModuleCall
from .frameworks import Call, hide_this_frame
from .models import Models
from .nests import dotted

_ABSENT = object()


class Thread(threading.local):
    def __init__(self) -> None:
        self.call: ModuleCall | None = None  # the innermost one
        self.muted = False  # while the listener, or a compiler, is at work
        self.in_optimizer = self.in_compiled_function = False
        self.has_new_gradients = False  # from a backward pass until a step or a module's call


class Hooks:
    """The hooks on one framework, which send events to `listener`.

    With `only_model`, calls of other models' modules give no events. As a context manager, it is
    attached for the block.
    """

    def __init__(self, framework: str, listener: Listener, only_model: Any = None) -> None:
        self._name, self._only_model = framework, only_model
        self._undo = ExitStack()
        self._models: Models | None = None
        self.is_attached = False
        # Wraps an outermost call, where operations have to be hooked on each thread.
        self.around_outermost: Callable[[], Any] = suppress
        self.restart(listener)

    def restart(self, listener: Listener) -> None:
        """Forget all that has run, as a forked process must."""
        self.listener = listener
        self.thread = Thread()
        self._lock = threading.RLock()
        self._models = None

    def attach(self) -> None:
        self.is_attached = True
        try:
            frameworks.load(self._name).install(self)
            if self.listener.wants_operations:
                self._hook_operations()
        except Exception as error:  # the program's own import must still succeed
            self._undo.close()
            self.fail(RuntimeError(f"this release of {self._name} cannot be followed: {error!r}"))
        else:
            self.emit("attached")

    def _hook_operations(self) -> None:
        if frameworks.load(self._name).HAS_OPERATIONS:
            importlib.import_module(f".operations.{self._name}", __package__).install(self)

    def detach(self) -> None:
        self._undo.close()
        try:
            self.emit("close")
        finally:
            self.is_attached = False  # hooks on tensors may outlive this

    def __enter__(self) -> None:
        self.attach()

    def __exit__(self, *error: object) -> None:
        self.detach()

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a class or a module until the hooks are detached."""
        if not self.is_attached:
            return
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self._undo.callback(delattr, owner, name)
        else:
            self._undo.callback(setattr, owner, name, before)

    def on_detach(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def emit(self, event: str, *arguments: Any) -> None:
        """Call the listener's method of this name."""
        self.safely(getattr(self.listener, event), *arguments)

    def safely(self, action: Call, *arguments: Any) -> Any:
        """Call `action`, unheard. If it raises, tell the listener and not the program."""
        if not self.is_attached:
            return None
        thread = self.thread
        muted, thread.muted = thread.muted, True
        try:
            return action(*arguments)
        except Exception as error:
            self.fail(error)
            return None
        finally:
            thread.muted = muted

    def fail(self, error: Exception) -> None:
        with suppress(Exception):
            self.listener.failed(error)

    def phase(self, in_backward: bool, is_update: bool) -> str:
        """Of an operation on this thread. `is_update`: it writes in place, or needs no gradient."""
        thread = self.thread
        if thread.call and (thread.call.repeated or not in_backward):
            return FORWARD
        if in_backward:
            return BACKWARD
        clips_or_updates = thread.has_new_gradients and is_update
        return OPTIMIZER if thread.in_optimizer or clips_or_updates else FORWARD

    def call_module(
        self, original: Call, module: Any, args: Any, kwargs: Any, repeated: bool = False
    ) -> Any:
        """`original(module, *args, **kwargs)`, between its events.

        A call that a checkpoint has `repeated` gives none, but names the operations inside it.
        """
        thread = self.thread
        outer = thread.call
        call = None if thread.muted else self.safely(self._named, module, outer, repeated)
        heard = call is not None and not repeated
        try:
            if heard:
                thread.has_new_gradients = False
                self.emit("module_entered", call, args, kwargs)
            thread.call = call or outer
            if outer is None and heard:
                with self.around_outermost():
                    result = original(module, *args, **kwargs)
            else:
                result = original(module, *args, **kwargs)
        except BaseException as error:
            if heard:
                self.emit("module_raised", call, error)
            hide_this_frame(error)
            raise
        finally:
            thread.call = outer
        if heard and thread is self.thread:  # not in a fork that the call made
            self.emit("module_left", call, result)
        return result

    def _named(self, module: Any, outer: ModuleCall | None, repeated: bool) -> ModuleCall | None:
        if outer is not None:
            name = outer.model.name_of(module)
            if name is None:  # made on the fly, or kept in a plain list
                name = dotted(outer.name, type(module).__name__)
            return ModuleCall(outer.model, name, module, outer, repeated)
        with self._lock:
            if self._models is None:
                self._models = Models(frameworks.load(self._name))
                if self._only_model is not None:
                    self._models.add(self._only_model)
            model = self._models.find(module)
            if model is None and self._only_model is None and not repeated:
                model = self._models.add(self._models.owner_of(module))
        name = model.name_of(module) if model else None
        if model is None or name is None:
            return None
        return ModuleCall(model, name, module, None, repeated)
