"""PaddlePaddle."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

from ..hooks import Hooks
from . import Values, hide_this_frame

Module = paddle.nn.Layer
Tensor = paddle.Tensor
HAS_OPERATIONS = True


def install(hooks: Hooks) -> None:
    original, call_static = Module.__call__, StaticFunction.__call__

    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if not paddle.in_dynamic_mode():
                hooks.emit("out_of_sight", "a static graph")
                return original(layer, *args, **kwargs)
            return hooks.call_module(original, layer, args, kwargs, repeated=in_backward())
        except BaseException as error:
            hide_this_frame(error)
            raise

    def call_unseen(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`to_static` would translate the hooks along with the layers."""
        hooks.emit("out_of_sight", "code that to_static compiled")
        thread = hooks.thread
        outside, Module.__call__ = Module.__call__, original
        muted, thread.muted = thread.muted, True
        try:
            return call_static(function, *args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise
        finally:
            Module.__call__, thread.muted = outside, muted

    hooks.replace(Module, "__call__", call)
    hooks.replace(StaticFunction, "__call__", call_unseen)


def in_backward() -> bool:
    """Paddle has no flag for it, but it runs a backward pass on the thread that asked."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        starts_one = frame.f_code.co_name in ("backward", "grad")
        if starts_one and frame.f_globals.get("__name__", "").startswith("paddle."):
            return True
        frame = frame.f_back
    return False


def loads_data() -> bool:
    return paddle.io.get_worker_info() is not None


def rank() -> int | None:
    number = os.environ.get("PADDLE_TRAINER_ID", "")
    return int(number) if number.isdecimal() else None


def bystander() -> bool:
    return loads_data() or os.environ.get("PADDLE_LOCAL_RANK", "0") != "0"


def submodules(layer: Any) -> Iterable[tuple[str, Any]]:
    return list(layer.named_sublayers())


def sealed(layer: Any) -> str | None:
    static = isinstance(layer.forward, StaticFunction)
    return "compiled" if static or isinstance(layer, paddle.jit.TranslatedLayer) else None


def values(tensor: Any) -> Values:
    if not (tensor.is_dense() and (tensor._is_initialized() or 0 in tensor.shape)):
        raise TypeError("it is sparse, distributed or not initialised")
    # For a dtype that NumPy lacks, this gives the same bits as integers.
    array = np.ascontiguousarray(tensor.numpy()) if tensor.size else np.empty(0)
    data = array.reshape(-1).view(np.uint8).data
    return Values(str(tensor.dtype), tensor.shape, str(tensor.place), tensor.strides, data, array)


def wants_gradient(tensor: Any) -> bool:
    return not tensor.stop_gradient and paddle.is_grad_enabled()
