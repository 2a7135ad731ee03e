"""The first step in opening a folder: the names in it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.formats.shards import natural_order
from tensorctl_engine.io.stores import AccessError, Kind, store_of

# A server can make up folders without end.
MAX_DEPTH = 32
_TOOLS_FOLDERS = {
    *(".git", ".github", ".hg", ".svn", ".dvc", ".cache", ".locks", ".huggingface"),
    *(".venv", ".tox", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".idea", ".vscode"),
    *(".ipynb_checkpoints", ".eval_results", "__pycache__", "__MACOSX"),
}


class Listing(NamedTuple):
    """One folder's names in natural order, less those that belong to tools."""

    path: str
    files: dict[str, Kind]  # all but its folders
    folders: list[str]
    real_paths: tuple[str, ...]  # its own and those above it, to which a link may lead back

    @classmethod
    def of(cls, path: str, above: tuple[str, ...] = ()) -> Listing:
        """`above` is the `real_paths` of the folder that it was reached from."""
        if len(above) > MAX_DEPTH:
            raise LimitError(f"{path} is past the limit of {MAX_DEPTH} nested folders")
        store = store_of(path)
        real = store.real_path(path)
        entries = {} if real in above else store.entries(path)
        left_out = _TOOLS_FOLDERS | {f"._{name}" for name in entries}  # macOS's file attributes
        names = sorted(sorted(entries.keys() - left_out), key=natural_order)
        files = {name: entries[name] for name in names if entries[name] is not Kind.FOLDER}
        folders = [name for name in names if name not in files]
        return cls(path, files, folders, (*above, real))

    @property
    def names(self) -> list[str]:
        return [*self.files, *self.folders]

    def join(self, name: str) -> str:
        return os.path.join(self.path, name)

    def inner(self, name: str) -> Listing:
        return Listing.of(self.join(name), self.real_paths)

    def without(self, names: set[str]) -> Listing:
        files = {name: kind for name, kind in self.files.items() if name not in names}
        return self._replace(files=files, folders=[n for n in self.folders if n not in names])

    def all_files(self) -> Iterator[str]:
        """The paths of its files, and of those in each folder below it that can be listed."""
        yield from map(self.join, self.files)
        for name in self.folders:
            with suppress(AccessError):
                yield from self.inner(name).all_files()
