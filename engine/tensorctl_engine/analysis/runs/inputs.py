"""Finding, from what two steps were given, how the tensors of one lie within those of the other."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.runs.axes import axis_orders
from tensorctl_engine.analysis.runs.sides import RunTensor
from tensorctl_engine.analysis.runs.slices import Cut, Window
from tensorctl_engine.analysis.runs.values import flat_blocks
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import rounding_tolerance
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.run_facts import Role

Inputs = Sequence[RunTensor]

# Inputs that accompany the data. A runtime may need them where another works them out.
_AUXILIARY = re.compile(r"mask|position|token_type|cache|past")
# Masks in which 0 hides a position. PyTorch's `key_padding_mask` is the other way round.
_MASKS, _INVERTED_MASKS = re.compile(r"(attention_|attn_|^)mask$"), re.compile(r"padding_mask$")
# It counts a row's padding too, so it differs between a padded row and that prompt alone.
_COUNTS_PADDING = "cache_position"


class Overlap(NamedTuple):
    """What two steps have in common. Each pair is ACTUAL's, then EXPECTED's."""

    windows: tuple[Window, Window] = (Window(), Window())
    # Of the rows and positions in the windows, those that no attention mask hides.
    visible: Array | None = None
    reordered: bool = False  # whether the inputs' axes are in another order
    # Whether one side had other rows or padding too, which a tensor may rightly depend on.
    batched: bool = False

    @property
    def sliced(self) -> bool:
        return any(window.cuts for window in self.windows)


class DifferentInputs(NamedTuple):
    actual: RunTensor
    expected: RunTensor


def given(step: Sequence[RunTensor], *, main_model: bool) -> list[RunTensor]:
    """The inputs of a step's first call: of the main model, or else of whichever ran first."""
    found: list[RunTensor] = []
    for each in step:
        if each.role == Role.INPUT and (each.facts.of_main_model or not main_model):
            found.append(each)
        elif found:
            break
    return found


def overlap_of(actual: Inputs, expected: Inputs, before: Overlap | None) -> Overlap | None:
    """None if the data of neither step is in the other. `before` is that of the step before."""
    for ours, theirs in _data_pairs(actual, expected):
        if same_values(ours.values, theirs.values, reordered=False):
            return _with_masks(Overlap(), actual, expected, ours.values.shape)
        if same_values(ours.values, theirs.values, reordered=True):
            return Overlap(reordered=True)
        if found := _sliced((ours, theirs), (actual, expected), before):
            return found
    return None


def assumed_overlap(actual: Inputs, expected: Inputs, before: Overlap) -> Overlap:
    """For a later step whose data differ, as once another token was chosen: the last positions."""
    for pair in _data_pairs(actual, expected):
        shapes = [each.values.shape for each in pair]
        if all(len(shape) > 1 for shape in shapes) and not before.reordered:
            common = min(shape[1] for shape in shapes)
            ours, theirs = (
                Window(window.rows, Cut(shape[1], shape[1] - common, shape[1]))
                for window, shape in zip(before.windows, shapes, strict=True)
            )
            return Overlap((ours, theirs), batched=before.batched)
    return Overlap(reordered=before.reordered)


def first_difference(
    actual: Inputs, expected: Inputs, overlap: Overlap | None
) -> DifferentInputs | None:
    """Two inputs that should be the same, and are not."""
    if overlap is None:
        return DifferentInputs(*next(iter(_data_pairs(actual, expected)), (actual[0], expected[0])))

    def agree(ours: RunTensor, theirs: RunTensor) -> bool:
        parts = product(overlap.windows[0].parts(ours), overlap.windows[1].parts(theirs))
        return any(same_values(a.values, b.values, reordered=True) for a, b in parts)

    namesakes = _namesakes(actual, expected)
    for ours, theirs in namesakes:
        if _must_agree(ours, theirs, overlap) and not agree(ours, theirs):
            return DifferentInputs(ours, theirs)
    named = {each for pair in namesakes for each in pair}
    ours_left, theirs_left = (
        [each for each in side if each not in named and not is_auxiliary(each)]
        for side in (actual, expected)
    )
    unmatched = product(
        [ours for ours in ours_left if not any(agree(ours, theirs) for theirs in expected)],
        [theirs for theirs in theirs_left if not any(agree(ours, theirs) for ours in actual)],
    )
    alike = (pair for pair in unmatched if _alike(*pair))
    return next((DifferentInputs(*pair) for pair in alike), None)


