"""SentencePiece's model file: a protobuf of pieces, and of how text is normalised."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import Any, NamedTuple

from tensorctl_engine.io.protobuf import read_message
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import damaged


class PieceType(IntEnum):
    """A GGUF's token types have the same numbers."""

    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 2, 3, 4, 5, 6


# The numbers of the fields, as sentencepiece_model.proto gives them.
_TRAINER, _NORMALIZER, _MODEL_TYPE = 2, 3, 3
_CHARACTER_MAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_WHITESPACES = 2, 3, 4
# The bytes that start a piece, and within it its text, its score and its type.
_PIECE, _TEXT, _SCORE, _TYPE = 0x0A, 0x0A, 0x15, 0x18
_KINDS = {1: "Unigram", 2: "BPE", 3: "WordLevel", 4: "characters"}


class Pieces(NamedTuple):
    kind: str
    texts: list[str]
    scores: list[float]
    types: list[int]
    options: dict[str, Any]


def read_pieces(source: ByteSource) -> Pieces:
    data = source.read_whole()
    pieces = Pieces("", [], [], [], {})
    at = 0
    try:
        # There may be 260,000 pieces, which a general reader takes several seconds over.
        while at < len(data) and data[at] == _PIECE:
            at = _add_piece(data, at + 1, pieces)
    except (IndexError, struct.error, ValueError):
        raise damaged(source.name, f"its piece {len(pieces.texts):,} makes no sense") from None
    rest = read_message(source, at, len(data) - at)
    if not pieces.texts or _NORMALIZER not in rest:
        raise damaged(source.name, "it is not a whole SentencePiece model")
    normalizer = rest.message(_NORMALIZER)
    characters = normalizer.data(_CHARACTER_MAP)

    def is_on(field: int) -> bool:
        return field not in normalizer or bool(normalizer.integer(field))

    options = {
        "add_prefix_space": is_on(_ADD_DUMMY_PREFIX),
        "remove_extra_whitespaces": is_on(_REMOVE_EXTRA_WHITESPACES),
        "character map": list(characters.read(0, characters.size)),
    }
    model_type = rest.message(_TRAINER).integer(_MODEL_TYPE) or 1
    return pieces._replace(kind=_KINDS.get(model_type, "unknown"), options=options)


def _add_piece(data: bytes, at: int, pieces: Pieces) -> int:
    """Add the piece whose length is at `at`, and say where it ends."""
    length, at = _length(data, at)
    stop, text, score, kind = at + length, "", 0.0, 1
    while at < stop:
        if (field := data[at]) == _TEXT:
            length, at = _length(data, at + 1)
            text, at = data[at : at + length].decode("utf-8", "surrogateescape"), at + length
        elif field == _SCORE:
            score, at = struct.unpack_from("<f", data, at + 1)[0], at + 5
        elif field == _TYPE:
            kind, at = PieceType(data[at + 1]).value, at + 2
        else:
            raise ValueError
    if at != stop or at > len(data):
        raise ValueError
    pieces.texts.append(text)
    pieces.scores.append(score)
    pieces.types.append(kind)
    return at


def _length(data: bytes, at: int) -> tuple[int, int]:
    """A piece has at most 8,000 bytes, so two bytes hold any length."""
    if data[at] < 0x80:
        return data[at], at + 1
    return data[at] & 0x7F | data[at + 1] << 7, at + 2
