"""Paddle's operations: the functions of `_C_ops`, and the methods of a tensor that are built in.

These are above autograd and automatic mixed precision. The backward pass calls none of them, so
each of its steps is one operation, from the gradients that it is given to those that it gives.
"""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any

import paddle

from ..events import BACKWARD, ForwardCall, Operation, Operator
from ..frameworks import Call, hide_this_frame
from ..hooks import Hooks
from ..sources import running_line
from .training import Training, subclasses

# The methods that do not go through `_C_ops`, and what a user calls each.
_METHODS = {
    "_getitem_dygraph": "getitem",
    "_setitem_dygraph": "setitem",
    "_copy_to": "copy_to",
    "copy_": "copy",
    "clone": "clone",
    "contiguous": "contiguous",
    "__add__": "add",
    "__radd__": "add",
    "__sub__": "subtract",
    "__rsub__": "rsubtract",
    "__mul__": "multiply",
    "__rmul__": "multiply",
    "__truediv__": "divide",
    "__rtruediv__": "rdivide",
    "__floordiv__": "floor_divide",
    "__rfloordiv__": "rfloor_divide",
    "__pow__": "pow",
    "__rpow__": "rpow",
    "__mod__": "remainder",
    "__rmod__": "rremainder",
    "__matmul__": "matmul",
    "__rmatmul__": "rmatmul",
    "__gt__": "greater_than",
    "__ge__": "greater_equal",
    "__lt__": "less_than",
    "__le__": "less_equal",
    "__eq__": "equal",
    "__ne__": "not_equal",
}
_WRITES_FIRST = ((0, "x"),)
# Those whose names do not say what they write.
_WRITES = dict.fromkeys(("batch_norm", "sync_batch_norm_"), ((1, "mean"), (2, "variance")))


def install(hooks: Hooks) -> None:
    training = Training(hooks, _is_scalar)
    for module in (paddle._C_ops, paddle._legacy_C_ops):
        for name, function in list(vars(module).items()):
            if isinstance(function, BuiltinFunctionType) and not name.startswith("_get_"):
                writes = _WRITES.get(name, _WRITES_FIRST if name.endswith("_") else ())
                operator = Operator(name.strip("_"), name, function, writes)
                hooks.replace(module, name, _heard(hooks, training, operator))
    for method, name in _METHODS.items():
        writes = _WRITES_FIRST if name in ("setitem", "copy") else ()
        operator = Operator(name, f"Tensor.{method}", getattr(paddle.Tensor, method), writes)
        hooks.replace(paddle.Tensor, method, _heard(hooks, training, operator))
    training.wrap(paddle.base.core.eager, "run_backward", training.run_backward)
    _hook_optimizers(hooks, training)
    _hook_scaler(hooks, training)
    _hook_replicas(hooks, training)


def _heard(hooks: Hooks, training: Training, operator: Operator) -> Call:
    function: Any = operator.function

    def begin(args: Any, kwargs: Any) -> Operation | None:
        if not paddle.in_dynamic_mode():
            return None
        is_update = bool(operator.writes) or not paddle.is_grad_enabled()
        phase = hooks.phase(training.in_backward, is_update)
        operation = Operation(operator, args, kwargs, phase, hooks.thread.call)
        hooks.listener.before_operation(operation)
        return operation

    def end(operation: Operation) -> None:
        _hook_gradient(hooks, operation)
        hooks.listener.after_operation(operation)

    def call(*args: Any, **kwargs: Any) -> Any:
        operation = None if hooks.thread.muted else hooks.safely(begin, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise
        if operation is not None:
            operation.result = result
            hooks.safely(end, operation)
        return result

    call.__name__, call.__doc__ = function.__name__, function.__doc__
    return call


def _hook_gradient(hooks: Hooks, operation: Operation) -> None:
    results = (
        operation.result if isinstance(operation.result, (tuple, list)) else [operation.result]
    )
    results = [*results, *operation.written]
    first = next((each for each in results if isinstance(each, paddle.Tensor)), None)
    if first is None or first.stop_gradient or first.is_leaf or not paddle.is_grad_enabled():
        return
    # Paddle cannot take a list of gradients back from a hook, and would fail the backward pass.
    given = (*operation.args, *operation.kwargs.values())
    lists = (each for each in given if isinstance(each, (list, tuple)))
    if any(isinstance(member, paddle.Tensor) for each in lists for member in each):
        return
    name = operation.operator.name
    forward = ForwardCall(name, operation.module, running_line())
    operator = Operator(name, f"{operation.operator.full_name}_grad", None)

    def after_node(results: Any, arguments: Any) -> Any:
        if not hooks.thread.muted:
            step = Operation(operator, arguments, {}, BACKWARD, None, lambda: forward)
            step.result = results
            hooks.emit("after_operation", step)
        return results

    first.grad_fn._register_post_hook(after_node)


def _is_scalar(loss: Any) -> bool:
    return isinstance(loss, paddle.Tensor) and all(length == 1 for length in loss.shape)


def _hook_optimizers(hooks: Hooks, training: Training) -> None:
    hooked: set[type] = set()

    def hook_classes() -> None:
        for kind in set(subclasses(paddle.optimizer.Optimizer)) - hooked:
            hooked.add(kind)
            for name in {"step", "minimize"} & set(vars(kind)):
                training.wrap(kind, name, training.step)

    def initialise(original: Call, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        hooks.safely(hook_classes)  # the program may have defined its own
        original(optimizer, *args, **kwargs)
        hooks.emit("optimizer_made", optimizer)

    hook_classes()
    training.wrap(paddle.optimizer.Optimizer, "__init__", initialise)


def _hook_scaler(hooks: Hooks, training: Training) -> None:
    def update(original: Call, scaler: Any) -> None:
        state = hooks.safely(lambda: (scaler._scale.item(), bool(scaler._found_inf)))
        original(scaler)
        if state:
            hooks.emit("scaler_updated", *state)

    training.wrap(paddle.amp.AmpScaler, "scale", training.scale)
    training.wrap(paddle.amp.AmpScaler, "minimize", training.scaled_step)
    training.wrap(paddle.amp.GradScaler, "step", training.scaled_step)
    training.wrap(paddle.amp.AmpScaler, "_update", update)


def _hook_replicas(hooks: Hooks, training: Training) -> None:
    def announce(wrapper: Any) -> None:
        if paddle.distributed.get_world_size() > 1:
            parameters = {
                name: parameter
                for name, parameter in wrapper._layers.named_parameters()
                if not (getattr(parameter, "no_sync", False) or parameter.is_distributed)
            }
            hooks.listener.replicated(parameters, wrapper.group.ranks)

    def initialise(original: Call, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        hooks.safely(announce, wrapper)

    training.wrap(paddle.DataParallel, "__init__", initialise)
