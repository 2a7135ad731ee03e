"""Flax: the modules of linen and of nnx.

Under `jit` a module's Python code runs once, on no values. So each module leaves an ordered
callback in the traced program, and the steps are counted as those run.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen

from ..hooks import Hooks
from ..imports import after_import
from ..listeners.record.writer import Outermost, PlainModel, Writer
from ..nests import dotted, leaves, parameter_names
from ..operations.training import subclasses
from . import Call, Values, hide_this_frame
from .arrays import bystander, loads_data, values_of

__all__ = ["bystander", "install", "loads_data", "rank", "values"]

Tensor = (jax.Array, np.ndarray)
HAS_OPERATIONS = False

Named = dict[str, Any]


def rank() -> int | None:
    return int(jax.process_index()) if jax.process_count() > 1 else None


def values(tensor: Any) -> Values:
    """A callback is handed its arrays on the host, wherever they were computed."""
    return values_of(tensor, "gpu:0" if jax.default_backend() == "gpu" else "cpu")


def install(hooks: Hooks) -> None:
    tracer = _Tracer(hooks)
    _hook_linen(hooks, tracer)
    after_import("flax.nnx", partial(hooks.safely, _hook_nnx, hooks, tracer))
    hooks.on_detach(jax.effects_barrier)


def _hook_linen(hooks: Hooks, tracer: _Tracer) -> None:
    original = linen.Module._call_wrapped_method

    def call(module: Any, method: Call, args: Any, kwargs: Any) -> Any:
        proceed = partial(original, module, method, args, kwargs)
        try:
            is_setup = getattr(method, "__name__", "") == "setup"
            if is_setup or module.scope is None or module.is_initializing():
                return proceed()
            return tracer.call(module, lambda: ".".join(module.path), method, args, kwargs, proceed)
        except BaseException as error:
            hide_this_frame(error)
            raise

    hooks.replace(linen.Module, "_call_wrapped_method", call)


def _hook_nnx(hooks: Hooks, tracer: _Tracer) -> None:
    """Each class of nnx has a `__call__` of its own, with nothing in between."""
    nnx = sys.modules["flax.nnx"]

    def name_of(module: Any) -> str:
        thread = tracer.thread
        if not thread.calls:
            thread.nnx_names = {}
        if id(module) not in thread.nnx_names:  # a model, or a copy that a transform made
            prefix = dotted(thread.calls[-1].name, type(module).__name__) if thread.calls else ""
            for path, inner in nnx.iter_graph(module):
                if isinstance(inner, nnx.Module):
                    thread.nnx_names.setdefault(id(inner), (dotted(prefix, *map(str, path)), inner))
        return thread.nnx_names[id(module)][0]

    def hook(kind: type) -> None:
        original = vars(kind).get("__call__")
        if original is None:
            return

        @wraps(original)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            proceed = partial(original, module, *args, **kwargs)
            try:
                return tracer.call(
                    module, partial(name_of, module), original, args, kwargs, proceed
                )
            except BaseException as error:
                hide_this_frame(error)
                raise

        hooks.replace(kind, "__call__", call)

    def on_subclass(kind: type, /, **options: Any) -> None:
        super(nnx.Module, kind).__init_subclass__(**options)
        hooks.safely(hook, kind)

    for kind in set(subclasses(nnx.Module)):
        hook(kind)
    hooks.replace(nnx.Module, "__init_subclass__", classmethod(on_subclass))


class _Call(NamedTuple):
    model: PlainModel
    name: str
    kind: str
    is_outermost: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.nnx_names: dict[int, tuple[str, Any]] = {}  # by id, with the module to keep it


class _Tracer:
    """Follows the modules' Python code, and leaves callbacks for `_Steps`."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._steps = hooks, _Steps(hooks)
        self.thread = _Thread()
        self._models: dict[str, PlainModel] = {}

    def call(
        self,
        module: Any,
        name_of: Callable[[], str],
        method: Call,
        args: Sequence[Any],
        kwargs: Named,
        proceed: Callable[[], Any],
    ) -> Any:
        hooks, calls = self._hooks, self.thread.calls
        call = hooks.safely(self._enter, module, name_of, method, args, kwargs)
        if call is None:
            return proceed()
        calls.append(call)
        try:
            result = proceed()
        except BaseException as error:
            if call.is_outermost:
                hooks.safely(self._steps.fail, call, error)
            hide_this_frame(error)
            raise
        finally:
            calls.pop()
        taken = list(_arrays([args, kwargs], "").values())[:1]
        given = _arrays(result, call.name or "output")
        hooks.safely(
            self._send, partial(self._steps.leave, call, list(given)), [*given.values()], taken
        )
        return result

    def _enter(
        self,
        module: Any,
        name_of: Callable[[], str],
        method: Call,
        args: Sequence[Any],
        kwargs: Named,
    ) -> _Call | None:
        calls, name, kind = self.thread.calls, name_of(), type(module).__name__
        if calls:
            model = calls[-1].model
            model.calls[name] += 1
            model.size = len(model.calls)
            # Another method of the same module, or its base class's, is no further layer.
            return None if name == calls[-1].name else _Call(model, name, kind, False)
        model = self._models.setdefault(kind, PlainModel(len(self._models), kind))
        call = _Call(model, name, kind, True)
        base = dotted(name, "input")
        inputs = {**_arrays(args[0] if len(args) == 1 else args, base), **_arrays(kwargs, base)}
        names = [base] if len(args) == 1 else [f"{base}.{at}" for at in range(len(args))]
        arguments = dict(zip(names, parameter_names(method)[1:]))
        described = [(each, arguments.get(each)) for each in inputs]
        self._send(partial(self._steps.begin, call, described), [*inputs.values()])
        return call

    def _send(self, receiver: Call, *arrays: list[Any]) -> None:
        is_traced = any(isinstance(each, jax.core.Tracer) for group in arrays for each in group)
        if jax.device_count() > 1 and is_traced:  # where JAX refuses ordered callbacks
            what = "traced code while JAX sees several devices; let it see only one"
            self._hooks.emit("out_of_sight", what)
        elif jax.device_count() > 1:
            receiver(*arrays)
        else:
            if not is_traced:  # compiled code may still be running
                jax.effects_barrier()
            jax.debug.callback(partial(self._hooks.safely, receiver), *arrays, ordered=True)