def _must_agree(ours: RunTensor, theirs: RunTensor, overlap: Overlap) -> bool:
    """A mask may take another form in another runtime, and so may a cache."""
    if not is_auxiliary(ours):
        return True
    if overlap.batched and _argument(ours) == _COUNTS_PADDING:
        return False
    if overlap.sliced:
        return _alike(ours, theirs) and "position" in _argument(ours)
    return _alike(ours, theirs) and ours.values.shape == theirs.values.shape


def _alike(ours: RunTensor, theirs: RunTensor) -> bool:
    first, second = ours.values, theirs.values
    return first.dtype.inexact == second.dtype.inexact and len(first.shape) == len(second.shape)


def _argument(tensor: RunTensor) -> str:
    return tensor.facts.argument or re.sub(r"^(.*\.)?input\.|#\d+$", "", tensor.name)


def is_auxiliary(tensor: RunTensor) -> bool:
    return bool(_AUXILIARY.search(_argument(tensor)))


def _namesakes(actual: Inputs, expected: Inputs) -> list[tuple[RunTensor, RunTensor]]:
    """A position among the arguments is no name, since a port may take them in another order."""
    theirs = {_argument(each): each for each in expected if not _argument(each).isdigit()}
    return [(each, theirs[_argument(each)]) for each in actual if _argument(each) in theirs]


def _data_pairs(actual: Inputs, expected: Inputs) -> list[tuple[RunTensor, RunTensor]]:
    """The pairs of inputs that may be the data, the likeliest first."""
    ours, theirs = (
        [each for each in side if not is_auxiliary(each)] or list(side)
        for side in (actual, expected)
    )
    if namesakes := _namesakes(ours, theirs):
        return sorted(namesakes, key=_unlike_data)
    pairs = list(product(ours, theirs))
    # Two runs of other data may still share a small input, such as a time step.
    largest = max((each.values.size for pair in pairs for each in pair), default=0)
    return [pair for pair in pairs if any(each.values.size == largest for each in pair)]


def _unlike_data(pair: tuple[RunTensor, RunTensor]) -> tuple[bool, bool, int]:
    """A slice is in the input whose shape differs: a decoder's tokens, not the encoder's states."""
    ours, theirs = (each.values for each in pair)
    return ours.shape == theirs.shape, ours.dtype.inexact, -ours.size


def same_values(ours: Tensor, theirs: Tensor, *, reordered: bool) -> bool:
    """Whether they differ by no more than a cast, and with `reordered` an order of the axes."""
    dtypes = ours.dtype, theirs.dtype
    for way in axis_orders(ours.shape, theirs.shape):
        if reordered or not way.moves:
            blocks = zip(
                flat_blocks(ours), flat_blocks(way.undone(theirs, ours.shape)), strict=True
            )
            if all(_equal(first, second, dtypes).all() for first, second in blocks):
                return True
    return False


def _equal(ours: Array, theirs: Array, dtypes: tuple[DType, DType]) -> Array:
    floats = [dtype for dtype in dtypes if dtype.inexact]
    if not floats:
        return np.asarray(ours == theirs)
    rtol, atol = rounding_tolerance(min(floats, key=lambda dtype: dtype.precision))
    wide = np.complex128 if any(dtype.kind == "complex" for dtype in dtypes) else np.float64
    # Each side may be a rounding of a third tensor.
    return np.isclose(ours.astype(wide), theirs.astype(wide), 2 * rtol, atol, equal_nan=True)


def _mask_of(inputs: Inputs, rows: int) -> Array | None:
    """Which positions are visible, for each row. With a cache it covers the past ones too."""
    for each in inputs:
        name, mask = _argument(each), each.values
        inverted = bool(_INVERTED_MASKS.search(name))
        if (inverted or _MASKS.search(name)) and len(mask.shape) == 2 and mask.shape[0] == rows:
            values = mask.numpy()
            visible: Array = (values == 0) == inverted
            if ((values == 0) | (values == 1)).all() and visible.any(axis=1).all():
                return visible
    return None


