"""A model that is saved in shards, with or without an index that lists them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import PurePath

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint, joined
from tensorctl_engine.formats.companions import leaves_folder
from tensorctl_engine.formats.registry import read_file, row_by_suffix
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.stores import Kind, kind_of, open_file, store_of
from tensorctl_engine.io.validation import (
    MAX_JSON_BYTES,
    UnknownFormatError,
    check_tensor_count,
    damaged,
    parse_json,
)

# For each shard's path, the names that it must hold.
Shards = dict[str, list[str]]

NUMBERED_SHARD = re.compile(r"-([0-9]+)-of-([0-9]+)(?=\.|$)")
# The suffix of the shards, and a variant such as .fp16.
INDEX_ENDING = re.compile(r"(?i)(\.\w+)?\.index(\.\w+)?\.json$")
MAX_FAULTS_LISTED = 200
_INDEX_HEAD_BYTES = 1 << 20


def is_json(source: ByteSource) -> bool:
    head = source.head(128)
    if b"\0\0\0\0" in head:  # the length before a safetensors header
        return False
    # With the zero bytes gone, UTF-16 looks like UTF-8.
    return bool(re.match(rb'[\xef\xbb\xbf\xfe\xff]*\s*\{\s*"[ -~]+"\s*:', head.replace(b"\0", b"")))


def is_index(path: str, kind: Kind) -> bool:
    """Whether a file in a folder is an index by its content, or must be one by its name."""
    ending = INDEX_ENDING.search(path)
    if ending and row_by_suffix(ending[1] or ""):
        return True
    if row_by_suffix(path) or kind is not Kind.FILE:
        return False
    with suppress(FileError):  # it is reported when the file is read
        if is_json(source := open_file(path)):
            head = source.head(MAX_JSON_BYTES if ending else _INDEX_HEAD_BYTES)
            return bool(re.search(rb'"weight_map"\s*:\s*\{', head.replace(b"\0", b"")))
    return False


def indexed_shards(index: ByteSource) -> Shards:
    """The shards that `index` lists, in natural order. None of them is opened."""
    fields = parse_json(index.read_whole("for an index of shards"), index.name, "its text")
    weight_map = fields.get("weight_map") if isinstance(fields, dict) else None
    if not isinstance(weight_map, dict):
        raise UnknownFormatError(
            f"{index.name} is JSON, but no index of shards, as it has no weight_map; "
            "name a tensor file or its folder"
        )
    if index.name == "-":
        raise FileError("an index cannot be piped in, as its shards lie beside it; give its path")
    names: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        # Keras lists groups of tensors, each in one file or several.
        is_group = name.startswith("/") and name.endswith("/vars")
        for file in shard if is_group and isinstance(shard, list) else [shard]:
            if not isinstance(file, str):
                raise damaged(index.name, f"it gives no file for '{name}'")
            names.setdefault(file, []).extend([] if is_group else [name])
    shards: Shards = {}
    for shard in sorted(names, key=natural_order):
        if leaves_folder(shard):
            raise FileError(
                f"{index.name} lists the shard '{shard}', which lies outside its folder and is not "
                "read; keep the shards beside their index"
            )
        path = os.path.join(os.path.dirname(index.name), PurePath(shard))
        shards.setdefault(path, []).extend(names[shard])
    return shards


def numbered_shards(paths: list[str]) -> Shards:
    """Files that differ only in the N of `-N-of-M`, with the first few of the M that are absent."""
    folder, name = os.path.split(paths[0])
    shard = next(NUMBERED_SHARD.finditer(name))
    present = {int(NUMBERED_SHARD.findall(os.path.basename(path))[0][0]) for path in paths}
    first = 0 if 0 in present else 1
    absent = (n for n in range(first, first + int(shard[2])) if n not in present)
    names = [renumbered(shard, number) for number in islice(absent, MAX_FAULTS_LISTED + 1)]
    return {path: [] for path in (*paths, *(os.path.join(folder, name) for name in names))}


def renumbered(shard: re.Match[str], number: int) -> str:
    """The name in which `shard` was found, with `number` in the place of its first group."""
    name = shard.string
    return f"{name[: shard.start(1)]}{number:0{len(shard[1])}}{name[shard.end(1) :]}"


def read_shards(shards: Shards) -> Checkpoint:
    """What the shards hold. Of two tensors with one name, the index decides which counts."""
    homes = {name: path for path, names in shards.items() for name in names}
    parts: list[Checkpoint] = []
    faults, count = [], 0
    for path, part in _each_shard(shards):
        if isinstance(part, FileError):
            faults.append(str(part))
            continue
        kept = [saved for saved in part.tensors if homes.get(str(saved.name), path) == path]
        notes = [*part.notes]
        if copies := len(part.tensors) - len(kept):
            notes.append(f"the index takes {copies:,} of the tensors in {path} from other shards")
        if homes and (unlisted := len(kept) - len(shards[path])):
            notes.append(f"the index leaves out {unlisted:,} of the tensors in {path}")
        parts.append(part._replace(tensors=kept, notes=notes))
        check_tensor_count(count := count + len(kept), os.path.dirname(path) or ".")
    raise_faults(faults)
    whole = joined(parts)
    return whole._replace(companions=[*shards, *whole.companions])


def _each_shard(shards: Shards) -> Iterator[tuple[str, Checkpoint | FileError]]:
    covered: set[str] = set()  # the first part of a GGUF reads them all

    def read(path: str) -> tuple[str, Checkpoint | FileError]:
        try:
            return path, _read_shard(path, shards[path])
        except FileError as error:
            return path, error

    store = store_of(next(iter(shards), ""))
    for path, part in store.each(read, (path for path in shards if path not in covered)):
        if path not in covered:
            yield path, part
            if isinstance(part, Checkpoint):
                covered.update(part.companions)


def raise_faults(faults: list[str]) -> None:
    """Each is named once, though the first part of a GGUF tells of the others' too."""
    if lines := list(dict.fromkeys(line for fault in faults for line in fault.split("\n"))):
        more = ["and more shards are at fault"] * (len(lines) > MAX_FAULTS_LISTED)
        raise FileError("\n".join(lines[:MAX_FAULTS_LISTED] + more))


def open_shard(path: str) -> ByteSource:
    if (kind := kind_of(path)) is not Kind.FILE:
        what = "missing" if kind is Kind.MISSING else "a broken link, or no regular file"
        raise FileError(f"the shard {path} is {what}; download it")
    return open_file(path)


def _read_shard(path: str, promised: list[str]) -> Checkpoint:
    part = read_file(open_shard(path))
    names = {saved.name for saved in part.tensors}
    if absent := [f"'{name}'" for name in promised if name not in names]:
        raise FileError(
            f"{path} lacks {some(absent, 1)}, which its index lists; download both again"
        )
    return part


def natural_order(name: str) -> list[str | tuple[int, str]]:
    """A sort key under which layer2 comes before layer10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else p for i, p in enumerate(parts)]
