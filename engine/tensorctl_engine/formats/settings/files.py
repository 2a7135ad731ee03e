"""Reading the text files of a model's folder."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import damaged

Files = Mapping[str, ByteSource]


def read_json(source: ByteSource) -> Any:
    """As the loaders read it: of two equal keys, the last counts."""
    try:
        return json.loads(source.read_whole())
    except (ValueError, RecursionError) as error:
        raise damaged(source.name, f"it is not valid JSON ({error})") from None


def read_object(files: Files, name: str) -> dict[str, Any] | None:
    """The JSON object in the file of that name, or None if there is no such file."""
    if (source := files.get(name)) is None:
        return None
    if not isinstance(fields := read_json(source), dict):
        raise damaged(source.name, "it is not a JSON object")
    return fields


def read_text(source: ByteSource) -> str:
    try:
        return source.read_whole().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise damaged(source.name, f"it is not UTF-8 at byte {error.start:,}") from None


def within(files: Files, folder: str) -> Files:
    """The files under `folder`, which is empty or ends in a slash, by their paths from there."""
    return {name.removeprefix(folder): files[name] for name in files if name.startswith(folder)}


def same_bytes(one: ByteSource, other: ByteSource) -> bool:
    return one.size == other.size and all(map(bytes.__eq__, one.chunks(), other.chunks()))
