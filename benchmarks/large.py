"""`inspect` and `diff` on 3 GiB of bfloat16, warm and cold, against a plain read of the files."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.data import Array, noise, saved
from benchmarks.harness import Row, Timing, tensorctl, time_process, versus

PLAIN_READ = Path(__file__).with_name("plain_read.py")
LAYER = {"q": (2048, 2048), "kv": (1024, 2048), "up": (16384, 2048), "down": (2048, 8192)}
CHANGES: dict[str, Callable[[Array], Array]] = {
    "identical": lambda weights: weights,
    "close": lambda weights: (weights.view(np.uint16) ^ 1).view(ml_dtypes.bfloat16),
    # As a fine-tune moves them.
    "different": lambda weights: (
        weights + noise(weights.shape, "bfloat16", 999) / weights.dtype.type(32)
    ),
}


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
    yield from _gate("inspect", [expected], "all finite", cold=True)
    gate = ["--problems", "--expect", "finite"]
    yield from _gate("inspect", [expected], "all finite", gate, cold=True)
    for verdict, change in CHANGES.items():
        save_file({name: change(each) for name, each in model.items()}, actual)
        yield from _gate("diff", [actual, expected], f"{len(shapes)} {verdict}", cold=True)
    half = dict(list(model.items())[: len(model) // 2 - 10])
    del model
    save_file(half, actual)
    save_file({name: _before_rounding(each) for name, each in half.items()}, expected)
    yield from _gate("diff", [actual, expected], f"{len(half)} rounded", ["--cast"])
    yield _high_rank(folder)


def _before_rounding(weights: Array) -> Array:
    return weights.astype(np.float32) * np.float32(1.001)


def _gate(
    command: str, paths: list[Path], answer: str, options: Sequence[str] = (), cold: bool = False
) -> Iterator[Row]:
    """`answer` is what our report must say."""
    os.sync()
    job = " ".join([command, *options, f"({answer})"])
    ours, read = tensorctl(command, *paths, *options), [sys.executable, PLAIN_READ, *paths]
    code = int("different" in answer)
    plain = time_process(read, fewest=3)  # which also brings the files into the cache
    warm = time_process(ours, code, fewest=3)
    if answer not in warm.output:
        raise RuntimeError(f"{job}: our answer is wrong")
    yield versus(job, warm, {"a plain read": plain})
    if cold:
        evicted = partial(time_process, before=partial(_evict, paths), fewest=2)
        floor = max(Timing(warm.seconds), evicted(read))
        yield versus(f"{job}, cold", evicted(ours, code), {"warm, or a cold read": floor})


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
