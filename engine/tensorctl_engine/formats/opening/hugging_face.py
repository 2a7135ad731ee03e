"""What Hugging Face's loaders take from a model's folder or a cache, and what they leave."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.formats.checkpoint import Unread
from tensorctl_engine.formats.shards import NUMBERED_SHARD, indexed_shards
from tensorctl_engine.io.sources import SourceFile

CACHE_FOLDERS = ("blobs", "refs", "snapshots", ".no_exist")

# A key by which transformers, timm, diffusers or PEFT know a folder's configuration.
_MODEL_KEYS = {"model_type", "architectures", "architecture", "_class_name", "peft_type"}
_CONFIGS = ("config.json", "model_index.json", "adapter_config.json")
_MAX_CONFIG_BYTES = 16 << 20
# The first that is there is the model.
_LOADER_ORDER = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
    *("diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model.bin"),
    *("tf_model.h5", "flax_model.msgpack"),
)
_SHARD = r"([-_]\d+-of-\d+)?"
_EXPORT = re.compile(
    r"((diffusion_|open_clip_)?(pytorch_|tf_|flax_|rust_)?model(_state)?|consolidated)"
    rf"{_SHARD}(\.(b?fp?\d+|q\d\w*|u?int\d+|non_ema|ema|\d+))?{_SHARD}"
    r"\.(safetensors|bin|pth?|ckpt|h5|keras|msgpack|ot|npz|pdparams)"
    rf"(\.index(\.\w+)?(\.json)?|\.data-\d+-of-\d+|\.meta)?{_SHARD}(\.safetensors)?|"
    r"openvino_\w+\.bin|.*\.(onnx([._]data(_\d+)?)?|ort|gguf|tflite|mlmodel|mlpackage|mlmodelc)|"
    r"onnx|openvino|coreml|tflite|gguf|metal|original"
)


def model_config(folder: str, names: Collection[str]) -> dict[str, Any] | None:
    """The configuration that makes this a model's folder, if it has one."""
    import json

    for path in (os.path.join(folder, name) for name in _CONFIGS if name in names):
        with suppress(FileError, ValueError, RecursionError):
            config = os.path.isfile(path) and json.loads(
                SourceFile(path).read(0, _MAX_CONFIG_BYTES)
            )
            if isinstance(config, dict) and not _MODEL_KEYS.isdisjoint(config):
                return config
    return None


def other_exports(folder: str, names: Collection[str], config: dict[str, Any]) -> dict[str, str]:
    """The files and folders that the loader leaves, each with the file that it takes instead."""
    exports = {}
    if "adapter_model.safetensors" in names and "adapter_model.bin" in names:
        exports["adapter_model.bin"] = "adapter_model.safetensors"
    order = (str(config.get("transformers_weights")), *_LOADER_ORDER)
    if model := next((name for name in order if name in names), None):
        if (index := f"{model}.index.json") in names and _lists(folder, index, model):
            model = index
        for name in filter(_EXPORT.fullmatch, names):
            # Whether a shard belongs to the model is for its index to say.
            if model not in (name, NUMBERED_SHARD.sub("", name) + ".index.json"):
                exports[name] = model
    return exports


def _lists(folder: str, index: str, shard: str) -> bool:
    with suppress(FileError):
        if os.path.isfile(path := os.path.join(folder, index)):
            return os.path.join(folder, shard) in indexed_shards(SourceFile(path))
    return False


def is_cache(folder: str, names: Collection[str]) -> bool:
    is_named = os.path.basename(os.path.abspath(folder)).startswith("models--")
    has_snapshots = os.path.isdir(os.path.join(folder, "snapshots"))
    return has_snapshots and (is_named or ("blobs" in names and "refs" in names))


def current_snapshot(cache: str) -> tuple[str, list[Unread]]:
    """The folder of the revision that a loader takes from a cache, and what else the cache has."""
    snapshots = os.path.join(cache, "snapshots")
    revisions = sorted(name for name in os.listdir(snapshots) if not name.startswith("."))
    if os.path.isfile(main := os.path.join(cache, "refs", "main")):
        chosen = SourceFile(main).read(0, 256).decode("utf-8-sig", "replace").strip()
        if chosen not in revisions:
            raise FileError(
                f"{main} names the snapshot '{chosen}', which is missing; "
                f"download it, or name a folder in {snapshots}"
            )
    elif len(revisions) == 1:
        chosen = revisions[0]
    else:
        raise FileError(
            f"{cache} has {len(revisions)} snapshots and no refs/main to choose among them; "
            f"name a folder in {snapshots}"
        )
    unread = [
        Unread(os.path.join(snapshots, revision), f"refs/main names {chosen}", set_aside=True)
        for revision in revisions
        if revision != chosen
    ]
    if os.path.isdir(blobs := os.path.join(cache, "blobs")):
        parts = sorted(name for name in os.listdir(blobs) if name.endswith(".incomplete"))
        unread += [Unread(os.path.join(blobs, name), "an unfinished download") for name in parts]
    return os.path.join(snapshots, chosen), unread
