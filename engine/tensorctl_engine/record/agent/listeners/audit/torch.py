"""Making one of PyTorch's operations again. Its backward kernels are operations like any other."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from ...events import Operation, Operator
from .calls import Call, Habits, Source, mapped
from .inputs import (
    CPU,
    CannotCheckError,
    Input,
    Trial,
    Values,
    from_bfloat16,
    input_of,
    strided,
    to_bfloat16,
)
from .misses import Results

# Under `inference_mode` these arrive whole, and may copy.
_MAY_COPY = ("to", "contiguous", "reshape", "flatten")
_COMPUTES_NOTHING = (
    r"(new_)?empty|resize|set$|as_strided|unsafe_(view|split|chunk)|reshape_alias|lift|is_|has_"
    r"|record_stream|local_scalar|item$|assert|sym_|linalg_check|fused_sdp_choice|use_cudnn"
)
_COMMUNICATES = r"c10d|dtensor|fsdp|symm_mem|nccl"
# Kernels of other libraries, results that depend on the dtype, and factors that are not unique.
_KEEPS_DTYPE = (
    r"mkldnn|cudnn|miopen|nextafter|frexp|hist|upsample_nearest|fake_quant|quantize|amp_|weight_int"
    r"|(linalg_)?(svd|eig|qr|geqrf|lu|ldl|lstsq|pinv|matrix_rank)|rms_norm$|fused_rms_norm"
)
_SAVES_STATE = r"aten\.(_|native_|cudnn_|miopen_|mkldnn_|\w+_forward\.)"
_HAS_TIES = r"(arg)?(sort|max|min)$|topk|kthvalue|(nan)?median|mode|cum(max|min)|\w*max_pool"
_OVERWRITES = r"scatter$|(unsafe_)?index_put|index_copy|put$|max_unpool"
_MASKS = ("output_mask", "grad_input_mask")
_SWITCHED_OFF = ("non_blocking", "pin_memory", "half_to_float")

REPRO = """\
import torch

def tensor(cells, shape, strides, offset, dtype, place, learns):
    return torch.tensor(cells).to(place, getattr(torch, dtype)).as_strided(shape, strides, offset)

def cells_of(x):
    return x

def read(x):
    if not isinstance(x, torch.Tensor):
        return np.array(x)
    # By way of NumPy's strides, since the framework's own copy may be what is wrong.
    cells = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0).cpu()
    cells = (cells.float() if x.dtype == torch.bfloat16 else cells).numpy()[x.storage_offset():]
    return np.lib.stride_tricks.as_strided(cells, x.shape, [s * cells.itemsize for s in x.stride()])
"""


def version() -> str:
    return str(torch.__version__)


@cache
def habits(operator: Operator) -> Habits:
    function, name = operator.function, operator.name
    if not isinstance(function, torch._ops.OpOverload):
        return Habits(unchecked="it runs other code of the program")
    is_view = operator.is_view and name not in _MAY_COPY
    if (
        is_view
        or function.namespace in ("profiler", "prim")
        or torch.Tag.inplace_view in function.tags
    ):
        return Habits(is_ignored=True)
    if re.search(_COMMUNICATES, function.namespace):
        return Habits(unchecked="it talks to other processes")
    if function.namespace != "aten":
        return Habits(keeps_dtype=True)
    return Habits(
        is_ignored=bool(re.match(_COMPUTES_NOTHING, name)),
        keeps_dtype=bool(re.match(_KEEPS_DTYPE, name)),
        saves_state=bool(re.match(_SAVES_STATE, operator.full_name)) and "backward" not in name,
        has_ties=bool(re.match(_HAS_TIES, name)) and "backward" not in name,
        overwrites=bool(re.match(_OVERWRITES, name)),
    )


def traits(tensor: Any) -> Hashable:
    """What makes a call on this tensor another call."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.storage_offset() > 0


def circumstances(operation: Operation) -> Hashable:
    return None


def size(tensor: Any) -> int:
    return int(tensor.numel())


def argument_names(operation: Operation) -> list[str]:
    function: Any = operation.operator.function
    names = [argument.name for argument in function._schema.arguments]
    return ["input" if name == "self" else name for name in names]


def why_unchecked(operator: Operator, arguments: dict[str, Any]) -> str | None:
    function: Any = operator.function
    if operator.name == "topk" and arguments.get("sorted") is False:
        return "its results may come in any order"
    if torch.Tag.nondeterministic_seeded in function.tags or arguments.get("dropout_p"):
        may_not_drop = "dropout_p" in (argument.name for argument in function._schema.arguments)
        if arguments.get("dropout_p") or not may_not_drop:
            return "it is random"
    return None


def copy_input(name: str, tensor: Any) -> Input:
    return input_of(name, _read(tensor), place_of(tensor), tensor.stride(), tensor.storage_offset())


def place_of(tensor: Any) -> str:
    return CPU if tensor.is_meta else _place(tensor.device)


