"""PyTorch's operations, as a dispatch mode sees them: below autograd and autocast.

So the backward pass and the optimizer are operations too. A listener that wants gradients of its
own has to switch autograd's dispatch keys on again.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)

from ..events import (
    ALWAYS,
    BACKWARD,
    BY_ITS_RESULT,
    NEVER,
    ForwardCall,
    ModuleCall,
    Operation,
    Operator,
)
from ..frameworks import Call, hide_this_frame
from ..frameworks.torch import (
    hide_from_dynamo,
    in_backward,
    is_compiling,
    is_tracing,
    set_eval_frame,
)
from ..hooks import Hooks
from ..sources import Source, running_line
from .training import Training, subclasses

_FAKE = torch._C._TorchDispatchModeKey.FAKE
_get_mode = torch._C._get_dispatch_mode
_next_node_number = torch._C._autograd._get_sequence_nr
# So many of autograd's latest nodes are known by their lines.
_REMEMBERED_NODES = 1 << 18
# Their schemas do not say that they write their running statistics.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm")


def install(hooks: Hooks) -> None:
    nodes = _Nodes()
    mode = _Mode(hooks, nodes)
    hide_from_dynamo(_Mode.__torch_dispatch__)
    mode.__enter__()
    hooks.on_detach(partial(_leave, mode))

    @contextmanager
    def on_this_thread() -> Iterator[None]:
        """A mode belongs to one thread, and a program may call its model on others."""
        stack = _get_current_dispatch_mode_stack()
        if any(isinstance(each, _Mode) and each.hooks is hooks for each in stack):
            yield
        else:
            with _Mode(hooks, nodes):
                yield

    hooks.around_outermost = on_this_thread
    _hook_training(hooks)


def _leave(mode: _Mode) -> None:
    if _get_current_dispatch_mode_stack()[-1:] == [mode]:
        mode.__exit__(None, None, None)


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, hooks: Hooks, nodes: _Nodes) -> None:
        super().__init__()
        self.hooks, self._nodes = hooks, nodes

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a mode turns `torch.compile` off."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's own way to hide a mode from Dynamo imports it."""
        return False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        compiler = set_eval_frame(None)
        try:
            hooks, kwargs = self.hooks, kwargs or {}
            operator, direct = _operators.get(id(function)) or _learn(function)
            interest = None
            if not hooks.thread.muted:
                interest = hooks.safely(self._interest, operator, args, kwargs)
            operation = None
            if interest == ALWAYS:
                operation = hooks.safely(self._begin, operator, args, kwargs)
            try:
                result = direct(*args, **kwargs)
            except BaseException as error:
                hide_this_frame(error)
                raise
            if interest == BY_ITS_RESULT and hooks.safely(hooks.listener.is_eventful, result):
                operation = hooks.safely(self._begin, operator, args, kwargs)
            if operation is not None:
                operation.result = result
                hooks.safely(hooks.listener.after_operation, operation)
            return result
        finally:
            set_eval_frame(compiler)

    def _interest(self, operator: Operator, args: Any, kwargs: Any) -> str:
        if _get_mode(_FAKE) is not None or is_compiling() or is_tracing():
            return NEVER
        call = self.hooks.thread.call
        self._nodes.note_latest(call)
        if call is None and not in_backward():
            return ALWAYS
        return self.hooks.listener.interest(operator, args, kwargs)

    def _begin(self, operator: Operator, args: Any, kwargs: Any) -> Operation:
        hooks = self.hooks
        phase = hooks.phase(in_backward(), bool(operator.writes) or not torch.is_grad_enabled())
        find_forward = self._nodes.running if phase == BACKWARD else None
        operation = Operation(operator, args, kwargs, phase, hooks.thread.call, find_forward)
        hooks.listener.before_operation(operation)
        return operation


# By id, and each with its C function: an operator's own hash and call are written in Python.
_operators: dict[int, tuple[Operator, Call]] = {}


def _learn(function: Any) -> tuple[Operator, Call]:
    is_plain = type(function) is torch._ops.OpOverload
    _operators[id(function)] = _operator(function), function._op if is_plain else function
    return _operators[id(function)]


