"""Following the calls of modules, and spooling what goes in and comes out."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ..events import Context, Listener, ModuleCall
from ..models import Model
from ..nests import dotted, leaves
from ..spool import Spool


class Choices(NamedTuple):
    steps: int = 1
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    gradients: bool = False

    def wants(self, *names: str) -> bool:
        """For one thing that goes by all of these names."""

        def matched(globs: Sequence[str]) -> bool:
            return any(name == glob or fnmatchcase(name, glob) for glob in globs for name in names)

        return (not self.only or matched(self.only)) and not matched(self.skip)


class Recorder(Listener):
    """A call's `state` says whether it is recorded."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._choices = Choices(**context.settings)
        self._spool = Spool(context.folder, context.framework, context.depth)
        self._lock = threading.RLock()
        self._notes: set[str] = set()
        self._unsaved_dtypes: set[object] = set()
        self._count = 0
        self._last_error = 0

    def attached(self) -> None:
        self._spool.log(attached=True)

    def close(self) -> None:
        self._spool.close()

    def failed(self, error: Exception) -> None:
        self._note(f"a call of a module could not be recorded: {error!r}")

    def out_of_sight(self, what: str) -> None:
        self._note(f"no module is recorded inside {what}")

    def module_entered(self, call: ModuleCall, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if call.outer:
            call.state = call.outer.state
            call.model.calls[call.name] += bool(call.state)
        elif self._begins_a_step(call):
            call.state = True
            positional = args[0] if len(args) == 1 else args
            name = dotted(call.name, "input")
            self._save(call.model, name, [*leaves(positional, name), *leaves(kwargs, name)])

    def _begins_a_step(self, call: ModuleCall) -> bool:
        supervised = self.context.depth > 0
        if not self._spool.open or (supervised and self.framework.bystander()):
            return False
        model = call.model
        with self._lock:
            if model.calls[call.name] >= self._choices.steps:
                return False
            model.calls[call.name] += 1
            self._spool.log(model=model.number, label=model.label, size=model.size)
        return True

    def module_raised(self, call: ModuleCall, error: BaseException) -> None:
        if call.state and id(error) != self._last_error:
            self._last_error = id(error)
            self._note(f"{call.label} raised {type(error).__name__}")

    def module_left(self, call: ModuleCall, result: Any) -> None:
        if not call.state:
            return
        name = call.name or "output"
        found = list(leaves(result, name))
        if not self._save(call.model, name, found, self._choices.gradients):
            strange = [leaf for _, leaf in found if not isinstance(leaf, (int, float, str))]
            if strange and self._wants(call.model, name):
                kind = type(strange[0]).__name__
                self._note(f"{type(call.module).__name__} returns a {kind}, which is not recorded")
        if call.outer is None:
            self._account_for_idle(call, call.module)

    def _wants(self, model: Model, *names: str) -> bool:
        if not (self._choices.only or self._choices.skip):
            return True
        return self._choices.wants(*names, *(dotted(model.label, name) for name in names))

    def _save(
        self, model: Model, module: str, found: list[tuple[str, Any]], gradients: bool = False
    ) -> bool:
        """Whether any of `found` is a tensor."""
        tensors = [(name, leaf) for name, leaf in found if isinstance(leaf, self.framework.Tensor)]
        for name, tensor in tensors:
            if self._spool.open and self._wants(model, module, name):
                with self._lock:
                    number = self._count = self._count + 1
                awaits = gradients and self.framework.wants_gradient(tensor)
                facts = {"module": module, "of": model.number, "number": number, "awaits": awaits}
                self._spool_values(tensor, name, **facts)
                if awaits:
                    self._await_gradient(tensor, name, number)
            elif (dtype := tensor.dtype) not in self._unsaved_dtypes:
                # Its rounding reaches the tensors that are saved after it.
                self._unsaved_dtypes.add(dtype)
                self._spool.log(unsaved=str(dtype))
        return bool(tensors)

    def _await_gradient(self, tensor: Any, name: str, number: int) -> None:
        spools = [self._spool]

        def save_once(gradient: Any) -> None:
            # A parameter keeps its hook from step to step.
            if gradient is not None and spools and spools.pop().open:
                self._spool_values(gradient, f"{name}.grad", gradient_of=number)

        with suppress(RuntimeError):  # the report counts the gradients that never came
            tensor.register_hook(save_once)

    def _spool_values(self, tensor: Any, name: str, **facts: Any) -> None:
        try:
            values = self.framework.values(tensor)
        except Exception as error:
            self._spool.log(tensor=name, reason=str(error).partition("\n")[0][:200], **facts)
            return
        self._spool.log(
            values.data,
            tensor=name,
            dtype=values.dtype,
            shape=list(values.shape),
            place=values.place,
            strides=list(values.strides),
            **facts,
        )

    def _account_for_idle(self, call: ModuleCall, module: Any) -> None:
        """Report the modules inside an outermost one whose calls were not seen."""
        framework, model = self.framework, call.model
        inside = [(dotted(call.name, name), inner) for name, inner in framework.submodules(module)]
        sealed: dict[str, str] = {}
        idle = []
        # A Sequential whose members are called one by one is not idle.
        parts = [name.split(".") for name, count in list(model.calls.items()) if count]
        active = {".".join(each[: at + 1]) for each in parts for at in range(len(each))}
        for name, inner in [(call.name, module), *inside]:
            if any(name.startswith(f"{outer}.") or not outer for outer in sealed):
                continue
            if how := framework.sealed(inner):
                sealed[name] = how
            elif type(inner).forward is not framework.Module.forward:  # not a mere container
                called = (model.name_of(inner) or name) in active
                idle += [name] if not called and self._wants(model, name) else []
        self._spool.log(idle=idle, sealed=sealed, of=model.number)

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._spool.log(note=text)


LISTENER = Recorder
