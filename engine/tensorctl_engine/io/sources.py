"""Bytes that are read by offset from any thread: a file, or a stream such as a compressed member.

Files are read, not mapped: mapped pages count against the process's memory, and a mapped file
that shrinks kills the process instead of raising an error.
"""

from __future__ import annotations

import copy
import io
import os
import stat
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.io.validation import MAX_JSON_BYTES, cut_off, damaged, spare_bytes
from tensorctl_engine.runtime.checksums import defer

CHUNK_BYTES = 1 << 18


class ByteSource(ABC):
    name: str  # for messages
    size: int  # in bytes
    sequential = False  # see `Storage.sequential`
    run_weight = 256  # see `Storage.run_weight`

    @abstractmethod
    def read_runs(self, offsets: Sequence[int], length: int, target: memoryview) -> None:
        """Fill `target` with `length` bytes from each offset in turn."""

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes; fewer only where the source ends."""
        target = bytearray(max(0, min(count, self.size - offset)))
        self.read_runs([offset], len(target), memoryview(target))
        return bytes(target)

    def head(self, count: int) -> bytes:
        """The first bytes, without the pass over all of them that a checksum would take."""
        return self.read(0, count)

    def chunks(self, first: int = CHUNK_BYTES) -> Iterator[bytes]:
        """All of it in pieces, of which the first may be small for a caller who wants no more."""
        start, step = 0, first
        while start < self.size:
            yield self.read(start, step)
            start, step = start + step, CHUNK_BYTES

    def read_whole(self, purpose: str = "") -> bytes:
        """A file of text, such as JSON. `purpose` ends the message about its limit."""
        if self.size > MAX_JSON_BYTES:
            raise LimitError(f"{self.name} is past the limit of 100 MB {purpose}".rstrip())
        return self.read(0, self.size)

    def check_reaches(self, stop: int, what: str) -> None:
        """Raise unless there is room for `what`, which ends at byte `stop`."""
        if stop > self.size:
            raise cut_off(self.name, stop - self.size, f"or more, from {what} on")

    def check_nothing_after(self, stop: int) -> None:
        if stop < self.size:
            raise spare_bytes(self.name, self.size - stop)

    def prefetch(self, start: int, stop: int) -> None:  # noqa: B027
        """See `Storage.prefetch`."""

    def mark_tensor(self, start: int, stop: int) -> None:  # noqa: B027
        """Say that these bytes are one tensor's, and so are likely to be read together."""

    def for_another_process(self) -> ByteSource | None:
        """One that can be pickled, and gives the same bytes there or else raises."""
        return None

    def verify(self) -> None:  # noqa: B027
        """Raise unless its bytes match their checksum, where it has one."""

    def release(self) -> None:  # noqa: B027
        """See `Storage.release`."""


class ByteRange(ByteSource):
    """A part of another source, which the caller knows to lie inside it."""

    def __init__(self, source: ByteSource, start: int, size: int, name: str = "") -> None:
        self.name = name or source.name
        self.size = size
        self.source = source
        self.start = start
        self.run_weight = source.run_weight

    def read_runs(self, offsets: Sequence[int], length: int, target: memoryview) -> None:
        self.source.read_runs([self.start + offset for offset in offsets], length, target)

    def prefetch(self, start: int, stop: int) -> None:
        self.source.prefetch(self.start + start, self.start + stop)

    def mark_tensor(self, start: int, stop: int) -> None:
        self.source.mark_tensor(self.start + start, self.start + stop)