def _operator(function: Any) -> Operator:
    schema = getattr(function, "_schema", None)
    if not isinstance(function, torch._ops.OpOverload) or schema is None:
        return Operator(function.__name__, function.__name__, function)  # such as `cond`
    name = schema.name.partition("::")[2].strip("_")
    writes = [
        (at, argument.name)
        for at, argument in enumerate(schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (name in _BATCH_NORMS and argument.name.startswith("running_"))
    ]
    return Operator(name, str(function), function, tuple(writes), function.is_view)


class _Nodes(threading.local):
    """Where autograd's nodes were made. It numbers each just before the operation is dispatched."""

    def __init__(self) -> None:
        self._latest = -1

    def note_latest(self, call: ModuleCall | None) -> None:
        number = _next_node_number() - 1
        if number != self._latest:
            self._latest = number
            _made_at[number % _REMEMBERED_NODES] = _shared(call and call.label, running_line())

    def running(self) -> ForwardCall | None:
        node = torch._C._current_autograd_node()
        if node is None:
            return None
        is_leaf = hasattr(node, "variable")
        made_at = None if is_leaf else _made_at[node._sequence_nr() % _REMEMBERED_NODES]
        module, source = made_at or (None, None)
        return ForwardCall(_forward_name(node.name()), module, source)


# Shared by the threads, since a GPU's backward pass runs on one of its own.
_made_at: list[tuple[str | None, Source | None] | None] = [None] * _REMEMBERED_NODES


@cache
def _shared(module: str | None, source: Source | None) -> tuple[str | None, Source | None]:
    """One object for all the nodes of a line, so that memory does not grow."""
    return module, source


@cache
def _forward_name(node_name: str) -> str:
    """`linalg_vector_norm` for `LinalgVectorNormBackward0`."""
    name = re.sub(r"Backward\d*$", "", node_name.rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _is_scalar(loss: Any) -> bool:
    return isinstance(loss, torch.Tensor) and loss.numel() == 1


def _hook_training(hooks: Hooks) -> None:
    training = Training(hooks, _is_scalar, is_compiling, set_eval_frame)
    # Not `Tensor.backward` or `autograd.backward`, which Dynamo and subclasses know by identity.
    training.wrap(torch.autograd, "_engine_run_backward", partial(_run, training))
    hide_from_dynamo(torch.autograd._engine_run_backward)  # whose code all the wrappers share
    _hook_optimizers(hooks, training)
    _hook_scaler(hooks, training)
    _hook_replicas(hooks, training)
    _hook_compiled_functions(hooks, training)


def _run(training: Training, original: Call, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("accumulate_grad"):
        return training.run_backward(original, *args, **kwargs)
    return run_backward(original, args, kwargs)  # `autograd.grad`, of what need not be a loss


def run_backward(original: Call, args: Any, kwargs: Any) -> Any:
    """`running_line` knows the start of a backward pass by this name."""
    return original(*args, **kwargs)


def _hook_optimizers(hooks: Hooks, training: Training) -> None:
    """PyTorch wraps a class's `step` as its first instance is made, and ours goes round that."""
    hooked: set[type] = set()

    def update(original: Call, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_closure = any(map(callable, (*args, *kwargs.values())))
        is_ours = any(isinstance(top, _Mode) for top in _get_current_dispatch_mode_stack()[-1:])
        if has_closure or not (is_ours and hooks.safely(hooks.listener.skips_update, optimizer)):
            return original(optimizer, *args, **kwargs)
        with _pop_mode_temporarily():
            return original(optimizer, *args, **kwargs)

    def hook(kind: type) -> None:
        if kind not in hooked and getattr(vars(kind).get("step"), "hooked", False):
            hooked.add(kind)
            training.wrap(kind, "step", update)
            training.wrap(kind, "step", training.step)

    def patch_step(original: Call, optimizer: Any) -> None:
        original(optimizer)
        hooks.safely(hook, type(optimizer))
        hooks.emit("optimizer_made", optimizer)

    for kind in subclasses(torch.optim.Optimizer):
        hook(kind)
    training.wrap(torch.optim.Optimizer, "_patch_step_function", patch_step)


def _hook_scaler(hooks: Hooks, training: Training) -> None:
    def update(original: Call, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = hooks.safely(_scale_and_skip, scaler)
        result = original(scaler, *args, **kwargs)
        if state:
            hooks.emit("scaler_updated", *state)
        return result

    training.wrap(torch.amp.GradScaler, "scale", training.scale)
    training.wrap(torch.amp.GradScaler, "step", training.scaled_step)
    training.wrap(torch.amp.GradScaler, "update", update)


def _scale_and_skip(scaler: Any) -> tuple[float, bool] | None:
    if not scaler.is_enabled():
        return None
    states = scaler._per_optimizer_states.values()
    found = [flag for state in states for flag in state["found_inf_per_device"].values()]
    return scaler.get_scale(), any(flag.item() for flag in found)


def _hook_replicas(hooks: Hooks, training: Training) -> None:
    def announce(wrapper: Any) -> None:
        parameters = {
            name: parameter
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }
        ranks = torch.distributed.get_process_group_ranks(wrapper.process_group)
        hooks.listener.replicated(parameters, ranks)

    def initialise(original: Call, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        hooks.safely(announce, wrapper)

    training.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", initialise)


def _hook_compiled_functions(hooks: Hooks, training: Training) -> None:
    def call(name: str, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        thread = hooks.thread
        nested, thread.in_compiled_function = thread.in_compiled_function, True
        try:
            result = original(*args, **kwargs)
        finally:
            thread.in_compiled_function = nested
        if not (nested or thread.call or in_backward()):
            hooks.emit("compiled_function_left", name, result)
        return result

    def compile(original: Call, /, model: Any = None, **options: Any) -> Any:
        compiled = original(model, **options)
        if model is None or not isinstance(compiled, FunctionType):  # a decorator, or a module
            return compiled
        return training.wrapped(compiled, partial(call, getattr(model, "__name__", "a function")))

    training.wrap(torch, "compile", compile)
