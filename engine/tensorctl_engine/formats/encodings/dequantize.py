"""Joining the codes and scales of a checkpoint into weights, by its graphs or by a scheme."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping

from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.encodings import onnx_weights
from tensorctl_engine.formats.encodings.bitsandbytes import Bitsandbytes4, Bitsandbytes8
from tensorctl_engine.formats.encodings.block_fp8 import BlockFp8
from tensorctl_engine.formats.encodings.compressed_tensors import CompressedTensors
from tensorctl_engine.formats.encodings.config import Config, cannot_dequantize, read_config
from tensorctl_engine.formats.encodings.gptq import Gptq
from tensorctl_engine.formats.encodings.mlx import Mlx
from tensorctl_engine.formats.encodings.mxfp4_blocks import Mxfp4Blocks
from tensorctl_engine.formats.encodings.scheme import Joined, Scheme, dtype_name, layer_of
from tensorctl_engine.formats.encodings.targets import Targets
from tensorctl_engine.formats.encodings.torchao import Torchao
from tensorctl_engine.formats.settings.files import read_object
from tensorctl_engine.formats.side_files import files_beside

# The first that claims a tensor has it.
SCHEMES: tuple[type[Scheme], ...] = (
    *(Bitsandbytes4, Bitsandbytes8, Torchao, Mlx),
    *(BlockFp8, Mxfp4Blocks, Gptq, CompressedTensors),
)
# Names that only the parts of a quantised weight have, in these schemes and in others.
_PART = re.compile(
    r"(weight_(packed|qdata|zero_point|global_scale|scale(_2|_inv)?)|qweight|qzeros"
    r"|\.(absmax|quant_map|quant_state\.\w+|SCB|W_q|weight\._data))$"
)
_SCALE = re.compile(r"scale|absmax|zero_?point|codebook", re.IGNORECASE)
_INTEGER_CODES = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
_PLAIN_FLOATS = ("float32", "bfloat16", "float16", "float64")
_FLOAT_CODES = ("float8", "float6", "float4")
# These say for themselves how their tensors are stored, whatever config.json lies beside them.
_SELF_DESCRIBED = ("gguf", "onnx")


def could_dequantize(checkpoint: Checkpoint) -> bool:
    """Whether, by its graphs, names and dtypes, it holds weights that `dequantize` would join."""
    return any(_claims(_by_name(checkpoint))) or onnx_weights.has_quantized_weights(checkpoint)


def dequantize(checkpoint: Checkpoint) -> Checkpoint:
    """With each weight in the place of its parts. Codes that cannot be decoded are refused."""
    tensors = _by_name(checkpoint)
    configs = _configs(checkpoint)
    known = sorted({method for scheme in SCHEMES for method in scheme.methods})
    targets = {}
    for folder, (config, file) in configs.items():
        if config and (method := config["quant_method"]) not in known:
            cause = f"its quant_method is {method!r}, and those known are {', '.join(known)}"
            raise cannot_dequantize(f"the model of {file}", cause)
        targets[folder] = Targets(config, file)
    joined = onnx_weights.joined_weights(checkpoint)
    for scheme, name, weight in _claims(tensors):
        reader = scheme(name, tensors, targets[_folder_of(tensors[name])], checkpoint.metadata)
        config = reader.config
        if config and config["quant_method"] not in scheme.methods:
            raise reader.refusal(f"it is not stored as '{config['quant_method']}' stores a weight")
        joined[name] = Joined(weight, reader.join(weight), reader.taken, reader.note)
    decoded = _with_weights(checkpoint, joined)
    configured = {folder for folder, each in targets.items() if each.config}
    if left := next(_codes_among(_by_name(decoded), configured), None):
        raise cannot_dequantize(left.reference, "it is of no scheme that is known")
    _require_configs_fit(decoded, targets)
    return decoded


def decoded_sides(actual: Checkpoint, expected: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """The two sides of a comparison. One that alone says that it is quantised is decoded."""
    ours, theirs = _says_it_is_quantized(actual), _says_it_is_quantized(expected)
    if ours and not (theirs or could_dequantize(expected)):
        actual = dequantize(actual)
    elif theirs and not (ours or could_dequantize(actual)):
        expected = dequantize(expected)
    if actual.graphs and expected.graphs:
        actual = onnx_weights.turned_like(actual, expected)
        expected = onnx_weights.turned_like(expected, actual)
    return actual, expected


def _says_it_is_quantized(checkpoint: Checkpoint) -> bool:
    if onnx_weights.has_quantized_weights(checkpoint):
        return True
    # A file that is named alone may be a stranger to the config that it lies beside, and a tensor
    # that is named alone has none of its other parts.
    has_codes = bool(checkpoint.side_files) or any(_claims(_by_name(checkpoint)))
    return has_codes and any(config for config, _ in _configs(checkpoint).values())


def _by_name(checkpoint: Checkpoint) -> dict[str, SavedTensor]:
    """Those that a scheme could claim."""
    return {
        saved.name: saved
        for saved in checkpoint.tensors
        if saved.name is not None and saved.format not in _SELF_DESCRIBED and not saved.encoding
    }


def _folder_of(saved: SavedTensor) -> str:
    return os.path.dirname(saved.file)


def _configs(checkpoint: Checkpoint) -> dict[str, tuple[Config, str]]:
    """For each folder, its quantization_config and one of its files of weights."""
    files = {saved.file for saved in checkpoint.tensors if saved.format not in _SELF_DESCRIBED}
    one_in = {os.path.dirname(file): file for file in sorted(files)}
    return {folder: (read_config(files_beside(file)), file) for folder, file in one_in.items()}


def _claims(tensors: Mapping[str, SavedTensor]) -> Iterator[tuple[type[Scheme], str, str]]:
    """Each tensor of codes with its scheme and the name of its weight."""
    if all(dtype_name(saved) in _PLAIN_FLOATS for saved in tensors.values()):
        return  # every scheme has a part of another dtype
    for name in tensors:
        for scheme in SCHEMES:
            if weight := scheme.weight_name(name, tensors):
                yield scheme, name, weight
                break


def _with_weights(checkpoint: Checkpoint, joined: Mapping[str, Joined]) -> Checkpoint:
    """`joined` is by the name of each weight's codes, whose place the weight takes."""
    taken = {part for weight in joined.values() for part in weight.parts}
    names = {saved.name for saved in checkpoint.tensors} - taken
    tensors = []
    for saved in checkpoint.tensors:
        if weight := joined.get(saved.name or ""):
            if weight.name in names:
                raise cannot_dequantize(saved.reference, f"'{weight.name}' is there already")
            names.add(weight.name)
            tensors.append(
                SavedTensor(
                    saved.file,
                    weight.name,
                    weight.tensor,
                    saved.saved_place,
                    note=weight.note,
                    encoding=weight.tensor.storage.encoding,
                    format=saved.format,
                )
            )
        elif saved.name not in taken:
            tensors.append(saved)
    # What was assumed of the parts, such as that int4 is read as int8, no longer holds.
    gone = {saved.note for saved in checkpoint.tensors} - {saved.note for saved in tensors}
    notes = [note for note in checkpoint.notes if note not in gone]
    notes += [weight.note for weight in joined.values() if weight.note]
    return checkpoint._replace(tensors=tensors, notes=list(dict.fromkeys(notes)))


