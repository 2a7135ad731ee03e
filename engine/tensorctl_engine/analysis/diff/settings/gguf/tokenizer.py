"""A GGUF's tokenizer against a folder's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from tensorctl_engine.analysis.diff.settings.gguf.runtime import (
    Keys,
    splittings,
    tokenizer_defaults,
    under,
)
from tensorctl_engine.analysis.diff.settings.setting import (
    Doubt,
    Finding,
    Note,
    Setting,
    Words,
    by_parts,
    compared,
)
from tensorctl_engine.analysis.diff.settings.tokenizers import (
    among,
    compare_merges,
    compare_templates,
    has_tokenizer,
)
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.config import Config, read_config, text_model
from tensorctl_engine.formats.settings.files import Files
from tensorctl_engine.formats.settings.numbers import plain_number
from tensorctl_engine.formats.settings.pipeline import Pipeline, Step
from tensorctl_engine.formats.settings.sentencepiece import Pieces, PieceType, read_pieces
from tensorctl_engine.formats.settings.tokenizer import (
    PIECE_FILES,
    Tokenizer,
    Vocabulary,
    as_jinja_reads,
    chat_templates,
    packed,
    read_tokenizer,
    vocabulary_files,
)
from tensorctl_engine.io.validation import damaged

_START = "tokenizer.ggml."
_PADDING = re.compile(r"▁?\[PAD\d+\]|<dummy\d+>")
_SENTINEL = re.compile(r"<extra_id_\d+>")
_LOOKS_SPECIAL = re.compile(r"<.*>|\[.*\]")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_WHOLE = (PieceType.CONTROL, PieceType.UNKNOWN, PieceType.USER_DEFINED)
_LISTS = {
    "tokens": str,
    "merges": str,
    "token_type": int,
    "scores": float,
    "precompiled_charsmap": int,
}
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
_GEMMAS_END_OF_TURN = 107  # which its converter writes whatever the vocabulary
_KINDS = {"gpt2": "byte-level BPE", "llama": "SentencePiece", "t5": "Unigram", "bert": "WordPiece"}


def against_tokenizer(gguf: Checkpoint, prefix: str, folder: Checkpoint) -> Iterator[Finding]:
    """The GGUF is taken for ACTUAL. `prefix` starts the names of its tensors."""
    whole, files = gguf.gguf_keys[prefix], folder.side_files
    if whole.get("general.type") == "adapter" or not has_tokenizer(files):
        return
    kind = str(whole.get(f"{_START}model"))
    if kind in ("none", "no_vocab") or not any(key.startswith(_START) for key in whole):
        yield Note("tokenizer", "the GGUF has no tokenizer, so none was compared")
        return
    for name, key in {"tokenizer type": "model", "vocabulary": "tokens"}.items():
        if _START + key not in whole:
            needed = Words(f"{_START}{key}, as the folder has a tokenizer")
            yield Setting(name, None, needed, False, (_START + key,))
            return
    if not (names := vocabulary_files(files)):
        yield Doubt("tokenizer", "the folder's tokenizer is of a kind that tensorctl does not read")
        return
    # The folder's comes first, so that its JSON is gone before the GGUF's lists are in memory.
    tokenizer, config = read_tokenizer(files, names[0]), text_model(read_config(files) or {})
    piece_file = next((name for name in names if name in PIECE_FILES), None)
    pieces = tokenizer.vocabulary.pieces or (read_pieces(files[piece_file]) if piece_file else None)
    stated = _checked(under(whole, _START), gguf.tensors[0].file if gguf.tensors else "the GGUF")
    keys = tokenizer_defaults(stated)
    if kind not in _KINDS:
        yield Doubt("tokenizer", f"tensorctl does not know llama.cpp's tokenizer '{kind}'")
        return
    yield _kind(kind, tokenizer.vocabulary, pieces)
    yield from _vocabulary(keys, tokenizer, config)
    is_gemma = str(whole.get("general.architecture")).startswith("gemma")
    for saved in gguf.tensors:
        if saved.name == f"{prefix}token_embd.weight" and saved.content.shape:
            yield from _rows_for_tokens(saved.content.shape[0], len(keys["tokens"]))
    yield _token_types(keys, tokenizer, pieces)
    yield from _special_tokens(stated, keys, tokenizer, config, files)
    if not (is_gemma and keys.get("eot_token_id") == _GEMMAS_END_OF_TURN):
        yield from _further_stops(keys, tokenizer)
    yield from _added_around_text(stated, keys, tokenizer)
    if kind == "gpt2":
        yield from _byte_level(keys, tokenizer)
    elif kind == "bert":
        if (segments := keys.get("token_type_count")) and "type_vocab_size" in config:
            yield compared("type_vocab_size", segments, config["type_vocab_size"])
        for key, flag in {"lowercase": "do_lower_case", "strip_accents": "strip_accents"}.items():
            yield from _flag(keys, f"normalizer.{key}", tokenizer.flags.get(flag, set()), flag)
    else:
        yield from _sentencepiece(keys, tokenizer, pieces, is_gemma)
    templates = {"default": whole.get("tokenizer.chat_template")}
    templates |= under(whole, "tokenizer.chat_template.")
    ours = {name: as_jinja_reads(str(text)) for name, text in templates.items() if text is not None}
    theirs = {re.sub("[^A-Za-z0-9]", "_", n): text for n, text in chat_templates(files).items()}
    ours.pop("rerank", None)  # which the converter adds to a reranker
    yield from compare_templates(ours, theirs)


def _checked(stated: dict[str, Any], file: str) -> dict[str, Any]:
    for key, value in stated.items():
        if key in _LISTS:
            is_sound = isinstance(value, list) and all(type(v) is _LISTS[key] for v in value[:1])
        else:
            is_known = key in ("model", "pre") or key.startswith(("add_", "normal")) or "_id" in key
            is_sound = not (is_known and isinstance(value, list))
        if not is_sound:
            raise damaged(file, f"its {_START}{key} is of the wrong type")
    for key in ("token_type", "scores"):
        if len(stated.get(key, stated["tokens"])) != len(stated["tokens"]):
            raise damaged(file, f"its {_START}{key} is not as long as its list of tokens")
    return stated


def _kind(kind: str, vocabulary: Vocabulary, pieces: Pieces | None) -> Setting:
    pipeline, theirs = vocabulary.pipeline, vocabulary.kind
    marks_spaces = pipeline and pipeline.steps and not pipeline.is_byte_level
    if theirs == "BPE" and not pieces and not marks_spaces:
        theirs = "byte-level BPE"
    elif theirs == "BPE" or (theirs == "Unigram" and kind == "llama"):
        theirs = "SentencePiece"
    return compared("tokenizer type", _KINDS[kind], theirs, f"{_START}model")


def _vocabulary(keys: Keys, tokenizer: Tokenizer, config: Config) -> Iterator[Finding]:
    ours, theirs = keys["tokens"], tokenizer.vocabulary.tokens
    if keys["model"] == "bert":
        ours = _word_pieces(ours, keys.get("token_type"))
    rows = config.get("vocab_size")
    differing, sentinels = [], 0
    for at, (our, their) in enumerate(zip_longest(ours, theirs)):
        if our == their or (their is None and _PADDING.fullmatch(our)):
            continue
        if our is None and (their is None or (type(rows) is int and at >= rows)):
            continue  # the model has no row for it
        if our is None and at == config.get("image_token_index"):
            continue  # it only marks where an image's embedding goes
        if our and their and at in tokenizer.added and our == their.replace("▁", " "):
            continue
        if our and their and _SENTINEL.fullmatch(their) and _PADDING.fullmatch(our):
            sentinels += 1
        else:
            differing.append((at, our, their))
    yield by_parts("vocabulary", differing, len(ours), f"{_START}tokens", part="token")
    if sentinels:
        yield Note("vocabulary", f"the converter leaves out T5's {sentinels} <extra_id_N> tokens")


def _rows_for_tokens(rows: int, tokens: int) -> Iterator[Finding]:
    name = "tokens for the embedding"
    yield compared(name, tokens, rows)
    if rows != tokens:
        counts = f"{tokens:,} tokens for {rows:,} rows of token_embd.weight"
        yield Note(name, f"llama.cpp refuses to load a GGUF that has {counts}")


def _word_pieces(tokens: list[str], types: list[int] | None) -> list[str]:
    """llama.cpp marks the start of a word, where WordPiece marks its continuation."""
    return [
        token
        if (types[at] == PieceType.CONTROL if types else _LOOKS_SPECIAL.fullmatch(token))
        else token[1:]
        if token.startswith("▁")
        else f"##{token}"
        for at, token in enumerate(tokens)
    ]


def _token_types(keys: Keys, tokenizer: Tokenizer, pieces: Pieces | None) -> Setting:
    """A special token of the wrong type is spelled out in pieces, or is printed."""
    is_pieces = keys["model"] in ("llama", "t5")
    piece_types = pieces.types if pieces and is_pieces else []
    differing = []
    allowed: tuple[PieceType, ...]
    types = keys.get("token_type", [PieceType.NORMAL.value] * len(keys["tokens"]))
    stated = zip(types, keys["tokens"], tokenizer.vocabulary.tokens, strict=False)
    for at, (ours, our_text, text) in enumerate(stated):
        piece_type = piece_types[at] if at < len(piece_types) else 1
        if text is None or (
            ours == piece_type == 1 and at not in tokenizer.added and text[:3] != "<0x"
        ):
            continue
        if (statements := tokenizer.added.get(at)) is not None:
            is_special = bool(statements) and all("special" in each for each in statements)
            allowed = _WHOLE[:2] if is_special and not is_pieces else _WHOLE
            if not statements:  # only its role speaks for it, and the converter goes by the piece
                allowed += (
                    (PieceType(piece_type),) if piece_types or "token_type" not in keys else ()
                )
        elif is_pieces and _BYTE.fullmatch(text):
            allowed = (PieceType.BYTE,)
        elif piece_type == PieceType.USER_DEFINED:
            allowed = (*_WHOLE, PieceType.NORMAL)
        else:
            allowed = (PieceType(piece_type),)
            if not tokenizer.vocabulary.pipeline and _LOOKS_SPECIAL.fullmatch(text):
                allowed += _WHOLE
        if ours not in allowed and not _PADDING.fullmatch(our_text):
            differing.append((f"{at:,} ({text})", _type_name(ours), _type_name(allowed[0])))
    return by_parts("token types", differing, len(types), f"{_START}token_type", part="id")


def _type_name(number: int) -> str:
    known = {member.value: member.name.lower().replace("_", "-") for member in PieceType}
    return Words(known.get(number, number))


def _special_tokens(
    stated: Keys, keys: Keys, tokenizer: Tokenizer, config: Config, files: Files
) -> Iterator[Setting]:
    generation = read_config(files, "generation_config.json") or {}
    whole_config = read_config(files) or {}  # a multimodal model's may differ from its text's
    tokens, pipeline = tokenizer.vocabulary.tokens, tokenizer.vocabulary.pipeline
    ids = {tokens[at]: at for at in tokenizer.added}

    def of_tokenizer(role: str) -> set[int]:
        return {ids[text] for text in tokenizer.roles.get(role, ()) if text in ids}

    def of_config(stating: Config, role: str) -> set[int]:
        value = stating.get(f"{role}_token_id")
        values = value if isinstance(value, list) else [value]
        return {each for each in values if type(each) is int and 0 <= each < len(keys["tokens"])}

    def shown(at: Any) -> str | None:
        text = tokens[at] if type(at) is int and 0 <= at < len(tokens) else None
        return None if at is None else Words(f"{at} ({text})" if text else at)

    for key, (role, *others) in _ROLE_KEYS.items():
        own = of_tokenizer(role) | of_config(config, role)
        allowed = own | of_config(generation, role) | of_config(whole_config, role)
        if role != "sep" or not own:
            allowed = allowed.union(*map(of_tokenizer, others))
        if pipeline and role in ("bos", "eos"):
            edge = pipeline.single[0 if role == "bos" else -1].content
            allowed |= {edge} if isinstance(edge, int) else set()
        is_needed = role in _NEEDED_ROLES[keys["model"]]
        is_written = role in tokenizer.stated or of_config(config, role)
        if allowed and (key in stated or (own and is_needed and is_written)):
            names = {shown(at) for at in allowed}
            row = among(f"{role} token", {shown(keys.get(key))}, names, _START + key)
            yield row if key in stated else row._replace(unstated_in=Side.ACTUAL)


def _further_stops(keys: Keys, tokenizer: Tokenizer) -> Iterator[Setting]:
    """The folder does not say which tokens end a turn, but an ordinary one cannot."""
    for role in ("eot", "eom"):
        if (at := keys.get(key := f"{role}_token_id")) is not None:
            is_added = at in tokenizer.added
            needed = at if is_added else Words("one of the added tokens")
            yield Setting(f"{role} token", at, needed, is_added, (_START + key,))


def _added_around_text(stated: Keys, keys: Keys, tokenizer: Tokenizer) -> Iterator[Finding]:
    for flag in ("add_bos_token", "add_eos_token"):
        values = tokenizer.flags.get(flag, set())
        if not (values or tokenizer.vocabulary.pieces) and keys["model"] == "gpt2":
            values = {False}
        for row in _flag(keys, flag, values, flag):
            yield row if flag in stated else row._replace(unstated_in=Side.ACTUAL)


def _flag(keys: Keys, key: str, values: set[bool], name: str) -> Iterator[Setting]:
    if values:
        yield among(name, {bool(keys[key])}, values, _START + key)


def _byte_level(keys: Keys, tokenizer: Tokenizer) -> Iterator[Finding]:
    vocabulary = tokenizer.vocabulary
    if vocabulary.merges is not None:
        yield compare_merges(packed(keys.get("merges", [])), vocabulary.merges, f"{_START}merges")
    yield from _flag(
        keys, "add_space_prefix", tokenizer.flags.get("add_prefix_space", set()), "add_prefix_space"
    )
    if (pipeline := vocabulary.pipeline) is None:
        yield Doubt("splitting", "the folder lacks the tokenizer.json that says how text is split")
    elif pipeline.is_byte_level:
        yield _splitting(keys["pre"] or "default", pipeline)
        types = [step.type for step in pipeline.normalising]
        yield from _flag(keys, "normalizer.lowercase", {"Lowercase" in types}, "do_lower_case")
        if "normalizer.nfc" in keys:  # older converters write no such key
            yield from _flag(keys, "normalizer.nfc", {"NFC" in types}, "normalising")
        if others := [each for each in types if each not in ("NFC", "Lowercase")]:
            yield Doubt("normalising", f"a GGUF cannot state the normaliser {others[0]}")


def _splitting(name: str, pipeline: Pipeline) -> Finding:
    patterns = [pattern for step in pipeline.splitting for pattern in _patterns(step)]
    ours = next((row for row in splittings() if name in row.names), None)
    theirs = next((row for row in splittings() if _fits(patterns, row.patterns)), None)
    if ours is None:
        return Doubt("splitting", f"tensorctl does not know how llama.cpp's '{name}' splits text")
    if theirs is None and name != "default":
        return Doubt("splitting", f"the tokenizer.json may split text otherwise than '{name}' does")
    needed = (
        name
        if ours is theirs
        else theirs.names[0]
        if theirs
        else Words("that of the tokenizer.json")
    )
    return Setting("splitting", name, needed, ours is theirs, (f"{_START}pre", "pre_tokenizer"))


def _patterns(step: Step) -> list[str]:
    options = step.options
    if step.type == "ByteLevel":
        return splittings()[0].patterns if options.get("use_regex", True) else []
    if step.type == "Digits":
        return [r"\p{N}" if options.get("individual_digits") else r"\p{N}+"]
    # To keep only the matches of a pattern that matches everything is to isolate them.
    manner = options.get("behavior", "Isolated"), options.get("invert", False)
    pattern = options.get("pattern")
    if isinstance(pattern, dict) and (manner[0] == "Isolated" or manner == ("Removed", True)):
        return [str(pattern.get("Regex")).replace("\r", r"\r").replace("\n", r"\n")]
    return [str(step)]


def _fits(patterns: list[str], known: list[str]) -> bool:
    return len(patterns) == len(known) and all(
        pattern.startswith(each[:-3]) if each.endswith("...") else pattern == each
        for pattern, each in zip(patterns, known, strict=True)
    )


def _sentencepiece(
    keys: Keys, tokenizer: Tokenizer, pieces: Pieces | None, is_gemma: bool
) -> Iterator[Finding]:
    prefixes = set(tokenizer.flags.get("add_prefix_space", ()))
    if is_gemma:  # whose tokenizer adds none, whatever its pieces were trained with
        prefixes = prefixes or {False}
    elif pieces and "add_prefix_space" not in tokenizer.stated:
        prefixes.add(pieces.options["add_prefix_space"])
    yield from _flag(keys, "add_space_prefix", prefixes, "add_prefix_space")
    ours = keys.get("scores", [0.0] * len(keys["tokens"]))
    if theirs := pieces.scores if pieces else tokenizer.vocabulary.scores:
        count = min(len(ours), len(theirs))
        both = np.array([ours[:count], theirs[:count]], np.float32)
        wrong = (int(at) for at in np.flatnonzero(both[0] != both[1]) if at not in tokenizer.added)
        differing = [(at, plain_number(both[0, at]), plain_number(both[1, at])) for at in wrong]
        yield by_parts("token scores", differing, count, f"{_START}scores", part="id")
    elif len(set(ours)) == 1:
        # The scores are the order of the merges. The converter takes them from tokenizer.model.
        needed = Words("those of a tokenizer.model, which the folder lacks")
        yield Setting(
            "token scores", Words(f"all {ours[0]:g}"), needed, False, (f"{_START}scores",)
        )
    else:
        yield Doubt("token scores", "the folder lacks the tokenizer.model that has the scores")
    if pieces and keys["model"] == "t5":
        squeezes = {pieces.options["remove_extra_whitespaces"]}
        yield from _flag(keys, "remove_extra_whitespaces", squeezes, "remove_extra_whitespaces")
        characters = [byte % 256 for byte in keys.get("precompiled_charsmap", [])]
        key = f"{_START}precompiled_charsmap"
        yield compared("normalising", characters, pieces.options["character map"], key, part="byte")
