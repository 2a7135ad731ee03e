"""A GGUF's tokenizer against a folder's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from tensorctl_engine.analysis.diff.settings.gguf.runtime import (
    TOKENIZER,
    Keys,
    tokenizer_defaults,
    under,
)
from tensorctl_engine.analysis.diff.settings.gguf.special_tokens import (
    LOOKS_SPECIAL,
    PADDING,
    further_stops,
    special_tokens,
    token_types,
)
from tensorctl_engine.analysis.diff.settings.gguf.splitting import compare_splitting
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
    has_vocabulary,
)
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.config import Config, read_config, text_model
from tensorctl_engine.formats.settings.files import Files
from tensorctl_engine.formats.settings.numbers import plain_number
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

_SENTINEL = re.compile(r"<extra_id_\d+>")
_LISTS = {
    "tokens": str,
    "merges": str,
    "token_type": int,
    "scores": float,
    "precompiled_charsmap": int,
}
_ESSENTIAL = {"model": "tokenizer type", "tokens": "vocabulary"}
_GEMMAS_END_OF_TURN = 107  # which its converter writes whatever the vocabulary
_KINDS = {"gpt2": "byte-level BPE", "llama": "SentencePiece", "t5": "Unigram", "bert": "WordPiece"}


def against_tokenizer(gguf: Checkpoint, prefix: str, folder: Checkpoint) -> Iterator[Finding]:
    """The GGUF is taken for ACTUAL. `prefix` starts the names of its tensors."""
    whole, files = gguf.gguf_keys[prefix], folder.side_files
    if whole.get("general.type") == "adapter" or not has_tokenizer(files):
        return
    kind = whole.get(f"{TOKENIZER}model")
    if kind in ("none", "no_vocab") or not any(key.startswith("tokenizer.") for key in whole):
        yield Note("tokenizer", "the GGUF has no tokenizer, so none was compared")
        return
    lost = [
        (name, TOKENIZER + key) for key, name in _ESSENTIAL.items() if TOKENIZER + key not in whole
    ]
    if not has_vocabulary(files):
        yield Note("tokenizer", "the folder has no vocabulary, so none was compared")
    elif lost:
        yield from (Setting(name, None, Words("the folder's"), False, (key,)) for name, key in lost)
    elif not vocabulary_files(files):
        yield Doubt(
            "vocabulary", "the folder's tokenizer is of a kind that tensorctl does not read"
        )
    elif str(kind) not in _KINDS:
        yield Doubt("vocabulary", f"tensorctl does not know llama.cpp's tokenizer {kind!r}")
    else:
        yield from _tokenizers(gguf, prefix, files)
    templates = {"default": whole.get("tokenizer.chat_template")}
    templates |= under(whole, "tokenizer.chat_template.")
    ours = {name: as_jinja_reads(str(text)) for name, text in templates.items() if text is not None}
    theirs = {re.sub("[^A-Za-z0-9]", "_", n): text for n, text in chat_templates(files).items()}
    ours.pop("rerank", None)  # which the converter adds to a reranker
    yield from compare_templates(ours, theirs)


def _tokenizers(gguf: Checkpoint, prefix: str, files: Files) -> Iterator[Finding]:
    whole, names = gguf.gguf_keys[prefix], vocabulary_files(files)
    # The folder's comes first, so that its JSON is gone before the GGUF's lists are in memory.
    tokenizer, config = read_tokenizer(files, names[0]), text_model(read_config(files) or {})
    piece_file = next((name for name in names if name in PIECE_FILES), None)
    pieces = tokenizer.vocabulary.pieces or (read_pieces(files[piece_file]) if piece_file else None)
    stated = _checked(under(whole, TOKENIZER), gguf.tensors[0].file if gguf.tensors else "the GGUF")
    keys = tokenizer_defaults(stated)
    is_gemma = str(whole.get("general.architecture")).startswith("gemma")
    yield _kind(keys["model"], tokenizer.vocabulary, pieces)
    yield from _vocabulary(keys, tokenizer, config)
    for saved in gguf.tensors:
        if saved.name == f"{prefix}token_embd.weight" and saved.content.shape:
            yield from _rows_for_tokens(saved.content.shape[0], len(keys["tokens"]))
    yield token_types(keys, tokenizer, pieces)
    yield from special_tokens(stated, keys, tokenizer, files)
    if is_gemma and keys.get("eot_token_id") == _GEMMAS_END_OF_TURN:
        del keys["eot_token_id"]
    yield from further_stops(keys, tokenizer, files)
    yield from _added_around_text(stated, keys, tokenizer)
    if keys["model"] == "gpt2":
        yield from _byte_level(keys, tokenizer)
    elif keys["model"] == "bert":
        if "type_vocab_size" in config:  # without which llama.cpp refuses the file
            yield compared(
                "type_vocab_size", keys.get("token_type_count"), config["type_vocab_size"]
            )
        for key, flag in {"lowercase": "do_lower_case", "strip_accents": "strip_accents"}.items():
            yield from _flag(keys, f"normalizer.{key}", tokenizer.flags.get(flag, set()), flag)
    else:
        yield from _sentencepiece(keys, tokenizer, pieces, is_gemma)


def _checked(stated: dict[str, Any], file: str) -> dict[str, Any]:
    for key, value in stated.items():
        if key in _LISTS:
            is_sound = isinstance(value, list) and all(type(v) is _LISTS[key] for v in value[:1])
        else:
            is_known = key in ("model", "pre") or key.startswith(("add_", "normal")) or "_id" in key
            is_sound = not (is_known and isinstance(value, list))
        if not is_sound:
            raise damaged(file, f"its {TOKENIZER}{key} is of the wrong type")
    for key in ("token_type", "scores"):
        if len(stated.get(key, stated["tokens"])) != len(stated["tokens"]):
            raise damaged(file, f"its {TOKENIZER}{key} is not as long as its list of tokens")
    return stated


def _kind(kind: str, vocabulary: Vocabulary, pieces: Pieces | None) -> Setting:
    pipeline, theirs = vocabulary.pipeline, vocabulary.kind
    marks_spaces = pipeline and pipeline.steps and not pipeline.is_byte_level
    if theirs == "BPE" and not pieces and not marks_spaces:
        theirs = "byte-level BPE"
    elif theirs == "BPE" or (theirs == "Unigram" and kind == "llama"):
        theirs = "SentencePiece"
    return compared("tokenizer type", _KINDS[kind], theirs, f"{TOKENIZER}model")


def _vocabulary(keys: Keys, tokenizer: Tokenizer, config: Config) -> Iterator[Finding]:
    ours, theirs = keys["tokens"], tokenizer.vocabulary.tokens
    if keys["model"] == "bert":
        ours = _word_pieces(ours, keys.get("token_type"))
    rows = config.get("vocab_size")
    differing, sentinels = [], 0
    for at, (our, their) in enumerate(zip_longest(ours, theirs)):
        if our == their or (their is None and PADDING.fullmatch(our)):
            continue
        if our is None and (their is None or (type(rows) is int and at >= rows)):
            continue  # the model has no row for it
        if our is None and at == config.get("image_token_index"):
            continue  # it only marks where an image's embedding goes
        if our and their and at in tokenizer.added and our == their.replace("▁", " "):
            continue
        if our and their and _SENTINEL.fullmatch(their) and PADDING.fullmatch(our):
            sentinels += 1
        else:
            differing.append((at, our, their))
    yield by_parts("vocabulary", differing, len(ours), f"{TOKENIZER}tokens", part="token")
    if sentinels:
        text = f"the GGUF lacks {sentinels} <extra_id_N> tokens, so a text with one gets other ids"
        yield Doubt("extra_ids", text)


def _rows_for_tokens(rows: int, tokens: int) -> Iterator[Finding]:
    name = "tokens for the embedding"
    yield compared(name, tokens, rows)
    if rows != tokens:
        counts = f"{tokens:,} tokens for {rows:,} rows of token_embd.weight"
        yield Note(name, f"llama.cpp refuses to load a GGUF that has {counts}")


def _word_pieces(tokens: list[str], types: list[int] | None) -> list[str]:
    """llama.cpp marks the start of a word, where WordPiece marks its continuation."""

    def respelled(at: int, token: str) -> str:
        if types[at] == PieceType.CONTROL if types else LOOKS_SPECIAL.fullmatch(token):
            return token
        return token[1:] if token.startswith("▁") else f"##{token}"

    return [respelled(at, token) for at, token in enumerate(tokens)]


def _added_around_text(stated: Keys, keys: Keys, tokenizer: Tokenizer) -> Iterator[Finding]:
    for flag in ("add_bos_token", "add_eos_token"):
        values = tokenizer.flags.get(flag, set())
        if not (values or tokenizer.vocabulary.pieces) and keys["model"] == "gpt2":
            values = {False}
        for row in _flag(keys, flag, values, flag):
            yield row if flag in stated else row._replace(unstated_in=Side.ACTUAL)


def _flag(keys: Keys, key: str, values: set[bool], name: str) -> Iterator[Setting]:
    if values:
        yield among(name, {bool(keys[key])}, values, TOKENIZER + key)


def _byte_level(keys: Keys, tokenizer: Tokenizer) -> Iterator[Finding]:
    vocabulary = tokenizer.vocabulary
    if vocabulary.merges is not None:
        yield compare_merges(
            packed(keys.get("merges", [])), vocabulary.merges, f"{TOKENIZER}merges"
        )
    yield from _flag(
        keys, "add_space_prefix", tokenizer.flags.get("add_prefix_space", set()), "add_prefix_space"
    )
    if (pipeline := vocabulary.pipeline) is None:
        yield Doubt("splitting", "the folder lacks the tokenizer.json that says how text is split")
    elif pipeline.is_byte_level:
        yield compare_splitting(keys["pre"] or "default", pipeline)
        types = [step.type for step in pipeline.normalising]
        yield from _flag(keys, "normalizer.lowercase", {"Lowercase" in types}, "do_lower_case")
        if "normalizer.nfc" in keys:  # older converters write no such key
            yield from _flag(keys, "normalizer.nfc", {"NFC" in types}, "normalising")
        if others := [each for each in types if each not in ("NFC", "Lowercase")]:
            yield Doubt("normalising", f"a GGUF cannot state the normaliser {others[0]}")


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
        yield by_parts("token scores", differing, count, f"{TOKENIZER}scores", part="id")
    elif len(set(ours)) == 1:
        # The scores are the order of the merges. The converter takes them from tokenizer.model.
        needed = Words("those of a tokenizer.model, which the folder lacks")
        yield Setting(
            "token scores", Words(f"all {ours[0]:g}"), needed, False, (f"{TOKENIZER}scores",)
        )
    else:
        yield Doubt("token scores", "the folder lacks the tokenizer.model that has the scores")
    if pieces and keys["model"] == "t5":
        squeezes = {pieces.options["remove_extra_whitespaces"]}
        yield from _flag(keys, "remove_extra_whitespaces", squeezes, "remove_extra_whitespaces")
        characters = [byte % 256 for byte in keys.get("precompiled_charsmap", [])]
        key = f"{TOKENIZER}precompiled_charsmap"
        yield compared("normalising", characters, pieces.options["character map"], key, part="byte")
