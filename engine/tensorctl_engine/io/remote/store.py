"""What all remote stores share: requests on fsspec's event loop, and files pinned as they open."""

from __future__ import annotations

import asyncio
import atexit
import os
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent import futures
from functools import partial
from typing import Any, TypeVar

from fsspec.asyn import AsyncFileSystem

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.io.remote.file import HEAD_BYTES, RemoteFile
from tensorctl_engine.io.remote.replies import Reply, Version
from tensorctl_engine.io.remote.retries import AbsentError, Pace, changed, with_retries
from tensorctl_engine.io.stores import Kind, Store

Result = TypeVar("Result")

MAX_REQUESTS = 32  # well over those that may be waiting for room; over TLS each holds a megabyte
_FILES_AT_ONCE = 16
_under_way: weakref.WeakSet[futures.Future[Any]] = weakref.WeakSet()


class RemoteStore(Store):
    """One look at a store: what it has listed or opened stays as it was first seen.

    A subclass lists a folder and requests a range, once each. Retries are made here.
    """

    access_advice: str

    def __init__(self, root: str, filesystem: AsyncFileSystem, stall: float) -> None:
        """All its paths start with `root`. `stall` is how many seconds a request may hang."""
        self.root = root
        self.filesystem = filesystem
        self._stall = stall
        self._turns = asyncio.Semaphore(MAX_REQUESTS)
        self._folders: dict[str, dict[str, Kind]] = {}
        self._files: dict[str, RemoteFile] = {}
        self._absent: set[str] = set()
        # A listing may add to these, so that a change between listing and opening shows too.
        self.versions: dict[str, Version] = {}

    @abstractmethod
    async def request_entries(self, folder: str, pace: Pace) -> dict[str, Kind]: ...

    @abstractmethod
    async def request_range(self, path: str, wanted: range, pace: Pace) -> Reply: ...

    def kind(self, path: str) -> Kind:
        folder, name = os.path.split(path)
        if path in self._folders:
            return Kind.FOLDER
        if folder in self._folders:
            return self._folders[folder].get(name, Kind.MISSING)
        if path not in self._absent:
            try:
                self.open(path)
                return Kind.FILE
            except AbsentError:
                self._absent.add(path)
        return Kind.MISSING

    def entries(self, folder: str) -> dict[str, Kind]:
        if folder not in self._folders:
            entries = self.ask(partial(self.request_entries, folder), folder)
            if odd := [name for name in entries if name in ("", ".", "..") or "/" in name]:
                raise FileError(f"{folder} lists '{odd[0]}', which is no name of a file; rename it")
            self._folders[folder] = entries
        return self._folders[folder]

    def open(self, path: str) -> RemoteFile:
        if path not in self._files:
            # One request gives the size, the version and most headers.
            head, version = self.start(self._fetch(path, range(HEAD_BYTES))).result()
            fetch = partial(self._start_fetching, path)
            self._files.setdefault(path, RemoteFile(path, version.size, head, fetch))
        return self._files[path]

    def each(self, work: Callable[[str], Result], paths: Iterable[str]) -> Iterator[Result]:
        pool = futures.ThreadPoolExecutor(_FILES_AT_ONCE)
        pending: deque[futures.Future[Result]] = deque()
        try:
            for path in paths:
                pending.append(pool.submit(work, path))
                if len(pending) == 2 * _FILES_AT_ONCE:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def ask(self, request: Callable[[Pace], Awaitable[Result]], name: str) -> Result:
        """Make `request` about the file or folder `name`, and wait for its result."""
        return self.start(self._retried(request, name)).result()

    def start(self, work: Coroutine[Any, Any, Result]) -> futures.Future[Result]:
        future = asyncio.run_coroutine_threadsafe(work, self.filesystem.loop)
        _under_way.add(future)
        return future

    def _start_fetching(
        self, path: str, wanted: range, room: futures.Future[None]
    ) -> futures.Future[list[bytes]]:
        async def fetch() -> list[bytes]:
            try:
                chunks, _ = await self._fetch(path, wanted, room)
            except AbsentError:
                raise changed(path) from None
            return chunks

        return self.start(fetch())

    async def _fetch(
        self, path: str, wanted: range, room: futures.Future[None] | None = None
    ) -> Reply:
        """All of `wanted` that the file has. A server may give less than it is asked for."""
        chunks: list[bytes] = []
        while True:
            reply = await self._retried(partial(self.request_range, path, wanted), path, room)
            pinned = self.versions.setdefault(path, reply.version)
            count = sum(map(len, reply.chunks))
            if pinned != reply.version and (pinned.size or reply.version.size):
                raise changed(path)
            chunks += reply.chunks
            if not (wanted := range(wanted.start + count, min(wanted.stop, pinned.size))):
                return Reply(chunks, pinned)
            if not count:
                raise FileError(f"cannot read {path}: the server sends none of the bytes asked for")

    async def _retried(
        self,
        request: Callable[[Pace], Awaitable[Result]],
        name: str,
        room: futures.Future[None] | None = None,
    ) -> Result:
        async with self._turns:
            return await with_retries(request, name, self._stall, self.access_advice, room)


@atexit.register
def _abandon_requests() -> None:
    """What was fetched ahead may still be on its way."""
    for future in list(_under_way):
        future.cancel()
