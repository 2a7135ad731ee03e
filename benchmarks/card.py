"""The engine on gpu:0, against PyTorch and CuPy, on 2^28 float32 elements."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import tensorctl_engine as engine
from benchmarks.data import noise, saved
from benchmarks.harness import Row, Timing, peer, tensorctl, time_call, time_process, versus

SQUARE = (16384, 16384)
MEANS = (
    (SQUARE, (0, 1)),
    (SQUARE, (0,)),
    (SQUARE, (1,)),
    ((1 << 26, 4), (0,)),
    ((1 << 26, 4), (1,)),
    ((4, 1 << 26), (1,)),
    ((256, 64, 128, 128), (0, 2, 3)),
)


def run(folder: Path) -> Iterator[Row]:
    status = engine.probe("gpu:0")
    if not (status.available and torch.cuda.is_available()):
        yield {"not measured": status.reason or "this PyTorch has no CUDA"}
        return
    for shape, axes in MEANS:
        yield _mean(shape, axes)
    yield _transpose("transpose 2-D", SQUARE, 0, 1)
    yield _transpose("NHWC to NCHW", (256, 128, 128, 64), 3, 1)
    yield _statistics()
    for name, key in (("dense", np.s_[:]), ("stepped", np.s_[:, ::2]), ("transposed", None)):
        yield from _transfers(name, key)
    path = saved(folder / "x.npy", noise(SQUARE))
    ours = time_process(tensorctl("reduce", path, "--place", "gpu", "--get", "values"))
    theirs = time_process(peer("mean_torch_on_card", path))
    np.testing.assert_allclose(float(ours.output), float(theirs.output), 1e-4)
    yield versus("reduce --place gpu, whole process", ours, {"torch": theirs})


def _timed(call: Callable[[], object]) -> Timing:
    return time_call(lambda: (call(), torch.cuda.synchronize()))


def _on_card(shape: tuple[int, ...]) -> tuple[engine.Tensor, torch.Tensor]:
    theirs = torch.from_numpy(noise(shape)).cuda()
    return engine.from_dlpack(theirs), theirs


def _mean(shape: tuple[int, ...], axes: tuple[int, ...]) -> Row:
    import cupy

    ours, theirs = _on_card(shape)
    array = cupy.from_dlpack(theirs)
    truth = theirs.double().mean(axes).cpu().numpy()
    np.testing.assert_allclose(engine.reduce(ours, "mean", axes).numpy(), truth, 1.2e-7, 1e-12)
    timing = _timed(lambda: engine.reduce(ours, "mean", axes))
    peers = {"torch": _timed(lambda: theirs.mean(axes)), "cupy": _timed(lambda: array.mean(axes))}
    row = versus(f"mean {shape} over {axes}", timing, peers)
    # A clone reads and writes the input once; a reduction reads it and writes its outputs.
    moving = _timed(theirs.clone).seconds / 2 * (1 + truth.size / ours.size)
    row["over moving its bytes"] = f"{timing.seconds / moving:.2f}"
    return row


def _transpose(job: str, shape: tuple[int, ...], source: int, destination: int) -> Row:
    ours, theirs = _on_card(shape)
    calls = (
        lambda: engine.contiguous(engine.moveaxis(ours, source, destination)),
        lambda: theirs.movedim(source, destination).contiguous(),
    )
    torch.testing.assert_close(torch.from_dlpack(calls[0]()), calls[1](), rtol=0, atol=0)
    return versus(job, _timed(calls[0]), {"torch": _timed(calls[1])})


def _statistics() -> Row:
    ours, theirs = _on_card(SQUARE)

    def with_torch() -> float:
        _ = theirs.aminmax(), theirs.isnan().sum(), theirs.isinf().sum(), theirs.count_nonzero()
        return float(torch.std_mean(theirs, correction=0)[0])

    np.testing.assert_allclose(engine.statistics(ours).std, with_torch(), 1e-4)
    return versus(
        "statistics", _timed(lambda: engine.statistics(ours)), {"torch": _timed(with_torch)}
    )


def _transfers(name: str, key: object) -> Iterator[Row]:
    base = torch.from_numpy(noise(SQUARE))
    host = base.T if key is None else base[key]
    card = torch.zeros(host.shape, device="cuda")
    for job, source, destination in (("to card", host, card), ("from card", card, host)):
        pair = engine.from_dlpack(source), engine.from_dlpack(destination)
        destination.zero_()
        ours = _timed(lambda pair=pair: engine.copy(*pair, "strided"))
        torch.testing.assert_close(card.cpu(), host, rtol=0, atol=0)
        theirs = _timed(lambda source=source, into=destination: into.copy_(source))
        yield versus(f"{name} host tensor {job}", ours, {"torch": theirs})
