"""The configs of two folders."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from typing import Any

from tensorctl_engine.analysis.diff.settings.setting import (
    Finding,
    Note,
    Setting,
    compare_stated,
    compared,
    name_of,
)
from tensorctl_engine.formats.settings.config import (
    Config,
    is_part,
    read_config,
    stop_tokens,
    with_defaults,
)
from tensorctl_engine.formats.settings.files import Files, Within, read_json

# Those of transformers, peft, diffusers, sentence-transformers, timm, and Meta's and Mistral's own.
_CONFIGS = (
    *("config.json", "adapter_config.json", "preprocessor_config.json", "processor_config.json"),
    *("model_index.json", "scheduler_config.json", "sentence_bert_config.json", "params.json"),
)


def compare_configs(actual: Files, expected: Files) -> Iterator[Finding]:
    """Each config that both folders have, also in their subfolders."""
    for path in sorted(expected, key=lambda path: (path.count("/"), path != "config.json", path)):
        folder, file = posixpath.split(path)
        if file not in (*_CONFIGS, "modules.json"):
            continue
        if path not in actual:
            if path == "config.json":
                yield Note("config", "ACTUAL has no config.json, so its settings were not compared")
        elif file == "modules.json":
            yield compared(path, read_json(actual[path]), read_json(expected[path]))
        elif file == "config.json":
            folder += "/" if folder else ""
            yield from _models(Within(actual, folder), Within(expected, folder), folder)
        else:
            ours, theirs = read_config(actual, path), read_config(expected, path)
            prefix = "" if path == "adapter_config.json" else f"{path.removesuffix('.json')}/"
            yield from _settings(ours or {}, theirs or {}, prefix)


def _models(actual: Files, expected: Files, prefix: str) -> Iterator[Setting]:
    ours, theirs = read_config(actual) or {}, read_config(expected) or {}
    our_stops, their_stops = stop_tokens(actual, ours), stop_tokens(expected, theirs)
    for row in _settings(ours, theirs, prefix):
        # Some converters copy the generation config's stop tokens into the config.
        is_copied = row.name == f"{prefix}eos_token_id" and ours.get("eos_token_id") == their_stops
        yield row._replace(agrees=True) if is_copied and their_stops else row
    generates = any("generation_config.json" in side for side in (actual, expected))
    if generates and (our_stops or their_stops):
        yield compared(f"{prefix}stop tokens", our_stops, their_stops, "eos_token_id")


def _settings(actual: Config, expected: Config, prefix: str) -> Iterator[Setting]:
    def judge(key: str, ours: Any, theirs: Any) -> Setting:
        return compared(prefix + name_of(key), ours, theirs, prefix + key)

    parts = [k for k in expected if is_part(k, expected[k]) and is_part(k, actual.get(k))]
    filled = with_defaults(actual), with_defaults(expected)
    own = [{k: v for k, v in side.items() if k not in parts} for side in (actual, expected)]
    yield from compare_stated(own[0], own[1], filled, judge)
    for key in parts:
        yield from _settings(actual[key], expected[key], f"{prefix}{key}.")
