"""Moving axes as a view, and making a view dense."""

from __future__ import annotations

from collections.abc import Sequence

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import checked_axes
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.ops.creation import new_tensor


def moveaxis(
    tensor: Tensor, source: int | Sequence[int], destination: int | Sequence[int]
) -> Tensor:
    """A view with each `source` axis at its `destination`, and the others in their old order."""
    rank = len(tensor.shape)
    sources, destinations = checked_axes(source, rank), checked_axes(destination, rank)
    if len(sources) != len(destinations):
        raise UsageError(
            f"the source has {len(sources)} axes and the destination {len(destinations)}; "
            "give one destination for each source"
        )
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(rank) if axis not in sources)
    return tensor.permuted([moved[at] if at in moved else next(others) for at in range(rank)])


def contiguous(tensor: Tensor) -> Tensor:
    """A dense copy on the same place."""
    return new_tensor(tensor, place=tensor.place, layout="dense")
