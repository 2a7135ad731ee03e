"""Choosing tensors by name."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from tensorctl_engine.core.errors import UsageError, option, suggestion


def matches(name: str | None, glob: str) -> bool:
    """A name also matches itself, since names such as `layers[0].w` look like patterns."""
    return name == glob or fnmatchcase(name or "", glob)


def require_match(names: Collection[str | None], glob: str, what: str) -> None:
    if not any(matches(name, glob) for name in names):
        known = [name for name in names if name]
        hint = suggestion(glob, known) if known else "the tensor has no name"
        if any(glob in name for name in known):
            hint = f"a pattern must match the whole name, so try '*{glob}*'"
        raise UsageError(f"{what} '{glob}' matches no tensor; {hint}")


def selected(
    names: Collection[str | None], only: Sequence[str], skip: Sequence[str]
) -> set[str | None]:
    """The names to work on, of which there is at least one."""
    for glob in only:
        require_match(names, glob, option("only"))
    chosen = set(names)
    if only:
        chosen = {name for name in chosen if any(matches(name, glob) for glob in only)}
    if skip:
        chosen = {name for name in chosen if not any(matches(name, glob) for glob in skip)}
    if not chosen:
        raise UsageError(f"{option('skip')} leaves no tensor to look at")
    return chosen
