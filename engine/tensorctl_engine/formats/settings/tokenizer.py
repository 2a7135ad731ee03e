"""A folder's tokenizer, from whichever files hold it.

A folder often states one thing in several files, and loaders differ in which they believe. So such
a thing is kept as the set of all that is stated.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.batches import parse_with_takers
from tensorctl_engine.formats.settings.files import Files, read_object, read_text
from tensorctl_engine.formats.settings.pipeline import Pipeline, pipeline_of
from tensorctl_engine.formats.settings.sentencepiece import Pieces, read_pieces
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import damaged

MAX_TOKEN_ID = 5_000_000
ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
PIECE_FILES = ("tokenizer.model", "spiece.model", "spm.model")
# The files that hold a whole vocabulary, in the order in which loaders prefer them.
VOCABULARY_FILES = ("tokenizer.json", *PIECE_FILES, "vocab.json", "vocab.txt")
# Those that are known only by their bytes.
OPAQUE_FILES = (
    *("sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("tekken.json", "qwen.tiktoken", "tiktoken.model"),
)
_BESIDE_VOCABULARY = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
)
_LIMITS = ("padding_side", "truncation_side", "model_max_length")
_NO_LIMIT = 10**20  # transformers writes 1e30, in several ways
_FLAGS = (
    *("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case", "strip_accents"),
    *("tokenize_chinese_chars", "split_special_tokens", "legacy"),
)
_MATCHING = ("special", "lstrip", "rstrip", "single_word", "normalized")
_ANGLED = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
# What a tokenizer's class assumes, by the first word of the class or of the model's type.
_DEFAULT_ROLES = {
    "gpt2": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "qwen2": dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>"),
    "llama": _ANGLED,
    "gemma": {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>"},
    "t5": {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
    **{
        family: {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
        for family in ("bert", "distilbert", "electra")
    },
    **{
        family: _ANGLED | {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
        for family in ("roberta", "xlmroberta", "bart")
    },
}


class Added(NamedTuple):
    """A token that is matched whole, before text is split."""

    id: int
    text: str
    options: tuple[str, ...] | None = None  # those of `_MATCHING` that are on, if the file says


class Vocabulary(NamedTuple):
    """What one file of `VOCABULARY_FILES` holds."""

    kind: str  # BPE, Unigram, WordPiece or WordLevel
    tokens: list[str | None]  # by id
    merges: bytes | None = None  # `packed`; each is two tokens with a space between them
    scores: list[float] | None = None
    pipeline: Pipeline | None = None
    pieces: Pieces | None = None
    added: tuple[Added, ...] = ()


class Tokenizer(NamedTuple):
    vocabulary: Vocabulary  # whose tokens include the added ones
    added: dict[int, set[tuple[str, ...]]]  # by id, each statement of an added token's options
    roles: dict[str, set[str | None]]  # such as "eos"; with the defaults of its class
    flags: dict[str, set[bool]]  # those of tokenizer_config.json, and what the vocabulary implies
    stated: frozenset[str]  # the roles and flags that tokenizer_config.json itself states


def vocabulary_files(files: Files) -> list[str]:
    """Those that can be read. Llama 3 has tiktoken's text under SentencePiece's name."""
    present = [name for name in VOCABULARY_FILES if name in files]
    return [name for name in present if files[name].head(5) != b"IQ== "]


def is_tokenizer_file(name: str) -> bool:
    starts = ("tokenizer", "special_tokens", "added_tokens", "merges", "chat_t", "additional_chat")
    return name in (*VOCABULARY_FILES, *OPAQUE_FILES) or name.startswith(starts)


def is_read(path: str) -> bool:
    """Whether a comparison of tokenizers takes in this file of a folder."""
    folder, _, file = path.rpartition("/")
    is_template = folder.endswith("additional_chat_templates")
    return is_template or file in (*VOCABULARY_FILES, *OPAQUE_FILES, *_BESIDE_VOCABULARY)


def read_tokenizer(files: Files, name: str | None) -> Tokenizer:
    """The tokenizer whose vocabulary is in the file `name` among a folder's `files`, if in any."""
    vocabulary = read_vocabulary(files, name) if name else Vocabulary("unknown", [])
    entries = list(vocabulary.added)
    with _fields_of(files, "tokenizer_config.json") as config:
        roles, decoder = _roles(config), config.get("added_tokens_decoder") or {}
        entries += [_added(int(at), entry) for at, entry in decoder.items()]
        further = _further_specials(config)
        sentinels = range(min(config.get("extra_ids", 100), MAX_TOKEN_ID))
    with _fields_of(files, "special_tokens_map.json") as older:
        for role, texts in () if decoder else _roles(older).items():
            roles.setdefault(role, set()).update(texts)
    with _fields_of(files, "added_tokens.json") as listed:
        entries += [_added(at, {"content": text}) for text, at in listed.items()]
    family = _family(config, files)
    if family == "t5" and vocabulary.pieces and not entries:
        last = len(vocabulary.tokens) + len(sentinels) - 1
        entries = [Added(last - number, f"<extra_id_{number}>") for number in sentinels]
    added = _add_tokens(vocabulary.tokens, entries, files[name].name if name else "the tokenizer")
    stated = frozenset([*roles, *(flag for flag in _FLAGS if config.get(flag) is not None)])
    for role, default in _DEFAULT_ROLES.get(family, {}).items():
        roles.setdefault(role, {default})
    known = {entry.text for entry in entries}
    further = [text for text in further if name and text not in known]
    # A loader gives the next ids to those that the vocabulary lacks.
    vocabulary.tokens.extend([text for text in further if text not in vocabulary.tokens])
    for text in {*further, *(text for texts in roles.values() for text in texts if text)}:
        if text in vocabulary.tokens:
            added.setdefault(vocabulary.tokens.index(text), set())
    return Tokenizer(vocabulary, added, roles, _flags(config, vocabulary, family), stated)


