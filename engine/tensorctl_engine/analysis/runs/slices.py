"""The part of a step's tensors that the other run computed too."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from tensorctl_engine.analysis.rules.views import reshaped
from tensorctl_engine.analysis.runs.sides import RunTensor
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array

_MOST_AXES_CUT = 4


class Cut(NamedTuple):
    """Of an axis that is `length` long, the other run has only `start:stop`."""

    length: int
    start: int
    stop: int

    @property
    def whole(self) -> bool:
        return self.stop - self.start == self.length


class Part(NamedTuple):
    """A run's tensor, or a slice of it."""

    of: RunTensor
    values: Tensor
    slice_text: str | None = None


class Window(NamedTuple):
    """How one side's step is cut. Which of a tensor's axes are meant shows only in their length."""

    rows: Cut | None = None
    positions: Cut | None = None
    # Of a cache, whose length only the mask shows.
    keys: Cut | None = None

    @property
    def cuts(self) -> list[Cut]:
        return [cut for cut in self if cut and not cut.whole]

    def parts(self, tensor: RunTensor, values: Tensor | None = None) -> list[Part]:
        """Each slice that `tensor` may have in the other run, itself included."""
        values = values or tensor.values
        if not self.cuts:
            return [Part(tensor, values)]
        found = list(self._sliced(tensor, values))
        if unfolded := self._unfolded(values.shape):
            found += self._sliced(tensor, reshaped(values, unfolded))
        return found

    def _sliced(self, tensor: RunTensor, values: Tensor) -> Iterator[Part]:
        cuts = self.cuts
        if self.positions in cuts and self.positions:  # a head may keep only the last position
            cuts.append(self.positions._replace(start=self.positions.stop - 1))
        choices = [
            [None, *dict.fromkeys(cut for cut in cuts if cut.length == length)]
            for length in values.shape[:_MOST_AXES_CUT]
        ]
        for chosen in product(*choices):
            if not any(chosen):
                yield Part(tensor, values)
                continue
            key = tuple(slice(cut.start, cut.stop) if cut else slice(None) for cut in chosen)
            texts = [f"{cut.start}:{cut.stop}" if cut else ":" for cut in chosen]
            while texts[-1] == ":":
                texts.pop()
            yield Part(tensor, values[key], ",".join(texts))

    def _unfolded(self, shape: Shape) -> Shape | None:
        """The shape with the batch as an axis of its own, where tokens or heads are folded in."""
        batch = self.rows.length if self.rows else 1
        if batch > 1 and shape and shape[0] > batch and not shape[0] % batch:
            return (batch, shape[0] // batch, *shape[1:])
        return None


def visible_in(shape: Shape, visible: Array | None) -> Array | None:
    """An attention mask of rows by positions, in a form that broadcasts to `shape`.

    None where the shape does not show for certain which axes those are.
    """
    if visible is None or len(shape) < 2:
        return None
    rows, positions = visible.shape
    if shape[0] == visible.size:
        return visible.reshape(-1, *[1] * (len(shape) - 1))
    axes = [axis for axis in range(1, len(shape) - 1) if shape[axis] == positions]
    if shape[0] == rows and len(axes) == 1:
        lengths = [positions if axis in axes else 1 for axis in range(1, len(shape))]
        return visible.reshape(rows, *lengths)
    if len(shape) > 2 and shape[:2] == (positions, rows):
        return visible.T.reshape(*shape[:2], *[1] * (len(shape) - 2))
    return None
