"""Reading the text files of a model's folder."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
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


class Within(Mapping[str, ByteSource]):
    """The files under `folder`, which is empty or ends in a slash, by their paths from there."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files = files
        self._folder = folder

    def __getitem__(self, name: str) -> ByteSource:
        return self._files[self._folder + name]

    def __contains__(self, name: object) -> bool:
        return f"{self._folder}{name}" in self._files

    def __iter__(self) -> Iterator[str]:
        inside = (path for path in self._files if path.startswith(self._folder))
        return (path.removeprefix(self._folder) for path in inside)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def same_bytes(one: ByteSource, other: ByteSource) -> bool:
    return one.size == other.size and all(map(bytes.__eq__, one.chunks(), other.chunks()))
