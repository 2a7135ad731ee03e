"""The exports that the real libraries wrote, and ways to spoil a copy of one."""

import json

import numpy as np

from tensorctl_engine.core.tensor import share_array
from tensorctl_engine.formats import Checkpoint, ReadOptions, SavedTensor, open_checkpoint
from tensorctl_engine.formats.encodings.dequantize import dequantize
from tests.formats.samples import FIXTURES, by_name

FOLDER = FIXTURES / "quantized"
DECODED = by_name(FOLDER / "decoded.safetensors") | by_name(FOLDER / "decoded_more.safetensors")
ORIGINALS = {name: s.tensor.numpy() for name, s in by_name(FOLDER / "original.safetensors").items()}


def opened(export):
    (saved,) = open_checkpoint(str(FOLDER / export), ReadOptions(dequantize=True)).tensors
    return saved


def parts_of(export):
    """Its tensors as arrays, by the last parts of their names."""
    return {
        name.removeprefix("layer."): saved.tensor.numpy()
        for name, saved in by_name(FOLDER / export).items()
    }


def config_of(export):
    model = json.loads((FOLDER / export / "config.json").read_bytes())
    return model.get("quantization_config") or model["quantization"]


def metadata_of(export):
    return open_checkpoint(str(FOLDER / export)).metadata


def checkpoint_of(parts, folder, config=None, metadata=None):
    """As if these arrays had been saved in `folder`, beside that quantization_config."""
    if config is not None:
        is_mlx = "scales" in parts and "qweight" not in parts
        key = "quantization" if is_mlx else "quantization_config"
        (folder / "config.json").write_text(json.dumps({key: config}))
    file = str(folder / "model.safetensors")
    (folder / "model.safetensors").touch()
    arrays = {f"layer.{name}": share_array(np.asarray(part)) for name, part in parts.items()}
    tensors = [SavedTensor(file, name, tensor) for name, tensor in arrays.items()]
    return Checkpoint(tensors, metadata or {})


def joined(parts, folder, config=None):
    (saved,) = dequantize(checkpoint_of(parts, folder, config)).tensors
    return saved


def block_fp8(weight, side=128):
    """DeepSeek's encoding, whose last blocks are ragged."""
    rows, columns = (np.arange(0, length, side) for length in weight.shape)
    scales = np.maximum.reduceat(np.maximum.reduceat(abs(weight), rows, 0), columns, 1) / 448
    spread = scales.repeat(side, 0).repeat(side, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).astype("float8_e4m3fn")
    return {"weight": codes, "weight_scale_inv": scales}, codes.astype("float32") * spread
