"""From what the user typed (a file, FILE::NAME, a folder, an index or `-`) to its tensors."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import FileError, UsageError, suggestion
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.raw import Raw
from tensorctl_engine.formats.registry import read_file
from tensorctl_engine.formats.shards import indexed_shards, is_json, read_shards
from tensorctl_engine.io.sources import SourceFile
from tensorctl_engine.io.validation import check_tensor_count


class ReadOptions(NamedTuple):
    raw: Raw | None = None  # how to read files of no known format
    reinterpret: Sequence[tuple[DType, DType]] = ()  # the dtype that is stated, and the true one
    dequantize: bool = False


def open_checkpoint(reference: str, options: ReadOptions | None = None) -> Checkpoint:
    """At least one tensor, each under its own name, in the order in which they were saved."""
    options = options or ReadOptions()
    path, name = _split(reference)
    checkpoint = _read(path, options.raw)
    tensors = list(checkpoint.tensors)
    if not tensors:
        raise FileError(f"{path} holds no tensors; check the step that wrote it")
    _check_names(tensors, path)
    _link_views(tensors)
    if name is None:
        return checkpoint._replace(tensors=tensors)
    if chosen := [saved for saved in tensors if saved.name == name]:
        return Checkpoint(chosen)
    if not (names := [saved.name for saved in tensors if saved.name is not None]):
        raise UsageError(f"the one tensor in {path} has no name; leave out '::{name}'")
    raise UsageError(f"{path} has no tensor '{name}'; {suggestion(name, names)}")


def open_tensors(reference: str | os.PathLike[str], raw: Raw | None = None) -> list[SavedTensor]:
    return list(open_checkpoint(os.fspath(reference), ReadOptions(raw)).tensors)


def open_one(reference: str, options: ReadOptions | Raw | None = None) -> SavedTensor:
    """The tensor that `reference` names, or the only one that it holds."""
    if not isinstance(options, ReadOptions):
        options = ReadOptions(options)
    tensors = open_checkpoint(reference, options).tensors
    if len(tensors) > 1:
        some = ", ".join(str(saved.name) for saved in tensors[:5]) + ", ..." * (len(tensors) > 5)
        raise UsageError(
            f"{reference} holds {len(tensors):,} tensors ({some}); "
            f"name one, as in {reference}::{tensors[0].name}"
        )
    return tensors[0]


def load(reference: str | os.PathLike[str]) -> Tensor:
    """That tensor, read-only and still in its file."""
    return open_one(os.fspath(reference)).tensor


def files_behind(reference: str) -> list[str]:
    """Every path that opening `reference` reads. No pipe is consumed."""
    path, _ = _split(reference)
    if _is_folder(path):
        from tensorctl_engine.formats.folder import files_in_folder

        return files_in_folder(path)
    if path != "-" and os.path.isfile(path) and is_json(source := SourceFile(path)):
        return [path, *indexed_shards(source)]
    return [path]


def _read(path: str, raw: Raw | None) -> Checkpoint:
    if _is_folder(path):
        from tensorctl_engine.formats.folder import read_folder

        return Checkpoint(read_folder(path, raw))
    source = SourceFile(path)
    return (
        Checkpoint(read_shards(indexed_shards(source)))
        if is_json(source)
        else read_file(source, raw)
    )


def _is_folder(path: str) -> bool:
    return path != "-" and os.path.isdir(path)


def _check_names(tensors: list[SavedTensor], path: str) -> None:
    check_tensor_count(len(tensors), path)
    files: dict[str | None, str] = {}
    for saved in tensors:
        if saved.name in files:
            where = " and ".join(dict.fromkeys([files[saved.name], saved.file]))
            raise FileError(
                f"two tensors in {where} end up with the name '{saved.name}'; rename one of them"
            )
        files[saved.name] = saved.file


def _link_views(tensors: list[SavedTensor]) -> None:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for at, saved in enumerate(tensors):
        if saved.storage_key is not None:
            groups[saved.file, saved.storage_key].append(at)
    for group in groups.values():
        if len(group) > 1:
            names = [tensors[at].name for at in group]
            for at in group:
                tensors[at] = tensors[at]._replace(storage_views=names)


def _split(reference: str) -> tuple[str, str | None]:
    """The longest path that exists, and the name after it. Either may itself contain `::`."""
    path = reference
    while "::" in path and not os.path.lexists(path):
        path = path.rpartition("::")[0]
    return path, None if path == reference else reference[len(path) + 2 :]
