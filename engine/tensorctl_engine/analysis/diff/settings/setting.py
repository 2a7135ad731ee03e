"""What the comparison of one kind of setting yields, and how two stated values are compared."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.formats.checkpoint import Checkpoint

_PAST_FLOAT32 = 3.4e38
_LONGEST_LIST_SHOWN = 8
_EXCERPT_BEFORE, _EXCERPT_AFTER = 10, 20
# What the report calls the settings whose keys differ from format to format.
_NAMES = {
    "rope_theta": "rope base",
    "rope_local_base_freq": "local rope base",
    "rope_scaling.rope_type": "rope scaling",
    "rope_scaling.factor": "rope scaling factor",
    "rms_norm_eps": "norm epsilon",
    "layer_norm_eps": "norm epsilon",
    "layer_norm_epsilon": "norm epsilon",
    "num_attention_heads": "heads",
    "num_key_value_heads": "key-value heads",
    "num_hidden_layers": "layers",
    "max_position_embeddings": "context length",
    "sliding_window": "sliding window",
    "lora_alpha": "lora alpha",
}


class SettingsOptions(NamedTuple):
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    renames: Sequence[Callable[[str], str]] = ()  # each is applied to ACTUAL's names in turn
    cast: bool = False  # whether to look past what only converts or quantises
    # These four judge a checkpoint's numbers, as they judge its tensors.
    exact: bool = False
    tolerance_of: Callable[[str], Tolerance | None] = lambda name: None
    max_rel_l2: float | None = None
    allow_missing: bool = False
    lora: Checkpoint | None = None  # an adapter that ACTUAL should have merged into EXPECTED

    def renamed(self, name: str) -> str:
        for rename in self.renames:
            name = rename(name)
        return name


class Words(str):
    """Stands for a value that is too long to give, or that is only described."""


class Setting(NamedTuple):
    name: str
    # Values that JSON can hold. Of a long one, they are the first part that differs.
    actual: Any
    expected: Any
    agrees: bool
    keys: tuple[str, ...] = ()  # what the files call it, by which it can be chosen as well
    position: int | str | None = None  # of that first part: an index, a key, a line
    part: str | None = None  # what the position counts, such as "token", or a node's attribute
    more: int = 0  # how many further parts differ
    unstated_in: Side | None = None  # the side whose value is a default, or is missing

    def flipped(self) -> Setting:
        unstated = None if self.unstated_in is None else self.unstated_in.other
        return self._replace(actual=self.expected, expected=self.actual, unstated_in=unstated)


class Note(NamedTuple):
    """Something about a setting that the user should know, and that is no fault of the export."""

    name: str
    text: str


class Doubt(NamedTuple):
    """A setting that can be neither confirmed nor faulted, so that there can be no pass."""

    name: str
    text: str
    # Whether the tensors are then bound to differ too, so that they give no verdict either.
    voids_tensors: bool = False


Finding = Setting | Note | Doubt


class TensorNames(NamedTuple):
    """ACTUAL's and EXPECTED's tensors that are settings."""

    always: tuple[set[str], set[str]]  # these are not to be paired
    if_unpaired: tuple[set[str], set[str]]  # these are never `extra` or `missing`


def name_of(key: str) -> str:
    return _NAMES.get(key, key)


def same(actual: Any, expected: Any) -> bool:
    """Whether two values mean the same. A float32 is the same as the decimal that it rounds."""
    if actual == expected:
        return True
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        return len(actual) == len(expected) and all(map(same, actual, expected))
    if isinstance(actual, dict) and isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(
            same(actual[k], expected[k]) for k in actual
        )
    if {type(actual), type(expected)} not in ({float}, {int, float}):
        return False
    if not (abs(actual) < _PAST_FLOAT32 and abs(expected) < _PAST_FLOAT32):
        return bool(actual != actual and expected != expected)  # both are NaN
    with np.errstate(all="ignore"):
        rounded = np.float32(actual)
        return bool(rounded != 0 and rounded == np.float32(expected))


def compared(name: str, actual: Any, expected: Any, *keys: str, part: str | None = None) -> Setting:
    """The setting `name`, which the files call `keys`. `part` says what a list's items are."""
    both = actual, expected
    if all(isinstance(value, dict) for value in both):
        pairs = [(key, actual.get(key), expected.get(key)) for key in {**expected, **actual}]
        differing = [pair for pair in pairs if not same(*pair[1:])]
        return by_parts(name, differing, len(expected), *keys, part=part)
    if all(isinstance(value, list) for value in both) and (part or any(map(_is_long, both))):
        return by_parts(name, _differing_items(actual, expected), len(expected), *keys, part=part)
    agrees = same(actual, expected)
    if part == "line" and all(isinstance(value, str) for value in both) and not agrees:
        return _first_differing_text(name, actual, expected, keys)
    return Setting(name, _brief(actual), _brief(expected), agrees, keys)