def _place(device: Any) -> str:
    return str(device).replace("cuda", "gpu")


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _read(tensor: Any) -> Values:
    """Its memory is copied as plain bytes, and NumPy applies the strides."""
    dtype = _name(tensor.dtype)
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not is_plain or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise CannotCheckError("a tensor is sparse, nested, of a subclass or without memory")
    if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
        raise CannotCheckError("a tensor is conjugated, negated or zeroed lazily")
    if not re.fullmatch(r"bool|(u?int|b?float)(8|16|32|64)|complex(64|128)", dtype):
        raise CannotCheckError(f"a tensor is of {dtype}")
    width, shape, strides = tensor.element_size(), tensor.shape, tensor.stride()
    span = 1 + sum((n - 1) * step for n, step in zip(shape, strides)) if tensor.numel() else 0
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    if span:
        memory.set_(tensor.untyped_storage(), tensor.storage_offset() * width, [span * width])
    cells = memory.to(CPU, copy=True).numpy()
    cells = from_bfloat16(cells) if dtype == "bfloat16" else cells.view(dtype)
    return Values(np.asarray(strided(cells, shape, strides), order="C"), dtype)


def _tensor(tensor: Input) -> Any:
    cells, strides, offset = tensor.cells()
    if tensor.dtype == "bfloat16":
        flat = torch.from_numpy(to_bfloat16(cells).view(np.int16)).view(torch.bfloat16)
    else:
        flat = torch.from_numpy(cells)
    # A copy, since an `out` has to be able to grow.
    flat = flat.to(_device(tensor.place), copy=tensor.is_written)
    return flat.as_strided(tensor.array.shape, strides, offset)


def _device(place: str) -> str:
    return place.replace("gpu", "cuda")


def cells_of(tensor: Any) -> Any:
    """What will show a write to it."""
    return tensor


def results_of(call: Call, result: Any, written: Sequence[Any]) -> Results:
    """What it returned, then what the inputs that it writes hold now."""
    if leaves_the_cpu(call) and torch.accelerator.is_available():
        torch.accelerator.synchronize()  # a copy to the host may still be on its way
    returned: list[Any] = []
    mapped(
        result[0] if call.habits.saves_state and isinstance(result, tuple) else result,
        returned.append,
    )
    return [
        *(None if any(each is x for x in written) else _values(each) for each in returned),
        *map(_read, written),
    ]


def _values(result: Any) -> Values | None:
    if isinstance(result, torch.Tensor):
        return _read(result)
    return Values(np.array(result), "bool") if isinstance(result, bool) else None


def leaves_the_cpu(call: Call) -> bool:
    devices = [value for _, value in call.arguments if isinstance(value, torch.device)]
    return any(place != CPU for place in [*map(_place, devices), *(x.place for x in call.inputs)])


def has_frozen_inputs(call: Call) -> bool:
    """A gradient can be asked for only where its input is there."""
    arguments = dict(call.arguments)
    masks = [arguments[name] for name in _MASKS if name in arguments]
    are_given = all(value is not None for value in arguments.values())
    return are_given and any(not all(mask) for mask in masks) and arguments.get("bias_sizes") != [0]


def _changes(trial: Trial) -> Callable[[str, Any], Any]:
    def change(name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return getattr(torch, trial.dtype_for(_name(value)))
        if isinstance(value, torch.device) and trial.on_cpu:
            return torch.device(CPU)
        if name in _MASKS and trial.is_unfrozen:
            return [True] * len(value)
        return False if name in _SWITCHED_OFF and trial.dtype else value

    return change


def replay(call: Call, trial: Trial) -> Results:
    function: Any = call.operator.function
    tensors = [_tensor(each) for each in trial.inputs]
    args, kwargs = call.filled(tensors, _changes(trial))
    written = [tensor for tensor, each in zip(tensors, call.inputs) if each.is_written]
    results = list(results_of(call, function(*args, **kwargs), written))
    # A gradient that nobody asked for may hold anything.
    for mask in (value for name, value in call.arguments if name in _MASKS):
        results[: len(mask)] = [each if wanted else None for each, wanted in zip(results, mask)]
    return results


def random_state_kept(call: Call) -> Any:
    gpus = {int(each.place[4:]) for each in call.inputs if each.place.startswith("gpu:")}
    return torch.random.fork_rng(devices=gpus)


def rounded(number: float, dtype: str) -> float:
    return float(torch.tensor(number, dtype=getattr(torch, dtype), device=CPU).real)


def place_source(place: str) -> str:
    return repr(_device(place))


def call_source(call: Call, trial: Trial, tensors: Sequence[str]) -> str:
    def change(name: str, value: Any) -> Any:
        value = _changes(trial)(name, value)
        return Source(f"torch.{value!r}") if isinstance(value, torch.device) else value

    return call.spelled(f"torch.ops.{call.operator.full_name}", tensors, change)


def definition_source(operator: Operator) -> str:
    """Lines that define an operator which is not PyTorch's own, as far as they can be known."""
    function: Any = operator.function
    if function.namespace == "aten":
        return ""
    lines = [f"torch.ops.load_library({path!r})" for path in sorted(torch.ops.loaded_libraries)]
    custom = torch._library.custom_ops.OPDEFS.get(function._schema.name)
    module = sys.modules[custom._init_fn.__module__] if custom else None
    if custom and module and module.__name__ != "__main__":
        folders = [os.path.abspath(folder) for folder in sys.path[:1]]
        lines.append(f"import sys\nsys.path[:0] = {folders}\nimport {module.__name__}")
    elif custom and hasattr(module, "__file__"):
        lines.append(inspect.getsource(custom._init_fn))
    return "\n".join(["# If this does not define the operation, import what does.", *lines, ""])
