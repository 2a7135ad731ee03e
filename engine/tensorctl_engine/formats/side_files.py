"""The files that lie beside the tensors, such as config.json. None is opened until it is wanted."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from tensorctl_engine.io.sources import ByteSource, SourceFile


class SideFiles(Mapping[str, ByteSource]):
    """`paths` gives each file's path by its name within the folder."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._paths = paths

    def __getitem__(self, name: str) -> ByteSource:
        return SourceFile(self._paths[name])

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


class _PathsIn(Mapping[str, str]):
    """Names are looked up one by one, so that the folder need not be listed."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __getitem__(self, name: str) -> str:
        if not os.path.isfile(path := os.path.join(self._folder, name)):
            raise KeyError(name)
        return path

    def __iter__(self) -> Iterator[str]:
        return (name for name in sorted(os.listdir(self._folder or ".")) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def files_beside(file: str) -> SideFiles:
    """Those in the folder of `file`. A pipe, or a program's own tensor, lies in no folder."""
    is_in_folder = file != "-" and os.path.isfile(file)
    return SideFiles(_PathsIn(os.path.dirname(file)) if is_in_folder else {})
