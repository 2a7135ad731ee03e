"""The files that another file names, none of which may lie outside its folder."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path, PurePath

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.wording import some
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.stores import Kind, is_url, store_of


def open_companions(owner: str, names: Iterable[str]) -> dict[str, ByteSource]:
    """Each file by the relative path that `owner` gives for it."""
    paths = {name: path_beside(owner, name) for name in dict.fromkeys(names)}
    store = store_of(owner)
    kinds = zip(paths.values(), store.each(store.kind, paths.values()), strict=True)
    if absent := [path for path, kind in kinds if kind is not Kind.FILE]:
        raise FileError(
            f"{owner} keeps tensors in files that are missing: {some(absent, 20)}; restore them"
        )
    return dict(zip(paths, store.each(store.open, paths.values()), strict=True))


def leaves_folder(name: str) -> bool:
    """Whether a path that a file gives is refused by its spelling, before any link is followed."""
    return bool(PurePath(name).anchor) or ".." in PurePath(name).parts or "\0" in name


def path_beside(owner: str, name: str) -> str:
    """The path of the file that the file `owner` calls `name`."""
    if owner == "-":
        raise FileError(f"this file cannot be piped in, as '{name}' lies beside it; give its path")
    if not leaves_folder(name):
        path = os.path.join(os.path.dirname(owner), PurePath(name))
        if is_url(owner) or _stays_with(owner, Path(os.path.realpath(path))):
            return path
    raise FileError(
        f"{owner} refers to '{name}', which leads outside its folder and is not read; "
        "keep the data itself in that folder"
    )


def _stays_with(owner: str, target: Path) -> bool:
    """Whether links lead no further than the owner's folder, its own link, or its cache's blobs."""
    folder = Path(os.path.realpath(os.path.dirname(owner)))
    homes = [folder]
    for parent in folder.parents:
        if parent.name == "snapshots":  # a Hugging Face cache has blobs for one model, and for all
            homes += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    beside_owner = target.parent == Path(os.path.realpath(owner)).parent
    return beside_owner or any(map(target.is_relative_to, homes))
