"""Giving a new tensor its values. They depend on its shape and dtype, never its layout or place."""

from __future__ import annotations

from tensorctl_engine.backends import backend_for
from tensorctl_engine.backends.values import counted, counting_period, drawn
from tensorctl_engine.core.blocks import memory_boxes, simplified
from tensorctl_engine.core.layout import Box, Layout, corner
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.core.workspace import Workspace
from tensorctl_engine.ops.literals import array_from_data
from tensorctl_engine.ops.transfer import assign
from tensorctl_engine.runtime.sweep import for_each_box

# Each chunk of a random tensor has a generator of its own, so changing this changes the values.
_RANDOM_CHUNK = 1 << 20
_SHORTEST_REPEAT = 1 << 16


def fill_constant(target: Tensor, number: complex) -> None:
    value = array_from_data(number, target.dtype)
    if target.size:
        backend_for(target.place).fill(target, value)


def fill_arange(target: Tensor) -> None:
    """0, 1, 2, ... in C order, starting again after the last integer that is exact."""
    if target.dtype.kind == "complex":
        parts = target.split_into(target.dtype.real)
        fill_arange(parts[..., 0])
        fill_constant(parts[..., 1], 0)
        return
    period = counting_period(target.dtype)
    repeat = period * -(-_SHORTEST_REPEAT // period)
    layouts = simplified(target.layout, Layout.dense(target.shape))
    if len(layouts[0].shape) > 1 or target.size <= repeat:
        _count(target.view(layouts[0]), layouts[1], period)
        return
    # Copying the first run is many times faster than converting more integers.
    flat = target.view(layouts[0])
    _count(flat[:repeat], Layout.dense((repeat,)), period)
    done = repeat
    while done < flat.size:
        count = min(done, flat.size - done)
        backend_for(target.place).copy(flat[done : done + count], flat[:count])
        done += count


def _count(target: Tensor, positions: Layout, period: int) -> None:
    backend = backend_for(target.place)

    def count_chunk(box: Box, workspace: Workspace) -> None:
        with backend.active():
            backend.store(target.window(box), counted(backend.xp, box, positions, period))

    for_each_box(
        target,
        memory_boxes(target.layout, backend.chunk_elements(arrays=4)),
        count_chunk,
        "filling",
    )


def fill_random(target: Tensor, seed: int) -> None:
    def draw_chunk(box: Box, workspace: Workspace) -> None:
        window = target.window(box)
        values = drawn([seed, *corner(box)], window.size, target.dtype)
        assign(window, share_array(values.reshape(window.shape)))

    chunks = memory_boxes(Layout.dense(target.shape), _RANDOM_CHUNK)
    for_each_box(target, chunks, draw_chunk, "filling")