def stated_limits(files: Files) -> dict[str, Any]:
    """How tokenizer_config.json has a text padded and cut."""
    with _fields_of(files, "tokenizer_config.json") as config:
        limits = {key: config[key] for key in _LIMITS if config.get(key) is not None}
        if limits.get("model_max_length", 0) > _NO_LIMIT:
            limits["model_max_length"] = "no limit"
        if not all(isinstance(value, str | int | float) for value in limits.values()):
            raise TypeError
    return limits


def are_unlike_classes(first: Any, second: Any) -> bool:
    """Whether two `tokenizer_class` are known, and are not two names for one way to split."""
    roles = [_DEFAULT_ROLES.get(_family({"tokenizer_class": name}, {})) for name in (first, second)]
    return all(roles) and roles[0] != roles[1]


def token_count(checkpoint: Checkpoint) -> int | None:
    """The highest id of the tokenizer in the checkpoint's folder, plus one. None without one."""
    for files in (checkpoint.side_files, checkpoint.beside):
        if names := vocabulary_files(files):
            return len(read_tokenizer(files, names[0]).vocabulary.tokens)
    return None


def read_vocabulary(files: Files, name: str) -> Vocabulary:
    source = files[name]
    if name in PIECE_FILES:
        pieces = read_pieces(source)
        return Vocabulary(pieces.kind, list(pieces.texts), scores=pieces.scores, pieces=pieces)
    if name == "vocab.txt":
        return Vocabulary("WordPiece", list(read_text(source).removesuffix("\n").split("\n")))
    if name == "tokenizer.json":
        return _whole_tokenizer(source)
    tokens: list[str | None] = []
    with _fields_of(files, name) as fields:
        if any(isinstance(value, dict) for value in fields.values()):  # one for each language
            entries = (f"{key}: {entry}" for key in fields for entry in fields[key].items())
            return Vocabulary("WordLevel", list(entries))
        _place(tokens, fields.items(), source.name)
    if "merges.txt" not in files:
        return Vocabulary("WordLevel", tokens)
    lines = read_text(files["merges.txt"]).split("\n")
    return Vocabulary(
        "BPE", tokens, packed([m for m in lines if m and not m.startswith("#version")])
    )


def chat_templates(files: Files) -> dict[str, str]:
    """By name, of which the usual one is "default". A later file overrides an earlier one."""
    named: dict[str, str] = {}
    for file in ("tokenizer_config.json", "chat_template.json"):
        with _fields_of(files, file) as fields:
            if isinstance(stated := fields.get("chat_template"), list):
                stated = {entry["name"]: entry["template"] for entry in stated}
            stated = {"default": stated} if isinstance(stated, str) else stated or {}
            named = {name: as_jinja_reads(text) for name, text in stated.items()} or named
    if "chat_template.jinja" in files:
        named = {"default": as_jinja_reads(read_text(files["chat_template.jinja"]))}
    for path in files:
        if found := re.fullmatch(r"additional_chat_templates/(.*)\.jinja", path):
            named[found[1]] = as_jinja_reads(read_text(files[path]))
    return named


def as_jinja_reads(template: str) -> str:
    return template.replace("\r\n", "\n").removesuffix("\n")


def packed(merges: Sequence[str]) -> bytes:
    """As one string of bytes, which takes a fifth of the memory."""
    return "\0".join([*merges, ""]).encode("utf-8", "surrogatepass")


def unpacked(merges: bytes) -> list[str]:
    return merges.decode("utf-8", "surrogatepass").split("\0")[:-1]


@contextmanager
def _fields_of(files: Files, name: str) -> Iterator[dict[str, Any]]:
    """A file's JSON object, which is empty if there is no such file."""
    fields = read_object(files, name) or {}
    with _of_its_form(files[name].name if fields else name):
        yield fields


@contextmanager
def _of_its_form(file: str) -> Iterator[None]:
    """JSON of another form than a tokenizer's shows within as one of Python's own errors."""
    try:
        yield
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise damaged(file, "it is not valid JSON") from None
    except KeyError as error:
        raise damaged(file, f"it lacks the field {error}") from None
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError):
        raise damaged(file, "one of its fields is of the wrong type") from None


