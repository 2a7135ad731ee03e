"""PyTorch."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ..hooks import Hooks
from ..imports import after_import
from . import Call, Values, hide_this_frame

Module = torch.nn.Module
Tensor = torch.Tensor
HAS_OPERATIONS = True

set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
is_compiling = torch.compiler.is_compiling


def install(hooks: Hooks) -> None:
    original = Module.__call__

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(module, *args, **kwargs)
        # Between the graphs of compiled code, Dynamo would compile the hook too.
        compiler = set_eval_frame(None)
        set_eval_frame(compiler)
        try:
            if compiler or not _is_the_programs(hooks, module, args):
                return original(module, *args, **kwargs)
            return hooks.call_module(original, module, args, kwargs, repeated=in_backward())
        except BaseException as error:
            hide_this_frame(error)
            raise

    def prepare_dynamo() -> None:
        sys.modules["torch._dynamo"].callback.on_compile_start(
            lambda *_: hooks.emit("out_of_sight", "code that torch.compile compiled")
        )

    hide_from_dynamo(call)
    after_import("torch._dynamo", prepare_dynamo)
    hooks.replace(Module, "__call__", call)


def _is_the_programs(hooks: Hooks, module: Any, args: tuple[Any, ...]) -> bool:
    """Whether this call is neither being traced, nor one of a graph that the compiler made."""
    if hooks.thread.in_compiled_function and isinstance(module, torch.fx.GraphModule):
        return False
    return not (is_tracing() or any(isinstance(arg, torch.fx.Proxy) for arg in args))


def hide_from_dynamo(function: Call) -> None:
    """Dynamo will not compile `function` for its own sake. Importing Dynamo takes seconds."""
    after_import(
        "torch._dynamo",
        lambda: sys.modules["torch._dynamo"].eval_frame.skip_code(function.__code__),
    )


def is_tracing() -> bool:
    """Whether operations are being captured, so that values cannot or must not be read."""
    return bool(
        torch._C._get_tracing_state()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def loads_data() -> bool:
    return torch.utils.data.get_worker_info() is not None


def rank() -> int | None:
    group = torch.distributed
    if group.is_available() and group.is_initialized():
        return int(group.get_rank())
    return int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None


def bystander() -> bool:
    group = torch.distributed
    rank = group.get_rank() if group.is_available() and group.is_initialized() else 0
    return loads_data() or os.environ.get("LOCAL_RANK", str(rank)) not in ("0", "-1")


def submodules(module: Any) -> Iterable[tuple[str, Any]]:
    return [(name, inner) for name, inner in module.named_modules() if name]


def sealed(module: Any) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "scripted"
    own = vars(module)
    compiled = own.get("_compiled_call_impl") or own.get("forward")
    return "compiled" if hasattr(compiled, "_torchdynamo_orig_callable") else None


def values(tensor: Any) -> Values:
    with torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise TypeError("it is sparse, nested or on the meta device")
        dense = tensor.dequantize() if tensor.is_quantized else tensor
        if dense.is_conj() or dense.is_neg() or not (dense.is_cpu and dense.is_contiguous()):
            dense = dense.detach().resolve_conj().resolve_neg().contiguous().cpu()
        nbytes = dense.numel() * dense.element_size()
        # A slice of a tensor that has no memory points at its offset from null.
        if nbytes and dense.data_ptr() == dense.storage_offset() * dense.element_size():
            raise TypeError(f"a {type(tensor).__name__} has no memory of its own")
        # Not by way of numpy(), after which the program could no longer resize its tensor.
        data = (ctypes.c_ubyte * nbytes).from_address(dense.data_ptr()) if nbytes else b""
        dtype, place = str(dense.dtype), str(tensor.device)
        return Values(dtype, dense.shape, place, tensor.stride(), memoryview(data), dense)


def wants_gradient(tensor: Any) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())
