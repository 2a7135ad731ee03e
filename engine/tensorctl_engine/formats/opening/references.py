"""From what the user typed (a file, FILE::NAME, a folder, an index, a URL, `-`) to its tensors."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import FileError, UsageError, option, suggestion
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor, listed
from tensorctl_engine.formats.opening.folder import read_folder
from tensorctl_engine.formats.opening.listing import Listing
from tensorctl_engine.formats.raw import Raw
from tensorctl_engine.formats.registry import read_file
from tensorctl_engine.formats.shards import indexed_shards, is_json, read_shards
from tensorctl_engine.formats.side_files import files_beside
from tensorctl_engine.io.stores import Kind, connect, is_url, kind_of, open_file, without_secrets
from tensorctl_engine.io.validation import check_tensor_count


class ReadOptions(NamedTuple):
    raw: Raw | None = None  # how to read files of no known format
    reinterpret: Sequence[tuple[DType, DType]] = ()  # the dtype that is stated, and the true one
    dequantize: bool = False
    skip: Sequence[str] = ()  # globs for files of a folder, which are then left unread
    allow_empty: bool = False  # whether metadata alone will do, as in a GGUF of a vocabulary


def open_checkpoint(reference: str, options: ReadOptions = ReadOptions()) -> Checkpoint:  # noqa: B008
    """At least one tensor, each under its own name, in the order in which they were saved.

    `reference` is a path or URL, perhaps with `::NAME` after it, or `-` for standard input.
    """
    location, name = _split(reference)
    path = connect(location)
    checkpoint = _read(path, options)
    is_metadata_alone = checkpoint.metadata and not checkpoint.unread and name is None
    if not checkpoint.tensors and not (options.allow_empty and is_metadata_alone):
        if checkpoint.unread:
            raise FileError(
                f"{path} holds nothing that tensorctl reads:{listed(checkpoint.unread)}"
            )
        raise FileError(f"{path} holds no tensors; check the step that wrote it")
    _check_names(checkpoint.tensors, path)
    checkpoint = _reinterpreted(checkpoint, options.reinterpret)
    if options.dequantize:
        from tensorctl_engine.formats.encodings.dequantize import dequantize

        checkpoint = dequantize(checkpoint)
    tensors = _linked(checkpoint.tensors)
    if name is not None:
        tensors = [_named(tensors, name, path)]
        beside = files_beside(tensors[0].file)
        checkpoint = checkpoint._replace(
            unread=(), side_files={}, beside=beside, numbers={}, graphs={}, gguf_keys={}
        )
    notes = dict.fromkeys([*checkpoint.notes, *(saved.note for saved in tensors if saved.note)])
    return checkpoint._replace(tensors=tensors, notes=list(notes))


def open_tensors(reference: str | os.PathLike[str], raw: Raw | None = None) -> list[SavedTensor]:
    """A list has no place for the files that were not read, so each tensor's note names them."""
    checkpoint = open_checkpoint(os.fspath(reference), ReadOptions(raw))
    if not (files := [unread.name or unread.file for unread in checkpoint.unread]):
        return list(checkpoint.tensors)
    note = f"no tensors were read from {some(files, 5)}"
    return [s._replace(note=f"{s.note}; {note}" if s.note else note) for s in checkpoint.tensors]


def open_one(reference: str, options: ReadOptions = ReadOptions()) -> SavedTensor:  # noqa: B008
    """The tensor that `reference` names, or the only one that it holds."""
    checkpoint = open_checkpoint(reference, options._replace(allow_empty=False))
    tensors = checkpoint.tensors
    reference = without_secrets(reference)
    if left := [unread for unread in checkpoint.unread if not unread.set_aside]:
        raise FileError(
            f"{reference} may hold more tensors than were read; "
            f"name one, as in {reference}::{tensors[0].name}{listed(left)}"
        )
    if len(tensors) > 1:
        names = some([saved.name for saved in tensors], 5)
        raise UsageError(
            f"{reference} holds {len(tensors):,} tensors ({names}); "
            f"name one, as in {reference}::{tensors[0].name}"
        )
    return tensors[0]._replace(note="; ".join(checkpoint.notes) or None)


