"""`inspect` and `diff` on 3 GiB of bfloat16, warm and cold, against a plain read of the files."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.data import noise, saved
from benchmarks.harness import Row, Timing, tensorctl, time_process, versus

PLAIN_READ = Path(__file__).with_name("plain_read.py")
LAYER = {"q": (2048, 2048), "kv": (1024, 2048), "up": (16384, 2048), "down": (2048, 8192)}


def run(folder: Path) -> Iterator[Row]:
    shapes = {"embedding": (128256, 2048)}
    for layer in range(24):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in LAYER.items()}
        shapes[f"layers.{layer}.norm"] = (2048,)
    model = {
        name: noise(shape, "bfloat16", seed) for seed, (name, shape) in enumerate(shapes.items())
    }
    expected, actual = folder / "expected.safetensors", folder / "actual.safetensors"
    save_file(model, expected)
    nudged = {
        name: (each.view(np.uint16) ^ 1).view(ml_dtypes.bfloat16) for name, each in model.items()
    }
    save_file(nudged, actual)
    del model, nudged
    os.sync()
    for job, paths in (("inspect", [expected]), ("diff", [actual, expected])):
        ours, read = tensorctl(job, *paths), [sys.executable, PLAIN_READ, *paths]
        plain = time_process(read, fewest=3)  # which also brings the files into the cache
        warm = min(time_process(ours) for _ in range(2))
        if ("all finite" if job == "inspect" else f"{len(shapes)} close") not in warm.output:
            raise RuntimeError(f"{job}: our answer is wrong")
        yield versus(f"{job}, warm", warm, {"a plain read": plain})
        cold = partial(time_process, before=partial(_evict, paths), fewest=5)
        floor = max(Timing(warm.seconds), cold(read))
        yield versus(f"{job}, cold", cold(ours), {"the longer of warm and a cold read": floor})
    yield _high_rank(folder)


def _evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _high_rank(folder: Path) -> Row:
    timings = []
    for shape in ((16, 16, 16, 16, 32, 32), (8192, 8192)):
        values = np.ones(shape, np.float32)
        expected = saved(folder / "e.npy", values)
        values.flat[-1] += 1.5e-5
        timings.append(
            time_process(tensorctl("diff", saved(folder / "a.npy", values), expected), 1)
        )
    return versus("a failing diff at rank 6", timings[0], {"the same at rank 2": timings[1]})
