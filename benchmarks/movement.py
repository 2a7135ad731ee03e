"""`moveaxis --contiguous` on 4 GiB; `copy` with its verification, and `create`, on 1 GiB."""

import filecmp
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.data import noise, saved
from benchmarks.harness import Row, peer, tensorctl, time_process, versus, with_mean

MOVES = (
    ("2-D", (32768, 32768), "float32", 0, 1),
    ("NCHW to NHWC", (1024, 64, 128, 128), "float32", 1, 3),
    ("NHWC to NCHW", (1024, 128, 128, 64), "float32", 3, 1),
    ("2-D complex64", (16384, 32768), "complex64", 0, 1),
)


def run(folder: Path) -> Iterator[Row]:
    yield from with_mean("moveaxis", _moves(folder))
    yield from _copies(folder)
    yield from _creations(folder)


def _moves(folder: Path) -> Iterator[Row]:
    out, theirs = folder / "a.npy", folder / "b.npy"
    for name, shape, dtype, source, destination in MOVES:
        path = saved(folder / "x.npy", noise(shape, dtype))
        options = "--source", source, "--destination", destination, "--contiguous", "-o", out
        ours = time_process(tensorctl("moveaxis", path, *options), writes=out, fewest=2)
        peers = {}
        for library in ("numpy", "torch"):
            script = peer(f"moveaxis_{library}", path, source, destination, theirs)
            peers[library] = time_process(script, writes=theirs, fewest=2)
            if not filecmp.cmp(out, theirs, shallow=False):
                raise RuntimeError(f"{name}: our file is not {library}'s")
        yield versus(f"moveaxis {name}", ours, peers)


def _copies(folder: Path) -> Iterator[Row]:
    path = saved(folder / "x.npy", noise((16384, 16384)))
    for layout, order in (("dense", "C"), ("transposed", "F")):
        ours = time_process(tensorctl("copy", path, "--to", "cpu", "--to-layout", layout))
        numpy = time_process(peer("copy_numpy", path, order))
        yield versus(f"copy and verify, into {layout}", ours, {"numpy": numpy})


def _creations(folder: Path) -> Iterator[Row]:
    out, theirs, count = folder / "a.npy", folder / "b.npy", 1 << 28
    for fill in ("arange", "zeros", "ones", "random"):
        command = tensorctl("create", "--shape", count, "--fill", fill, "-o", out)
        ours = time_process(command, writes=out)
        numpy = time_process(peer("create_numpy", fill, count, theirs), writes=theirs)
        if fill == "random":
            agree = abs(np.load(out).std() - np.load(theirs).std()) < 1e-3
        else:
            agree = filecmp.cmp(out, theirs, shallow=False)
        if not agree:
            raise RuntimeError(f"create --fill {fill}: our values are not NumPy's")
        yield versus(f"create --fill {fill} -o", ours, {"numpy": numpy})