def by_parts(
    name: str,
    differing: Sequence[tuple[Any, Any, Any]],
    count: int,
    *keys: str,
    part: str | None = None,
) -> Setting:
    """A setting of `count` parts. `differing` gives each one's position and both its values."""
    if not differing:
        return Setting(name, Words(f"{count:,} items"), Words(f"{count:,} items"), True, keys)
    position, actual, expected = differing[0]
    more = len(differing) - 1
    return Setting(name, _brief(actual), _brief(expected), False, keys, position, part, more)


def compare_stated(
    actual: Mapping[str, Any],
    expected: Mapping[str, Any],
    filled: tuple[Mapping[str, Any], Mapping[str, Any]],
    judge: Callable[[str, Any, Any], Setting],
) -> Iterator[Setting]:
    """Each key that either side states. `filled` is each side with the defaults that are known.

    One that ACTUAL has lost fails unless its default is the same. One that only ACTUAL has fails
    only where its default is known, since saving again adds many.
    """
    ours, theirs = filled
    for key in {**expected, **actual}:
        if key not in theirs:
            continue
        row = judge(key, ours.get(key), theirs[key])
        if key not in actual or key not in expected:
            row = row._replace(unstated_in=Side.EXPECTED if key in actual else Side.ACTUAL)
        yield row


def first_difference(actual: Any, expected: Any, path: str = "") -> str | None:
    """Where two JSON values first differ, with what each has there."""
    if same(actual, expected):
        return None
    if isinstance(actual, list) and isinstance(expected, list):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(actual, dict) and isinstance(expected, dict):
        for key in {**expected, **actual}:
            if found := first_difference(actual.get(key), expected.get(key), f"{path}.{key}"):
                return found
        return None
    return f"{path[1:]} ({actual!r:.60}, expected {expected!r:.60})"


def _is_long(value: Any) -> bool:
    return isinstance(value, list | dict) and len(value) > _LONGEST_LIST_SHOWN


def _brief(value: Any) -> Any:
    return Words(f"{len(value):,} items") if _is_long(value) else value


def _differing_items(actual: list[Any], expected: list[Any]) -> list[tuple[int, Any, Any]]:
    if actual == expected:
        return []
    length = max(len(actual), len(expected))
    padded = (side + [None] * (length - len(side)) for side in (actual, expected))
    items = zip(range(length), *padded, strict=True)
    return [(at, ours, theirs) for at, ours, theirs in items if not same(ours, theirs)]


def _first_differing_text(name: str, actual: str, expected: str, keys: tuple[str, ...]) -> Setting:
    unequal = (
        at for at, pair in enumerate(zip(actual, expected, strict=False)) if len({*pair}) > 1
    )
    at = next(unequal, min(len(actual), len(expected)))
    excerpt = slice(max(0, at - _EXCERPT_BEFORE), at + _EXCERPT_AFTER)
    line = expected.count("\n", 0, at) + 1
    return Setting(name, actual[excerpt], expected[excerpt], False, keys, line, "line")
