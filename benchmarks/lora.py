"""`diff --lora` of a 1 GB merge, beside merging with peft. Needs torch, transformers and peft."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.data import GIB
from benchmarks.harness import Row, tensorctl, time_process, versus

PEER = [sys.executable, Path(__file__).with_name("lora_peer.py")]
_LAYER_BYTES = 2 * 2048 * (4 * 2048 + 3 * 5632)


def run(folder: Path, nbytes: int = GIB) -> Iterator[Row]:
    base, adapter, merged = (folder / name for name in ("base", "adapter", "merged"))
    layers = str(max(1, nbytes // _LAYER_BYTES))
    subprocess.run([*PEER, merged, base, adapter, layers], check=True, capture_output=True)
    os.sync()
    ours = time_process(tensorctl("diff", merged, base, "--lora", adapter))
    theirs = time_process([*PEER, merged, base, adapter])
    size = (base / "model.safetensors").stat().st_size
    yield versus(f"diff --lora, {size / 1e9:.1f} GB of bfloat16", ours, {"peft": theirs})
