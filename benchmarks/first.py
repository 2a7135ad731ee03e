"""`diff --first` by values, 3,000 nodes against 500 modules, beside the same by names."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, tensorctl, time_process, versus
from tensorctl_engine.core.dtypes import FLOAT32
from tensorctl_engine.core.place import CPU
from tensorctl_engine.formats.recording import Recorded, header_of
from tensorctl_engine.formats.run_facts import Role, RunFacts, TensorFacts

MODULES, NODES_PER_MODULE, HEADS = 500, 6, 12
SHAPES = {"32 tokens": (1, 32, 384), "256 tokens": (1, 256, 384)}


def write(path: Path, shape: tuple[int, int, int], *, noise: float, graph: bool) -> None:
    """A graph has other results between those of the modules, some with the heads first."""
    heads_first = (shape[0], HEADS, shape[1], shape[2] // HEADS)
    nbytes, last = 4 * int(np.prod(shape)), MODULES - 1
    places = [(n, k) for n in range(MODULES) for k in range(NODES_PER_MODULE if graph else 1)]
    listed = [
        Recorded(
            name="output" if (n, k) == (last, 0) else f"val_{at}" if graph else f"layers.{n}",
            dtype=FLOAT32,
            shape=heads_first if k % 2 else shape,
            place=CPU,
            strides=(),
            start=at * nbytes,
            nbytes=nbytes,
            facts=TensorFacts(Role.OUTPUT if (n, k) == (last, 0) else Role.LAYER),
        )
        for at, (n, k) in enumerate(places)
    ]
    header = header_of(listed, [], RunFacts({}, framework="onnxruntime" if graph else "torch"))
    errors = 1 + np.float32(noise) * np.random.default_rng(0).standard_normal(shape, np.float32)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for place in places:
            file.write(np.random.default_rng(place).standard_normal(shape, np.float32) * errors)


def run(folder: Path) -> Iterator[Row]:
    expected, named, graph = (folder / f"{name}.safetensors" for name in ("good", "named", "graph"))
    for label, shape in SHAPES.items():
        write(expected, shape, noise=0, graph=False)
        write(named, shape, noise=1e-6, graph=False)
        write(graph, shape, noise=1e-6, graph=True)
        by_values, by_names = (
            time_process(tensorctl("diff", actual, expected, "--first"))
            for actual in (graph, named)
        )
        yield versus(f"--first by values, {label}", by_values, {"by names": by_names})
