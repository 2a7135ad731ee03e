"""Visiting tensors of one shape block by block, on all cores, in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from math import prod
from typing import TypeVar

from tensorctl_engine.core.blocks import BLOCK_ELEMENTS, block_shape, boxes
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace, borrowed_workspace
from tensorctl_engine.runtime import parallel, progress
from tensorctl_engine.runtime.read_ahead import fetch, fetched

Result = TypeVar("Result")
Blocks = Iterator[tuple[Box, list[Array]]]

# What one thread takes at a time. It does not depend on the number of cores, so sums do not.
TASK_ELEMENTS = 1 << 22
# Files that lie in different orders are read in regions this large.
_REGION_BYTES = 16 << 20
_STREAM_WEIGHT = 1 << 30


def sweep(
    tensors: Sequence[Tensor],
    work: Callable[[Blocks, Workspace], Result],
    *,
    label: str,
    elements: int = BLOCK_ELEMENTS,
    max_threads: int = parallel.MAX_THREADS,
    guides: Sequence[Tensor] = (),
) -> Iterator[Result]:
    """Call `work` on each run of blocks, and yield its results in order.

    `work` iterates over (box, one array for each tensor), each good until the next is taken,
    as is whatever it takes from its workspace for that block. `guides` shape the blocks
    and are fetched ahead too, but `work` reads them for itself.
    """
    read, tensors = tensors, [*guides, *tensors]
    layouts = [tensor.layout for tensor in tensors]
    shape = layouts[0].shape
    if prod(shape) <= elements:
        if 0 not in shape:
            whole = tuple([slice(0, length) for length in shape])
            with borrowed_workspace() as workspace:
                arrays = [tensor.read(None, workspace) for tensor in read]
                result = work(iter([(whole, arrays)]), workspace)
            yield result
        return

    streams = [tensor for tensor in tensors if tensor.storage.sequential]
    order = (streams or tensors)[0].layout.memory_order
    weights = [_STREAM_WEIGHT if t.storage.sequential else t.storage.run_weight for t in tensors]
    itemsize = sum(tensor.dtype.itemsize for tensor in tensors)
    region_elements = elements
    if len({layout.memory_order for layout in layouts}) > 1:
        region_elements = max(elements, 1 << ((_REGION_BYTES // itemsize).bit_length() - 1))
        if any(tensor.storage.address is None for tensor in tensors):
            max_threads = min(max_threads, parallel.ANALYSIS_THREADS)
    region = block_shape(layouts, region_elements, weights)
    tile = block_shape([Layout(region, layout.strides) for layout in layouts], elements)

    def blocks_in(regions: list[Box], workspace: Workspace) -> Blocks:
        start = workspace.position
        for box in regions:
            workspace.position = start
            arrays = [tensor.read(box, workspace) for tensor in read]
            shape_of_box = tuple([cut.stop - cut.start for cut in box])
            after_reading = workspace.position
            if tile == region:
                yield box, arrays
            else:
                for inner in boxes(shape_of_box, tile, order):
                    workspace.position = after_reading
                    yield _inside(box, inner), [array[inner] for array in arrays]
            advance(prod(shape_of_box) * itemsize)

    def run(regions: list[Box]) -> Result:
        with borrowed_workspace() as workspace:
            return work(blocks_in(regions, workspace), workspace)

    tasks = parallel.batched(boxes(shape, region, order), max(1, TASK_ELEMENTS // prod(region)))
    with progress.task(label, prod(shape) * itemsize) as advance:
        threads = 1 if streams else max_threads
        yield from parallel.imap(run, fetched(tasks, partial(fetch, tensors)), threads)


def for_each_block(
    tensors: Sequence[Tensor],
    work: Callable[..., None],
    *,
    label: str,
    elements: int = BLOCK_ELEMENTS,
) -> None:
    """`sweep`, for work that takes a block of each tensor and a workspace, and writes to one."""

    def run(blocks: Blocks, workspace: Workspace) -> None:
        for _, arrays in blocks:
            work(*arrays, workspace)

    deque(sweep(tensors, run, label=label, elements=elements), maxlen=0)


def for_each_box(
    tensor: Tensor, cuts: Iterable[Box], work: Callable[[Box, Workspace], None], label: str
) -> None:
    """Call `work` on each box of a tensor, on all cores. It reads and writes for itself."""
    rest = iter(cuts)
    if (first := next(rest, None)) is None:
        return
    per_task = max(1, TASK_ELEMENTS // tensor.layout.window(first).size)
    with progress.task(label, tensor.nbytes) as advance:

        def run(task: list[Box]) -> None:
            for box in task:
                with borrowed_workspace() as workspace:
                    work(box, workspace)
                advance(tensor.layout.window(box).size * tensor.dtype.itemsize)

        deque(parallel.imap(run, parallel.batched(chain([first], rest), per_task)), maxlen=0)


def _inside(outer: Box, inner: Box) -> Box:
    pairs = zip(outer, inner, strict=True)
    return tuple([slice(out.start + part.start, out.start + part.stop) for out, part in pairs])
