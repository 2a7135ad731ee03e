"""PaddlePaddle."""

from __future__ import annotations

import math
import zlib
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.base import core

_WIDE = (paddle.float32, paddle.float64)
_NARROW = (paddle.float16, paddle.bfloat16)
_COMPLEX = (paddle.complex64, paddle.complex128)
_REMEMBERED_ADDRESSES = 1 << 16


@contextmanager
def quietly() -> Iterator[None]:
    precision = core._get_amp_attrs()
    level, precision._amp_level = precision._amp_level, core.AmpLevel.O0
    had_gradients = core._has_grad()
    core._set_has_grad(False)
    try:
        yield
    finally:
        precision._amp_level = level
        core._set_has_grad(had_gradients)


def floats(value: Any) -> Any:
    if not (isinstance(value, paddle.Tensor) and value._is_initialized()):
        return None
    if value.is_dist():
        return floats(value._local_value())
    if not value.is_dense() or 0 in value.shape:
        return None
    if value.dtype in _COMPLEX:
        return paddle.as_real(value.detach())
    return value if value.dtype in _WIDE or value.dtype in _NARROW else None


def is_finite(tensor: Any) -> bool:
    with quietly():
        wide = widened(tensor)
        return math.isfinite(wide.sum().item()) or bool(wide.isfinite().all())


def extremes(tensor: Any) -> tuple[float, float]:
    wide = widened(tensor)
    # `min` and `max` may pass over a NaN.
    if math.isnan(wide.sum().item()) and wide.isnan().any():
        return math.nan, math.nan
    return wide.min().item(), wide.max().item()


def norm(tensor: Any) -> float:
    return math.sqrt(widened(tensor).square().sum().item())


def checksum(tensor: Any) -> float:
    return zlib.crc32(tensor.numpy().tobytes())


def widened(tensor: Any) -> Any:
    # On a view itself, a kernel would make the program's own tensor contiguous.
    tensor = tensor.detach()
    return tensor if tensor.dtype in _WIDE else tensor.astype(paddle.float32)


def memory(tensor: Any) -> Hashable:
    return int(tensor.data_ptr() - tensor._offset())


def fills_memory(tensor: Any) -> bool:
    """Paddle does not say. A view that starts where its memory does may pass for the whole."""
    return bool(tensor._offset() == 0 and tensor.is_contiguous())


class _Latest(OrderedDict):  # type: ignore[type-arg]
    """Paddle's memory has no object whose end could be noticed."""

    def __setitem__(self, address: Hashable, value: Any) -> None:
        super().__setitem__(address, value)
        self.move_to_end(address)
        if len(self) > _REMEMBERED_ADDRESSES:
            self.popitem(last=False)


new_table = _Latest


def updated_by(optimizer: Any) -> Iterable[Any]:
    listed = getattr(optimizer, "_parameter_list", None) or ()
    groups = [each["params"] if isinstance(each, dict) else [each] for each in listed]
    return [parameter for group in groups for parameter in group]