def _arrays(nest: Any, name: str) -> Named:
    found = {key: leaf for key, leaf in leaves(nest, name) if isinstance(leaf, Tensor)}
    return {
        key: leaf
        for key, leaf in found.items()
        if jax.numpy.issubdtype(leaf.dtype, jax.numpy.number) or leaf.dtype == bool
    }


class _Steps:
    """Takes the values, in the order in which they were computed."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._running: Outermost | None = None
        self._open_calls = 0  # `vmap` repeats each callback for every example

    @property
    def _writer(self) -> Writer:
        return self._hooks.listener.writer  # type: ignore[attr-defined,no-any-return]

    def begin(self, call: _Call, names: list[tuple[str, str | None]], arrays: list[Any]) -> None:
        self._open_calls += 1
        if self._open_calls == 1:
            self._running = self._writer.begin(call.model, call.name)
        else:
            self._writer.note("under vmap, each example is recorded as a tensor of its own")
        if self._running and self._running.saved:
            for (name, argument), array in zip(names, arrays):
                module = dotted(call.name, "input")
                self._writer.save(call.model, module, name, array, role="input", argument=argument)

    def leave(self, call: _Call, names: list[str], given: list[Any], taken: list[Any]) -> None:
        writer, running, module = self._writer, self._running, call.name or "output"
        if not (running and self._open_calls):  # `remat` repeats modules in the backward pass
            self._open_calls -= call.is_outermost and self._open_calls > 0
            return
        self._open_calls -= call.is_outermost
        if not running.saved:
            if call.is_outermost:
                keys = [name.removeprefix(module).lstrip(".") for name in names]
                writer.keep_if_nonfinite(running, dict(zip(keys, given)))
            return
        inner = bool(taken) and not call.is_outermost
        sources = writer.save_source(call.model, module, taken[0]) if inner else []
        for name, array in zip(names, given):
            if call.is_outermost:
                sources = writer.source_number(array)
            role = "output" if call.is_outermost else None
            writer.save(
                call.model, module, name, array, role=role, made_by=call.kind, sources=sources
            )
        if call.is_outermost:
            writer.describe(call.model)

    def fail(self, call: _Call, error: BaseException) -> None:
        jax.effects_barrier()
        if self._open_calls and self._running and self._running.saved:
            self._writer.spool.log(
                failure=f"stopped when {call.kind} raised {type(error).__name__}"
            )
        self._open_calls = 0
