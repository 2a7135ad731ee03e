"""A source as an ordinary buffered file object, for `zipfile` and `pickle`."""

from __future__ import annotations

import io
from typing import Any

from tensorctl_engine.io.byte_source import ByteSource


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
