"""Writes the folders that docs/guides/lora.md names: python examples/make_lora.py"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

HERE = Path(__file__).parent / "lora"
RANK, ALPHA = 4, 16


def write(name, tensors, stem="model"):
    (HERE / name).mkdir(parents=True, exist_ok=True)
    save_file(tensors, HERE / name / f"{stem}.safetensors")


chance = np.random.default_rng(0)
base, factors, products = {}, {}, {}
for projection in "qkvo":
    module = f"model.layers.0.self_attn.{projection}_proj"
    base[f"{module}.weight"] = chance.normal(0, 0.02, (32, 32)).astype(ml_dtypes.bfloat16)
    if projection in "qv":
        down = chance.normal(0, 0.1, (RANK, 32)).astype(np.float32)
        up = chance.normal(0, 0.001, (32, RANK)).astype(np.float32)
        factors[f"base_model.model.{module}.lora_A.weight"] = down
        factors[f"base_model.model.{module}.lora_B.weight"] = up
        products[f"{module}.weight"] = up @ down

write("base", base)
write("adapter", factors, "adapter_model")
config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}
(HERE / "adapter" / "adapter_config.json").write_text(json.dumps(config) + "\n")
for folder, scale in (("merged", ALPHA / RANK), ("unscaled", 1)):
    sums = {name: base[name] + scale * product for name, product in products.items()}
    write(folder, base | {name: sums[name].astype(ml_dtypes.bfloat16) for name in sums})
