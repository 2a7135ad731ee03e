"""Awkward inputs of 256 MiB: the time for each byte, over that for a dense float32 square."""

import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.data import Array, noise, numpy_dtype
from benchmarks.harness import Row, tensorctl, time_process
from tensorctl_engine.core.named_layouts import LAYOUTS

SQUARE = (8192, 8192)


def _of_dtype(dtype: str) -> Callable[[], Array]:
    return lambda: noise((8192, 32768 // numpy_dtype(dtype).itemsize), dtype)


ARRAYS: dict[str, Callable[[], Array]] = {
    "ordinary": lambda: noise(SQUARE),
    "odd sizes": lambda: noise((8191, 8209)),
    "(N, 3)": lambda: noise((22369621, 3)),
    "(3, N)": lambda: noise((3, 22369621)),
    "rank 13": lambda: noise((4,) * 13),
    "Fortran order": lambda: np.asfortranarray(noise(SQUARE)),
    "big-endian": lambda: noise(SQUARE).astype(">f4"),
    "half NaN": lambda: np.where(noise(SQUARE, seed=1) > 0.1, np.nan, noise(SQUARE)),
    "subnormals": lambda: noise(SQUARE) * np.float32(1e-41),
    **{
        dtype: _of_dtype(dtype)
        for dtype in ("float64", "float16", "bfloat16", "float8_e5m2", "complex64", "int64", "int8")
    },
}


def run(folder: Path) -> Iterator[Row]:
    ordinary: dict[str, float] = {}

    def row(label: str, seconds: dict[str, float]) -> Row:
        cells = {
            job: f"{took / ordinary.setdefault(job, took):.1f}" for job, took in seconds.items()
        }
        print(label, {job: round(took, 2) for job, took in seconds.items()}, file=sys.stderr)
        return {"input": label, **cells}

    for label, make in ARRAYS.items():
        array = make()
        np.save(folder / "x.npy", array)
        np.save(folder / "y.npy", np.ascontiguousarray(np.roll(array, 1)))
        yield row(label, _every_command(folder / "x.npy", folder / "y.npy", array.ndim))
    array = noise(SQUARE)
    np.save(folder / "y.npy", np.roll(array, 1))
    np.savez_compressed(folder / "x.npz", array)
    yield row("deflated", _every_command(folder / "x.npz", folder / "y.npy", 2))
    yield row("unaligned", _every_command(_unaligned(folder, array), folder / "y.npy", 2))
    np.save(folder / "x.npy", array)
    yield row("a pipe", _every_command(folder / "x.npy", folder / "y.npy", 2, piped=True))
    for layout in LAYOUTS:
        made = "--shape", "64,64,128,128", "--fill", 1, "--layout", layout
        commands = {
            "create, mean": ("reduce", *made, "--axis", 0),
            "create, copy to sim": ("copy", *made, "--to", "sim:0", "--mode", "strided"),
        }
        yield row(
            layout,
            {job: time_process(tensorctl(*words)).seconds for job, words in commands.items()},
        )


def _unaligned(folder: Path, array: Array) -> Path:
    path = folder / "x.safetensors"
    save_file({"x": array}, path)
    raw = path.read_bytes()
    length = int.from_bytes(raw[:8], "little")
    path.write_bytes(
        (length + 1).to_bytes(8, "little") + raw[8 : 8 + length] + b" " + raw[8 + length :]
    )
    return path


def _every_command(path: Path, other: Path, rank: int, *, piped: bool = False) -> dict[str, float]:
    source = "-" if piped else path
    alternate, reverse = (
        ",".join(map(str, axes)) for axes in (range(0, rank, 2), range(rank)[::-1])
    )
    axes = "--source", reverse, "--destination", ",".join(map(str, range(rank)))
    commands = {
        "mean": ("reduce", source, "--axis", alternate),
        "std": ("reduce", source, "--op", "std", "--axis", -1 if rank < 3 else alternate),
        "moveaxis": ("moveaxis", source, *axes, "--contiguous"),
        "inspect": ("inspect", source),
        "diff": ("diff", source, other),
    }
    seconds = {}
    for job, words in commands.items():
        command = tensorctl(*words)
        if piped:
            command = [
                "/bin/sh",
                "-c",
                f"cat {shlex.quote(str(path))} | {shlex.join(map(str, command))}",
            ]
        seconds[job] = time_process(command, code=int(job == "diff")).seconds
    return seconds
