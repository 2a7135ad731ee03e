"""`diff` of a 350 MB model in other containers against its safetensors. Needs onnx and h5py."""

import sys
from collections.abc import Iterator
from pathlib import Path

import h5py
import onnx
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

from benchmarks.harness import Row, tensorctl, time_process, versus
from benchmarks.models import Model, transformer

# Each peer's way from `path` to pairs of a name and an array.
H5PY = "import h5py; pairs = ((k, v[()]) for k, v in h5py.File(path).items())"
PEERS = {
    "model.onnx": (
        "onnx",
        "import onnx; tensors = onnx.load(path).graph.initializer\n"
        "pairs = ((t.name, onnx.numpy_helper.to_array(t)) for t in tensors)",
    ),
    "plain.h5": ("h5py", H5PY),
    "chunked.h5": ("h5py", H5PY),
    "distributed": (
        "PyTorch",
        "import torch, torch.distributed.checkpoint as dcp\n"
        "stated = dcp.FileSystemReader(path).read_metadata().state_dict_metadata\n"
        "state = {k: torch.empty(v.size) for k, v in stated.items()}\n"
        "dcp.load(state, checkpoint_id=path, no_dist=True); pairs = state.items()",
    ),
}
SCRIPT = """import sys, numpy as np, safetensors
path, other = sys.argv[1], safetensors.safe_open(sys.argv[2], "np")
{}
sys.exit(not all(np.array_equal(array, other.get_tensor(name)) for name, array in pairs))
"""


def run(folder: Path, layers: int = 7) -> Iterator[Row]:
    model, original = transformer(layers), folder / "model.safetensors"
    save_file(model, original)
    _write_containers(model, folder)
    for name, (library, reading) in PEERS.items():
        ours = time_process(tensorctl("diff", folder / name, original))
        theirs = time_process(
            [sys.executable, "-c", SCRIPT.format(reading), folder / name, original]
        )
        yield versus(f"diff {name}", ours, {library: theirs})


def _write_containers(model: Model, folder: Path) -> None:
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in model.items()]
    graph = onnx.helper.make_graph([], "model", [], [], tensors)
    onnx.save(onnx.helper.make_model(graph), folder / "model.onnx")
    for file, chunks in (("plain.h5", None), ("chunked.h5", True)):
        with h5py.File(folder / file, "w") as opened:
            for name, array in model.items():
                opened.create_dataset(name, data=array, chunks=chunks)
    state = {name: torch.from_numpy(array) for name, array in model.items()}
    dcp.save(state, checkpoint_id=folder / "distributed", no_dist=True)
