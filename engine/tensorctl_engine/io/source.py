"""A file that is read by offset from any thread, and that must not change meanwhile.

Files are read, not mapped: mapped pages count against the process's memory, and a mapped file
that shrinks kills the process instead of raising an error.
"""

from __future__ import annotations

import os
import stat
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import IO

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.io.byte_source import ByteSource

# A folder can hold more files than a process may keep open.
_MAX_OPEN_FILES = 64
_recently_opened: deque[weakref.ref[SourceFile]] = deque()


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

    def state(self) -> tuple[int, int, int]:
        status = os.fstat(self.number)
        return status.st_size, status.st_mtime_ns, status.st_ino


class SourceFile(ByteSource):
    def __init__(self, name: str, stream: IO[bytes] | None = None) -> None:
        """Open a path, or `-` for standard input, or adopt a flushed temporary file as `name`."""
        self.name = name
        # Not abspath, which would cancel "link/.." without following the link.
        self._path = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
        self._descriptor: _Descriptor | None = _Descriptor(stream) if stream else None
        self._state = self._open().state()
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
        if descriptor.state() != self._state:
            raise FileError(f"{self.name} changed while it was being read; try again")
