"""Writes the files that the manual's examples name: python examples/make.py"""

from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

HERE = Path(__file__).parent
SHAPES = {"wte.weight": (50, 8), "h.0.attn.weight": (8, 8), "h.0.attn.bias": (8,)}

model = {
    name: np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    for name, shape in SHAPES.items()
}
save_file(model, HERE / "model.safetensors")

# A port that left one square matrix untransposed.
turned = model["h.0.attn.weight"].T.copy()
save_file(model | {"h.0.attn.weight": turned}, HERE / "ported.safetensors")

halves = {name: array.astype(ml_dtypes.bfloat16) for name, array in model.items()}
save_file(halves, HERE / "export.safetensors")

halves["h.0.attn.weight"][3, 5] = np.nan
save_file(halves, HERE / "checkpoint.safetensors")

# Two runs that part at their third layer.
for run in ("cpu-run", "gpu-run"):
    (HERE / run).mkdir(exist_ok=True)
    for layer in range(4):
        drift = 1.01 if run == "gpu-run" and layer >= 2 else 1
        np.save(HERE / run / f"layer{layer}.npy", model["wte.weight"] * drift)
