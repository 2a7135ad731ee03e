"""The parts that sentence-transformers and diffusers assemble a model from."""

from __future__ import annotations

import posixpath

from tensorctl_engine.formats.settings.files import Files, read_json, read_object
from tensorctl_engine.io.validation import damaged

MODULES = "modules.json"
_INDEX = "model_index.json"
_POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}


def part_configs(files: Files) -> list[str]:
    """The file that lists the parts, and then each part's own config."""
    if MODULES in files:
        index, folders = MODULES, set(_module_types(files))
    elif _INDEX in files:
        index, folders = _INDEX, set(read_object(files, _INDEX) or {})
    else:
        return []
    configs = [
        path
        for path in sorted(files)
        if path.endswith("config.json") and "/" in path and posixpath.dirname(path) in folders
    ]
    return [index, *configs, *({"sentence_bert_config.json"} & set(files))]


def pooling(files: Files) -> str | None:
    """How sentence-transformers makes one vector of a text's tokens, if the folder says."""
    for folder, kind in _module_types(files).items():
        if kind.endswith("Pooling"):
            stated = read_object(files, f"{folder}/config.json") or {}
            flags = (key.removeprefix("pooling_mode_") for key in stated if stated[key] is True)
            modes = [_POOLING_FLAGS.get(flag, flag) for flag in flags if flag != "include_prompt"]
            return " and ".join(modes) or stated.get("pooling_mode")
    return None


def beyond_the_mean(files: Files) -> list[str]:
    """The steps that sentence-transformers would not take for a folder that lists no modules."""
    kinds = (kind.rpartition(".")[2] for kind in _module_types(files).values())
    steps = [kind for kind in kinds if kind not in ("Transformer", "Pooling")]
    mode = pooling(files)
    return steps if mode in (None, "mean") else [f"{mode} pooling", *steps]


def _module_types(files: Files) -> dict[str, str]:
    """By each module's folder."""
    modules = read_json(files[MODULES]) if MODULES in files else []
    if not (isinstance(modules, list) and all(isinstance(each, dict) for each in modules)):
        raise damaged(files[MODULES].name, "it is not a JSON list of modules")
    return {str(each.get("path")): str(each.get("type")) for each in modules}
