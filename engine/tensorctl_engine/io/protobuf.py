"""The wire format of Protocol Buffers. The library would load every tensor that a message holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.io.sources import ByteRange, ByteSource, StreamedSource
from tensorctl_engine.io.validation import cut_off, damaged

MAX_FIELDS = 10_000_000  # a node of a graph takes about 10
_MAX_TEXT_BYTES = 1 << 16
_WINDOW_BYTES = 1 << 13
_MAX_VARINT_BYTES = 10
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

# What a field holds: the place of a value that states its length, or else the bytes of numbers,
# end to end as a packed field has them.
_Piece = range | bytearray


def read_message(source: ByteSource, start: int, size: int) -> Message:
    return Message(_Wire(source), [range(start, start + size)])


class Message:
    """Fields by number. As in the library, the last of a field that should not repeat counts."""

    def __init__(self, wire: _Wire, spans: Sequence[range]) -> None:
        self.spans = spans
        self._wire = wire
        self._fields = wire.fields(spans)

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def message(self, number: int) -> Message:
        return Message(self._wire, self.spans_of(number))

    def messages(self, number: int) -> Iterator[Message]:
        return (Message(self._wire, [span]) for span in self.spans_of(number))

    def data(self, number: int) -> ByteSource:
        """A bytes field, left where it lies."""
        span = (self.spans_of(number) or [range(0)])[-1]
        return ByteRange(self._wire.source, span.start, len(span))

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1]

    def texts(self, number: int) -> list[str]:
        spans = self.spans_of(number)
        return [self._short(span).decode(errors="backslashreplace") for span in spans]

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def integers(self, number: int) -> list[int]:
        """A short list of signed numbers."""
        values = []
        for piece in self._fields.get(number, ()):
            data, at = self._short(piece), 0
            while at < len(data):
                try:
                    value, at = _varint(data, at)
                except IndexError:
                    raise _bad_number(self._wire.source.name) from None
                values.append((value + (1 << 63)) % (1 << 64) - (1 << 63))
        return values

    def packed(self, number: int) -> ByteSource:
        """The bytes of a list of numbers of any length, whether or not it was written packed."""
        source, pieces = self._wire.source, self._fields.get(number, [])
        if len(pieces) == 1 and isinstance(pieces[0], range):
            return self.data(number)

        def joined() -> Iterator[bytes]:
            for piece in pieces:
                if isinstance(piece, range):
                    yield from ByteRange(source, piece.start, len(piece)).chunks()
                else:
                    yield bytes(piece)

        return StreamedSource(source.name, sum(map(len, pieces)), joined, sequential=True)

    def spans_of(self, number: int) -> list[range]:
        pieces = self._fields.get(number, ())
        spans = [piece for piece in pieces if isinstance(piece, range)]
        if len(spans) < len(pieces):
            raise damaged(self._wire.source.name, "it has a number where text or a record belongs")
        return spans

    def _short(self, piece: _Piece) -> bytes:
        if len(piece) > _MAX_TEXT_BYTES:
            file = self._wire.source.name
            raise LimitError(f"{file} has a name or a shape past the limit of 64 KiB")
        return self._wire.read(piece) if isinstance(piece, range) else bytes(piece)


def decode_varints(source: ByteSource) -> Iterator[Array]:
    """The numbers of a packed field as uint64, some at a time."""
    left = np.empty(0, np.uint8)
    for chunk in source.chunks():
        data = np.concatenate([left, np.frombuffer(chunk, np.uint8)])
        stops = np.flatnonzero(data < 0x80) + 1
        lengths = np.diff(stops, prepend=0)
        if not stops.size or lengths.max() > _MAX_VARINT_BYTES:
            raise _bad_number(source.name)
        values = np.zeros(stops.size, np.uint64)
        for place in range(lengths.max()):
            digits = data.take(stops - lengths + place, mode="clip") & 0x7F
            values |= (digits * (lengths > place)).astype(np.uint64) << np.uint64(7 * place)
        left = data[stops[-1] :]
        yield values
    if left.size:
        raise _bad_number(source.name)


class _Wire:
    """A source that is read through a small window, since its fields are many and short."""

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self._start = 0
        self._window = b""
        self._fields_left = MAX_FIELDS

    def read(self, span: range) -> bytes:
        at = span.start - self._start
        if at < 0 or at + len(span) > len(self._window):
            self._start, at = span.start, 0
            self._window = self.source.read(span.start, max(len(span), _WINDOW_BYTES))
        return self._window[at : at + len(span)]

    def fields(self, spans: Sequence[range]) -> dict[int, list[_Piece]]:
        fields: dict[int, list[_Piece]] = {}
        for span in spans:
            at = span.start
            while at < span.stop:
                number, piece, at = self._field(at, span)
                pieces = fields.setdefault(number, [])
                if isinstance(piece, range):
                    pieces.append(piece)
                elif pieces and isinstance(numbers := pieces[-1], bytearray):
                    numbers += piece
                else:
                    pieces.append(bytearray(piece))
        return fields

    def _field(self, at: int, span: range) -> tuple[int, range | bytes, int]:
        """Its number, its value, and where the next one starts."""
        self._fields_left -= 1
        if self._fields_left < 0:
            raise LimitError(f"{self.source.name} is past the limit of {MAX_FIELDS:,} fields")
        head = self.read(range(at, min(at + 2 * _MAX_VARINT_BYTES, span.stop)))
        try:
            key, used = _varint(head, 0)
            number, kind = divmod(key, 8)
            if not number or (kind not in (_VARINT, _SIZED) and kind not in _FIXED_BYTES):
                raise self._nonsense(at)
            if kind == _SIZED:
                size, used = _varint(head, used)
            else:
                size = _FIXED_BYTES.get(kind) or _varint(head, used)[1] - used
        except IndexError:
            raise self._overrun(at, span, None) from None
        stop = at + used + size
        if stop > span.stop:
            raise self._overrun(at, span, stop - span.stop)
        return number, range(at + used, stop) if kind == _SIZED else head[used : used + size], stop

    def _overrun(self, at: int, span: range, missing: int | None) -> FileError:
        if len(span) == self.source.size and (missing or span.stop - at < _MAX_VARINT_BYTES):
            return cut_off(self.source.name, missing, f"inside the field at byte {at:,}")
        return self._nonsense(at)

    def _nonsense(self, at: int) -> FileError:
        return damaged(self.source.name, f"its fields make no sense at byte {at:,}")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends. Raises IndexError if it does not end."""
    if data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for place in range(_MAX_VARINT_BYTES):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise IndexError


def _bad_number(file: str) -> FileError:
    return damaged(file, "one of its numbers does not end")
