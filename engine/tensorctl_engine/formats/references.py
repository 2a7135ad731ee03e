"""From what the user typed (a file, FILE::NAME, a folder, an index or `-`) to its tensors."""

from __future__ import annotations

import os

from tensorctl_engine.errors import FileError, UsageError, suggestion
from tensorctl_engine.formats.raw import Raw
from tensorctl_engine.formats.saved import SavedTensor
from tensorctl_engine.formats.signatures import read_file
from tensorctl_engine.formats.source import SourceFile


def open_tensors(reference: str, raw: Raw | None = None) -> list[SavedTensor]:
    """At least one tensor, each under its own name, in the order in which they were saved."""
    path, name = _split(reference)
    tensors = read_file(SourceFile(path), raw)
    if not tensors:
        raise FileError(f"{path} holds no tensors; check the step that wrote it")
    if name is None:
        return tensors
    if chosen := [saved for saved in tensors if saved.name == name]:
        return chosen
    if not (names := [saved.name for saved in tensors if saved.name is not None]):
        raise UsageError(f"the one tensor in {path} has no name; leave out '::{name}'")
    raise UsageError(f"{path} has no tensor '{name}'; {suggestion(name, names)}")


def open_one(reference: str, raw: Raw | None = None) -> SavedTensor:
    """The tensor that `reference` names, or the only one that it holds."""
    tensors = open_tensors(reference, raw)
    if len(tensors) > 1:
        some = ", ".join(str(saved.name) for saved in tensors[:5]) + ", ..." * (len(tensors) > 5)
        raise UsageError(
            f"{reference} holds {len(tensors):,} tensors ({some}); "
            f"name one, as in {reference}::{tensors[0].name}"
        )
    return tensors[0]


def files_behind(reference: str) -> list[str]:
    """Every path that opening `reference` reads. No pipe is consumed."""
    return [_split(reference)[0]]


def _split(reference: str) -> tuple[str, str | None]:
    """The longest path that exists, and the name after it. Either may itself contain `::`."""
    path = reference
    while "::" in path and not os.path.lexists(path):
        path = path.rpartition("::")[0]
    return path, None if path == reference else reference[len(path) + 2 :]
