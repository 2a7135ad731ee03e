"""`inspect` and `diff` on a 350 MB model, on one ten times larger, and on 20,000 small tensors."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.numpy import save_file

from benchmarks.data import Array, noise
from benchmarks.harness import Row, peer, tensorctl, time_process, versus

Model = dict[str, Array]

LAYER = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
CHANGES: dict[str, Callable[[Array], Array]] = {
    "equal": lambda array: array,
    "close": lambda array: np.nextafter(array, np.float32(9)),
    "all different": lambda array: np.roll(array, 1) + np.float32(1),
    "bfloat16": lambda array: array.astype(ml_dtypes.bfloat16),
}


def transformer(layers: int) -> Model:
    shapes = {"embedding": (50257, 768)}
    for layer in range(layers):
        for name, shape in LAYER.items():
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[1:]}
    return {name: noise(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def run(folder: Path) -> Iterator[Row]:
    small = {f"t.{index}": noise((16, 16), seed=index) for index in range(20_000)}
    for label, make in (
        ("350 MB", lambda: transformer(7)),
        ("3.5 GB", lambda: transformer(118)),
        ("20,000 tensors", lambda: small),
    ):
        model = make()
        for suffix in (".pt", ".npz", ".safetensors"):
            for old in folder.iterdir():
                old.unlink()
            path = _saved(folder / f"model{suffix}", model)
            yield _inspect(f"inspect {label} {suffix}", path)
        for change, apply in CHANGES.items():
            other = _saved(folder / "other.safetensors", {k: apply(v) for k, v in model.items()})
            failures = len(model) if change == "all different" else 0
            yield _diff(f"diff {label} {change}", other, path, failures, cast=change == "bfloat16")


def _saved(path: Path, model: Model) -> Path:
    if path.suffix == ".pt":
        torch.save({name: torch.from_numpy(array) for name, array in model.items()}, path)
    elif path.suffix == ".npz":
        np.savez(path, **model)
    else:
        save_file(model, path)
    os.sync()
    return path


def _inspect(job: str, path: Path) -> Row:
    ours = time_process(tensorctl("inspect", path))
    rows = json.loads(subprocess.check_output(list(map(str, tensorctl("inspect", path, "--json")))))
    keys = ("nan", "inf", "zeros", "min", "max", "mean", "std")
    found = {row["name"]: [row[key] for key in keys] for row in rows["tensors"]}
    peers = {
        library: time_process(peer(f"inspect_{library}", path)) for library in ("numpy", "torch")
    }
    for timing in peers.values():
        theirs = {name: numbers for name, *numbers in map(str.split, timing.output.splitlines())}
        expected = np.array([theirs[name] for name in found], float)
        np.testing.assert_allclose(list(found.values()), expected, 1e-4, 1e-6, err_msg=job)
    return versus(job, ours, peers)


def _diff(job: str, actual: Path, expected: Path, failures: int, *, cast: bool) -> Row:
    arguments = actual, expected, *["--cast"] * cast
    ours = time_process(tensorctl("diff", *arguments), code=int(failures > 0))
    peers = {
        library: time_process(peer(f"diff_{library}", *arguments)) for library in ("numpy", "torch")
    }
    counts = {int(timing.output) for timing in peers.values()}
    if counts != {failures} or (failures and f"{failures:,} different" not in ours.output):
        raise RuntimeError(f"{job}: the verdicts disagree")
    row = versus(job, ours, peers)
    row["ratio to torch"] = f"{peers['torch'].seconds / ours.seconds:.1f}"
    return row
