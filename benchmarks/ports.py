"""`match` beside our own `diff --rules`, on ports of 300 and of 3,000 tensors."""

import os
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.data import Array
from benchmarks.harness import Row, tensorctl, time_process, versus

Model = dict[str, Array]

HEAD_SIZE = 32
# A label, the number of layers of ten tensors, and their width.
SIZES = (("300 tensors", 30, 1024), ("3,000 tensors", 300, 320), ("3,000 small tensors", 300, 64))


def original(layers: int, width: int) -> Model:
    matrices = {"qkv": (3, 1), "out": (1, 1), "up": (2, 1), "down": (1, 2)}
    shapes = {f"{name}.weight": (m * width, n * width) for name, (m, n) in matrices.items()}
    shapes |= {f"{name}.bias": (m * width,) for name, (m, _) in matrices.items()}
    shapes |= {"norm.weight": (width,), "norm.bias": (width,)}
    random = np.random.default_rng(0)
    return {
        f"layers.{n}.{name}": (random.random(shape, np.float32) - 0.5).astype(ml_dtypes.bfloat16)
        for n in range(layers)
        for name, shape in shapes.items()
    }


def transposed(model: Model) -> Model:
    return {name.replace("layers.", "block_"): array.T for name, array in model.items()}


def split_and_interleaved(model: Model) -> Model:
    port = {}
    for name, array in model.items():
        parts = zip("qkv", np.split(array, 3), strict=True) if "qkv" in name else [("", array)]
        for letter, part in parts:
            if letter in ("q", "k"):
                halves = part.reshape(-1, 2, HEAD_SIZE // 2, *part.shape[1:])
                part = halves.swapaxes(1, 2).reshape(part.shape)
            port[name.replace("layers.", "blk.").replace("qkv", letter)] = part
    return port


def run(folder: Path) -> Iterator[Row]:
    actual, expected = folder / "port.safetensors", folder / "original.safetensors"
    rules = folder / "rules.toml"
    for label, layers, width in SIZES:
        model = original(layers, width)
        save_file(model, expected)
        for port, count in ((transposed, 5), (split_and_interleaved, 10)):
            save_file({name: array.copy("C") for name, array in port(model).items()}, actual)
            os.sync()
            ours = time_process(tensorctl("match", actual, expected, "-o", rules))
            if rules.read_text().count("[[rule]]") != count:
                raise RuntimeError(f"{label}: match did not find {count} rules")
            theirs = time_process(tensorctl("diff", actual, expected, "--rules", rules))
            job = f"match {label}, {port.__name__.replace('_', ' ')}"
            yield versus(job, ours, {"diff --rules": theirs})
