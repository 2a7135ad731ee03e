"""The engine on gpu:0, on 2^28 float32 elements, against CuPy and any PyTorch that has CUDA."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import tensorctl_engine as engine
from benchmarks.data import noise, saved
from benchmarks.harness import Row, Timing, peer, tensorctl, time_call, time_process, versus

Call = Callable[[], Any]


def run(folder: Path, side: int = 16384) -> Iterator[Row]:
    """`side` squared is the number of elements. It is a multiple of 64."""
    status = engine.probe("gpu:0")
    if not status.available:
        yield {"not measured": str(status.reason)}
        return
    yield {"job": f"on {status.name}"}
    gpu, square, size, edge = _Gpu(), (side, side), side * side, min(128, side // 16)
    images = size // (64 * edge * edge)
    for shape, axes in (
        *((square, axes) for axes in ((0, 1), (0,), (1,))),
        *(((size // 4, 4), axes) for axes in ((0,), (1,))),
        ((4, size // 4), (1,)),
        ((images, 64, edge, edge), (0, 2, 3)),
    ):
        yield gpu.mean(shape, axes)
    yield gpu.transpose("transpose 2-D", square, 0, 1)
    yield gpu.transpose("NHWC to NCHW", (images, edge, edge, 64), 3, 1)
    yield gpu.statistics(square)
    base = noise(square)
    for name, host in (("dense", base), ("stepped", base[:, ::2]), ("transposed", base.T)):
        yield from gpu.transfers(name, host)
    if gpu.torch:
        path = saved(folder / "x.npy", base)
        ours = time_process(tensorctl("reduce", path, "--place", "gpu", "--get", "values"))
        theirs = time_process(peer("mean_torch_on_card", path))
        np.testing.assert_allclose(float(ours.output), float(theirs.output), 1e-4)
        yield versus("reduce --place gpu, whole process", ours, {"torch": theirs})


class _Gpu:
    """Each job checks our answer, then times it beside the peers' on the same memory."""

    def __init__(self) -> None:
        import cupy

        self.cupy, self.torch = cupy, None
        if find_spec("torch"):
            import torch

            self.torch = torch if torch.cuda.is_available() else None

    def _timed(self, call: Call) -> Timing:
        return time_call(lambda: (call(), self.cupy.cuda.runtime.deviceSynchronize()))

    def _race(self, job: str, ours: Call, cupy: Call, torch: Call) -> Row:
        peers = {"cupy": cupy, "torch": torch} if self.torch else {"cupy": cupy}
        return versus(job, self._timed(ours), {name: self._timed(peers[name]) for name in peers})

    def _shared(self, array: Any) -> tuple[engine.Tensor, Any, Any]:
        return engine.from_dlpack(array), array, self.torch and self.torch.from_dlpack(array)

    def mean(self, shape: tuple[int, ...], axes: tuple[int, ...]) -> Row:
        values = noise(shape)
        ours, array, tensor = self._shared(self.cupy.asarray(values))
        truth = values.mean(axes, np.float64)
        np.testing.assert_allclose(engine.reduce(ours, "mean", axes).numpy(), truth, 1.2e-7, 1e-12)
        row = self._race(
            f"mean {shape} over {axes}",
            lambda: engine.reduce(ours, "mean", axes),
            lambda: array.mean(axes),
            lambda: tensor.mean(axes),
        )
        # A copy reads and writes the input once; a reduction reads it and writes its outputs.
        moving = self._timed(array.copy).seconds / 2 * (1 + truth.size / ours.size)
        return row | {"over moving its bytes": f"{float(row['ours ms']) / 1000 / moving:.2f}"}

    def transpose(self, job: str, shape: tuple[int, ...], source: int, destination: int) -> Row:
        ours, array, tensor = self._shared(self.cupy.asarray(noise(shape)))
        calls: tuple[Call, Call, Call] = (
            lambda: engine.contiguous(engine.moveaxis(ours, source, destination)),
            lambda: self.cupy.moveaxis(array, source, destination).copy(order="C"),
            lambda: tensor.movedim(source, destination).contiguous(),
        )
        np.testing.assert_array_equal(calls[0]().numpy(), calls[1]().get())
        return self._race(job, *calls)

    def statistics(self, shape: tuple[int, ...]) -> Row:
        values, cupy = noise(shape), self.cupy
        ours, array, tensor = self._shared(cupy.asarray(values))

        def with_cupy() -> object:
            counts = cupy.isnan(array).sum(), cupy.isinf(array).sum(), cupy.count_nonzero(array)
            return counts, array.min(), array.max(), array.mean(), array.std()

        def with_torch() -> object:
            counts = tensor.isnan().sum(), tensor.isinf().sum(), tensor.count_nonzero()
            return counts, tensor.aminmax(), self.torch.std_mean(tensor, correction=0)

        np.testing.assert_allclose(engine.statistics(ours).std, values.std(dtype=np.float64), 1e-9)
        return self._race("statistics", lambda: engine.statistics(ours), with_cupy, with_torch)

    def transfers(self, name: str, host: Any) -> Iterator[Row]:
        ours, array, tensor = self._shared(self.cupy.zeros(host.shape, host.dtype))
        ours_on_host, _, tensor_on_host = self._shared(host)
        engine.copy(ours_on_host, ours, "strided")
        np.testing.assert_array_equal(array.get(), host)
        yield self._race(
            f"{name} host tensor to GPU",
            lambda: engine.copy(ours_on_host, ours, "strided"),
            lambda: array.set(host),
            lambda: tensor.copy_(tensor_on_host),
        )
        host[...] = 0
        engine.copy(ours, ours_on_host, "strided")
        np.testing.assert_array_equal(array.get(), host)
        yield self._race(
            f"{name} host tensor from GPU",
            lambda: engine.copy(ours, ours_on_host, "strided"),
            lambda: np.copyto(host, array.get()),
            lambda: tensor_on_host.copy_(tensor),
        )