def load(reference: str | os.PathLike[str]) -> Tensor:
    """That tensor, read-only and still in its file."""
    return open_one(os.fspath(reference)).tensor


def files_behind(reference: str) -> list[str]:
    """Every path of this machine that opening `reference` reads. No pipe is consumed."""
    if is_url(reference):
        return []
    path, _ = _split(reference)
    if _is_folder(path):
        return list(Listing.of(path).all_files())
    if path != "-" and os.path.isfile(path):
        with suppress(FileError):  # a raw dump, or a file that the command itself will refuse
            return [path, *_read(path, ReadOptions()).companions]
    return [path]


def _read(path: str, options: ReadOptions) -> Checkpoint:
    if _is_folder(path):
        return read_folder(path, options.raw, options.skip)
    source = open_file(path)
    if is_json(source):
        checkpoint = read_shards(indexed_shards(source))
    else:
        checkpoint = read_file(source, options.raw)
    return checkpoint._replace(beside=files_beside(path))


def _named(tensors: Sequence[SavedTensor], name: str, path: str) -> SavedTensor:
    if chosen := [saved for saved in tensors if saved.name == name]:
        return chosen[0]
    if not (names := [saved.name for saved in tensors if saved.name is not None]):
        raise UsageError(f"the one tensor in {path} has no name; leave out '::{name}'")
    raise UsageError(f"{path} has no tensor '{name}'; {suggestion(name, names)}")


def _reinterpreted(checkpoint: Checkpoint, pairs: Sequence[tuple[DType, DType]]) -> Checkpoint:
    true_dtypes = dict(pairs)
    for stated, true in pairs:
        if stated.stored_bits != true.stored_bits:
            raise UsageError(
                f"{option('reinterpret')} needs two dtypes of one size, "
                f"but {stated} has {stated.stored_bits} bits and {true} has {true.stored_bits}"
            )
        if true_dtypes[stated] != true:
            raise UsageError(f"{option('reinterpret')} gives {stated} two meanings; keep one")
    tensors = list(checkpoint.tensors)
    for at, saved in enumerate(tensors if pairs else ()):
        tensor = saved.content
        if isinstance(tensor, Tensor) and tensor.dtype in true_dtypes and not saved.encoding:
            true = true_dtypes[tensor.dtype]
            note = f"{tensor.dtype} is read as {true}, as was asked"
            tensors[at] = saved._replace(content=tensor.view(tensor.layout, true), note=note)
    return checkpoint._replace(tensors=tensors)


def _is_folder(path: str) -> bool:
    return path != "-" and kind_of(path) is Kind.FOLDER


def _check_names(tensors: Sequence[SavedTensor], path: str) -> None:
    check_tensor_count(len(tensors), path)
    files: dict[str | None, str] = {}
    for saved in tensors:
        if saved.name in files:
            where = " and ".join(dict.fromkeys([files[saved.name], saved.file]))
            raise FileError(
                f"two tensors in {where} end up with the name '{saved.name}'; rename one of them"
            )
        files[saved.name] = saved.file


def _linked(entries: Sequence[SavedTensor]) -> list[SavedTensor]:
    """With the names of the other views of each one's storage."""
    tensors = list(entries)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for at, saved in enumerate(tensors):
        if saved.storage_key is not None:
            groups[saved.file, saved.storage_key].append(at)
    for group in groups.values():
        if len(group) > 1:
            names = [tensors[at].name for at in group]
            for at in group:
                tensors[at] = tensors[at]._replace(storage_views=names)
    return tensors


def _split(reference: str) -> tuple[str, str | None]:
    """The longest path that exists, and the name after it. Either may itself contain `::`.

    A URL ends at the first `::` that is not in the brackets of an IPv6 address.
    """
    if is_url(reference):
        url, *name = re.split(r"::(?![\w:.%]*\](?:[:/]|$))", reference, maxsplit=1)
        return url, name[0] if name else None
    path = reference
    while "::" in path and not os.path.lexists(path):
        path = path.rpartition("::")[0]
    return path, None if path == reference else reference[len(path) + 2 :]
