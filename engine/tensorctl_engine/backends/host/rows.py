"""Visiting tensors with each block as one row, and finding an element's index again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from tensorctl_engine.backends.host.numerics import for_widening
from tensorctl_engine.backends.host.rearrange import packed
from tensorctl_engine.core.layout import Box, Index, in_tensor, inverse, unravel
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.runtime.parallel import ANALYSIS_THREADS
from tensorctl_engine.runtime.sweep import Blocks, sweep

Result = TypeVar("Result")

# Of each side, once widened. A tally needs about eight times that in its workspace.
_BLOCK_BYTES = 2 << 20


class Region(NamedTuple):
    """The part of a tensor that a row holds, and the order in which its axes were flattened."""

    box: Box
    order: Sequence[int]

    @property
    def lengths(self) -> list[int]:
        return [self.box[axis].stop - self.box[axis].start for axis in self.order]

    def shaped(self, row: Array) -> Array:
        return row.reshape(self.lengths).transpose(inverse(self.order))

    def index_of(self, position: int) -> Index:
        """From a position in the row to an index of the whole tensor."""
        in_memory = unravel(position, self.lengths)
        return in_tensor(tuple([in_memory[at] for at in inverse(self.order)]), self.box)


Rows = Iterator[tuple[Region, list[Array]]]


def sweep_rows(
    tensors: Sequence[Tensor],
    work: Callable[[Rows, Workspace], Result],
    label: str,
    elements: int | None = None,
    halved: bool = False,
) -> Iterator[Result]:
    """`sweep`, with each block as one row that `widen` takes, in the first one's memory order.

    tensors: of one shape
    work: is called on each run of blocks, with NumPy's warnings off
    label: for the progress bar
    elements: in a block, if not the usual number
    halved: for work that holds many arrays, which should all stay in cache
    """
    order = tensors[0].layout.memory_order

    def on_rows(blocks: Blocks, workspace: Workspace) -> Result:
        rows = (
            (Region(box, order), [packed(each, workspace, order).reshape(1, -1) for each in arrays])
            for box, arrays in blocks
        )
        with np.errstate(all="ignore"):
            return work(rows, workspace)

    itemsize = max(4, *(tensor.dtype.itemsize for tensor in tensors))
    usual = _BLOCK_BYTES // itemsize // (2 if halved else 1)
    return sweep(
        list(map(for_widening, tensors)),
        on_rows,
        label=label,
        elements=elements or usual,
        max_threads=ANALYSIS_THREADS,
    )
