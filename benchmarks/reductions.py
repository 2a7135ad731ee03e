"""`reduce` on 4 GiB files. A peer whose answer is off by more than 2% does not count."""

import json
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.data import GIB, Array, answer, noise, numpy_dtype, saved
from benchmarks.harness import Row, peer, tensorctl, time_process, versus, with_mean

CHECKED = 1 << 22  # of the results
CASES = (
    ("(N)", (-1,), (0,)),
    ("(16384, N) axis 0", (16384, -1), (0,)),
    ("(16384, N) axis 1", (16384, -1), (1,)),
    ("(N, 4) axis 0", (-1, 4), (0,)),
    ("(N, 4) axis 1", (-1, 4), (1,)),
    ("NCHW axes 0,2,3", (-1, 64, 128, 128), (0, 2, 3)),
)


def run(folder: Path) -> Iterator[Row]:
    means = []
    for dtype in ("float32", "float16", "bfloat16"):
        flat = noise((4 * GIB // numpy_dtype(dtype).itemsize,), dtype)
        for name, shape, axes in CASES:
            means.append(_case(folder, f"mean {dtype} {name}", flat.reshape(shape), "mean", axes))
    yield from with_mean("mean", means)
    square = noise((16384, 65536))
    for op in ("sum", "min", "max", "std", "nonfinite"):
        yield _case(folder, f"{op} float32 (16384, N) axis 0", square, op, (0,))


def _case(folder: Path, job: str, array: Array, op: str, axes: tuple[int, ...]) -> Row:
    path, out, theirs = saved(folder / "x.npy", array), folder / "a.safetensors", folder / "b.npy"
    options = "--op", op, "--axis", ",".join(map(str, axes)), "-o", out
    ours = time_process(tensorctl("reduce", path, *options), writes=out)
    if op == "nonfinite":
        truth = np.count_nonzero(~np.isfinite(array), axes)
    else:
        truth = getattr(array, op)(axes, **{} if op in ("min", "max") else {"dtype": np.float64})
    truth = np.ravel(truth)[:CHECKED]

    def agrees(result: Path, rtol: float, atol: float) -> bool:
        found = answer(result, array.dtype).ravel()[:CHECKED]
        return np.allclose(found.astype(np.float64), truth, rtol, atol)

    step = float(ml_dtypes.finfo(array.dtype).eps)
    if not agrees(out, step, 1e-7):
        raise RuntimeError(f"{job}: our answer is wrong")
    arguments = path, op, json.dumps(axes), theirs
    scripts = {"numpy": peer("reduce_numpy", *arguments), "torch": peer("reduce_torch", *arguments)}
    if op in ("mean", "sum"):
        scripts["numpy, float64"] = peer("reduce_numpy", *arguments, "float64")
    peers = {}
    for name, script in scripts.items():
        timing = time_process(script, writes=theirs)
        if agrees(theirs, 0.02, 0.002):
            peers[name] = timing
    return versus(job, ours, peers)
