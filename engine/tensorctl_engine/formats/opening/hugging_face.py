"""What Hugging Face's loaders take from a model's folder or a cache, and what they leave."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.formats.checkpoint import Unread
from tensorctl_engine.formats.opening.listing import Listing
from tensorctl_engine.formats.shards import NUMBERED_SHARD, indexed_shards
from tensorctl_engine.io.stores import Kind, kind_of, open_file

CACHE_FOLDERS = {"blobs", "refs", "snapshots", ".no_exist"}

# A key by which transformers, timm, diffusers or PEFT know a folder's configuration.
_MODEL_KEYS = {"model_type", "architectures", "architecture", "_class_name", "peft_type"}
_PIPELINE_CONFIG = "model_index.json"
_CONFIGS = (_PIPELINE_CONFIG, "config.json", "adapter_config.json")
_MAX_CONFIG_BYTES = 16 << 20
# The first that is there is the model.
_LOADER_ORDER = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
    *("diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model.bin"),
    *("tf_model.h5", "flax_model.msgpack"),
)
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_SHARD = r"([-_]\d+-of-\d+)?"
_VARIANT = r"\.(b?fp?\d+|q\d\w*|u?int\d+|non_ema|ema|\d+)"
_FOR_OTHER_RUNTIMES = (
    r"openvino_\w+\.bin|.*\.(onnx([._]data(_\d+)?)?|ort|gguf|tflite|mlmodel|mlpackage|mlmodelc)|"
    r"onnx|openvino|coreml|tflite|gguf|metal"
)
_EXPORT = re.compile(
    r"((diffusion_|open_clip_)?(pytorch_|tf_|flax_|rust_)?model(_state)?|consolidated)"
    rf"{_SHARD}({_VARIANT})?{_SHARD}"
    r"\.(safetensors|bin|pth?|ckpt|h5|keras|msgpack|ot|npz|pdparams)"
    rf"(\.index(\.\w+)?(\.json)?|\.data-\d+-of-\d+|\.meta)?{_SHARD}(\.safetensors)?|"
    rf"{_FOR_OTHER_RUNTIMES}|original"
)
# What a loader takes when it is asked for a variant, and what other libraries' loaders take.
_ALSO_LOADED = re.compile(
    rf"(model|diffusion_pytorch_model){_VARIANT}\.safetensors|"
    rf"(diffusion_)?pytorch_model{_VARIANT}\.bin|"
    rf"(diffusion_)?(pytorch_)?model\.(safetensors|bin)\.index{_VARIANT}\.json|"
    r"(tf_model\.h5|flax_model\.msgpack|model_state\.pdparams)(\.index\.json)?|"
    r"(open_clip_\w+|gptq_model-[\w-]+)\.(safetensors|bin)|"
    r"consolidated(\.\d+)?\.(safetensors|pth)(\.index\.json)?|mp_rank_\d+.*|(__0)?\.metadata|"
    rf"{_FOR_OTHER_RUNTIMES}"
)


class ModelConfig(NamedTuple):
    """The file that makes a folder a model's."""

    name: str
    fields: dict[str, Any]


def model_config(folder: Listing) -> ModelConfig | None:
    import json

    for name in _CONFIGS:
        if folder.files.get(name) is Kind.FILE:
            text = open_file(folder.join(name)).read(0, _MAX_CONFIG_BYTES)
            with suppress(ValueError, RecursionError):
                fields = json.loads(text)
                if isinstance(fields, dict) and not _MODEL_KEYS.isdisjoint(fields):
                    return ModelConfig(name, fields)
    return None


def other_exports(folder: Listing, config: ModelConfig | None) -> dict[str, str]:
    """The files and folders that the loader leaves, each with the file that it takes instead."""
    exports = {}
    adapter, older_adapter = _ADAPTERS
    if adapter in folder.files and older_adapter in folder.files:
        exports[older_adapter] = adapter
    if model := _loaded_file(folder, config):
        for name in filter(_EXPORT.fullmatch, folder.names):
            # Whether a shard belongs to the model is for its index to say.
            if model not in (name, NUMBERED_SHARD.sub("", name) + ".index.json"):
                exports[name] = model
    return exports


def missing_weights(folder: Listing, config: ModelConfig) -> str | None:
    """The name that the loader of `config` looks for first, if no loader would find weights."""
    has_adapter = any(name in folder.files for name in _ADAPTERS)
    if config.name == _PIPELINE_CONFIG or (has_adapter and "adapter_config.json" in folder.files):
        return None
    if named := config.fields.get("transformers_weights"):
        return None if named in folder.names else str(named)
    if any(map(_ALSO_LOADED.fullmatch, folder.names)):
        return None
    if config.name == "adapter_config.json":
        return _ADAPTERS[0]
    if _loaded_file(folder, config):
        return None
    is_diffusers = "_class_name" in config.fields
    return "diffusion_pytorch_model.safetensors" if is_diffusers else "model.safetensors"


def _loaded_file(folder: Listing, config: ModelConfig | None) -> str | None:
    named = config.fields.get("transformers_weights") if config else None
    model = next((name for name in (str(named), *_LOADER_ORDER) if name in folder.files), None)
    if model and folder.files.get(index := f"{model}.index.json") is Kind.FILE:
        source = open_file(folder.join(index))
        with suppress(FileError):
            if folder.join(model) in indexed_shards(source):
                return index
    return model


def is_cache(folder: Listing) -> bool:
    is_named = os.path.basename(os.path.abspath(folder.path)).startswith("models--")
    has_parts = "blobs" in folder.folders and "refs" in folder.folders
    return "snapshots" in folder.folders and (is_named or has_parts)


def current_snapshot(cache: Listing) -> tuple[str, list[Unread]]:
    """The folder of the revision that a loader takes from a cache, and what else the cache has."""
    snapshots = cache.inner("snapshots")
    revisions = [name for name in snapshots.names if not name.startswith(".")]
    if kind_of(main := os.path.join(cache.path, "refs", "main")) is Kind.FILE:
        chosen = open_file(main).read(0, 256).decode("utf-8-sig", "replace").strip()
        if chosen not in revisions:
            raise FileError(
                f"{main} names the snapshot '{chosen}', which is missing; "
                f"download it, or name a folder in {snapshots.path}"
            )
    elif len(revisions) == 1:
        chosen = revisions[0]
    else:
        raise FileError(
            f"{cache.path} has {len(revisions)} snapshots and no refs/main to choose among them; "
            f"name a folder in {snapshots.path}"
        )
    unread = [
        Unread(snapshots.join(revision), f"refs/main names {chosen}", set_aside=True)
        for revision in revisions
        if revision != chosen
    ]
    if "blobs" in cache.folders:
        blobs = cache.inner("blobs")
        parts = [name for name in blobs.files if name.endswith(".incomplete")]
        unread += [Unread(blobs.join(name), "an unfinished download") for name in parts]
    return snapshots.join(chosen), unread
