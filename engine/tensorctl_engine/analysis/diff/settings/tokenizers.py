"""The tokenizers of two folders."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tensorctl_engine.analysis.diff.settings.setting import (
    Doubt,
    Finding,
    Note,
    Setting,
    Words,
    by_parts,
    compared,
)
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.settings.files import Files, Within, read_object, same_bytes
from tensorctl_engine.formats.settings.pipeline import Pipeline, Slot, Step
from tensorctl_engine.formats.settings.tokenizer import (
    OPAQUE_FILES,
    VOCABULARY_FILES,
    Tokenizer,
    Vocabulary,
    are_unlike_classes,
    chat_templates,
    read_tokenizer,
    read_vocabulary,
    stated_limits,
    unpacked,
    vocabulary_files,
)

_ANY_VOCABULARY = (*VOCABULARY_FILES, *OPAQUE_FILES)
_ANY_FILE = (*_ANY_VOCABULARY, "tokenizer_config.json", "chat_template.jinja")


def compare_tokenizers(actual: Files, expected: Files) -> Iterator[Finding]:
    """Each tokenizer that both folders have, also in their subfolders."""
    paths = (posixpath.split(path) for path in expected)
    for folder in sorted({folder for folder, file in paths if file in _ANY_FILE}):
        folder += "/" if folder else ""
        ours, theirs = Within(actual, folder), Within(expected, folder)
        if has_tokenizer(ours):
            yield from _named_after(folder, _tokenizers(ours, theirs))
        else:
            yield Note("tokenizer", f"ACTUAL has no {folder}tokenizer, so none was compared")


def has_tokenizer(files: Files) -> bool:
    """Whether they state anything of one."""
    return any(name in files for name in _ANY_FILE)


def has_vocabulary(files: Files) -> bool:
    return any(name in files for name in _ANY_VOCABULARY)


def compare_templates(actual: Mapping[str, str], expected: Mapping[str, str]) -> Iterator[Setting]:
    """Chat templates, by their names."""
    for which in {**expected, **actual}:
        name = "chat template" if which == "default" else f"chat template {which}"
        ours, theirs = actual.get(which), expected.get(which)
        row = compared(name, ours, theirs, "chat_template", part="line")
        if row.position is None:
            lengths = [text and Words(f"{len(text):,} characters") for text in (ours, theirs)]
            row = row._replace(actual=lengths[0], expected=lengths[1])
        yield row


def compare_merges(actual: bytes, expected: bytes, *keys: str) -> Setting:
    if actual == expected:
        return by_parts("merges", [], expected.count(0), *keys)
    return compared("merges", unpacked(actual), unpacked(expected), *keys, part="merge")


def among(name: str, actual: Collection[Any], expected: Collection[Any], *keys: str) -> Setting:
    """A setting that a folder may state twice. Each of ACTUAL's must be one of EXPECTED's."""
    strays = sorted((value for value in actual if value not in expected), key=repr)
    allowed = sorted(expected, key=repr)
    ours = (strays or sorted(actual, key=repr))[0]
    return Setting(name, ours, allowed[0] if len(allowed) == 1 else allowed, not strays, keys)


def _named_after(prefix: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    for finding in findings:
        if prefix and isinstance(finding, Setting) and finding.part in ("token", "merge"):
            finding = finding._replace(part="item")
        yield finding._replace(name=prefix + finding.name)


def _tokenizers(actual: Files, expected: Files) -> Iterator[Finding]:
    our_files, their_files = vocabulary_files(actual), vocabulary_files(expected)
    shared = [name for name in their_files if name in our_files]
    opaque = [n for n in _ANY_VOCABULARY if n in actual and n in expected and n not in shared]
    for name in opaque:
        if same_bytes(actual[name], expected[name]):
            yield Setting(name, Words("the same bytes"), Words("the same bytes"), True)
        else:
            yield Doubt(name, f"{name} differs, and tensorctl does not read such a file")
    if our_files and their_files:
        # A loader takes the first file that it finds, and a slow tokenizer takes one of the others.
        ours, theirs = (
            read_tokenizer(actual, our_files[0]),
            read_tokenizer(expected, their_files[0]),
        )
        yield from _vocabularies(ours.vocabulary, theirs.vocabulary)
        yield from _special_tokens(ours, theirs, our_files[0] == their_files[0])
        yield from _limits(actual, expected, ours.vocabulary, theirs.vocabulary)
        for name in shared:
            parts = [name, *(["merges.txt"] if name == "vocab.json" else [])]
            is_first = name == our_files[0] == their_files[0]
            if not is_first and not all(_is_copy(part, actual, expected) for part in parts):
                others = _vocabularies(
                    read_vocabulary(actual, name), read_vocabulary(expected, name)
                )
                yield from _named_after(f"{name}: ", others)
    else:
        yield from _special_tokens(
            read_tokenizer(actual, None), read_tokenizer(expected, None), False
        )
        if has_vocabulary(expected) and not opaque:
            yield Doubt(
                "vocabulary", "ACTUAL has a tokenizer, but no file with EXPECTED's vocabulary"
            )
    configs = (read_object(side, "tokenizer_config.json") or {} for side in (actual, expected))
    our_class, their_class = (config.get("tokenizer_class") for config in configs)
    if are_unlike_classes(our_class, their_class):
        yield compared("tokenizer_class", our_class, their_class)
    yield from compare_templates(chat_templates(actual), chat_templates(expected))


def _limits(
    actual: Files, expected: Files, ours: Vocabulary, theirs: Vocabulary
) -> Iterator[Finding]:
    """How a text is padded and cut, where both sides say so.

    A tokenizer.json keeps those of the last call before it was saved, which transformers ignores.
    """
    our_last, their_last = (
        each.pipeline.limits if each.pipeline else {} for each in (ours, theirs)
    )
    our_stated, their_stated = stated_limits(actual), stated_limits(expected)
    # sentence-transformers saves its own limit as the tokenizer's.
    own_limit = (read_object(expected, "sentence_bert_config.json") or {}).get("max_seq_length")
    for key in {**their_stated, **their_last}:
        both = [(our_stated, their_stated), (our_last, their_last)]
        pairs = [(one[key], other[key]) for one, other in both if key in one and key in other]
        allowed = (their_stated.get(key), own_limit if key == "model_max_length" else None)
        rows = [compared(key, *pair) for pair in pairs]
        rows = [row._replace(agrees=row.agrees or row.actual in allowed) for row in rows]
        yield from sorted(rows, key=lambda row: row.agrees)[:1]
    if (length := our_last.get(key := "model_max_length")) and key not in their_last:
        text = f"only ACTUAL's tokenizer.json cuts a text at {length} tokens"
        yield Note(key, f"{text}, which transformers ignores and the tokenizers library does not")


def _is_copy(name: str, actual: Files, expected: Files) -> bool:
    return name in actual and name in expected and same_bytes(actual[name], expected[name])


def _vocabularies(actual: Vocabulary, expected: Vocabulary) -> Iterator[Finding]:
    if bool(actual.pieces) == bool(expected.pieces):  # Unigram's pieces may be converted to BPE's
        yield compared("tokenizer type", actual.kind, expected.kind)
    yield compared("vocabulary", actual.tokens, expected.tokens, part="token")
    if actual.merges is not None and expected.merges is not None:
        yield compare_merges(actual.merges, expected.merges)
    if actual.scores and expected.scores:
        # A tokenizer.json gives scores to the added tokens too.
        count = min(len(actual.scores), len(expected.scores))
        yield compared("token scores", actual.scores[:count], expected.scores[:count], part="item")
    if actual.pieces and expected.pieces:
        yield compared("token types", actual.pieces.types, expected.pieces.types, part="item")
        for key, value in expected.pieces.options.items():
            yield compared(f"normalising: {key}", actual.pieces.options[key], value)
    if actual.pipeline and expected.pipeline:
        yield from _pipelines(actual.pipeline, expected.pipeline, expected.tokens)
    elif expected.pipeline:
        yield Doubt("splitting", "ACTUAL lacks the tokenizer.json that says how text is split")


def _pipelines(actual: Pipeline, expected: Pipeline, tokens: list[str | None]) -> Iterator[Setting]:
    def steps(name: str, ours: list[Step], theirs: list[Step], key: str) -> Setting:
        texts = (Words(" + ".join(map(str, side))) or None for side in (ours, theirs))
        return Setting(name, next(texts), next(texts), ours == theirs, (key,))

    def word(slot: Slot) -> str:
        content = slot.content
        text = tokens[content] if isinstance(content, int) and content < len(tokens) else None
        return f"{text or content}:{slot.segment}" if slot.segment else str(text or content)

    def slots(name: str, ours: list[Slot], theirs: list[Slot]) -> Setting:
        texts = (" ".join(map(word, side)) for side in (ours, theirs))
        return Setting(name, next(texts), next(texts), ours == theirs, ("post_processor",))

    yield steps("normalising", actual.normalising, expected.normalising, "normalizer")
    yield steps("splitting", actual.splitting, expected.splitting, "pre_tokenizer")
    yield steps("decoding", actual.decoding, expected.decoding, "decoder")
    yield slots("tokens around a text", actual.single, expected.single)
    yield slots("tokens around a pair", actual.pair, expected.pair)
    for key in {**expected.lookup, **actual.lookup}:
        yield compared(key, actual.lookup.get(key), expected.lookup.get(key))


def _special_tokens(actual: Tokenizer, expected: Tokenizer, alike: bool) -> Iterator[Setting]:
    """`alike` is whether both come from one kind of file, and so list the same added tokens."""
    for role, texts in expected.roles.items():
        if role not in actual.roles and role not in expected.stated:
            continue  # only the default of one side's class is known
        row = among(f"{role} token", actual.roles.get(role, {None}), texts, f"{role}_token")
        yield row if role in actual.stated else row._replace(unstated_in=Side.ACTUAL)
    for flag, values in expected.flags.items():
        if flag in actual.flags:
            yield among(flag, actual.flags[flag], values)

    def matching(statements: set[tuple[str, ...]] | None) -> str:
        if statements is None:
            return "an ordinary token"
        return " or ".join(", ".join(("added", *each)) for each in sorted(statements or [()]))

    differing = []
    for at in sorted({*actual.added, *expected.added}):
        ours, theirs = actual.added.get(at), expected.added.get(at)
        is_one_sided = alike and (ours is None) != (theirs is None)
        if is_one_sided or (ours and theirs and not ours <= theirs):
            differing.append((at, Words(matching(ours)), Words(matching(theirs))))
    yield by_parts("added tokens", differing, len(expected.added), part="id")
