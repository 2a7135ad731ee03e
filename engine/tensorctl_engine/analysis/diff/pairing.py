"""Pairing the tensors of two files by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.formats.saved import SavedTensor


class Rename(NamedTuple):
    """Replaces the first `old` in a name. An empty `old` adds a prefix."""

    old: str
    new: str

    def apply(self, name: str) -> str:
        return name.replace(self.old, self.new, 1)

    def __str__(self) -> str:
        return f"{self.old}={self.new}"


class Pair(NamedTuple):
    name: str | None
    actual: SavedTensor | None
    expected: SavedTensor | None


def pair_up(
    actual: Sequence[SavedTensor], expected: Sequence[SavedTensor], renames: Sequence[Rename]
) -> list[Pair]:
    """In ACTUAL's order, followed by what only EXPECTED has."""
    names = [entry.name for entry in actual]
    for rename in renames:
        if not any(name is not None and rename.old in name for name in names):
            raise UsageError(f"--rename '{rename}' matches no name in ACTUAL")
        names = [name and rename.apply(name) for name in names]
    if len(actual) == len(expected) == 1:
        return [Pair(expected[0].name if names[0] is None else names[0], actual[0], expected[0])]
    for lone, several in ((actual, expected), (expected, actual)):
        if len(lone) == 1 and lone[0].name is None:
            raise UsageError(
                f"{lone[0].file} holds one nameless tensor and the other side {len(several)}; "
                f"choose one of those, as in {several[0].reference}"
            )
    ours, theirs = _by_name(actual, names), _by_name(expected, [entry.name for entry in expected])
    return [Pair(name, ours.get(name), theirs.get(name)) for name in {**ours, **theirs}]


def _by_name(
    entries: Sequence[SavedTensor], names: Sequence[str | None]
) -> dict[str | None, SavedTensor]:
    named: dict[str | None, SavedTensor] = {}
    for name, entry in zip(names, entries, strict=True):
        if name in named:
            raise UsageError(
                f"{named[name].reference} and {entry.reference} would both be named '{name}'; "
                "use a --rename that keeps them apart"
            )
        named[name] = entry
    return named


def mending_rename(pairs: Sequence[Pair]) -> Rename | None:
    """A change of prefix that would pair most of the names that are left over, and part none."""
    extra = [pair.name for pair in pairs if pair.name and pair.expected is None]
    missing = {pair.name for pair in pairs if pair.name and pair.actual is None}
    paired = [pair.name for pair in pairs if pair.name and pair.actual and pair.expected]
    candidates: set[Rename] = set()
    for name in extra[:: max(1, len(extra) // 3)][:4]:
        changes = filter(None, (_prefix_change(name, other) for other in missing))
        candidates.update(sorted(changes, key=lambda change: (len(str(change)), change))[:4])

    def mended(rename: Rename) -> int:
        if any(rename.apply(name) != name for name in paired):
            return 0
        return sum(rename.apply(name) in missing for name in extra)

    best = max(
        sorted(candidates, key=lambda change: (len(str(change)), change)), key=mended, default=None
    )
    return best if best and 2 * mended(best) > min(len(extra), len(missing)) else None


def _prefix_change(name: str, other: str) -> Rename | None:
    ours, theirs = name.split("."), other.split(".")
    if ours[-1] != theirs[-1]:
        return None
    while ours and theirs and ours[-1] == theirs[-1]:
        ours.pop()
        theirs.pop()
    return Rename(*("".join(f"{part}." for part in parts) for parts in (ours, theirs)))
