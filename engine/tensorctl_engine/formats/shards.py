"""A model that is saved in shards, with or without an index that lists them."""

from __future__ import annotations

import os
import re

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.registry import read_file
from tensorctl_engine.io.sources import SourceFile
from tensorctl_engine.io.validation import MAX_JSON_BYTES, UnknownFormatError, damaged

# For each shard's path, the names that it must hold.
Shards = dict[str, list[str]]

NUMBERED_SHARD = re.compile(r"-([0-9]+)-of-([0-9]+)(?=\.|$)")


def is_json(source: SourceFile) -> bool:
    head = source.head(128)
    if b"\0\0\0\0" in head:  # the length before a safetensors header
        return False
    # With the zero bytes gone, UTF-16 looks like UTF-8.
    return bool(re.match(rb'[\xef\xbb\xbf\xfe\xff]*\s*\{\s*"[ -~]+"\s*:', head.replace(b"\0", b"")))


def indexed_shards(index: SourceFile) -> Shards:
    from pathlib import PurePath

    from tensorctl_engine.io.validation import parse_json

    if index.size > MAX_JSON_BYTES:
        raise LimitError(f"{index.name} is past the limit of 100 MB for an index of shards")
    fields = parse_json(index.read(0, index.size), index.name, "its text")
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
        if not isinstance(shard, str):
            raise damaged(index.name, f"it gives no file for '{name}'")
        names.setdefault(shard, []).append(name)
    shards: Shards = {}
    for shard in sorted(names, key=natural_order):
        if (relative := PurePath(shard)).anchor or ".." in relative.parts:
            raise damaged(index.name, f"its shard '{shard}' lies outside its folder")
        path = os.path.join(os.path.dirname(index.name), relative)
        shards.setdefault(path, []).extend(names[shard])
    return shards


def check_numbering(paths: list[str]) -> None:
    """Refuse files that differ only in the N of `-N-of-M`, unless all M of them are there."""
    folder, name = os.path.split(paths[0])
    if not (shard := NUMBERED_SHARD.search(name)):
        return
    present = {int(NUMBERED_SHARD.findall(os.path.basename(path))[0][0]) for path in paths}
    first = 0 if 0 in present else 1
    for number in range(first, first + int(shard[2])):
        if number not in present:
            absent = f"{name[: shard.start(1)]}{number:0{len(shard[1])}}{name[shard.end(1) :]}"
            raise _missing(os.path.join(folder, absent))


def read_shards(shards: Shards) -> list[SavedTensor]:
    """Everything in the shards, also what their index leaves out."""
    for path in shards:
        if not os.path.isfile(path):
            raise _missing(path)
    tensors = []
    for path, promised in shards.items():
        held = read_file(SourceFile(path)).tensors
        names = {saved.name for saved in held}
        if absent := [name for name in promised if name not in names]:
            raise FileError(
                f"{path} lacks '{absent[0]}', which its index lists; download both again"
            )
        tensors += held
    return tensors


def natural_order(name: str) -> list[str | tuple[int, str]]:
    """A sort key under which layer2 comes before layer10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else p for i, p in enumerate(parts)]


def _missing(path: str) -> FileError:
    return FileError(f"the shard {path} is missing; download it, or name one shard's file")
