"""`diff` of a 1 GB GGUF against its original, and the header of one with a large vocabulary."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.data import GIB, Array
from benchmarks.harness import Row, tensorctl, time_process, versus

# gguf-py cannot encode K-quants, so a matrix that llama.cpp encoded is repeated.
SAMPLES = Path(__file__).parent.parent / "tests/fixtures/quantized"
PEER = [sys.executable, Path(__file__).with_name("quantized_peer.py")]
MIXES = {"Q4_K_M": ("Q4_K", "Q4_K", "Q4_K", "Q6_K"), "Q8_0": ("Q8_0",), "IQ4_XS": ("IQ4_XS",)}
REPEATS = (512, 8)  # gives 4096 x 4096
VOCABULARY = 150_000


def run(folder: Path, nbytes: int = GIB) -> Iterator[Row]:
    path, original = folder / "model.gguf", folder / "original.safetensors"
    weight = np.tile(load_file(SAMPLES / "original.safetensors")["wide.weight"], REPEATS)
    samples = gguf.GGUFReader(SAMPLES / "ggml.gguf").tensors
    blocks = {tensor.name: np.tile(tensor.data, REPEATS) for tensor in samples}
    for label, mix in MIXES.items():
        kinds = mix * -(-nbytes // sum(blocks[kind].nbytes for kind in mix))
        _write(path, kinds, blocks)
        save_file({f"t{at}": weight for at in range(len(kinds))}, original)
        os.sync()
        ours = time_process(tensorctl("diff", path, original))
        measured = time_process(tensorctl("diff", path, original, "--json"))
        theirs = time_process([*PEER, path, original])
        rows = {row["name"]: row for row in json.loads(measured.output)["tensors"]}
        for name, rel_l2, _ in map(str.split, theirs.output.splitlines()):
            np.testing.assert_equal(rows[name]["verdict"], "quantized")
            np.testing.assert_allclose(rows[name]["rel_l2"], float(rel_l2), 1e-3)
        job = f"diff {path.stat().st_size / 1e9:.1f} GB {label} against bfloat16"
        yield versus(job, ours, {"gguf-py": theirs})
        yield versus(f"{job}, with distances", measured, {"gguf-py": theirs})
    ours = time_process(tensorctl("inspect", path, "--no-stats"))
    job = f"inspect --no-stats, vocabulary of {VOCABULARY:,}"
    yield versus(job, ours, {"GGUFReader": time_process([*PEER, path])})


def _write(path: Path, kinds: Sequence[str], blocks: dict[str, Array]) -> None:
    writer = gguf.GGUFWriter(path, "sample")
    writer.add_token_list([f"token{at}" for at in range(VOCABULARY)])
    writer.add_token_types([1] * VOCABULARY)
    writer.add_token_merges([f"to ken{at}" for at in range(VOCABULARY)])
    for at, kind in enumerate(kinds):
        writer.add_tensor(f"t{at}", blocks[kind], raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