def _with_masks(overlap: Overlap, actual: Inputs, expected: Inputs, shape: Shape) -> Overlap:
    """`shape` is that of the data that both have."""
    # An encoder's mask says nothing of a decoder's tensors, which may be just as long.
    decoded = [each for each in (*actual, *expected) if "decoder" in _argument(each)]
    if len(shape) < 2 or any(each.values.shape[:2] == shape[:2] for each in decoded):
        return overlap
    for inputs in (actual, expected):
        mask = _mask_of(inputs, shape[0])
        if mask is not None and mask.shape == shape[:2] and not mask.all():
            return overlap._replace(visible=mask)
    return overlap


def _sliced(
    data: tuple[RunTensor, RunTensor], inputs: tuple[Inputs, Inputs], before: Overlap | None
) -> Overlap | None:
    """Where one side's data, less its padding, lie in the other's."""
    small, large = sorted((0, 1), key=lambda side: data[side].values.size)
    needle, haystack = data[small].values.numpy(), data[large].values.numpy()
    if needle.ndim == haystack.ndim - 1 or needle.ndim == haystack.ndim == 1:
        needle = needle[np.newaxis]
    haystack = haystack[np.newaxis] if haystack.ndim == 1 else haystack
    if needle.ndim < 2 or needle.shape[2:] != haystack.shape[2:] or not needle.size:
        return None
    masks = {
        small: _mask_of(inputs[small], len(needle)),
        large: _mask_of(inputs[large], len(haystack)),
    }
    unpadded = _visible_span(masks[small], slice(None), needle.shape[1])
    needle = needle[:, unpadded.start : unpadded.stop]
    dtypes = data[0].values.dtype, data[1].values.dtype
    earlier = before.windows[large] if before else Window()
    places = list(_places(needle, haystack, dtypes))
    if not places:
        return None
    window = min(places, key=lambda place: _unlikeliness(place, earlier, masks[large]))
    assert window.rows
    assert window.positions
    rows = slice(window.rows.start, window.rows.stop)
    windows = {small: Window(positions=unpadded), large: window}
    for side, own_rows in ((small, slice(None)), (large, rows)):
        if (mask := masks[side]) is not None:
            windows[side] = windows[side]._replace(
                keys=_visible_span(mask, own_rows, mask.shape[1])
            )
    padded = any(each.keys in each.cuts for each in windows.values())
    overlap = Overlap((windows[0], windows[1]), batched=padded or not window.rows.whole)
    return _with_masks(overlap, inputs[small], (), needle.shape)


def _visible_span(mask: Array | None, rows: slice, length: int) -> Cut:
    """From the first position that any of these rows shows, to the last."""
    if mask is None or mask.shape[1] != length:
        return Cut(length, 0, length)
    shown = np.flatnonzero(mask[rows].any(axis=0))
    return Cut(length, int(shown[0]), int(shown[-1]) + 1)


def _places(needle: Array, haystack: Array, dtypes: tuple[DType, DType]) -> Iterator[Window]:
    rows, positions = needle.shape[:2]
    if rows > len(haystack) or positions > haystack.shape[1]:
        return
    corners = haystack[: len(haystack) - rows + 1, : haystack.shape[1] - positions + 1]
    starts = _equal(corners, needle[:1, :1], dtypes).all(axis=tuple(range(2, needle.ndim)))
    for row, start in np.argwhere(starts).tolist():
        if _equal(haystack[row : row + rows, start : start + positions], needle, dtypes).all():
            yield Window(
                Cut(len(haystack), row, row + rows),
                Cut(haystack.shape[1], start, start + positions),
            )


def _unlikeliness(place: Window, earlier: Window, mask: Array | None) -> tuple[bool, ...]:
    """A token may occur many times. The step before, the padding and the ends say which it is."""
    assert place.rows
    assert place.positions
    length, start, stop = place.positions
    shown = _visible_span(mask, slice(place.rows.start, place.rows.stop), length)
    continues = earlier.positions and (earlier.positions.length, earlier.positions.stop)
    return (
        earlier.rows is not None and place.rows != earlier.rows,
        continues != (length, start),
        (start, stop) != (shown.start, shown.stop),
        stop != shown.stop,
        start != shown.start,
    )