def _codes_among(
    tensors: Mapping[str, SavedTensor], configured: Collection[str]
) -> Iterator[SavedTensor]:
    """The parts of quantised weights, by any scheme. `configured` folders say they have some."""
    narrow = {}
    for name, saved in tensors.items():
        if _PART.search(name):
            yield saved
        elif dtype_name(saved).startswith(_INTEGER_CODES + _FLOAT_CODES):
            narrow[name] = saved
    scaled = set[str]()
    for name in filter(_SCALE.search, tensors) if narrow else ():
        layer = name.rpartition(".")[0]
        scaled.update((layer, layer.removesuffix(".weight")))
    for name, saved in narrow.items():
        is_weight = name.endswith(("weight", "kernel")) and len(saved.tensor.shape) > 1
        is_bytes = saved.tensor.dtype.itemsize == 1 and len(saved.tensor.shape) > 1
        has_scale = name.rpartition(".")[0] in scaled or name in scaled
        # Floats with no scale anywhere are only a cast, unless a config says otherwise.
        is_cast = saved.tensor.dtype.inexact and _folder_of(saved) not in configured
        if (is_weight and not is_cast) or (is_bytes and has_scale):
            yield saved


def _require_configs_fit(decoded: Checkpoint, targets: Mapping[str, Targets]) -> None:
    for folder, stated in targets.items():
        if not stated.config:
            continue
        saved = {
            each.name or "": each
            for each in decoded.tensors
            if each.format not in _SELF_DESCRIBED and _folder_of(each) == folder
        }
        quantized = [layer_of(name) for name, each in saved.items() if each.encoding]
        plain = [layer_of(name) for name, each in saved.items() if _is_plain_matrix(name, each)]
        if _has_tied_head(decoded):
            plain.append("lm_head")
        # A lone file of floats may have nothing to do with the config.
        if quantized or decoded.side_files:
            stated.require_fit(quantized, plain)


def _has_tied_head(checkpoint: Checkpoint) -> bool:
    """Whether a loader builds a layer lm_head, although the files need not hold its weight."""
    config = read_object(checkpoint.side_files, "config.json") or {}
    has_own = any("lm_head." in str(saved.name) for saved in checkpoint.tensors)
    is_tied = config.get("tie_word_embeddings") and not has_own
    return bool(is_tied) and "ForCausalLM" in str(config.get("architectures"))


def _is_plain_matrix(name: str, saved: SavedTensor) -> bool:
    is_float = "float" in dtype_name(saved) and not saved.encoding
    return is_float and name.endswith(".weight") and len(saved.tensor.shape) == 2
