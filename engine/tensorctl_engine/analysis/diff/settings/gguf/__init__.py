"""The settings of a GGUF, against a model's folder or against another GGUF."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from tensorctl_engine.analysis.diff.settings.gguf.model import TABLES, against_config
from tensorctl_engine.analysis.diff.settings.gguf.runtime import (
    STOP_KEYS,
    TOKENIZER,
    Keys,
    stops_anyway,
    under,
    with_runtime_defaults,
)
from tensorctl_engine.analysis.diff.settings.gguf.tokenizer import against_tokenizer
from tensorctl_engine.analysis.diff.settings.setting import (
    Finding,
    Note,
    Setting,
    TensorNames,
    Words,
    compare_stated,
    compared,
)
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint

_DESCRIPTION = re.compile(
    r"general\.(?!architecture$).*|(quantize|split|training|imatrix)\..*|"
    r"tokenizer\.(huggingface\.json|chat_templates)|adapter\.lora\.task_name"
)
# The name of each long setting, and what its parts are.
_LONG = {
    "tokenizer.ggml.tokens": ("vocabulary", "token"),
    "tokenizer.ggml.merges": ("merges", "merge"),
    "tokenizer.ggml.scores": ("token scores", "item"),
    "tokenizer.ggml.token_type": ("token types", "item"),
    "tokenizer.chat_template": ("chat template", "line"),
}


def note_tables(actual: Checkpoint, expected: Checkpoint, taken: TensorNames) -> None:
    """Add to `taken` the tensors that a converter computed from a config."""
    for side, ours, theirs in ((Side.ACTUAL, actual, expected), (Side.EXPECTED, expected, actual)):
        for prefix in () if theirs.gguf_keys else ours.gguf_keys:
            taken.if_unpaired[side].update(prefix + table for table in TABLES)


def compare_keys(actual: Checkpoint, expected: Checkpoint) -> Iterator[Finding]:
    """All but the tokenizer's."""
    return _compare(actual, expected, against_config, of_tokenizer=False)


def compare_tokenizer(actual: Checkpoint, expected: Checkpoint) -> Iterator[Finding]:
    return _compare(actual, expected, against_tokenizer, of_tokenizer=True)


def _compare(
    actual: Checkpoint,
    expected: Checkpoint,
    against_folder: Callable[[Checkpoint, str, Checkpoint], Iterator[Finding]],
    *,
    of_tokenizer: bool,
) -> Iterator[Finding]:
    if actual.gguf_keys and expected.gguf_keys:
        pairs = [(start, start) for start in expected.gguf_keys if start in actual.gguf_keys]
        if len(actual.gguf_keys) == len(expected.gguf_keys) == 1:
            pairs = list(zip(actual.gguf_keys, expected.gguf_keys, strict=True))
        for ours, theirs in pairs:
            yield from _two_ggufs(actual.gguf_keys[ours], expected.gguf_keys[theirs], of_tokenizer)
        return
    gguf, folder = (actual, expected) if actual.gguf_keys else (expected, actual)
    for prefix, keys in gguf.gguf_keys.items():
        if keys.get("general.architecture") == "clip":  # a projector beside its model
            continue
        for finding in against_folder(gguf, prefix, folder):
            yield (
                finding.flipped() if gguf is expected and isinstance(finding, Setting) else finding
            )


def _two_ggufs(actual: Keys, expected: Keys, of_tokenizer: bool) -> Iterator[Finding]:
    def settings(keys: Keys) -> dict[str, Any]:
        chosen = (key for key in keys if key.startswith("tokenizer.") == of_tokenizer)
        return {key: keys[key] for key in chosen if not _DESCRIPTION.fullmatch(key)}

    def judge(key: str, ours: Any, theirs: Any) -> Setting:
        name, part = _LONG.get(key, (key, None))
        row = compared(name, ours, theirs, key, part=part)
        if key.removeprefix(TOKENIZER) in STOP_KEYS and None in (ours, theirs):
            return row._replace(agrees=stops_anyway(ours or theirs, under(expected, TOKENIZER)))
        return (
            row._replace(actual=Words("the same"), expected=Words("the same"))
            if part and row.agrees
            else row
        )

    ours, theirs = settings(actual), settings(expected)
    if ("tokenizer.ggml.tokens" in ours) != ("tokenizer.ggml.tokens" in theirs):
        yield Note("tokenizer", "only one side has a tokenizer, so none was compared")
        return
    templates = dict.fromkeys(key for key in ours if key.startswith("tokenizer.chat_template"))
    filled = with_runtime_defaults(ours), templates | with_runtime_defaults(theirs)
    yield from compare_stated(ours, theirs, filled, judge)
