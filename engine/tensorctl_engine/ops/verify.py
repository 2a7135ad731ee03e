"""Copies into marked destinations, with every element and every gap checked afterwards."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from tensorctl_engine.backends import backend_for
from tensorctl_engine.backends.values import marks_unlike
from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import CopyRefusedError, UsageError, choose
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.named_layouts import LayoutSpec, build_layout, is_broadcast
from tensorctl_engine.core.place import CPU, Place
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.ops.copy import MODES, copy_elements, copy_span, moves_as_it_lies
from tensorctl_engine.ops.reduce import reduce
from tensorctl_engine.ops.transfer import assign
from tensorctl_engine.runtime import progress, trace
from tensorctl_engine.runtime.sweep import for_each_box

_MARK = 0xA5
_CHECKSUM_ROW = 4096


class CopyVerdict(StrEnum):
    OK = "ok"
    WRONG = "wrong"
    REFUSED = "refused"


class CopyOutcome(NamedTuple):
    mode: str
    verdict: CopyVerdict
    reason: str | None
    route: list[str]
    wrong: int  # elements
    gaps_touched: int  # storage cells between and before the elements
    bytes_moved: int
    seconds: float


class Cell(NamedTuple):
    source_place: Place
    destination_place: Place
    source_layout: str
    destination_layout: str
    outcome: CopyOutcome


def copy_matrix(
    make_source: Callable[[Place, str], Tensor],
    sources: Sequence[tuple[Place, str]],
    destinations: Sequence[tuple[Place, str]],
    mode: str,
) -> list[Cell]:
    """Each side is a list of (place, layout name)."""
    cells = []
    with progress.task("copying", len(sources) * len(destinations), " copies") as advance:
        for place, layout in sources:
            source = make_source(place, layout)
            for to, to_layout in destinations:
                outcome = verified_copy(source, to, to_layout, mode)[1]
                cells.append(Cell(place, to, layout, to_layout, outcome))
                advance(1)
    return cells


def verified_copy(
    source: Tensor, to: object, layout: LayoutSpec = "dense", mode: str = "strict"
) -> tuple[Tensor, CopyOutcome]:
    """Copy into a new destination on `to`, and return it with what checking it found."""
    place, mode = Place.parse(to), choose(mode, MODES, "mode")
    if is_broadcast(layout):
        raise UsageError("a broadcast destination has no cell for each element; use another layout")
    mark = np.full(source.dtype.itemsize, _MARK, np.uint8).view(source.dtype.numpy).reshape(())

    def marked(cells: Layout) -> Tensor:
        blank = backend_for(place).empty(cells, source.dtype)
        if blank.size:
            backend_for(place).fill(_whole_storage(blank), mark)
            with trace.recording():
                _set_apart(blank, source, mark)
        return blank

    asked = build_layout(layout, source.shape)
    try:
        as_it_lies = moves_as_it_lies(source, place, asked, mode)
    except CopyRefusedError as refusal:
        return marked(asked), CopyOutcome(mode, CopyVerdict.REFUSED, str(refusal), [], 0, 0, 0, 0.0)
    destination = marked(source.layout.rebased() if as_it_lies else asked)
    started = time.perf_counter()
    copied = (
        copy_span(source, destination) if as_it_lies else copy_elements(source, destination, mode)
    )
    seconds = time.perf_counter() - started
    with trace.recording():
        wrong, gaps, reason = _damage(source, destination, mark, gaps_moved=as_it_lies)
    verdict = CopyVerdict.WRONG if reason else CopyVerdict.OK
    outcome = CopyOutcome(
        mode, verdict, reason, copied.route, wrong, gaps, copied.bytes_moved, seconds
    )
    return destination, outcome


def _set_apart(destination: Tensor, source: Tensor, mark: Array) -> None:
    """Where the source itself holds the mark, give the destination another."""
    if backend_for(source.place).count_unequal(source, mark) == source.size:
        return

    def mark_chunk(box: Box, workspace: Workspace) -> None:
        marks = marks_unlike(source.read(box, workspace), mark, source.dtype)
        assign(destination.window(box), share_array(marks))

    for_each_box(source, memory_boxes(source.layout), mark_chunk, "marking")


def _whole_storage(tensor: Tensor) -> Tensor:
    return tensor.view(Layout.dense((tensor.storage.nbytes // tensor.dtype.itemsize,)))


def _damage(
    source: Tensor, destination: Tensor, mark: Array, *, gaps_moved: bool
) -> tuple[int, int, str | None]:
    """The wrong elements, the touched gaps, and what to say of them."""
    if not source.size:
        return 0, 0, None
    first, second, faithful = _side_by_side(source, destination)
    count = backend_for(first.place).count_unequal
    wrong, gaps = count(first, second), 0
    cells = _whole_storage(destination)
    if gaps_moved and len(source.layout.span) > source.size:
        gaps = max(0, count(first.flat_span(), second.flat_span()) - wrong)
    elif cells.size > destination.size:
        count = backend_for(destination.place).count_unequal
        gaps = count(cells, mark) - count(destination, mark)
    problems = [f"{wrong:,} of {source.size:,} elements are wrong"] * bool(wrong)
    problems += [f"{gaps:,} of the cells between elements changed"] * bool(gaps)
    problems += ["bytes change on their way between the places"] * (not faithful)
    return wrong, gaps, ", and ".join(problems) or None


def _side_by_side(source: Tensor, destination: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Both tensors where one backend can compare them, and whether they got there unchanged.

    One side's span goes to the other's card as plain bytes, so no code that handles strides is
    trusted, and nothing is downloaded but checksums.
    """
    if source.place == destination.place or (source.place.on_host and destination.place.on_host):
        return source, destination, True
    traveller, resident = (
        (destination, source) if destination.place.on_host else (source, destination)
    )
    mirror = _mirrored(traveller, resident.place)
    if _checksums(mirror) == _checksums(traveller):
        return mirror, resident, True
    return _mirrored(source, CPU), _mirrored(destination, CPU), False


def _mirrored(tensor: Tensor, place: Place) -> Tensor:
    mirror = backend_for(place).empty(tensor.layout.rebased(), tensor.dtype)
    assign(mirror.flat_span(), tensor.flat_span())
    return mirror


def _checksums(tensor: Tensor) -> list[bytes]:
    """Sums of the span's rows and columns, each taken on the tensor's own place.

    A transfer that spoiled the copy would spoil the mirror in the same way; these see through it.
    """
    words = tensor.flat_span().split_into(DTYPES[f"uint{8 * min(tensor.dtype.itemsize, 4)}"])
    rows, left = divmod(words.size, _CHECKSUM_ROW)
    grid = words.view(Layout((rows, _CHECKSUM_ROW), (_CHECKSUM_ROW, 1), words.offset))
    tail = words.view(Layout((left,), (1,), words.offset + grid.size))
    parts = [reduce(grid, "sum", axis) for axis in (0, 1)] + [tail]
    return [part.numpy().tobytes() for part in parts]