class _Descriptor:
    """Closed when its last user lets go, so that no thread loses it in the middle of a read."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.number = os.dup(stream.fileno())
        self._seek_lock = threading.Lock()
        weakref.finalize(self, os.close, self.number)

    def read_into(self, target: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.number, [target], offset)
        with self._seek_lock, open(self.number, "rb", buffering=0, closefd=False) as stream:
            stream.seek(offset)
            return stream.readinto(target)

    def is_cached(self, offset: int) -> bool:
        """False also where the file system, or this build of Python, cannot tell."""
        with suppress(OSError, AttributeError):
            return bool(os.preadv(self.number, [bytearray(1)], offset, os.RWF_NOWAIT))
        return False


def _state_of(file: int | str) -> tuple[int, int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ino


# A folder can hold more files than a process may keep open.
_MAX_OPEN_FILES = 64
_recently_opened: deque[weakref.ref[SourceFile]] = deque()


class SourceFile(ByteSource):
    def __init__(self, name: str, stream: IO[bytes] | None = None) -> None:
        """Open a path, or `-` for standard input, or adopt a flushed temporary file as `name`."""
        self.name = name
        # Not abspath, which would cancel "link/.." without following the link.
        self._path = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
        self._descriptor: _Descriptor | None = _Descriptor(stream) if stream else None
        self._state = _state_of(self._open().number)
        self.size = self._state[0]

    def _open(self) -> _Descriptor:
        if descriptor := self._descriptor:
            return descriptor
        is_stdin = self.name == "-"
        try:
            with open(0 if is_stdin else self._path, "rb", closefd=not is_stdin) as stream:
                rereadable = stat.S_ISREG(os.fstat(stream.fileno()).st_mode) and not stream.tell()
                descriptor = _Descriptor(stream) if rereadable else self._spool(stream)
        except OSError as error:
            raise FileError(f"cannot read {self.name}: {error.strerror}") from error
        self._descriptor = descriptor
        if rereadable and not is_stdin:
            _recently_opened.append(weakref.ref(self))
            if len(_recently_opened) > _MAX_OPEN_FILES and (old := _recently_opened.popleft()()):
                old._descriptor = None
        return descriptor

    def _spool(self, stream: IO[bytes]) -> _Descriptor:
        import shutil
        import tempfile

        if stat.S_ISCHR(os.fstat(stream.fileno()).st_mode):
            what = "standard input" if self.name == "-" else self.name
            raise FileError(f"{what} is a terminal or a device; name a file, or pipe one in")
        with tempfile.TemporaryFile() as spool:
            shutil.copyfileobj(stream, spool, 1 << 20)
            spool.flush()
            return _Descriptor(spool)

    def read_runs(self, offsets: Sequence[int], length: int, target: memoryview) -> None:
        descriptor = self._open()
        filled = 0
        try:
            for offset in offsets:
                shift, end = offset - filled, filled + length
                while filled < end:
                    count = descriptor.read_into(target[filled:end], filled + shift)
                    if not count:
                        raise FileError(f"{self.name} shrank while it was being read; try again")
                    filled += count
        except OSError as error:
            raise FileError(f"cannot read {self.name}: {error.strerror}") from error
        if _state_of(descriptor.number) != self._state:
            raise FileError(f"{self.name} changed while it was being read; try again")

    def for_another_process(self) -> ByteSource | None:
        """Only if a path leads to this very file: /dev/stdin means another there."""
        twin = copy.copy(self)
        twin._path, twin._descriptor = os.path.realpath(self._path), None
        with suppress(OSError):
            if _state_of(twin._path) == self._state:
                return twin
        return None

    def prefetch(self, start: int, stop: int) -> None:
        """Sending to the null device fills the cache as a plain read does, but copies nothing.

        POSIX_FADV_WILLNEED takes several times the processor time, as it reads into small pages.
        """
        if sys.platform == "linux":
            descriptor = self._open()
            if not (descriptor.is_cached(stop - 1) and descriptor.is_cached((start + stop) // 2)):
                with suppress(OSError), open(os.devnull, "wb", buffering=0) as null:
                    os.sendfile(null.fileno(), descriptor.number, start, stop - start)


# A first read that starts this early has only stepped over a header.
_HEADER_BYTES = 4096


class StreamedSource(ByteSource):
    """One pass in order streams. Any other read first spills everything to a temporary file.

    `produce` starts the stream anew, and may raise at its end if a checksum fails. With
    `sequential` off no read streams, for callers who seldom read in order.
    """

    def __init__(
        self, name: str, size: int, produce: Callable[[], Iterator[bytes]], *, sequential: bool
    ) -> None:
        self.name = name
        self.size = size
        self.sequential = sequential and size > CHUNK_BYTES
        self._produce = produce
        self._lock = threading.Lock()
        self._pass: _Pass | None = None
        self._spill: SourceFile | None = None
        self._verified = False

    def head(self, count: int) -> bytes:
        target = bytearray(min(count, self.size))
        _Pass(self._checked(), self.size).read_into(memoryview(target))
        return bytes(target)

    def read_runs(self, offsets: Sequence[int], length: int, target: memoryview) -> None:
        if self.size <= CHUNK_BYTES:
            whole = b"".join(self._checked())
            for run, offset in enumerate(offsets):
                target[run * length : (run + 1) * length] = whole[offset : offset + length]
            return
        with self._lock:
            # Held aside while it is read, so that a pass that failed is never resumed.
            current, self._pass = self._pass, None
            if self.sequential and not self._spill and len(offsets) == 1:
                if not current and offsets[0] <= _HEADER_BYTES:
                    current = _Pass(self._checked(), self.size)
                    current.read_into(memoryview(bytearray(offsets[0])))
                if current and current.position == offsets[0]:
                    if offsets[0] + length < self.size and not defer(self.verify):
                        self.verify()
                    current.read_into(target[:length])
                    self._pass = current
                    return
            spill = self._spill = self._spill or self._spilled()
        spill.read_runs(offsets, length, target)

    def verify(self) -> None:
        if not self._verified:
            deque(self._checked(), maxlen=0)

    def release(self) -> None:
        with self._lock:
            self._pass = self._spill = None

    def _checked(self) -> Iterator[bytes]:
        left = self.size
        for chunk in self._produce():
            if (left := left - len(chunk)) < 0:
                break
            yield chunk
        if left:
            raise damaged(self.name, f"its data is not the {self.size:,} bytes that it states")
        self._verified = True

    def _spilled(self) -> SourceFile:
        import tempfile

        try:
            with tempfile.TemporaryFile() as spill:
                spill.writelines(self._checked())
                spill.flush()
                return SourceFile(self.name, spill)
        except OSError as error:
            raise FileError(
                f"cannot unpack {self.name} to a temporary file: {error.strerror}; "
                f"point TMPDIR at a folder with {self.size:,} bytes free"
            ) from error


class _Pass:
    def __init__(self, chunks: Iterator[bytes], size: int) -> None:
        self.position = 0
        self._chunks = chunks
        self._size = size
        self._unread = memoryview(b"")

    def read_into(self, target: memoryview) -> None:
        self.position += len(target)
        while target:
            unread = self._unread or memoryview(next(self._chunks))
            count = min(len(target), len(unread))
            target[:count] = unread[:count]
            target, self._unread = target[count:], unread[count:]
        if self.position == self._size:
            # The checks of length and checksum come after the last byte.
            for _ in self._chunks:
                pass
            self._unread = memoryview(b"")


def open_stream(source: ByteSource) -> io.BufferedReader:
    return io.BufferedReader(_Cursor(source))


class _Cursor(io.RawIOBase):
    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._source.size - self._position))
        self._source.read_runs([self._position], count, memoryview(buffer)[:count])
        self._position += count
        return count
