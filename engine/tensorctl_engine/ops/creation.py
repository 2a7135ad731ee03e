"""Making tensors: from nothing, from sizes, from data, and from a file or another tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorctl_engine.backends import backend_for
from tensorctl_engine.backends.host.numerics import convert
from tensorctl_engine.backends.host.rearrange import copy_block
from tensorctl_engine.core.dtypes import FLOAT32, UINT8, DType
from tensorctl_engine.core.errors import UsageError, choose
from tensorctl_engine.core.layout import Layout, checked_shape
from tensorctl_engine.core.named_layouts import LayoutSpec, build_layout, is_broadcast
from tensorctl_engine.core.place import CPU, Place
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.ops.fills import fill_arange, fill_constant, fill_random
from tensorctl_engine.ops.literals import array_from_data
from tensorctl_engine.ops.transfer import assign
from tensorctl_engine.runtime.sweep import for_each_block

FILLS = ("arange", "zeros", "ones", "random")


def create(
    shape: Sequence[int],
    fill: str | complex = "arange",
    *,
    dtype: object = FLOAT32,
    place: object = CPU,
    layout: LayoutSpec = "dense",
    seed: int = 0,
) -> Tensor:
    """A tensor of `shape`, filled by a name from `FILLS` or with a number."""
    if isinstance(fill, str):
        fill = choose(fill, FILLS, "fill")
    if seed < 0:
        raise UsageError(f"a seed is 0 or more, not {seed}")
    result = _blank(
        build_layout(layout, checked_shape(shape)), DType.parse(dtype), Place.parse(place)
    )
    distinct = result.view(result.layout.unbroadcast())
    if fill == "arange":
        fill_arange(distinct)
    elif fill == "random":
        fill_random(distinct, seed)
    else:
        fill_constant(distinct, int(fill == "ones") if isinstance(fill, str) else fill)
    return result


def new_tensor(
    data: Any = (),
    *,
    dtype: object = None,
    place: object = CPU,
    layout: LayoutSpec | None = None,
) -> Tensor:
    """A new tensor with the values of numbers, an array, or a tensor, which may be in a file.

    It is on `cpu` unless a place is named, wherever the source is. A tensor keeps its
    strides unless a layout is named; anything else is dense.
    """
    wanted, where = None if dtype is None else DType.parse(dtype), Place.parse(place)
    if is_broadcast(layout):
        raise UsageError(
            "the broadcast layout would lose values; it is only for a shape and a fill"
        )
    if isinstance(data, Tensor):
        source = data
    else:
        is_array = isinstance(data, np.ndarray | np.generic)
        source = share_array(np.asarray(data) if is_array else array_from_data(data, wanted))
        layout = "dense" if layout is None else layout
    cells = source.layout.rebased() if layout is None else build_layout(layout, source.shape)
    result = _blank(cells, wanted or source.dtype, where)
    if result.dtype == source.dtype:
        assign(result, source)
    elif where.on_host:
        _convert_into(result, source)
    else:
        staged = backend_for(CPU).empty(Layout.dense(cells.shape, cells.memory_order), result.dtype)
        _convert_into(staged, source)
        assign(result, staged)
    return result


def _blank(layout: Layout, dtype: DType, place: Place) -> Tensor:
    """Gaps are zeroed, since a raw copy or a pickle would carry off whatever was there."""
    blank = backend_for(place).empty(layout, dtype)
    occupied = layout.unbroadcast()
    if occupied.size < layout.span.stop or not occupied.nested:
        fill_constant(blank.view(Layout.dense((blank.storage.nbytes,)), UINT8), 0)
    return blank


def _convert_into(target: Tensor, source: Tensor) -> None:
    def convert_block(block: Array, into: Array, workspace: Workspace) -> None:
        copy_block(into, convert(block, source.dtype, target.dtype, workspace), workspace)

    for_each_block([source, target], convert_block, label="converting")
