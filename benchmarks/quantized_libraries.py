"""`diff` of a 1 GB export against its original, beside each library that is installed."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.data import GIB
from benchmarks.harness import Row, tensorctl, time_process, versus

PEER = [sys.executable, str(Path(__file__).with_name("quantized_libraries_peer.py"))]
MATRIX_ELEMENTS = 4096 * 4096
# By the name of its library: the encoding, and the bits of a code.
KINDS = {
    "bitsandbytes": ("NF4 with nested scales", 4),
    "mlx": ("MLX 4-bit", 4),
    "compressed_tensors": ("int4 group 128", 4),
    "torchao": ("int8 per row", 8),
    "onnx": ("ONNX int8 per column", 8),
}


def run(folder: Path, nbytes: int = GIB) -> Iterator[Row]:
    for library, (label, bits) in KINDS.items():
        if not find_spec(library):
            continue
        count, files = 8 * nbytes // bits // MATRIX_ELEMENTS, folder / library
        subprocess.run([*PEER, "make", library, str(files), str(count)], check=True)
        os.sync()
        gate = tensorctl("diff", files / "export", files / "original")
        ours, theirs = time_process(gate), time_process([*PEER, "diff", library, files])
        report = subprocess.run([*map(str, gate), "--json"], capture_output=True, check=True)
        rows = {row["name"]: row for row in json.loads(report.stdout)["tensors"]}
        for name, rel_l2, _ in map(str.split, theirs.output.splitlines()):
            np.testing.assert_equal(rows[name]["verdict"], "quantized")
            np.testing.assert_allclose(rows[name]["rel_l2"], float(rel_l2), 1e-3)
        yield versus(
            f"diff {nbytes / 1e9:.1f} GB {label} against bfloat16", ours, {library: theirs}
        )
        shutil.rmtree(files)
