"""The Python API on tensors in memory, against NumPy and PyTorch in the same process."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import tensorctl_engine as engine
from benchmarks.data import noise
from benchmarks.harness import Row, time_call, versus


def run(folder: Path) -> Iterator[Row]:
    for label, shape in (
        ("8192 x 8192", (8192, 8192)),
        ("2^24 x 4", (1 << 24, 4)),
        ("8 x 8", (8, 8)),
    ):
        yield from _jobs(label, shape)


def _jobs(label: str, shape: tuple[int, int]) -> Iterator[Row]:
    array = noise(shape)
    near = np.nextafter(array, np.float32(9))
    ours, ours_near = engine.from_dlpack(array), engine.from_dlpack(near)
    theirs, theirs_near = torch.from_numpy(array), torch.from_numpy(near)
    jobs = {
        "mean, axis 0": (
            lambda: engine.reduce(ours, "mean", 0),
            lambda: array.mean(0, np.float64),
            lambda: theirs.mean(0),
        ),
        "transpose": (
            lambda: engine.contiguous(engine.moveaxis(ours, 0, 1)),
            lambda: np.ascontiguousarray(array.T),
            lambda: theirs.T.contiguous(),
        ),
        "statistics": (
            lambda: engine.statistics(ours).std,
            lambda: (array.min(), array.max(), array.mean(), np.isfinite(array).all(), array.std())[
                -1
            ],
            lambda: (
                theirs.aminmax(),
                theirs.isfinite().all(),
                torch.std_mean(theirs, correction=0)[0],
            )[-1],
        ),
        "compare": (
            lambda: engine.compare(ours_near, ours).passed,
            lambda: np.allclose(near, array, 1.3e-6, 1e-5),
            lambda: torch.allclose(theirs_near, theirs, 1.3e-6, 1e-5),
        ),
    }
    for job, (our_call, *calls) in jobs.items():
        found = our_call()
        for call in calls:
            values = found.numpy() if isinstance(found, engine.Tensor) else found
            np.testing.assert_allclose(values, np.asarray(call()), 1e-4, 1e-6, err_msg=job)
        peers = dict(zip(("numpy", "torch"), map(time_call, calls), strict=True))
        yield versus(f"{job}, {label}", time_call(our_call), peers)
