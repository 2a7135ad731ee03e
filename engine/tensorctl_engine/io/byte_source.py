"""Bytes that can be read by offset: a file, a member of an archive, or an array in a pickle."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

CHUNK_BYTES = 1 << 18


class ByteSource(ABC):
    name: str  # for messages
    size: int  # in bytes
    sequential = False  # see `Storage.sequential`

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

    def chunks(self, start: int, count: int, first: int = CHUNK_BYTES) -> Iterator[bytes]:
        """A range in pieces, of which the first may be small for a caller who wants no more."""
        end, step = start + count, first
        while start < end:
            yield self.read(start, min(step, end - start))
            start, step = start + step, CHUNK_BYTES

    def release(self) -> None:  # noqa: B027
        """See `Storage.release`."""
