"""Giving a new tensor its values. They depend on its shape and dtype, never its layout or place."""

from __future__ import annotations

import numpy as np

from tensorctl_engine.backends import backend_for
from tensorctl_engine.backends.host.numerics import round_to
from tensorctl_engine.core.blocks import memory_boxes, positions_in, simplified
from tensorctl_engine.core.dtypes import BOOL, FLOAT64, DType
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.core.workspace import Array, Workspace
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
    period = 2**target.dtype.precision + target.dtype.inexact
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
            values = positions_in(box, positions.strides, backend.xp)
            if target.size > period:
                values -= values // period * period
            backend.store(target.window(box), values)

    for_each_box(
        target, memory_boxes(target.layout, backend.chunk_elements), count_chunk, "filling"
    )


def fill_random(target: Tensor, seed: int) -> None:
    def draw_chunk(box: Box, workspace: Workspace) -> None:
        window = target.window(box)
        generator = np.random.Generator(np.random.SFC64([seed, *(cut.start for cut in box)]))
        values = _draw(generator, window.size, target.dtype)
        assign(window, share_array(values.reshape(window.shape)))

    chunks = memory_boxes(Layout.dense(target.shape), _RANDOM_CHUNK)
    for_each_box(target, chunks, draw_chunk, "filling")


def _draw(generator: np.random.Generator, count: int, dtype: DType) -> Array:
    if dtype.kind == "complex":
        # Half the variance in each part makes the standard complex normal.
        parts = _draw(generator, 2 * count, dtype.real)
        parts *= 0.5**0.5
        return parts.view(dtype.numpy)
    if dtype.inexact:
        drawn = generator.standard_normal(count, np.float64 if dtype == FLOAT64 else np.float32)
        return round_to(drawn, dtype)
    words = generator.bit_generator.random_raw(-(-count * dtype.itemsize // 8))
    bits = words.view(dtype.bits.numpy)[:count]
    return (bits & 1 if dtype == BOOL else bits).view(dtype.numpy)
