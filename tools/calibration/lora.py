"""The limits on the slope by which a quantised merge passes: at a quarter of, at, and at 4 times.

A false alarm is a right merge that fails. A miss is a merge at half its scale that passes, where
the sums would have given a verdict. It needs llama-quantize on PATH.
"""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
from tabulate import tabulate

from tensorctl_engine.analysis.diff.computed_pair import ComputedPair
from tensorctl_engine.analysis.lora import review
from tensorctl_engine.analysis.rules.computed import computed
from tensorctl_engine.analysis.rules.operations import AddLowRank
from tensorctl_engine.core.dtypes import BFLOAT16
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.formats import open_checkpoint

ENCODINGS = ("Q8_0", "Q6_K", "Q5_1", "Q4_0", "Q4_K", "IQ4_XS", "Q3_K", "Q2_K")
SHARES = (0.003, 0.01, 0.03, 0.1)  # the size of the change beside that of the weight
ALIGNMENTS = (0.0, 0.3)  # how much of the change lies along the weight itself
ROUNDS, WIDTH, RANK = 3, 512, 8


def merges() -> Iterator[tuple[Tensor, np.ndarray, np.ndarray]]:
    """What is expected, and that merged in bfloat16 at its scale and at half of it."""
    chance = np.random.default_rng(0)
    for share in SHARES:
        for alignment in ALIGNMENTS * ROUNDS:
            up = chance.standard_normal((WIDTH, RANK), np.float32) * np.float32(RANK**-0.5)
            down = chance.standard_normal((RANK, WIDTH), np.float32)
            noise = chance.standard_t(5, (WIDTH, WIDTH))
            base = (0.02 * (noise + alignment * up @ down)).astype(BFLOAT16.numpy)
            scale = 0.02 * share
            factors = {"up": share_array(up), "down": share_array(down)}
            product = AddLowRank(up="up", down="down", scale=scale)
            right, half = ((base + s * up @ down).astype(base.dtype) for s in (scale, scale / 2))
            yield computed(share_array(base), product, factors), right, half


def quantized(matrices: list[np.ndarray], encoding: str, folder: Path) -> list[Tensor]:
    writer = gguf.GGUFWriter(folder / "plain.gguf", "llama")
    writer.add_block_count(len(matrices))
    writer.add_context_length(1)
    writer.add_embedding_length(WIDTH)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    names = [f"blk.{layer}.ffn_up.weight" for layer in range(len(matrices))]
    for name, matrix in zip(names, matrices, strict=True):
        writer.add_tensor(name, matrix.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    output = folder / f"{encoding}.gguf"
    words = ["llama-quantize", "--pure", str(folder / "plain.gguf"), str(output), encoding]
    subprocess.run(words, check=True, capture_output=True)
    tensors = {saved.name: saved.tensor for saved in open_checkpoint(str(output)).tensors}
    return [tensors[name] for name in names]


def main() -> None:
    cases = list(merges())
    expected = [tensor for tensor, _, _ in cases for _ in range(2)]
    matrices = [matrix for _, right, half in cases for matrix in (right, half)]
    measured = []
    with tempfile.TemporaryDirectory() as folder:
        for encoding in ENCODINGS:
            pairs = zip(quantized(matrices, encoding, Path(folder)), expected, strict=True)
            measured += [list(review.sums_by_dtype(ComputedPair.of(*p)).values()) for p in pairs]
    right, half = measured[::2], measured[1::2]
    rows = []
    for name in ("SLOPE_MARGIN", "STANDARD_ERRORS", "WIDEST_LIMIT"):
        for value in (getattr(review, name) * factor for factor in (0.25, 1, 4)):
            with patch.object(review, name, value):
                alarms = sum(not any(each.passes for each in sums) for sums in right)
                passing = [[each for each in sums if each.passes] for sums in half]
                vouched = [any(not each.is_vague for each in sums) for sums in passing]
                vague = sum(all(each.is_vague for each in sums) for sums in right)
            rows.append((name, value, sum(vouched), alarms, vague, len(right)))
    print(tabulate(rows, ("limit", "value", "misses", "false alarms", "no verdict", "cases")))
