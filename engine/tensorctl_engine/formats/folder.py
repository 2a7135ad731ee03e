"""A folder as one set of tensors: a model's snapshot, or a series of dumps.

Nothing in it is chosen over anything else. Where it holds several things, each name starts with
its file's stem, and in a subfolder with that folder's path.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.raw import Raw
from tensorctl_engine.formats.registry import read_file
from tensorctl_engine.formats.shards import (
    NUMBERED_SHARD,
    Shards,
    check_numbering,
    indexed_shards,
    natural_order,
    read_shards,
)
from tensorctl_engine.io.sources import SourceFile
from tensorctl_engine.io.validation import UnknownFormatError

_ENDINGS = r"npy|npz|safetensors|pt|pth|bin|ckpt|pdparams|pdopt|pdtensor|pkl|raw"
# A file with such a name must be readable. Any other is read only if its first bytes say so.
_TENSOR_FILE = re.compile(rf"(?i)\.({_ENDINGS}|(pt|pth)\.tar)$")
_INDEX_FILE = re.compile(rf"(?i)\.(?:{_ENDINGS})\.index(\.\w+)?\.json$")
_UNREAD_WEIGHTS = re.compile(r"(?i)\.(h5|msgpack|onnx|gguf|tflite|keras|pt2|distcp|pdiparams|gz)$")
_NEVER_RAW = re.compile(r"(?i)^\.|\.(json|txt|md|ya?ml|log|csv)$")


class _Entry(NamedTuple):
    """One file, or the shards of one model."""

    path: str
    stem: str
    shards: Shards
    indexed: bool


def read_folder(folder: str, raw: Raw | None) -> list[SavedTensor]:
    tensors: list[SavedTensor] = []
    left_out: list[str] = []
    for path, prefix, names in _walk(folder):
        held, unread = _read_entries(_entries(path, names), raw)
        left_out += [prefix + os.path.basename(file) for file in unread]
        for entry, group in held:
            for saved in group:
                parts = [entry.stem] if len(held) > 1 or saved.name is None else []
                parts += [] if saved.name is None else [saved.name]
                tensors.append(saved._replace(name=prefix + ".".join(parts)))
    if not left_out:
        return tensors
    note = "no tensors were read from " + ", ".join(left_out[:5]) + ", ..." * (len(left_out) > 5)
    if not tensors:
        raise FileError(f"{folder} holds nothing that tensorctl can examine: {note}")
    return [s._replace(note=f"{s.note}; {note}" if s.note else note) for s in tensors]


def files_in_folder(folder: str) -> list[str]:
    """Every file that `read_folder` opens, if only to see its first bytes."""
    files = []
    for path, _, names in _walk(folder):
        for entry in _entries(path, names):
            files += [entry.path, *entry.shards]
    return list(dict.fromkeys(files))


def _walk(
    folder: str, prefix: str = "", ancestors: tuple[str, ...] = ()
) -> Iterator[tuple[str, str, list[str]]]:
    """Each folder with its prefix for names and its files. Hidden folders belong to tools."""
    if (real := os.path.realpath(folder)) in ancestors:
        return
    try:
        names = sorted(sorted(os.listdir(folder)), key=natural_order)
    except OSError as error:
        raise FileError(f"cannot read {folder}: {error.strerror}") from error
    is_folder = {name: os.path.isdir(os.path.join(folder, name)) for name in names}
    # macOS keeps a file's attributes in ._NAME.
    attributes = {f"._{name}" for name in names}
    yield folder, prefix, [n for n in names if not is_folder[n] and n not in attributes]
    for name in names:
        if is_folder[name] and not name.startswith("."):
            yield from _walk(os.path.join(folder, name), f"{prefix}{name}/", (*ancestors, real))


def _entries(folder: str, names: list[str]) -> list[_Entry]:
    paths = {name: os.path.join(folder, name) for name in names}
    indexes = {n: indexed_shards(SourceFile(paths[n])) for n in names if _INDEX_FILE.search(n)}
    covered = {shard for shards in indexes.values() for shard in shards}
    entries: dict[str, _Entry] = {}
    for name, path in paths.items():
        if name in indexes:
            entries[name] = _Entry(path, _INDEX_FILE.sub(r"\1", name), indexes[name], True)
        elif path in covered:
            continue
        elif _TENSOR_FILE.search(name) and NUMBERED_SHARD.search(name):
            stem = _TENSOR_FILE.sub("", NUMBERED_SHARD.sub("", name, count=1))
            series = NUMBERED_SHARD.sub(r"/\2", name, count=1)
            entries.setdefault(series, _Entry(path, stem, {}, False)).shards[path] = []
        else:
            # Paddle saves model.pdopt beside model.pdparams.
            stem = name if name.endswith(".pdopt") else _TENSOR_FILE.sub("", name)
            entries[name] = _Entry(path, stem, {}, False)
    return list(entries.values())


def _read_entries(
    entries: list[_Entry], raw: Raw | None
) -> tuple[list[tuple[_Entry, list[SavedTensor]]], list[str]]:
    """The entries that hold tensors, and the paths that look as if they might and gave none."""
    held: dict[str, tuple[_Entry, list[SavedTensor]]] = {}
    unread = []
    # A download of one format often brings the other format's index too, without any shard.
    for entry in sorted(entries, key=_is_bare_index):
        model = entry.stem.removeprefix("pytorch_")
        if _is_bare_index(entry) and model in held:
            unread.append(entry.path)
        elif not (tensors := _read_entry(entry, raw)):
            if _TENSOR_FILE.search(entry.path) or _UNREAD_WEIGHTS.search(entry.path):
                unread.append(entry.path)
        elif model in held:
            raise FileError(
                f"{held[model][0].path} and {entry.path} both hold '{model}'; name the one to read"
            )
        else:
            held[model] = entry, tensors
    return list(held.values()), unread


def _is_bare_index(entry: _Entry) -> bool:
    return entry.indexed and not any(map(os.path.lexists, entry.shards))


def _read_entry(entry: _Entry, raw: Raw | None) -> list[SavedTensor]:
    if entry.indexed or entry.shards:
        if not entry.indexed:
            check_numbering(list(entry.shards))
        return read_shards(entry.shards)
    name = os.path.basename(entry.path)
    required = _TENSOR_FILE.search(name)
    if not os.path.isfile(entry.path):
        if required:
            raise FileError(f"{entry.path} is a broken link, or no regular file; restore it")
        return []
    if not required and _NEVER_RAW.search(name):
        raw = None
    try:
        return list(read_file(SourceFile(entry.path), raw).tensors)
    except UnknownFormatError:
        if required or raw:
            raise
        return []
