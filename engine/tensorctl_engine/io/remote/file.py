"""A remote file, read in few and large ranges, several at a time.

Readers ask for little at a time, and each request costs a round trip. So bytes are fetched ahead:
those that a sweep announces, the rest of a tensor that is being read in order, and, for a small
tensor, the other small ones.
"""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.io.remote.pieces import BUDGET, Fetch, Piece
from tensorctl_engine.io.sources import ByteSource

HEAD_BYTES = 128 << 10
PIECE_BYTES = 4 << 20
_HEADER_BLOCK_BYTES = 16 << 10
_AHEAD_BYTES = 8 << 20
_HEADER_AHEAD_BYTES = 2 << 20
# Fetching a gap this small is cheaper than another request.
_CHEAP_GAP_BYTES = 32 << 10
_SMALL_TENSOR_BYTES = 256 << 10
# Of one read in many places, this many are on their way at once.
_SPANS_AT_ONCE = 64

_piece_start = attrgetter("span.start")
_range_start = attrgetter("start")


class _Span(NamedTuple):
    """Runs that lie close together."""

    whole: range
    runs: list[tuple[int, memoryview]]  # the offset of each, and where it goes


class _Stream(NamedTuple):
    """Reads that each went on where the last had ended."""

    last: range
    length: int


class RemoteFile(ByteSource):
    """`head` is its first bytes, and `fetch` requests a range of the same version of it."""

    run_weight = 1 << 20

    def __init__(self, name: str, size: int, head: list[bytes], fetch: Fetch) -> None:
        self.name = name
        self.size = size
        self._fetch = fetch
        self._process = os.getpid()
        # Each is in the file's order. Pieces do not overlap.
        self._pieces: list[Piece] = []
        self._tensors: list[range] = []
        self._small_unread: list[range] = []
        self._streams: deque[_Stream] = deque(maxlen=16)
        self._has_read_small = False
        if size:
            arrived: Future[list[bytes]] = Future()
            arrived.set_result(head)
            with BUDGET.lock:
                piece = self._add(range(min(size, HEAD_BYTES)))
                piece.chunks, piece.unread_bytes = arrived, 0
                BUDGET.admit(piece)

    def mark_tensor(self, start: int, stop: int) -> None:
        tensor = range(start, stop)
        with BUDGET.lock:
            if tensor and not self._tensor_at(start):
                insort(self._tensors, tensor, key=_range_start)
                if len(tensor) <= _SMALL_TENSOR_BYTES:
                    insort(self._small_unread, tensor, key=_range_start)

    def prefetch(self, start: int, stop: int) -> None:
        with BUDGET.lock:
            for piece in self._covering(range(start, min(stop, self.size))):
                BUDGET.announce(piece)

    def read_runs(self, offsets: Sequence[int], length: int, target: memoryview) -> None:
        if os.getpid() != self._process:
            raise FileError(f"{self.name} was opened before this process was forked; open it again")
        if length and max(offsets, default=0) + length > self.size:
            raise FileError(f"{self.name} is shorter than it says; download or save it again")
        claimed: deque[tuple[_Span, list[Piece]]] = deque()
        waiting_bytes = 0
        for span in _spans(offsets, length, target.cast("B")) if length else ():
            with BUDGET.lock:
                claimed.append((span, self._claim(span.whole, is_alone=len(offsets) == 1)))
            waiting_bytes += len(span.whole)
            while waiting_bytes > _AHEAD_BYTES or len(claimed) > _SPANS_AT_ONCE:
                waiting_bytes -= len(claimed[0][0].whole)
                self._deliver(*claimed.popleft())
        while claimed:
            self._deliver(*claimed.popleft())

    def _claim(self, wanted: range, *, is_alone: bool) -> list[Piece]:
        """The pieces that hold `wanted`, all requested. `is_alone` if the read has no other run."""
        tensor = self._tensor_at(wanted.start)
        is_small = tensor is not None and len(tensor) <= _SMALL_TENSOR_BYTES
        pieces = self._covering(wanted, self._worth_fetching(wanted, tensor, is_alone))
        missed = [piece for piece in pieces if BUDGET.demand(piece)]
        if tensor and is_small:
            if not self._take_small(tensor) and missed:  # another pass over them may have begun
                self._small_unread = [x for x in self._tensors if len(x) <= _SMALL_TENSOR_BYTES]
                self._take_small(tensor)
                self._has_read_small = False
            if missed and self._has_read_small:
                self._request_small_after(tensor)
            self._has_read_small = True
        elif pieces[-1].is_announced:
            self._request_announced(wanted.stop)
        elif is_alone:
            self._request_ahead(wanted, tensor)
        return pieces

    def _worth_fetching(self, wanted: range, tensor: range | None, is_alone: bool) -> range:
        """All of a small tensor; and round a header, which is read a field at a time, a block."""
        if tensor and len(tensor) <= _SMALL_TENSOR_BYTES:
            return range(tensor.start, max(tensor.stop, wanted.stop))
        if not is_alone or (tensor and len(wanted) >= _HEADER_BLOCK_BYTES):
            return wanted
        # On both sides, as a zip archive is read from its end backwards.
        start, stop = wanted.start - _HEADER_BLOCK_BYTES, wanted.stop + _HEADER_BLOCK_BYTES
        return range(max(0, start), min(self.size, stop))

    def _deliver(self, span: _Span, pieces: list[Piece]) -> None:
        for piece in pieces:
            first, stop = piece.span.start, piece.span.stop
            try:
                for offset, target in span.runs:
                    if first < offset + len(target) and offset < stop:
                        piece.copy(
                            max(first, offset), target[max(0, first - offset) : stop - offset]
                        )
            except FileError:
                with BUDGET.lock:
                    BUDGET.drop(piece)
                raise
            with BUDGET.lock:
                BUDGET.count_read(piece, min(stop, span.whole.stop) - max(first, span.whole.start))

    def _request_announced(self, position: int) -> None:
        """Those just ahead of a reader go before the pieces whose turn it is."""
        end = position + _AHEAD_BYTES
        while position < end and (piece := self._piece_at(position)) and piece.is_announced:
            if BUDGET.has_room_for(piece.cost):
                BUDGET.admit(piece)
            position = piece.span.stop

    def _request_ahead(self, wanted: range, tensor: range | None) -> None:
        """The further the longer the reader has gone on in order, but not past its `tensor`."""
        length = 0
        for stream in self._streams:
            if stream.last.start <= wanted.start <= stream.last.stop < wanted.stop:
                self._streams.remove(stream)
                length = stream.length
                break
        self._streams.append(_Stream(wanted, length + len(wanted)))
        limit, most = (tensor.stop, _AHEAD_BYTES) if tensor else (self.size, _HEADER_AHEAD_BYTES)
        ahead = min(4 * length, most) if length >= HEAD_BYTES else 0
        position, step = wanted.stop, min(ahead, PIECE_BYTES)
        while position < min(wanted.stop + ahead, limit) and BUDGET.has_room_for(step):
            piece = self._piece_at(position) or self._add(range(position, limit)[:step])
            BUDGET.admit(piece)
            position = piece.span.stop

    def _take_small(self, tensor: range) -> bool:
        """Whether it was still unread."""
        at = bisect_left(self._small_unread, tensor.start, key=_range_start)
        if was_unread := self._small_unread[at : at + 1] == [tensor]:
            del self._small_unread[at]
        return was_unread

    def _request_small_after(self, tensor: range) -> None:
        """Whoever reads a second small tensor is likely to read them all."""
        unread = self._small_unread
        at = bisect_left(unread, tensor.start, key=_range_start)
        groups: list[range] = []
        total = 0
        for small in chain(islice(unread, at, None), islice(unread, at)):
            if total >= PIECE_BYTES or len(groups) > _SPANS_AT_ONCE:
                break
            if not self._piece_at(small.stop - 1):
                if groups and 0 <= small.start - groups[-1].stop <= _HEADER_BLOCK_BYTES:
                    total -= len(groups[-1])
                    small = range(groups.pop().start, small.stop)
                groups.append(small)
                total += len(small)
        BUDGET.make_room_for(total)
        for group in groups:
            if BUDGET.has_room_for(len(group)):
                for piece in self._covering(group):
                    BUDGET.admit(piece)

    def _covering(self, wanted: range, within: range | None = None) -> list[Piece]:
        """The pieces that hold `wanted`. Those that have to be added reach over `within`."""
        within = within or wanted
        pieces: list[Piece] = []
        position = wanted.start
        while position < wanted.stop:
            if not (piece := self._piece_at(position)):
                at = bisect_right(self._pieces, position, key=_piece_start)
                start = max(within.start, self._pieces[at - 1].span.stop if at else 0)
                # Of equal size, so that no small rest takes a request of its own.
                parts = -(-(within.stop - position) // PIECE_BYTES)
                piece = self._add(range(start, position - (position - within.stop) // parts))
            pieces.append(piece)
            position = piece.span.stop
        return pieces

    def _add(self, span: range) -> Piece:
        """A new piece, which ends where the next one starts if that is sooner."""
        at = bisect_right(self._pieces, span.start, key=_piece_start)
        if at < len(self._pieces):
            span = range(span.start, min(span.stop, self._pieces[at].span.start))
        self._pieces.insert(at, piece := Piece(span, self._fetch, self._forget))
        return piece

    def _forget(self, piece: Piece) -> None:
        del self._pieces[bisect_left(self._pieces, piece.span.start, key=_piece_start)]

    def _piece_at(self, offset: int) -> Piece | None:
        at = bisect_right(self._pieces, offset, key=_piece_start)
        return self._pieces[at - 1] if at and offset in self._pieces[at - 1].span else None

    def _tensor_at(self, offset: int) -> range | None:
        at = bisect_right(self._tensors, offset, key=_range_start)
        return self._tensors[at - 1] if at and offset in self._tensors[at - 1] else None


def _spans(offsets: Sequence[int], length: int, target: memoryview) -> Iterator[_Span]:
    """The runs of a read, cut and joined into spans of at most a piece."""
    runs: list[tuple[int, memoryview]] = []
    start = stop = 0
    for number, first in enumerate(offsets):
        run = target[number * length : (number + 1) * length]
        for skip in range(0, length, PIECE_BYTES):
            offset, part = first + skip, run[skip : skip + PIECE_BYTES]
            end = offset + len(part)
            if runs and not (
                start <= offset <= stop + _CHEAP_GAP_BYTES and end - start <= PIECE_BYTES
            ):
                yield _Span(range(start, stop), runs)
                runs = []
            start, stop = (start, max(stop, end)) if runs else (offset, end)
            runs.append((offset, part))
    if runs:
        yield _Span(range(start, stop), runs)
