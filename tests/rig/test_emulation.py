"""The rig against NumPy, and the misuse that it must notice. Nothing of tensorctl is used."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.gpu

HOST = np.random.default_rng(0).normal(size=(7, 33, 65))
KERNELS = """
template <class T> __global__ void transpose(T* to, const T* from) {
    __shared__ T tile[32][33];
    tile[threadIdx.y][threadIdx.x] = from[threadIdx.y * 32 + threadIdx.x];
    __syncthreads();
    to[threadIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
extern "C" __global__ void __launch_bounds__(64) total(double* sum, const double* from) {
    extern __shared__ double warps[];
    double x = from[blockIdx.x * blockDim.x + threadIdx.x];
    for (int step = 16; step; step /= 2) x += __shfl_down_sync(~0u, x, step);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    if (!threadIdx.x) atomicAdd(sum, warps[0] + warps[1]);
}
"""
MISUSE = """
import cupy, numpy as np
poke = cupy.RawKernel('extern "C" __global__ void poke(int* at) { *at = 1; }', "poke")
with cupy.cuda.Device(1):
    far = cupy.empty(128, "i")
near, pageable, small = cupy.empty(128, "i"), np.empty(128, "i"), cupy.empty(3, "i")
poke((1,), (1,), (np.uint64(%s),))
cupy.cuda.Device().synchronize()
"""


@pytest.fixture
def cupy(driver):
    import cupy

    return cupy


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64", "complex128"])
def test_elementwise_kernels_agree_with_numpy(cupy, dtype):
    values = (HOST * 9).astype(dtype)
    array = cupy.asarray(values)
    assert_array_equal((array + array[::-1]).get(), values + values[::-1])


def test_reductions_scans_and_strided_copies_agree_with_numpy(cupy):
    array = cupy.asarray(HOST)
    assert_allclose(array.sum(axis=(0, 2)).get(), HOST.sum(axis=(0, 2)))
    assert int(array.argmax()) == HOST.argmax()
    assert_array_equal(array[array > 0].get(), HOST[HOST > 0])  # a scan, with warp shuffles
    into = cupy.zeros((65, 33, 14))
    cupy.copyto(into[..., ::-2], array.T)
    assert_array_equal(into.get()[..., ::-2], HOST.T)


def test_only_float32_subnormals_are_flushed(cupy):
    assert not (cupy.asarray(np.float32(1e-40)) * 2).get()
    assert (cupy.asarray(np.float64(1e-310)) * 2).get()


def test_there_is_a_second_card(cupy):
    array = cupy.asarray(HOST)
    cupy.cuda.Device().synchronize()  # or the other card could copy before the upload
    with cupy.cuda.Device(1):
        other = array.copy()
        assert cupy.cuda.runtime.pointerGetAttributes(other.data.ptr).device == 1
        assert_array_equal((-other).get(), -HOST)


def test_a_copy_does_not_finish_before_something_waits_for_it(cupy):
    import cupyx

    array, pinned = cupy.asarray(HOST), cupyx.zeros_pinned(HOST.shape)
    array.get(out=pinned, blocking=False)
    assert not pinned.any()
    cupy.cuda.Stream.null.synchronize()
    assert_array_equal(pinned, HOST)


def test_shared_memory_barriers_shuffles_and_atomics(cupy):
    module = cupy.RawModule(code=KERNELS, name_expressions=["transpose<double>"])
    square, turned, total = cupy.arange(1024.0).reshape(32, 32), cupy.empty((32, 32)), cupy.zeros(1)
    module.get_function("transpose<double>")((1,), (32, 32), (turned, square))
    module.get_function("total")((16,), (64,), (total, square), shared_mem=16)
    assert_array_equal(turned.get(), square.get().T)
    assert total.item() == square.get().sum()


@pytest.mark.parametrize(
    ("address", "error"),
    [
        ("far.data.ptr", "IllegalAddress"),
        ("pageable.ctypes.data", "IllegalAddress"),
        ("near.data.ptr + 512", "IllegalAddress"),
        ("small.data.ptr + 12", "IllegalAddress"),
        ("near.data.ptr + 2", "MisalignedAddress"),
    ],
)
def test_a_stray_store_is_an_error_once_the_pool_is_off(driver, address, error):
    command = [sys.executable, "-c", MISUSE % address]
    variables = {**os.environ, "RIG_POOL": "off"}
    assert error in subprocess.run(command, env=variables, capture_output=True, text=True).stderr
