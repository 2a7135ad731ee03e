"""PaddlePaddle."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import numpy as np
import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

from . import Call, Calls, Values, hide_this_frame

Module = paddle.nn.Layer
Tensor = paddle.Tensor


def intercept(original: Call, recorded: Call, note: Callable[[str], None]) -> Calls:
    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if not paddle.in_dynamic_mode():
                note("no layer is recorded inside a static graph")
                return original(layer, *args, **kwargs)
            if _in_backward():  # `recompute`'s second forward pass
                return original(layer, *args, **kwargs)
            return recorded(layer, *args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise

    call_static = StaticFunction.__call__

    def call_unseen(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`to_static` would translate the recorder along with the layers."""
        note("no layer is recorded inside code that to_static compiled")
        outside, Module.__call__ = Module.__call__, original
        try:
            return call_static(function, *args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise
        finally:
            Module.__call__ = outside

    return {Module: call, StaticFunction: call_unseen}


def _in_backward() -> bool:
    """Paddle has no flag for it, but it runs a backward pass on the thread that asked."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        starts_one = frame.f_code.co_name in ("backward", "grad")
        if starts_one and frame.f_globals.get("__name__", "").startswith("paddle."):
            return True
        frame = frame.f_back
    return False


def bystander() -> bool:
    worker = paddle.io.get_worker_info()
    return worker is not None or os.environ.get("PADDLE_LOCAL_RANK", "0") != "0"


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
