"""What two folders say of their quantisation, where decoding has not put that to the test."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tensorctl_engine.analysis.diff.settings.setting import Doubt, Finding, Setting, compared
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.encodings.config import read_config as read_quantization
from tensorctl_engine.formats.settings.config import read_config
from tensorctl_engine.formats.settings.files import Within

_NAME = "quantization_config"
# These say who chose the codes and how, or which kernel to use, and not what the codes mean.
_DESCRIPTION = re.compile(
    r"_.*|meta|calibrated|observer.*|global_compression_ratio|dataset|tokenizer|damp_.*|"
    r"true_sequential|batch_size|model_(seqlen|name_or_path|file_base_name)|cache_block_outputs|"
    r"(use_)?exllama.*|backend|use_cuda_fp16"
)
# AWQ's version is its layout, such as "gemm". The others' is that of a library.
_RELEASE = re.compile(r"\d+\.\d+.*")


def compare_quantization(actual: Checkpoint, expected: Checkpoint) -> Iterator[Finding]:
    """Equal codes mean equal weights only under equal configs. Both sides are folders."""
    if any(saved.encoding for side in (actual, expected) for saved in side.tensors):
        if _has_unannounced_codes(actual):
            cause = "ACTUAL's config.json does not tell a loader that its weights are quantised"
            yield Doubt(_NAME, cause)
        yield from _beyond_the_weights(actual, expected)
        return
    for path in sorted(expected.side_files):
        if posixpath.basename(path) != "config.json" or path not in actual.side_files:
            continue
        folder = path.removesuffix("config.json")
        ours, theirs = (
            read_quantization(Within(side.side_files, folder)) for side in (actual, expected)
        )
        if ours and theirs:
            yield from _settings(ours, theirs, folder + _NAME)
        elif ours or theirs:
            methods = (str(side["quant_method"]) if side else None for side in (ours, theirs))
            yield compared(folder + _NAME, next(methods), next(methods), _NAME)


def _beyond_the_weights(actual: Checkpoint, expected: Checkpoint) -> Iterator[Finding]:
    """What a config has a runtime do, of which decoding its weights shows nothing."""
    ours, theirs = (read_quantization(side.side_files) for side in (actual, expected))
    if (ours.get(key := "transform_config") or None) != (theirs.get(key) or None):
        yield Doubt(key, f"the {key} differs, by which a runtime rotates weights or activations")
    cache = ours.get(key := "kv_cache_scheme")
    is_static = isinstance(cache, dict) and not cache.get("dynamic")
    if is_static and not any(
        str(s.name).endswith((".k_scale", ".kv_scale")) for s in actual.tensors
    ):
        yield Doubt(key, f"ACTUAL's {key} has static scales, but there is no tensor k_scale")


def _has_unannounced_codes(side: Checkpoint) -> bool:
    has_codes = any(s.encoding and s.format not in ("gguf", "onnx") for s in side.tensors)
    if not has_codes or read_quantization(side.side_files):
        return False
    # Some tools say it in a file of their own, such as hf_quant_config.json.
    if any("quant" in name for name in side.side_files):
        return False
    return "model_type" in (read_config(side.side_files) or {})


def _settings(
    actual: Mapping[str, Any], expected: Mapping[str, Any], path: str
) -> Iterator[Setting]:
    for key in {**expected, **actual}:
        ours, theirs, name = actual.get(key), expected.get(key), f"{path}.{key}"
        is_release = key == "version" and _RELEASE.fullmatch(str(theirs or ours))
        if is_release or _DESCRIPTION.fullmatch(key):
            continue
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _settings(ours, theirs, name)
        elif key in actual and key in expected:
            yield compared(name, _plain(ours), _plain(theirs), _NAME)
        elif theirs:
            yield compared(name, None, theirs, _NAME)._replace(unstated_in=Side.ACTUAL)
        elif ours and isinstance(ours, dict):  # saving again adds plain keys, but no whole part
            yield compared(name, ours, None, _NAME)._replace(unstated_in=Side.EXPECTED)


def _plain(value: Any) -> Any:
    """Lists of layers are in no order."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = sorted(value)
    return None if value in ([], {}) else value