def _added(at: int, entry: Mapping[str, Any]) -> Added:
    if type(at) is not int or at < 0 or type(entry["content"]) is not str:
        raise TypeError
    options = tuple(option for option in _MATCHING if entry.get(option))
    return Added(at, entry["content"], options if "special" in entry else None)


def _whole_tokenizer(source: ByteSource) -> Vocabulary:
    tokens: list[str | None] = []
    scores: list[float] = []
    merges: list[bytes] = []

    def take_tokens(batch: dict[str, int] | list[tuple[str, float]]) -> None:
        if isinstance(batch, dict):
            _place(tokens, batch.items(), source.name)
        else:
            _place(
                tokens,
                [(text, len(tokens) + at) for at, (text, _) in enumerate(batch)],
                source.name,
            )
            scores.extend(float(score) for _, score in batch)

    def take_merges(batch: list[str | list[str]]) -> None:
        merges.append(packed([each if type(each) is str else " ".join(each) for each in batch]))

    with _of_its_form(source.name):
        fields = parse_with_takers(
            source.read_whole(), "model", {"vocab": take_tokens, "merges": take_merges}
        )
        model, pipeline = fields["model"], pipeline_of(fields)
        added = tuple(_added(entry["id"], entry) for entry in fields.get("added_tokens") or ())
        # The oldest files state no type.
        kind = "Unigram" if isinstance(model["vocab"], list) else "WordPiece"
        kind = model.get("type", "BPE" if "merges" in model else kind)
        if kind == "BPE" and not isinstance(model["merges"], list):
            raise TypeError
    if pipeline.lookup.get("byte_fallback") and "<0x09>" not in tokens and "\t" in tokens:
        tokens[tokens.index("\t")] = "<0x09>"  # transformers respelled Gemma's piece for a tab
    ranked = b"".join(merges) if kind == "BPE" else None
    return Vocabulary(kind, tokens, ranked, scores or None, pipeline, added=added)


def _place(tokens: list[str | None], entries: Iterable[tuple[str, int]], file: str) -> None:
    """Two texts that claim one id are both kept."""
    for text, at in entries:
        if at < 0 or type(text) is not str:
            raise TypeError
        if at >= len(tokens):
            if at > MAX_TOKEN_ID:
                raise LimitError(f"{file} has a token's id past the limit of {MAX_TOKEN_ID:,}")
            tokens += [None] * (at + 1 - len(tokens))
        earlier = tokens[at]
        tokens[at] = text if earlier is None or earlier == text else f"{earlier} or {text}"


def _add_tokens(
    tokens: list[str | None], entries: list[Added], file: str
) -> dict[int, set[tuple[str, ...]]]:
    added: dict[int, set[tuple[str, ...]]] = {}
    for entry in entries:
        added.setdefault(entry.id, set()).update([] if entry.options is None else [entry.options])
        if entry.id < len(tokens):  # it may take the place of a reserved one
            tokens[entry.id] = None
    _place(tokens, dict.fromkeys((entry.text, entry.id) for entry in entries), file)
    return added


def _family(config: Mapping[str, Any], files: Files) -> str:
    name = config.get("tokenizer_class") or (read_object(files, "config.json") or {}).get(
        "model_type"
    )
    return re.sub(r"tokenizer(fast)?$|-", "", str(name).lower())


def _roles(fields: Mapping[str, Any]) -> dict[str, set[str | None]]:
    roles: dict[str, set[str | None]] = {}
    for role in ROLES:
        if (key := f"{role}_token") in fields:
            text = fields[key]["content"] if isinstance(fields[key], dict) else fields[key]
            if not isinstance(text, str | None):
                raise TypeError
            roles[role] = {text}
    return roles


def _further_specials(config: Mapping[str, Any]) -> list[str]:
    """The special tokens that have no role."""
    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    entries = listed.values() if isinstance(listed, dict) else listed
    texts = [entry["content"] if isinstance(entry, dict) else entry for entry in entries]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError
    return list(dict.fromkeys(texts))


def _flags(config: Mapping[str, Any], vocabulary: Vocabulary, family: str) -> dict[str, set[bool]]:
    flags = {flag: {bool(config[flag])} for flag in _FLAGS if config.get(flag) is not None}
    for flag, value in vocabulary.pipeline.flags().items() if vocabulary.pipeline else ():
        flags.setdefault(flag, set()).add(value)
    if vocabulary.kind == "WordPiece":
        flags.setdefault("strip_accents", flags.setdefault("do_lower_case", {True}))
        flags.setdefault("tokenize_chinese_chars", {True})
    if family in ("llama", "gemma", "t5"):
        flags.setdefault("add_bos_token", {family != "t5"})
        flags.setdefault("add_eos_token", {family == "t5"})
    flags.setdefault("split_special_tokens", {False})
    return flags
