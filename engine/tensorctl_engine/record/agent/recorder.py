"""Following the calls of modules, and spooling what goes in and comes out."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from .frameworks import Calls, Framework, hide_this_frame
from .models import Model, Models
from .nests import dotted, leaves
from .spool import Spool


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


class _Call(NamedTuple):
    model: Model
    name: str  # empty for the model itself


class _Thread(threading.local):
    def __init__(self) -> None:
        # The calls in progress, from the outermost. None is one that is not recorded.
        self.calls: list[_Call | None] = []


def _set_calls(calls: Calls) -> None:
    for kind, call in calls.items():
        setattr(kind, "__call__", call)  # noqa: B010


class Recorder:
    """Records every model, or with `model` only that one."""

    def __init__(
        self, framework: Framework, spool: Spool, choices: Choices, model: Any = None
    ) -> None:
        self._framework, self._choices, self._only_model = framework, choices, model
        self._original = framework.Module.__call__
        self.restart(spool)

    def restart(self, spool: Spool) -> None:
        """Forget all that has run, as a forked process must."""
        self._spool = spool
        self._models = Models(self._framework)
        self._thread = _Thread()
        self._lock = threading.RLock()
        self._notes: set[str] = set()
        self._unsaved_dtypes: set[object] = set()
        self._count = 0
        self._last_error = 0
        if self._only_model is not None:
            self._models.add(self._only_model)

    def attach(self) -> None:
        # Hooks on each module would be copied and pickled with it, and would turn off fused paths.
        calls = self._framework.intercept(self._original, self._call, self._note)
        self._replaced = {kind: kind.__call__ for kind in calls}
        _set_calls(calls)

    __enter__ = attach

    def __exit__(self, *error: object) -> None:
        _set_calls(self._replaced)
        self._spool.close()
        self._only_model = None  # hooks on tensors may outlive the block

    def _call(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        calls = self._thread.calls
        call = self._safely(self._enter, module, args, kwargs)
        # Another module may wrap the one model that is wanted.
        followed = call is not None or self._only_model is None or bool(calls)
        if followed:
            calls.append(call)
        try:
            result = self._original(module, *args, **kwargs)
        except BaseException as error:
            if call and id(error) != self._last_error:
                self._last_error = id(error)
                self._note(f"{call.name or call.model.label} raised {type(error).__name__}")
            hide_this_frame(error)
            raise
        finally:
            if followed:
                calls.pop()
        if call and calls is self._thread.calls:  # not in a fork that the call made
            self._safely(self._leave, call, module, result)
        return result

    def _safely(self, step: Any, *arguments: Any) -> Any:
        """A fault in recording is reported, and does not reach the program."""
        try:
            return step(*arguments)
        except Exception as error:
            self._note(f"a call of a module could not be recorded: {error!r}")
            return None

    def _enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        calls = self._thread.calls
        if calls:
            return calls[-1] and self._inner_call(calls[-1], module)
        if not self._spool.open or (self._only_model is None and self._framework.bystander()):
            return None
        with self._lock:
            call = self._outermost_call(module)
        if call:
            positional = args[0] if len(args) == 1 else args
            name = dotted(call.name, "input")
            self._save(call.model, name, [*leaves(positional, name), *leaves(kwargs, name)])
        return call

    def _inner_call(self, outer: _Call, module: Any) -> _Call:
        name = outer.model.name_of(module)
        if name is None:  # made on the fly, or kept in a plain list
            name = dotted(outer.name, type(module).__name__)
        outer.model.calls[name] += 1
        return _Call(outer.model, name)

    def _outermost_call(self, module: Any) -> _Call | None:
        model = self._models.find(module)
        if model is None and self._only_model is None:
            model = self._models.add(self._models.owner_of(module))
        name = model.name_of(module) if model else None
        if model is None or name is None or model.calls[name] >= self._choices.steps:
            return None
        model.calls[name] += 1
        self._spool.log(model=model.number, label=model.label, size=model.size)
        return _Call(model, name)

    def _leave(self, call: _Call, module: Any, result: Any) -> None:
        name = call.name or "output"
        found = list(leaves(result, name))
        if not self._save(call.model, name, found, self._choices.gradients):
            strange = [leaf for _, leaf in found if not isinstance(leaf, (int, float, str))]
            if strange and self._wants(call.model, name):
                kind = type(strange[0]).__name__
                self._note(f"{type(module).__name__} returns a {kind}, which is not recorded")
        if not self._thread.calls:
            self._account_for_idle(call, module)

    def _wants(self, model: Model, *names: str) -> bool:
        if not (self._choices.only or self._choices.skip):
            return True
        return self._choices.wants(*names, *(dotted(model.label, name) for name in names))

    def _save(
        self, model: Model, module: str, found: list[tuple[str, Any]], gradients: bool = False
    ) -> bool:
        """Whether any of `found` is a tensor."""
        tensors = [(name, leaf) for name, leaf in found if isinstance(leaf, self._framework.Tensor)]
        for name, tensor in tensors:
            if self._spool.open and self._wants(model, module, name):
                with self._lock:
                    number = self._count = self._count + 1
                awaits = gradients and self._framework.wants_gradient(tensor)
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
            if gradient is not None and spools and spools.pop() is self._spool:
                self._spool_values(gradient, f"{name}.grad", gradient_of=number)

        with suppress(RuntimeError):  # the report counts the gradients that never came
            tensor.register_hook(save_once)

    def _spool_values(self, tensor: Any, name: str, **facts: Any) -> None:
        try:
            values = self._framework.values(tensor)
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

    def _account_for_idle(self, call: _Call, module: Any) -> None:
        """Report the modules inside an outermost one whose calls were not seen."""
        framework, model = self._framework, call.model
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
