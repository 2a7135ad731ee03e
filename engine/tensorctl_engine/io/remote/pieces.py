"""The pieces of remote files that are in memory or on their way, within one budget for all files.

A piece is *wanted* once a sweep has announced it, *unread* from when it has room in memory, and
*read* once its bytes were given out. Read pieces stay while there is room, for those who look
twice. The first wanted pieces are requested before they have room, which hides the round trip.
"""

from __future__ import annotations

import os
import threading
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Future
from itertools import accumulate, islice

# Wanted pieces get room while less than the first is unread, and those just ahead of a reader
# up to the second. Read ones stay while all are within the third, and unread ones within the last.
_WANTED_BYTES = 12 << 20
_NEAR_BYTES = 18 << 20
_KEPT_BYTES = 20 << 20
_TOTAL_BYTES = 36 << 20
# A piece counts as read when this much else was read since it was last of use.
_STALE_BYTES = 192 << 20
# A reader that has to wait could have read about this much in the time.
_WAIT_BYTES = 1 << 20
_OVERHEAD_BYTES = 4 << 10
_WORTH_KEEPING_BYTES = 256 << 10
_REQUESTED_EARLY = 16

# Requests a range, and receives it once the future that it is given is done.
Fetch = Callable[[range, Future[None]], Future[list[bytes]]]


class Piece:
    """A range of a file. `fetch` requests it, and `forget` takes it from its file's index."""

    def __init__(
        self,
        span: range,
        fetch: Fetch,
        forget: Callable[[Piece], None],
    ) -> None:
        self.span = span
        self._fetch = fetch
        self.room: Future[None] = Future()
        self.forget = forget
        self.chunks: Future[list[bytes]] | None = None
        self.is_announced = False
        self.cost = len(span) + _OVERHEAD_BYTES
        # Padding is never asked for.
        self.unread_bytes = len(span) - min(len(span) // 16, 16 << 10)
        self._starts: list[int] = []

    def request(self) -> None:
        self.chunks = self.chunks or self._fetch(self.span, self.room)

    def copy(self, offset: int, target: memoryview) -> None:
        """Fill `target` from byte `offset` of the file on, once the piece has come."""
        assert self.chunks
        chunks = self.chunks.result()
        starts = self._starts or list(accumulate(map(len, chunks), initial=self.span.start))
        self._starts = starts
        number = bisect_right(starts, offset) - 1
        skip = offset - starts[number]
        while target:
            part = memoryview(chunks[number])[skip : skip + len(target)]
            target[: len(part)] = part
            target, number, skip = target[len(part) :], number + 1, 0


class Budget:
    """Call its methods with `lock` held. It also guards each file's index of its pieces."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # Each is oldest first. The unread have the time at which they were last of use.
        self._wanted: dict[Piece, None] = {}
        self._unread: dict[Piece, int] = {}
        self._read: dict[Piece, None] = {}
        self._unread_bytes = self._read_bytes = 0
        self._time = 0  # in bytes given out

    def announce(self, piece: Piece) -> None:
        """Request it when its turn comes."""
        piece.is_announced = True
        if not piece.room.done():
            self._wanted[piece] = None
            self._settle()
        elif piece in self._read and piece.cost <= _WORTH_KEEPING_BYTES:
            # What came with a header would be dropped just before its tensor's turn.
            del self._read[piece]
            self._read_bytes -= piece.cost
            self._hold(piece)

    def has_room_for(self, nbytes: int) -> bool:
        return self._unread_bytes + nbytes <= _NEAR_BYTES

    def make_room_for(self, nbytes: int) -> None:
        """A new guess is worth more than the oldest ones that were never borne out."""
        for piece in [piece for piece in self._unread if not piece.is_announced]:
            if self.has_room_for(nbytes):
                break
            self._retire(piece)

    def demand(self, piece: Piece) -> bool:
        """`admit` it for a reader who needs it now, and say whether it had yet to be requested."""
        is_missed = not piece.chunks
        self._time += _WAIT_BYTES if is_missed else 0
        self.admit(piece)
        return is_missed

    def admit(self, piece: Piece) -> None:
        """Give it room, and request it."""
        if piece.room.done():
            return
        piece.room.set_result(None)
        piece.request()
        self._wanted.pop(piece, None)
        self._hold(piece)
        while self._read and self._unread_bytes + self._read_bytes > _KEPT_BYTES:
            self.drop(next(iter(self._read)))

    def count_read(self, piece: Piece, nbytes: int) -> None:
        self._time += nbytes
        piece.unread_bytes -= nbytes
        if piece in self._read:
            self._read[piece] = self._read.pop(piece)
        elif piece in self._unread:
            if piece.unread_bytes > 0:
                del self._unread[piece]
                self._unread[piece] = self._time
            else:
                self._retire(piece)
        self._settle()

    def drop(self, piece: Piece) -> None:
        """A reader that is waiting for it still gets its bytes."""
        if piece in self._unread:
            self._retire(piece)
        if piece in self._read:
            del self._read[piece]
            self._read_bytes -= piece.cost
            piece.forget(piece)

    def _hold(self, piece: Piece) -> None:
        self._unread[piece] = self._time
        self._unread_bytes += piece.cost

    def _retire(self, piece: Piece) -> None:
        del self._unread[piece]
        self._unread_bytes -= piece.cost
        self._read[piece] = None
        self._read_bytes += piece.cost

    def _settle(self) -> None:
        while self._unread:
            piece, last_use = next(iter(self._unread.items()))
            if self._time - last_use < _STALE_BYTES and self._unread_bytes <= _TOTAL_BYTES:
                break
            self._retire(piece)
        while self._wanted and self._unread_bytes < _WANTED_BYTES:
            self.admit(next(iter(self._wanted)))
        for piece in islice(self._wanted, _REQUESTED_EARLY):
            piece.request()


BUDGET = Budget()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: Budget.__init__(BUDGET))
