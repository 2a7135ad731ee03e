"""Copying a tensor into a destination, under each mode's rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensorctl_engine.backends import backend_for
from tensorctl_engine.dtypes import DType
from tensorctl_engine.errors import CopyRefusedError, UsageError, choose
from tensorctl_engine.layout import Layout
from tensorctl_engine.named_layouts import overlaps
from tensorctl_engine.ops.transfer import assign
from tensorctl_engine.tensor import Tensor

MODES = ("strict", "strided", "raw")


class Copied(NamedTuple):
    route: list[str]
    bytes_moved: int
    moved_span: bool = False  # whether the source's gaps went along


def copy(
    source: Tensor,
    destination: Tensor,
    mode: str = "strict",
    *,
    allocate: Callable[[Layout, DType], Tensor] | None = None,
) -> Copied:
    """Write the source's values into the destination.

    A strict copy of a non-contiguous source across places gives the destination new storage,
    from `allocate` if that is given, and the source's strides.
    """
    mode = choose(mode, MODES, "mode")
    if (source.shape, source.dtype) != (destination.shape, destination.dtype):
        raise UsageError(
            f"cannot copy {source.dtype} {list(source.shape)} into {destination.dtype} "
            f"{list(destination.shape)}; the shapes and dtypes must agree"
        )
    if destination.storage.address is None or overlaps(destination.layout):
        raise UsageError("a destination must be in memory, with a cell for each element")
    if mode == "raw":
        return _copy_raw(source, destination)
    if mode == "strict" and source.place != destination.place:
        if not destination.contiguous:
            raise CopyRefusedError(
                f"the destination on {destination.place} is not contiguous (strides "
                f"{list(destination.strides)}), and a copy from {source.place} moves dense bytes; "
                "use a contiguous destination, or --mode strided"
            )
        if not source.contiguous and not _repeats(source.layout):
            allocate = allocate or backend_for(destination.place).empty
            arrived = allocate(source.layout.rebased(), source.dtype)
            route = assign(arrived.flat_span(), source.flat_span())
            destination.storage, destination.layout = arrived.storage, arrived.layout
            return Copied([*route, "take the source's strides"], arrived.storage.nbytes, True)
    return Copied(assign(destination, source), source.nbytes)


def _repeats(layout: Layout) -> bool:
    broadcast = any(
        n > 1 and not step for n, step in zip(layout.shape, layout.strides, strict=True)
    )
    return broadcast or layout.size > len(layout.span)


def _copy_raw(source: Tensor, destination: Tensor) -> Copied:
    """What a memcpy from first element to first element leaves, stopped at a storage's end."""
    pair = (destination, source)
    room = [tensor.storage.nbytes // tensor.dtype.itemsize - tensor.offset for tensor in pair]
    count = max(0, min(source.size, *room))
    target, cells = (tensor.view(Layout((count,), (1,), tensor.offset)) for tensor in pair)
    return Copied(assign(target, cells), cells.nbytes)
