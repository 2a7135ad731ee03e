"""The configs of two folders."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from tensorctl_engine.analysis.diff.settings.setting import (
    Doubt,
    Finding,
    Note,
    Setting,
    compare_stated,
    compared,
    name_of,
)
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.assembly import MODULES, beyond_the_mean, part_configs
from tensorctl_engine.formats.settings.config import (
    OF_SAMPLING,
    Config,
    is_part,
    read_config,
    stop_tokens,
    with_defaults,
)
from tensorctl_engine.formats.settings.files import Files, Within, read_json, read_object

_GENERATION = "generation_config.json"
_ADAPTER = "adapter_config.json"
_SENTENCES = "config_sentence_transformers.json"
# Those of transformers, peft, diffusers, sentence-transformers, timm, OpenCLIP, Meta and Mistral.
_CONFIGS = (
    *("config.json", "adapter_config.json", "preprocessor_config.json", "processor_config.json"),
    *("model_index.json", "scheduler_config.json", "sentence_bert_config.json", "params.json"),
    *("video_preprocessor_config.json", "open_clip_config.json"),
)
# The tokens that a generation starts with, or must or may not make, as Whisper's languages.
_OF_PROMPTING = re.compile(r"(?!bos|eos|pad)\w+_token_id|\w+_to_id|\w*suppress_tokens|forced_\w+")
READ_FILES = (*_CONFIGS, MODULES, _SENTENCES, _GENERATION)


def compare_configs(actual: Checkpoint, expected: Checkpoint) -> Iterator[Finding]:
    """Each config that both folders have, also in their subfolders."""
    # A tool that changes the output matrix alone unties it, and the tensors show if it is right.
    has_outputs = all(
        any(str(saved.name).endswith("lm_head.weight") for saved in side.tensors)
        for side in (actual, expected)
    )
    for row in _configs(actual.side_files, expected.side_files):
        if isinstance(row, Setting) and row.name.endswith("tie_word_embeddings"):
            row = row._replace(agrees=row.agrees or (has_outputs and row.actual is False))
        yield row


def _configs(actual: Files, expected: Files) -> Iterator[Finding]:
    lost = []
    yield from _lost_parts(actual, expected)
    for path in sorted(expected, key=lambda path: (path.count("/"), path != "config.json", path)):
        folder, file = posixpath.split(path)
        if file not in READ_FILES or file == _GENERATION:
            continue
        if path not in actual:
            lost.append(path)
        elif file == _SENTENCES:
            yield from _prompts(read_object(actual, path) or {}, read_object(expected, path) or {})
        elif file == MODULES:
            yield compared(path, read_json(actual[path]), read_json(expected[path]))
        elif file == "config.json":
            folder += "/" if folder else ""
            yield from _models(Within(actual, folder), Within(expected, folder), folder)
        else:
            ours, theirs = read_config(actual, path), read_config(expected, path)
            prefix = "" if path == _ADAPTER else f"{path.removesuffix('.json')}/"
            yield from _settings(ours or {}, theirs or {}, prefix)
    if not all("config.json" in side for side in (actual, expected)) and all(
        _GENERATION in side for side in (actual, expected)
    ):
        yield from _generation(actual, expected, stop_tokens(actual, {}), stop_tokens(expected, {}))
    if _ADAPTER in actual and _ADAPTER not in expected and "config.json" in actual:
        yield Doubt(_ADAPTER, f"ACTUAL has an {_ADAPTER}, so a loader may take it for an adapter")
    if lost:
        yield Note("config", f"not compared, since ACTUAL has no such file: {some(lost, 3)}")


def _lost_parts(actual: Files, expected: Files) -> Iterator[Doubt]:
    """A model may be saved without its assembly, unless sentence-transformers then misreads it."""
    parts = part_configs(expected)
    if any(path in actual for path in parts):
        for path in parts:
            if path not in actual:
                yield Doubt(path, f"ACTUAL lacks {path}, though it has other parts of that model")
    elif "config.json" in actual and (steps := beyond_the_mean(expected)):
        text = f"ACTUAL lacks the {MODULES} by which sentence-transformers applies {some(steps, 3)}"
        yield Doubt(MODULES, text)


def _models(actual: Files, expected: Files, prefix: str) -> Iterator[Finding]:
    ours, theirs = read_config(actual) or {}, read_config(expected) or {}
    if theirs and not ours:  # such as one that says only how the weights are quantised
        yield Note(
            "config", f"ACTUAL's {prefix}config.json states no settings, so none were compared"
        )
        return
    our_stops, their_stops = stop_tokens(actual, ours), stop_tokens(expected, theirs)
    for row in _settings(ours, theirs, prefix):
        # Some converters copy the generation config's stop tokens into the config.
        is_copied = row.name == f"{prefix}eos_token_id" and ours.get("eos_token_id") == their_stops
        yield row._replace(agrees=True) if is_copied and their_stops else row
    if any(_GENERATION in side for side in (actual, expected)):
        rows = _generation(actual, expected, our_stops, their_stops)
        yield from (row._replace(name=prefix + row.name) for row in rows)


def _generation(
    actual: Files, expected: Files, our_stops: list[Any], their_stops: list[Any]
) -> Iterator[Setting]:
    """Where a generation starts and stops. How it samples is its user's choice."""
    if our_stops or their_stops:
        yield compared("stop tokens", our_stops, their_stops, "eos_token_id")
    ours, theirs = (read_config(side, _GENERATION) or {} for side in (actual, expected))
    if ours.get(key := "stop_strings") or theirs.get(key):
        yield compared("stop strings", ours.get(key), theirs.get(key), key)
    for key in filter(_OF_PROMPTING.fullmatch, theirs):
        if None not in (ours.get(key), theirs[key]):
            name = "start token" if key == "decoder_start_token_id" else f"generation_config/{key}"
            yield compared(name, ours[key], theirs[key], key)


def _prompts(actual: Config, expected: Config) -> Iterator[Setting]:
    """What sentence-transformers puts before a text. Saving again adds empty prompts."""

    def filled(prompts: Any) -> Any:
        if isinstance(prompts, dict):
            return {name: text for name, text in prompts.items() if text}
        return prompts or {}

    ours, theirs = filled(actual.get("prompts")), filled(expected.get("prompts"))
    if ours or theirs:
        yield compared("prompts", ours, theirs, part="prompt")
        key = "default_prompt_name"
        yield compared(key, actual.get(key), expected.get(key))


def _settings(actual: Config, expected: Config, prefix: str) -> Iterator[Setting]:
    def judge(key: str, ours: Any, theirs: Any) -> Setting:
        row = compared(prefix + name_of(key), ours, theirs, prefix + key)
        is_image_size = key in ("size", "crop_size") and _is_one_size(ours, theirs)
        return row._replace(agrees=True) if is_image_size else row

    parts = [
        key for key in expected if is_part(key, expected[key]) and is_part(key, actual.get(key))
    ]
    left_out = {*parts, *filter(OF_SAMPLING.fullmatch, actual.keys() ^ expected.keys())}
    ours, theirs = ({k: side[k] for k in side if k not in left_out} for side in (actual, expected))
    yield from compare_stated(ours, theirs, (with_defaults(actual), with_defaults(expected)), judge)
    for key in parts:
        yield from _settings(actual[key], expected[key], f"{prefix}{key}.")


def _is_one_size(one: Any, other: Any) -> bool:
    """Saving again turns 224 into {"height": 224, "width": 224}."""
    number, named = (one, other) if isinstance(other, dict) else (other, one)
    return isinstance(named, dict) and all(size in (number, None) for size in named.values())
