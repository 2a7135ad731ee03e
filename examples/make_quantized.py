"""Writes the files that docs/reference/encodings.md names: python examples/make_quantized.py"""

import json
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

HERE = Path(__file__).parent
Q4_0 = gguf.GGMLQuantizationType.Q4_0
NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.layers.0.mlp.up_proj.weight": "blk.0.ffn_up.weight",
    "model.layers.0.mlp.down_proj.weight": "blk.0.ffn_down.weight",
}
EMBEDDING, UP, DOWN = NAMES


def write_folder(name, tensors, config):
    (HERE / name).mkdir(exist_ok=True)
    save_file(tensors, HERE / name / "model.safetensors")
    (HERE / name / "config.json").write_text(json.dumps(config) + "\n")


def write_gguf(name, tensors):
    writer = gguf.GGUFWriter(HERE / name, "llama")
    writer.add_head_count(2)
    for original, values in tensors.items():
        writer.add_tensor(NAMES[original], gguf.quantize(values, Q4_0), raw_dtype=Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


chance = np.random.default_rng(0)
halves = {name: chance.normal(0, 0.1, (16, 64)).astype(ml_dtypes.bfloat16) for name in NAMES}
model = {name: values.astype(np.float32) for name, values in halves.items()}
write_folder("original", halves, {"model_type": "llama"})

export = {EMBEDDING: halves[EMBEDDING]}
for name in (UP, DOWN):
    scales = np.abs(model[name]).max(axis=1, keepdims=True) / 448
    export[name] = (model[name] / scales).astype(ml_dtypes.float8_e4m3fn)
    export[f"{name}_scale"] = scales
write_folder("fp8-export", export, {"quantization_config": {"quant_method": "compressed-tensors"}})

write_gguf("model-Q4_0.gguf", model)
model[EMBEDDING][11] = 0
model[UP] *= 1.03
write_gguf("faulty-Q4_0.gguf", model)
