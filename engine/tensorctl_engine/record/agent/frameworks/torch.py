"""PyTorch."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..imports import after_import
from . import Call, Calls, Values, hide_this_frame

Module = torch.nn.Module
Tensor = torch.Tensor


def intercept(original: Call, recorded: Call, note: Callable[[str], None]) -> Calls:
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    is_compiling = torch.compiler.is_compiling

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(module, *args, **kwargs)
        # Between the graphs of compiled code, Dynamo would compile the recorder too.
        compiler = set_eval_frame(None)
        set_eval_frame(compiler)
        try:
            if compiler or _not_a_real_call(args):
                return original(module, *args, **kwargs)
            return recorded(module, *args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise

    def prepare_dynamo() -> None:
        dynamo = sys.modules["torch._dynamo"]
        dynamo.eval_frame.skip_code(call.__code__)
        dynamo.callback.on_compile_start(
            lambda *_: note("no module is recorded inside code that torch.compile compiled")
        )

    after_import("torch._dynamo", prepare_dynamo)
    return {Module: call}


def _not_a_real_call(args: tuple[Any, ...]) -> bool:
    return bool(
        torch._C._get_tracing_state()
        or torch._C._current_graph_task_id() != -1  # a checkpoint's second forward pass
        or any(isinstance(arg, torch.fx.Proxy) for arg in args)
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def bystander() -> bool:
    group = torch.distributed
    rank = group.get_rank() if group.is_available() and group.is_initialized() else 0
    worker = torch.utils.data.get_worker_info()
    return worker is not None or os.environ.get("LOCAL_RANK", str(rank)) not in ("0", "-1")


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
