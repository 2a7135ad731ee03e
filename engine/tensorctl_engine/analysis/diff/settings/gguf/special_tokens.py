"""Which of a GGUF's tokens are special, and in which role."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from tensorctl_engine.analysis.diff.settings.gguf.runtime import (
    STOP_KEYS,
    TOKENIZER,
    Keys,
    stops_anyway,
)
from tensorctl_engine.analysis.diff.settings.setting import (
    Doubt,
    Finding,
    Setting,
    Words,
    by_parts,
    compared,
)
from tensorctl_engine.analysis.diff.settings.tokenizers import among
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.settings.config import Config, read_config, stop_tokens, text_model
from tensorctl_engine.formats.settings.files import Files
from tensorctl_engine.formats.settings.sentencepiece import Pieces, PieceType
from tensorctl_engine.formats.settings.tokenizer import Tokenizer

PADDING = re.compile(r"▁?\[PAD\d+\]|<dummy\d+>")
LOOKS_SPECIAL = re.compile(r"<.*>|\[.*\]")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_HIDDEN = (PieceType.CONTROL, PieceType.UNKNOWN)
_MATCHED_WHOLE = (*_HIDDEN, PieceType.USER_DEFINED)
# The key of each special token, and the roles whose token it may hold. The first is its own.
_ROLE_KEYS = {
    "bos_token_id": ("bos", "cls"),
    "eos_token_id": ("eos", "sep"),
    "unknown_token_id": ("unk",),
    "seperator_token_id": ("sep", "eos"),
    "padding_token_id": ("pad",),
    "mask_token_id": ("mask",),
}
# Without the others, llama.cpp still makes the same ids of a text and stops at the same place.
_NEEDED_ROLES = {
    "gpt2": ("bos", "eos"),
    "llama": ("bos", "eos"),
    "t5": ("eos", "unk"),
    "bert": ("unk", "sep"),
}


def token_types(keys: Keys, tokenizer: Tokenizer, pieces: Pieces | None) -> Setting:
    """A special token of the wrong type is spelled out in pieces, or is printed.

    keys: the GGUF's, with their defaults
    pieces: the folder's SentencePiece model, if it has one
    """
    is_pieces = keys["model"] in ("llama", "t5")
    piece_types = pieces.types if pieces and is_pieces else []
    types = keys.get("token_type", [PieceType.NORMAL] * len(keys["tokens"]))

    def allowed(at: int, text: str) -> tuple[int, ...]:
        own = piece_types[at] if at < len(piece_types) else PieceType.NORMAL
        statements = tokenizer.added.get(at)
        if statements:
            is_special = all("special" in each for each in statements)
            return _HIDDEN if is_special and not is_pieces else _MATCHED_WHOLE
        if statements is not None:  # only its role speaks for it, which a converter may not read
            goes_by_piece = piece_types or "token_type" not in keys
            return (*_MATCHED_WHOLE, own) if goes_by_piece else _MATCHED_WHOLE
        if is_pieces and _BYTE.fullmatch(text):
            return (PieceType.BYTE,)
        if own == PieceType.USER_DEFINED:  # which the converter writes as normal
            return (*_MATCHED_WHOLE, PieceType.NORMAL)
        # Without a tokenizer.json, the tokenizer's class may make it special.
        may_be_added = not tokenizer.vocabulary.pipeline and LOOKS_SPECIAL.fullmatch(text)
        return (own, *_MATCHED_WHOLE) if may_be_added else (own,)

    differing = []
    tokens = zip(types, keys["tokens"], tokenizer.vocabulary.tokens, strict=False)
    for at, (ours, our_text, text) in enumerate(tokens):
        if text and ours not in allowed(at, text) and not PADDING.fullmatch(our_text):
            differing.append(
                (f"{at:,} ({text})", _type_name(ours), _type_name(allowed(at, text)[0]))
            )
    return by_parts("token types", differing, len(types), f"{TOKENIZER}token_type", part="id")


def special_tokens(
    stated: Keys, keys: Keys, tokenizer: Tokenizer, files: Files
) -> Iterator[Setting]:
    """Each may be that of the tokenizer, or of the config or generation config among `files`.

    stated, keys: the GGUF's, without and with their defaults
    """
    config = read_config(files) or {}
    generation = read_config(files, "generation_config.json") or {}
    tokens, pipeline = tokenizer.vocabulary.tokens, tokenizer.vocabulary.pipeline
    ids = {tokens[at]: at for at in tokenizer.added}

    def of_tokenizer(role: str) -> set[int]:
        return {ids[text] for text in tokenizer.roles.get(role, ()) if text in ids}

    def of_config(stating: Config, role: str) -> set[int]:
        value = stating.get(f"{role}_token_id")
        values = value if isinstance(value, list) else [value]
        return {each for each in values if type(each) is int and 0 <= each < len(keys["tokens"])}

    for key, (role, *other_roles) in _ROLE_KEYS.items():
        configured = of_config(config, role) | of_config(text_model(config), role)
        own = of_tokenizer(role) | configured
        allowed = own | of_config(generation, role)
        if not of_tokenizer(role):
            allowed = allowed.union(*map(of_tokenizer, other_roles))
        if pipeline and role in ("bos", "eos"):
            edge = pipeline.single[0 if role == "bos" else -1].content
            allowed |= {edge} if isinstance(edge, int) else set()
        is_stated = own and (role in tokenizer.stated or configured)
        is_needed = is_stated and role in _NEEDED_ROLES[keys["model"]]
        starts_a_text = role == "bos" and keys["model"] == "bert"  # as [CLS]
        if allowed and (key in stated or is_needed or starts_a_text):
            names = {_shown(at, tokens) for at in allowed}
            row = among(f"{role} token", {_shown(keys.get(key), tokens)}, names, TOKENIZER + key)
            yield row if key in stated else row._replace(unstated_in=Side.ACTUAL)


def further_stops(keys: Keys, tokenizer: Tokenizer, files: Files) -> Iterator[Finding]:
    """A GGUF must stop just where the folder does, and may ban no token that the folder allows."""
    config, tokens = read_config(files) or {}, tokenizer.vocabulary.tokens
    generation = read_config(files, "generation_config.json") or {}
    stops = stop_tokens(files, config)
    ends = {at for at in tokenizer.added if tokens[at] in tokenizer.roles.get("eos", ())}
    for key in STOP_KEYS:
        if (at := keys.get(key)) is not None:
            agrees = at in stops or at in ends or stops_anyway(at, keys)
            needed = _shown(at, tokens) if agrees else Words("one of the stop tokens")
            name = key.replace("_token_id", " token")
            yield Setting(name, _shown(at, tokens), needed, agrees, (TOKENIZER + key,))
    if banned := keys.get(key := "suppress_tokens"):
        yield compared(key, banned, generation.get(key), TOKENIZER + key)
    stated = [keys.get(key) for key in STOP_KEYS]
    reachable = [at for at in stops if at in range(len(keys["tokens"]))]
    if passed := [at for at in reachable if at not in stated and not stops_anyway(at, keys)]:
        text = f"llama.cpp may run past the folder's stop token {_shown(passed[0], tokens)}"
        yield Doubt("stop tokens", text)


def _shown(at: Any, tokens: list[str | None]) -> Words | None:
    text = tokens[at] if type(at) is int and 0 <= at < len(tokens) else None
    return None if at is None else Words(f"{at} ({text})" if text else at)


def _type_name(number: int) -> Words:
    known = {member.value: member.name.lower().replace("_", "-") for member in PieceType}
    return Words(known.get(number, number))
