"""Joining the codes and scales of a checkpoint into weights, by a table of schemes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache

from tensorctl_engine.core.errors import option
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.encodings.block_fp8 import BlockFp8
from tensorctl_engine.formats.encodings.compressed_tensors import CompressedTensors
from tensorctl_engine.formats.encodings.gptq import Gptq
from tensorctl_engine.formats.encodings.mxfp4_blocks import Mxfp4Blocks
from tensorctl_engine.formats.encodings.onnx_runtime import OnnxRuntime
from tensorctl_engine.formats.encodings.scheme import Config, Scheme, cannot_dequantize
from tensorctl_engine.formats.encodings.storage import encoding_of
from tensorctl_engine.io.sources import SourceFile
from tensorctl_engine.io.validation import damaged, parse_json

# The first that claims a tensor has it.
SCHEMES: tuple[type[Scheme], ...] = (OnnxRuntime, BlockFp8, Mxfp4Blocks, Gptq, CompressedTensors)
# Names that only the parts of a quantised weight have, in these schemes and in others.
_PART = re.compile(
    r"(weight_(packed|qdata|zero_point|global_scale|scale(_2|_inv)?)|qweight|qzeros|_Q[48]"
    r"|\.(absmax|quant_map|quant_state\.\w+|SCB|W_q|weight\._data))$"
)
_CALIBRATION = re.compile(rb"(GPTQ|AWQ|SmoothQuant|AutoRound|SparseGPT|QuIP|SpinQuant)Modifier")
_ACTIVATION_SCALE = re.compile(
    r"(input|output(_\d+)?|activation|\b[kqv])_(global_)?(scale|zero_point)$"
)


def could_dequantize(checkpoint: Checkpoint) -> bool:
    """Whether, by names and dtypes alone, it holds weights that `dequantize` would join."""
    return any(_claims(_by_name(checkpoint)))


def dequantize(checkpoint: Checkpoint) -> Checkpoint:
    """With each weight in the place of its codes, guided by the config.json beside its file."""
    tensors = _by_name(checkpoint)
    self_described = {saved.file for saved in checkpoint.tensors if saved.encoding}
    files = {saved.file for saved in checkpoint.tensors} - self_described
    # Standard input and a program's own tensors lie in no folder.
    beside = [f for f in sorted(files) if os.path.exists(f) and not f.lower().endswith(".onnx")]
    read_config = cache(_read_config)
    configs = {file: read_config(os.path.dirname(file)) for file in beside}
    joined: dict[str | None, SavedTensor] = {}
    taken: set[str | None] = set()
    for scheme, name, weight in _claims(tensors):
        codes = tensors[name]
        config = configs.get(codes.file, {}) if scheme.methods else {}
        parts = scheme(name, tensors, config)
        if config and config["quant_method"] not in scheme.methods:
            raise parts.refusal(f"it is not stored as '{config['quant_method']}' stores a weight")
        tensor = parts.join(weight)
        if weight != name and weight in tensors:
            raise parts.refusal(f"'{weight}' is there already")
        taken.update(parts.taken)
        note, encoding = parts.note or codes.note, encoding_of(tensor)
        joined[name] = SavedTensor(
            codes.file,
            weight,
            tensor,
            codes.saved_place,
            note=note,
            encoding=encoding,
            format=codes.format,
        )
    left = [name for name in tensors if name not in taken]
    if unknown := next(filter(_PART.search, left), None):
        raise cannot_dequantize(tensors[unknown].reference, "it is of no scheme that is known")
    notes = list(checkpoint.notes)
    if joined and (scales := list(filter(_ACTIVATION_SCALE.search, left))):
        notes.append(
            f"tensors such as '{scales[0]}' quantise activations, and belong to no weight; "
            f"{option('skip')} leaves them out"
        )
    kept = [s for s in checkpoint.tensors if s.name in joined or s.name not in taken]
    return checkpoint._replace(tensors=[joined.get(s.name, s) for s in kept], notes=notes)


def _by_name(checkpoint: Checkpoint) -> dict[str, SavedTensor]:
    return {saved.name: saved for saved in checkpoint.tensors if saved.name is not None}


def _claims(tensors: Mapping[str, SavedTensor]) -> Iterator[tuple[type[Scheme], str, str]]:
    """Each tensor of codes with its scheme and the name of its weight."""
    for name in tensors:
        for scheme in SCHEMES:
            if weight := scheme.weight_name(name, tensors):
                yield scheme, name, weight
                break


def _read_config(folder: str) -> Config:
    """The folder's quantization_config, of a method that is known, or else nothing."""
    model = _read_json(path := os.path.join(folder, "config.json"))
    holders = [h for h in (model, model.get("text_config")) if isinstance(h, dict)]
    stated = [h.get(key) for h in holders for key in ("quantization_config", "compression_config")]
    config = next(filter(None, stated), None)
    if config is None and (older := _read_json(os.path.join(folder, "quantize_config.json"))):
        config = {"quant_method": "gptq", **older}
    if config is None:
        return {}
    known = sorted({method for scheme in SCHEMES for method in scheme.methods})
    method = config.get("quant_method") if isinstance(config, dict) else None
    if method not in known:
        cause = f"its quant_method is {method!r}, and those known are {', '.join(known)}"
        raise cannot_dequantize(f"the model of {path}", cause)
    # Only llm-compressor's recipe says how the weights were changed before they were rounded.
    recipe = _read_whole(os.path.join(folder, "recipe.yaml")) or b""
    return {**config, "calibrated": bool(_CALIBRATION.search(recipe.replace(b"\0", b"")))}


def _read_json(path: str) -> Config:
    data = _read_whole(path)
    if not isinstance(fields := {} if data is None else parse_json(data, path, "its text"), dict):
        raise damaged(path, "it is not a JSON object")
    return fields


def _read_whole(path: str) -> bytes | None:
    return SourceFile(path).read_whole() if os.path.isfile(path) else None
