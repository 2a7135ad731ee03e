"""Where files lie: on this machine, or in a store that a URL names. All listing goes through here.

A path is a string either way. A URL leads anywhere only once `connect` was given it, and then only
within its own store, so no name inside a file can lead to another host or back to this machine.
"""

from __future__ import annotations

import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from importlib import import_module
from typing import TypeVar

from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.io.sources import ByteSource, SourceFile

Result = TypeVar("Result")

# For each scheme, a module of `remote/` with `connect(url) -> (store, path)`.
SCHEMES = {"hf": "hub", "https": "web", "http": "web", "s3": "s3"}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")
_USER = re.compile(r"(?i)\b((?:https?|s3|hf)://)[^/\s]*@")
_QUERY = re.compile(r"(?i)\b(https?://[^\s?#]*)[?#](?:(?!::)\S)*?(?=::|[\"'),.:;]*(?:\s|$))")


class Kind(Enum):
    FILE = auto()
    FOLDER = auto()
    SPECIAL = auto()  # a pipe or a device
    BROKEN_LINK = auto()
    MISSING = auto()


class AccessError(FileError):
    """A store does not let us have a file, or does not tell whether there is one."""


class Store(ABC):
    @abstractmethod
    def kind(self, path: str) -> Kind:
        """What is at `path`, after any links."""

    @abstractmethod
    def entries(self, folder: str) -> dict[str, Kind]:
        """What `folder` holds, by name."""

    @abstractmethod
    def open(self, path: str) -> ByteSource:
        """The file as it is now. Reading it after a change is an error."""

    def real_path(self, path: str) -> str:
        """`path` with its links resolved."""
        return path

    def each(self, work: Callable[[str], Result], paths: Iterable[str]) -> Iterator[Result]:
        """`work` on each path, in order; side by side where most of its time is waiting."""
        return map(work, paths)


class _LocalStore(Store):
    def kind(self, path: str) -> Kind:
        try:
            mode = os.stat(path).st_mode
        except (OSError, ValueError):
            return Kind.BROKEN_LINK if os.path.lexists(path) else Kind.MISSING
        if stat.S_ISDIR(mode):
            return Kind.FOLDER
        return Kind.FILE if stat.S_ISREG(mode) else Kind.SPECIAL

    def entries(self, folder: str) -> dict[str, Kind]:
        try:
            names = os.listdir(folder or ".")
        except OSError as error:
            raise AccessError(f"{folder} cannot be listed: {error.strerror}") from error
        return {name: self.kind(os.path.join(folder, name)) for name in names}

    def open(self, path: str) -> ByteSource:
        return SourceFile(path)

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)


_LOCAL = _LocalStore()
# By the path under which all of a store's files lie. The latest comes last.
_connected: dict[str, Store] = {}


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def connect(location: str) -> str:
    """The path by which a path or URL that the user gave is known from now on.

    It has no password or signature in it. Each call sees the store anew.
    """
    if not (url := _URL.match(location)):
        return location
    if not (module := SCHEMES.get(url[1].lower())):
        raise UsageError(
            f"tensorctl does not read {url[0]} URLs; give a path, or hf://, https:// or s3://"
        )
    store, path = import_module(f"{__package__}.remote.{module}").connect(location)
    _connected.pop(store.root, None)
    _connected[store.root] = store
    return str(path)


def store_of(path: str) -> Store:
    """The store of a path that `connect` gave, or of one that lies beside or within it."""
    if not is_url(path):
        return _LOCAL
    for root, store in reversed(list(_connected.items())):
        if f"{path}/".startswith(f"{root}/"):
            return store
    raise FileError(f"{without_secrets(path)} lies outside what was named, and is not read")


def kind_of(path: str) -> Kind:
    return store_of(path).kind(path)


def open_file(path: str) -> ByteSource:
    return store_of(path).open(path)


def open_location(location: str) -> ByteSource:
    """The one file at a path or URL that the user gave."""
    return open_file(connect(location))


def read_location(location: str | os.PathLike[str]) -> tuple[str, bytes]:
    """A small file that the user gave: its name for messages, and all of it. It may be a pipe."""
    if is_url(location := os.fspath(location)):
        source = open_location(location)
        return source.name, source.read_whole()
    with open(location, "rb") as file:
        return location, file.read()


def without_secrets(text: str) -> str:
    """`text` with the user, the password and the query taken out of each URL in it."""
    return _QUERY.sub(r"\1", _USER.sub(r"\1", text)) if "://" in text else text
