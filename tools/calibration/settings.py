"""The tolerance on a GGUF's table of rope factors: at a tenth of, at, and at ten times its value.

A false alarm is a table that fails though it was computed from the config, in float32 as the
converter does. A miss is one that passes though a setting behind it was 1% off.
"""

from itertools import product

import numpy as np
from tabulate import tabulate

from tensorctl_engine.analysis.diff.settings.gguf import model

SIZES, BASES, FACTORS, CONTEXTS = (32, 64, 128, 256), (1e4, 5e5, 1e7), (4, 8, 32), (2048, 8192)
LOW, HIGH = 1, 4


def converted(size: int, base: float, factor: float, context: float) -> np.ndarray:
    frequencies = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    wavelengths = 2 * np.pi / frequencies
    smooth = ((context / wavelengths - LOW) / (HIGH - LOW)).clip(0, 1)
    return 1 / ((1 - smooth) / factor + smooth)


def main() -> None:
    right, wrong = [], []
    for size, base, factor, context in product(SIZES, BASES, FACTORS, CONTEXTS):
        config = {"head_dim": size, "rope_theta": base, "rope_scaling.factor": factor}
        exact = np.array(
            model.llama3_factors(config | {"original_max_position_embeddings": context})
        )
        right.append(abs(converted(size, base, factor, context) / exact - 1).max())
        for slips in 1 + 0.01 * np.eye(3):
            slipped = converted(size, *map(float, slips * (base, factor, context)))
            wrong.append(abs(slipped / exact - 1).max())
    rows = [
        [limit, sum(error <= limit for error in wrong), sum(error > limit for error in right)]
        for limit in model.TABLE_TOLERANCE * np.array([0.1, 1, 10])
    ]
    print(f"{len(right)} right tables err by {max(right):.1e} at most, {len(wrong)} wrong ones")
    print(tabulate(rows, ["TABLE_TOLERANCE", "misses", "false alarms"]))
