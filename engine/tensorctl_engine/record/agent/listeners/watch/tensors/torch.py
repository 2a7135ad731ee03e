"""PyTorch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SUMMABLE = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})
_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor

new_table = WeakKeyDictionary


@contextmanager
def quietly() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def floats(value: Any) -> Any:
    if type(value) not in _PLAIN:
        return _floats_of_subclass(value) if isinstance(value, torch.Tensor) else None
    if value.layout is not torch.strided:
        return floats(value._values()) if value.is_sparse else None
    if value.dtype not in _SUMMABLE and not (value.is_complex() or value.is_floating_point()):
        return None
    if value.is_nested or value.is_meta or _is_transformed(value) or not value.numel():
        return None
    if value._is_zerotensor() or torch._is_functional_tensor(value):
        return None
    if not value.untyped_storage().nbytes():  # as when FSDP has freed it
        return None
    if value.dtype in _SUMMABLE:
        return value
    if value.is_complex():
        return torch.view_as_real(value.conj() if value.is_conj() else value)
    return value if str(value.dtype).startswith("torch.float8") else None


def _floats_of_subclass(tensor: Any) -> Any:
    if not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        is_lazy = torch.nn.parameter.is_lazy(tensor)
        return None if is_lazy else floats(torch.Tensor._make_subclass(torch.Tensor, tensor))
    return floats(getattr(tensor, "_local_tensor", None))  # a DTensor's part on this rank


def is_finite(tensor: Any) -> bool:
    if tensor.dtype in _SUMMABLE and math.isfinite(tensor.sum().item()):
        return True
    return all(map(math.isfinite, extremes(tensor)))  # the sum itself may have overflowed


def extremes(tensor: Any) -> tuple[float, float]:
    tensor = tensor if tensor.dtype in _SUMMABLE else tensor.float()
    # `aminmax` would copy a tensor that is not contiguous.
    least, most = tensor.aminmax() if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
    return least.item(), most.item()


def norm(tensor: Any) -> float:
    return float(torch.linalg.vector_norm(widened(tensor)).item())


def checksum(tensor: Any) -> float:
    integer = _INTEGER_OF_SIZE.get(tensor.element_size(), torch.int8)
    return int(tensor.view(integer).sum(dtype=integer).item())


def widened(tensor: Any) -> Any:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def memory(tensor: Any) -> Any:
    return tensor.untyped_storage()


def fills_memory(tensor: Any) -> bool:
    return bool(tensor.nbytes >= tensor.untyped_storage().nbytes())


def updated_by(optimizer: Any) -> Iterable[Any]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]
