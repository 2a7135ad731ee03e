"""Bytes that can only be produced from the start, such as a compressed member's."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.io.byte_source import CHUNK_BYTES, ByteSource
from tensorctl_engine.io.damage import damaged
from tensorctl_engine.io.source import SourceFile

# A first read that starts this early has only stepped over a header.
_HEADER_BYTES = 4096


class StreamedSource(ByteSource):
    """One pass in order streams. Any other read first spills everything to a temporary file.

    `produce` starts the stream anew, and may raise at its end if a checksum fails. With
    `sequential` off no read streams, for callers who may stop short of that end.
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
                    current.read_into(target[:length])
                    self._pass = current
                    return
            spill = self._spill = self._spill or self._spilled()
        spill.read_runs(offsets, length, target)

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
