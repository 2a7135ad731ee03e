"""What an expert would write with each library, and the exports to try it on.

    python quantized_libraries_peer.py make KIND FOLDER COUNT
    python quantized_libraries_peer.py diff KIND FOLDER

`make` writes FOLDER/export and FOLDER/original. `diff` prints each tensor's rel_l2 and its worst
row's.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

SIDE = 4096
Decoded = Iterator[tuple[str, Any]]


def save_export(folder: Path, parts: dict[str, Any], count: int, config: object) -> None:
    """`parts` are those of one layer, and are repeated."""
    tensors = {f"t{at}.{name}": part for at in range(count) for name, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def layers_of(folder: Path, framework: str) -> Iterator[tuple[str, dict[str, Any]]]:
    with safe_open(folder / "model.safetensors", framework) as file:
        names = file.keys()
        for layer in sorted({name.partition(".")[0] for name in names}):
            own = (name for name in names if name.startswith(f"{layer}."))
            yield layer, {name.partition(".")[2]: file.get_tensor(name) for name in own}


def make_bitsandbytes(weight: Any, folder: Path, count: int) -> None:
    import torch
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(torch.tensor(weight), quant_type="nf4", compress_statistics=True)
    parts = {f"weight.{name}": part.numpy() for name, part in state.as_dict(packed=True).items()}
    config = {"quantization_config": {"quant_method": "bitsandbytes"}}
    save_export(folder, {"weight": codes.numpy(), **parts}, count, config)


def read_bitsandbytes(folder: Path) -> Decoded:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    for layer, parts in layers_of(folder, "pt"):
        codes = parts.pop("weight")
        yield layer, dequantize_4bit(codes, QuantState.from_dict(parts, codes.device)).numpy()


def make_mlx(weight: Any, folder: Path, count: int) -> None:
    import mlx.core as mx

    stored = map(np.array, mx.quantize(mx.array(weight).astype(mx.float16), 64, 4))
    parts = dict(zip(("weight", "scales", "biases"), stored, strict=True))
    save_export(folder, parts, count, {"quantization": {"group_size": 64, "bits": 4}})


def read_mlx(folder: Path) -> Decoded:
    import mlx.core as mx

    for layer, parts in layers_of(folder, "numpy"):
        scales, biases = (mx.array(parts[name].astype("f")) for name in ("scales", "biases"))
        yield layer, np.array(mx.dequantize(mx.array(parts["weight"]), scales, biases, 64, 4))


def make_torchao(weight: Any, folder: Path, count: int) -> None:
    import torch
    from safetensors.torch import save_file as save_torch
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Int8Tensor, PerRow

    quantized = Int8Tensor.from_hp(torch.tensor(weight), PerRow())
    parts, metadata = flatten_tensor_state_dict({f"t{at}.weight": quantized for at in range(count)})
    save_torch(parts, folder / "model.safetensors", metadata)
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "torchao"}}')


def read_torchao(folder: Path) -> Decoded:
    import torch
    from torchao.quantization import Int8Tensor

    for layer, parts in layers_of(folder, "pt"):
        codes, scales, zeros = (parts[f"_weight_{p}"] for p in ("qdata", "scale", "zero_point"))
        yield layer, Int8Tensor(codes, scales, [1, SIDE], torch.float32, zeros).dequantize().numpy()


def _compressor() -> tuple[Any, Any]:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    return BaseCompressor.get_value_from_registry("pack-quantized"), scheme


def make_compressed_tensors(weight: Any, folder: Path, count: int) -> None:
    import torch

    compressor, scheme = _compressor()
    scales = np.abs(weight).reshape(SIDE, -1, 128).max(axis=2) / 7.5
    state = {"weight": torch.tensor(weight), "weight_scale": torch.tensor(scales)}
    parts = {name: part.numpy() for name, part in compressor.compress(state, scheme).items()}
    config = {"quantization_config": {"quant_method": "compressed-tensors"}}
    save_export(folder, parts, count, config)


def read_compressed_tensors(folder: Path) -> Decoded:
    compressor, scheme = _compressor()
    for layer, parts in layers_of(folder, "pt"):
        yield layer, compressor.decompress(parts, scheme)["weight"].numpy()


def make_onnx(weight: Any, folder: Path, count: int) -> None:
    import onnx
    from onnx import helper, numpy_helper

    scales = np.abs(weight).max(axis=0) / 127
    codes, nodes, tensors = np.rint(weight / scales).astype(np.int8), [], []
    for at in range(count):
        names = [f"t{at}.weight_quantized", f"t{at}.weight_scale"]
        nodes.append(helper.make_node("DequantizeLinear", names, [f"t{at}.weight"]))
        tensors += map(numpy_helper.from_array, (codes, scales), names)
    model = helper.make_model(helper.make_graph(nodes, "weights", [], [], tensors))
    onnx.save(model, folder / "model.onnx")


def read_onnx(folder: Path) -> Decoded:
    import onnx

    graph = onnx.load(folder / "model.onnx").graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        codes, scales = (onnx.numpy_helper.to_array(tensors[name]) for name in node.input)
        yield node.output[0].removesuffix(".weight"), codes * scales


def make(kind: str, folder: Path, count: int) -> None:
    weight = 0.02 * np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    weight = weight.astype(ml_dtypes.bfloat16)
    for side in ("original", "export"):
        (folder / side).mkdir(parents=True)
    save_export(folder / "original", {"weight": weight}, count, {})
    globals()[f"make_{kind}"](weight.astype(np.float32), folder / "export", count)


def diff(kind: str, folder: Path) -> None:
    with safe_open(folder / "original" / "model.safetensors", "numpy") as originals:
        for layer, error in globals()[f"read_{kind}"](folder / "export"):
            original = originals.get_tensor(f"{layer}.weight").astype(np.float32)
            error -= original
            lost, held = np.vecdot(error, error), np.vecdot(original, original)
            print(f"{layer}.weight", (lost.sum() / held.sum()) ** 0.5, (lost / held).max() ** 0.5)


if sys.argv[1] == "make":
    make(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
else:
    diff(sys.argv[2], Path(sys.argv[3]))
