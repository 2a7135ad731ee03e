"""Copying a tensor into a destination, under each mode's rules."""

from __future__ import annotations

from typing import NamedTuple

from tensorctl_engine.backends import backend_for
from tensorctl_engine.core.errors import CopyRefusedError, UsageError, choose, option
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.named_layouts import overlaps
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.ops.transfer import assign

MODES = ("strict", "strided", "raw")


class Copied(NamedTuple):
    route: list[str]
    bytes_moved: int


def copy(source: Tensor, destination: Tensor, mode: str = "strict") -> Copied:
    """Write the source's values into the destination.

    A strict copy of a non-contiguous source across places gives the destination new storage, and
    the source's strides.
    """
    mode = choose(mode, MODES, "mode")
    if (source.shape, source.dtype) != (destination.shape, destination.dtype):
        raise UsageError(
            f"cannot copy {source.dtype} {list(source.shape)} into {destination.dtype} "
            f"{list(destination.shape)}; the shapes and dtypes must agree"
        )
    if destination.storage.address is None or overlaps(destination.layout):
        raise UsageError("a destination must be in memory, with a cell for each element")
    if not moves_as_it_lies(source, destination.place, destination.layout, mode):
        return copy_elements(source, destination, mode)
    arrived = backend_for(destination.place).empty(source.layout.rebased(), source.dtype)
    copied = copy_span(source, arrived)
    destination.storage, destination.layout = arrived.storage, arrived.layout
    return copied


def moves_as_it_lies(source: Tensor, place: Place, layout: Layout, mode: str) -> bool:
    """Whether a destination with this place and layout takes the source's strides.

    Raises CopyRefusedError where the mode cannot fill it.
    """
    if mode != "strict" or source.place == place:
        return False
    if not layout.contiguous:
        raise CopyRefusedError(
            f"the destination on {place} is not contiguous (strides {list(layout.strides)}), "
            f"and a copy from {source.place} moves dense bytes; use a contiguous destination, "
            f"or {option('mode')} strided"
        )
    repeats = source.layout.unbroadcast() != source.layout or source.size > len(source.layout.span)
    return not source.contiguous and not repeats


def copy_span(source: Tensor, destination: Tensor) -> Copied:
    """For a destination that has the source's strides: the gaps go along."""
    cells = source.flat_span()
    route = assign(destination.flat_span(), cells)
    return Copied([*route, "take the source's strides"], cells.nbytes)


def copy_elements(source: Tensor, destination: Tensor, mode: str) -> Copied:
    """A raw copy is a memcpy from first element to first element, stopped at a storage's end."""
    if mode == "raw":
        pair = (source, destination)
        room = [tensor.storage.nbytes // tensor.dtype.itemsize - tensor.offset for tensor in pair]
        count = max(0, min(source.size, *room))
        source, destination = (each.view(Layout((count,), (1,), each.offset)) for each in pair)
    return Copied(assign(destination, source), source.nbytes)
