"""The files that lie beside the tensors, such as config.json. None is opened until it is wanted."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping

from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.stores import AccessError, Kind, kind_of, store_of


class SideFiles(Mapping[str, ByteSource]):
    """Those of `folder` that `paths` gives, by their names within the model."""

    def __init__(self, folder: str, paths: Mapping[str, str]) -> None:
        self._store = store_of(folder)
        self._paths = paths

    def __getitem__(self, name: str) -> ByteSource:
        return self._store.open(self._paths[name])

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


class _PathsIn(Mapping[str, str]):
    """Names are looked up one by one, since not every folder can be listed."""

    def __init__(self, folder: str) -> None:
        self._store = store_of(folder)
        self._folder = folder

    def __getitem__(self, name: str) -> str:
        path = os.path.join(self._folder, name)
        try:
            kind = self._store.kind(path)
        except AccessError:  # a signed URL is good for its one file only
            raise KeyError(name) from None
        if kind is not Kind.FILE:
            raise KeyError(name)
        return path

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def _names(self) -> Collection[str]:
        try:
            entries = self._store.entries(self._folder)
        except AccessError:
            return []
        return sorted(name for name, kind in entries.items() if kind is Kind.FILE)


def files_beside(file: str) -> Mapping[str, ByteSource]:
    """Those in the folder of `file`. A pipe, or a program's own tensor, lies in no folder."""
    if file == "-" or kind_of(file) is not Kind.FILE:
        return {}
    folder = os.path.dirname(file)
    return SideFiles(folder, _PathsIn(folder))
