"""The layouts that users can ask for, by name or by strides."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from tensorctl_engine.core.errors import LimitError, UsageError, choose
from tensorctl_engine.core.layout import MAX_ELEMENTS, Layout, Shape

LayoutSpec = str | Sequence[int]

_MAX_INTERLEAVED_ELEMENTS = 1 << 22


def _widened(shape: Shape, last: int, keep: slice) -> Layout:
    return Layout.dense((*shape[:-1], last)).sliced((..., keep))


def _channels_last(shape: Shape) -> Layout:
    return Layout.dense(shape, (0, *range(2, len(shape)), 1) if len(shape) >= 3 else None)


LAYOUTS: dict[str, Callable[[Shape], Layout]] = {
    "dense": Layout.dense,
    "transposed": lambda shape: Layout.dense(shape, range(len(shape))[::-1]),
    "stepped": lambda shape: _widened(shape, 2 * shape[-1], slice(None, None, 2)),
    "padded": lambda shape: _widened(shape, shape[-1] + 1, slice(-1)),
    "reversed": lambda shape: Layout.dense(shape).sliced(slice(None, None, -1)),
    "offset": lambda shape: Layout.dense(shape)._replace(offset=1),
    "broadcast": lambda shape: Layout(shape, (0, *Layout.dense(shape).strides[1:])),
    "channels-last": _channels_last,
}


def is_broadcast(spec: LayoutSpec | None) -> bool:
    return isinstance(spec, str) and choose(spec, LAYOUTS, "layout") == "broadcast"


def build_layout(spec: LayoutSpec, shape: Shape) -> Layout:
    """The layout of `shape` that a name from `LAYOUTS`, or a list of strides, stands for."""
    if isinstance(spec, str):
        build = LAYOUTS[choose(spec, LAYOUTS, "layout")]
        return build(shape) if shape and 0 not in shape else Layout.dense(shape)
    strides = tuple(map(operator.index, spec))
    if len(strides) != len(shape):
        raise UsageError(f"the shape {list(shape)} needs {len(shape)} strides, not {len(strides)}")
    if any(abs(step) * max(n, 1) > MAX_ELEMENTS for n, step in zip(shape, strides, strict=True)):
        raise LimitError(f"the strides {list(strides)} reach past the limit of 2^56 elements")
    layout = Layout(shape, strides).rebased()
    if overlaps(layout):
        raise UsageError(
            f"the strides {list(strides)} put two elements of shape {list(shape)} in one cell; "
            f"dense strides would be {list(Layout.dense(shape).strides)}"
        )
    return layout


def overlaps(layout: Layout) -> bool:
    """Whether two elements share a storage cell."""
    if layout.nested:
        return False
    if layout.size > len(layout.span):
        return True
    if layout.size > _MAX_INTERLEAVED_ELEMENTS:
        raise LimitError(
            f"the strides {list(layout.strides)} interleave, and overlap is ruled out for such "
            "strides only up to 2^22 elements; use strides that nest"
        )
    return len(set(cells_of(layout))) < layout.size


def cells_of(layout: Layout) -> list[int]:
    """The storage cell of each element, in C order."""
    cells = [layout.offset] if layout.size else []
    for length, stride in zip(layout.shape, layout.strides, strict=True):
        cells = [cell + index * stride for cell in cells for index in range(length)]
    return cells
