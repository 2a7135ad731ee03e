"""The numbers that a checkpoint holds beside its tensors, which are judged as tensors are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from tensorctl_engine.analysis.diff.compare import compare
from tensorctl_engine.analysis.diff.settings.setting import (
    Setting,
    SettingsOptions,
    TensorNames,
    compared,
)
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.numbers import CLASS_LABEL, plain_number
from tensorctl_engine.ops.foreign import values_of

_CHOICES = (CLASS_LABEL, "approximate", "padding", "padding_mode", "mode", "reduction")


def compare_numbers(
    actual: Checkpoint,
    expected: Checkpoint,
    options: SettingsOptions,
    taken: TensorNames,
) -> Iterator[Setting]:
    """`taken` gathers each side's tensors that stand where the other side has a number."""
    ours = {options.renamed(name): values for name, values in actual.numbers.items()}
    theirs = dict(expected.numbers)
    can_lose = any(values.size for values in ours.values()) and not options.allow_missing
    our_tensors = {options.renamed(s.name): s for s in actual.tensors if s.name and theirs}
    their_tensors = {saved.name: saved for saved in expected.tensors if saved.name and ours}
    for side, numbers, tensors, others in (
        (Side.ACTUAL, ours, our_tensors, dict(theirs)),
        (Side.EXPECTED, theirs, their_tensors, dict(ours)),
    ):
        for name in (others.keys() & tensors.keys()) - numbers.keys():
            if (saved := tensors[name]).tensor.size == others[name].size:
                numbers[name] = saved.tensor.numpy()
                taken.always[side].add(str(saved.name))
    ours, theirs = _split_like(ours, theirs), _split_like(theirs, ours)
    # What is left of the metadata is no number, such as None or the text "nan".
    replaced = set(map(options.renamed, actual.metadata))
    for name, values in theirs.items():
        if name in ours:
            yield _judged(name, ours[name], values, options)
        elif values.size and (can_lose or name in replaced):
            yield compared(name, None, _plain(values))._replace(unstated_in=Side.ACTUAL)
    # What only ACTUAL has is no fault, unless it lengthens a list or replaces another value.
    lists = set().union(*map(_lists_around, theirs))
    items = set().union(*map(_items_around, theirs))
    lists_of_items = {item.rpartition(".")[0] for item in items}
    for name, values in ours.items():
        if name in theirs or not values.size:
            continue
        new_items = (item for item in _items_around(name) if item not in items)
        lengthens = not lists.isdisjoint(_lists_around(name)) or any(
            item.rpartition(".")[0] in lists_of_items for item in new_items
        )
        if lengthens or name in expected.metadata:
            yield compared(name, _plain(values), None)
    for name, text in actual.metadata.items():
        if (
            _is_a_modules_choice(name, actual)
            and (name := options.renamed(name)) in expected.metadata
        ):
            yield compared(name, text, expected.metadata[name])


def _is_a_modules_choice(name: str, side: Checkpoint) -> bool:
    """Whether this metadata is a pickled module's class, or a word such as GELU's "tanh"."""
    word = name.rpartition(".")[2]
    is_of_module = name.removesuffix(word) + CLASS_LABEL in side.metadata
    return word in _CHOICES and is_of_module and isinstance(side.metadata[name], str)


def _lists_around(name: str) -> Iterator[str]:
    """`ids.0` and `ids`, for `ids.0.1`."""
    while "." in name and name.rpartition(".")[2].isdecimal():
        yield (name := name.rpartition(".")[0])


def _items_around(name: str) -> Iterator[str]:
    """`steps.3`, for `steps.3.loss`."""
    while name := name.rpartition(".")[0]:
        if name.rpartition(".")[2].isdecimal():
            yield name


def _split_like(numbers: Mapping[str, Array], other: Mapping[str, Array]) -> dict[str, Array]:
    """With each list named item by item where the other side's is, as Flax saves every list."""
    parents = set().union(*map(_lists_around, other.keys() - numbers.keys()))
    split, pending = {}, list(numbers.items())[::-1]
    while pending:
        name, values = pending.pop()
        if name in parents and name not in other and values.ndim:
            pending += [(f"{name}.{at}", np.asarray(row)) for at, row in enumerate(values)][::-1]
        else:
            split[name] = values
    return split


def _judged(name: str, actual: Array, expected: Array, options: SettingsOptions) -> Setting:
    if actual.shape != expected.shape:
        row = compared(name, _plain(actual), _plain(expected))
        if row.agrees:  # the same numbers, in rows of another length
            return Setting(name, list(actual.shape), list(expected.shape), False, part="shape")
        return row
    floats = [values.dtype for values in (actual, expected) if values.dtype.kind not in "biuO"]
    if not floats or object in (actual.dtype, expected.dtype):
        return compared(name, _plain(actual), _plain(expected))
    if actual.dtype != expected.dtype or actual.tobytes() != expected.tobytes():
        coarser = min(floats, key=lambda dtype: (dtype.kind != "c", dtype.itemsize))
        ours, theirs = (_as_tensor(values, coarser) for values in (actual, expected))
        tolerance, limit = options.tolerance_of(name), options.max_rel_l2
        found = compare(ours, theirs, tolerance, exact=options.exact, max_rel_l2=limit)
        if not found.passed:
            return _first_mismatch(name, actual, expected, found.tally)
    row = compared(name, _plain(expected), _plain(expected))
    return row if actual.ndim else row._replace(actual=_plain(actual))


def _as_tensor(values: Array, dtype: np.dtype[np.generic]) -> Tensor:
    with np.errstate(over="ignore"):
        return values_of(values.astype(dtype).reshape(-1))


def _first_mismatch(name: str, actual: Array, expected: Array, tally: Tally | None) -> Setting:
    if not (actual.ndim and tally and tally.first_at):
        return compared(name, _plain(actual), _plain(expected))._replace(agrees=False)
    at = tally.first_at[0]
    ours, theirs = (_plain(np.asarray(values.flat[at])) for values in (actual, expected))
    return Setting(name, ours, theirs, False, position=at, more=tally.mismatches - 1)


def _plain(values: Array) -> object:
    """A number, or a flat list of them."""
    if values.ndim:
        return values.reshape(-1).tolist()
    return values.item() if values.dtype == object else plain_number(values[()])
