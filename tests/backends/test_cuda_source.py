"""What can be known of the card's code without a card: it compiles, and its arithmetic is right."""

import ctypes
import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tensorctl_engine import Place, probe
from tensorctl_engine.backends.cuda import driver as cuda_driver
from tensorctl_engine.backends.cuda import source as cuda_source
from tensorctl_engine.core.dtypes import DTYPES
from tests import oracles

REAL = [dtype for dtype in DTYPES.values() if dtype.kind != "complex"]
NARROW_FLOATS = [dtype for dtype in REAL if dtype.inexact and dtype.itemsize < 8]
C_TYPES = {
    "float64": "double",
    **{
        f"{prefix}int{bits}": f"{sign} {name}"
        for prefix, sign in (("", "signed"), ("u", "unsigned"))
        for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
    },
}
HOST_SHIM = """
#include <algorithm>
#include <cmath>
#include <cstring>
using std::isfinite; using std::isnan; using std::max;
#define __device__
#define __global__
inline double __longlong_as_double(long long x) { double y; memcpy(&y, &x, 8); return y; }
inline long long __double_as_longlong(double x) { long long y; memcpy(&y, &x, 8); return y; }
"""


def widening(dtype):
    parameters = f"{cuda_source.carrier(dtype)} x", f"{cuda_source.wide_type(dtype)[0]} y"
    function = cuda_source.widen_function(dtype)
    return cuda_source.ElementwiseSource(
        *parameters, "y = widen_element(x)", f"widen_{dtype}", function
    )


def every_source():
    yield from map(widening, REAL)
    yield from map(cuda_source.narrowing, NARROW_FLOATS)
    for dtype in REAL:
        for kind in ("min", "max", *(("nonfinite", "nan") if dtype.inexact else ("wrapping_sum",))):
            yield cuda_source.folding(dtype, kind, centered=False, shifted=False)
        shifts = {False, not dtype.inexact and dtype.itemsize == 8}
        for kind, centered, shifted in itertools.product(("sum", "squares"), (False, True), shifts):
            yield cuda_source.folding(dtype, kind, centered=centered, shifted=shifted)


def as_loop(source):
    """The kernel's text inside one plain loop over arrays."""
    inputs = [(C_TYPES[kind], name) for kind, name in map(str.split, source.in_params.split(","))]
    *raw, output, result = source.out_params.split()
    output = C_TYPES[output]
    arrays = "".join(f"const {kind}* all_{name}, " for kind, name in inputs)
    loop = "for (long long i = 0; i < n; ++i) {" + "".join(
        f"const {kind} {name} = all_{name}[i];" for kind, name in inputs
    )
    if isinstance(source, cuda_source.ElementwiseSource):
        body = f"{loop} auto& {result} = out{'[i]' * (not raw)}; {source.operation}; }}"
    else:
        body = (
            f"typedef {source.reduce_type} T; T a = T({source.identity}); {loop} "
            f"T b = static_cast<T>({source.map_expr}); a = ({source.reduce_expr}); }}"
            f"{output}& y = *out; {source.post_map_expr};"
        )
    head = f'extern "C" __global__ void {source.name}({arrays}{output}* out, long long n)'
    return f"namespace in_{source.name} {{\n{source.preamble}\n{head} {{ {body} }}\n}}\n"


PROGRAM = "".join(map(as_loop, every_source()))


def compiled(cupy, source, *options):
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["--gpu-architecture=sm_80", "--ftz=true", *options])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc.getCUBIN(program)


def test_all_cuda_source_compiles_with_nvrtc():
    cupy = pytest.importorskip("cupy")
    counting = [cuda_source.counting_unequal(DTYPES[f"uint{bits}"]) for bits in (8, 16, 32, 64)]
    for source in (*every_source(), *counting):
        elementwise = isinstance(source, cuda_source.ElementwiseSource)
        kernel = (cupy.ElementwiseKernel if elementwise else cupy.ReductionKernel)(
            **source._asdict()
        )
        assert elementwise or kernel.nin > 1  # see `folding`
    cubin = compiled(cupy, PROGRAM + "".join(map(as_loop, counting)))
    assert b"fold_squares_int64_centered_shifted" in cubin
    for itemsize in (1, 2, 4, 8, 16):
        assert b"transpose" in compiled(cupy, cuda_source.transposing(itemsize))
    for dtype in DTYPES.values():
        assert b"summarise" in compiled(cupy, cuda_source.summarising(dtype))


def test_the_extra_brings_the_headers_that_cupys_own_kernels_include():
    cupy = pytest.importorskip("cupy")
    from cuda.pathfinder import find_nvidia_header_directory

    source = '#include <cuda_fp16.h>\nextern "C" __global__ void nothing() {}'
    assert b"nothing" in compiled(cupy, source, f"-I{find_nvidia_header_directory('cudart')}")


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    if not (compiler := shutil.which("c++")):
        pytest.skip("there is no C++ compiler")
    path = tmp_path_factory.mktemp("kernels") / "kernels.so"
    command = [compiler, "-x", "c++", "-shared", "-fPIC", "-o", path, "-"]
    subprocess.run(command, input=HOST_SHIM + PROGRAM, text=True, check=True)
    library = ctypes.CDLL(str(path))

    def call(source, *inputs):
        count = inputs[0].size
        arrays = [np.broadcast_to(each, count).copy() for each in inputs]
        arrays.append(np.empty(count, source.out_params.split()[0]))
        library[source.name](*(array.ctypes for array in arrays), ctypes.c_longlong(count))
        return arrays[-1]

    return call


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_widening_and_narrowing_are_exact_when_built_for_the_cpu(on_cpu, dtype):
    patterns = np.arange(1 << 16).astype(dtype.bits.numpy)
    values = np.concatenate([patterns.view(dtype.numpy), oracles.any_bits((9999,), dtype.name, 0)])
    wide = on_cpu(widening(dtype), values)
    np.testing.assert_array_equal(wide, oracles.python_values(values))

    grid = np.unique(wide[np.isfinite(wide)])
    ties = np.random.default_rng(0).choice((grid[1:] + grid[:-1]) / 2, 500)
    ends = [grid[-1] * (1 + 2.0**-bits) for bits in range(1, 30)]
    samples = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), ends, [1e300]]
    )
    expected = np.array(
        [*(oracles.nearest(value, dtype.name) for value in samples), -np.inf, np.nan]
    )
    narrow = on_cpu(cuda_source.narrowing(dtype), np.append(samples, [-np.inf, np.nan]))
    found = oracles.python_values(narrow.view(dtype.numpy))
    np.testing.assert_array_equal(found, oracles.python_values(expected.astype(dtype.numpy)))


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_the_folds_are_right_when_built_for_the_cpu(on_cpu, dtype):
    def fold(kind, values, *inputs, scale=1.0, centered=False, shifted=False):
        source = cuda_source.folding(dtype, kind, centered=centered, shifted=shifted)
        return on_cpu(source, values, scale, *inputs)[0]

    values = oracles.ordinary((99,), dtype.name, 0)
    values = values[values == values]  # a type with no sign has NaN for the negative ones
    wide = values.astype(np.float64)
    assert (fold("min", values), fold("max", values)) == (wide.min(), wide.max())
    assert fold("sum", values, scale=0.5) == pytest.approx(wide.sum() / 2)
    assert fold("squares", values, 3.0, scale=2.0, centered=True) == pytest.approx(
        (4 * (wide - 3) ** 2).sum()
    )
    if dtype.inexact:
        spoiled = values.copy()
        spoiled[[3, 30]] = np.nan
        if not np.isnan(spoiled).any():  # the 4-bit and 6-bit floats have none
            return
        assert np.isnan([fold("min", spoiled), fold("max", spoiled)]).all()
        assert (fold("nonfinite", values, spoiled), fold("nan", spoiled, spoiled)) == (2, 2)
        return
    wild = oracles.any_bits((99,), dtype.name, 0)
    assert int(fold("wrapping_sum", wild)) % 2**64 == sum(wild.tolist()) % 2**64
    if dtype.itemsize == 8:
        assert fold("sum", values + 2**60, values.dtype.type(2**60), shifted=True) == wide.sum()


@pytest.mark.parametrize(
    ("driver", "visible", "words", "broken"),
    [
        ((None, 0), None, "no NVIDIA driver", False),
        ((100, 0), "", "CUDA_VISIBLE_DEVICES=''", False),
        ((0, 2), None, "only 2 GPUs can be seen; use gpu:0 to gpu:1", False),
        ((0, 1), None, "only 1 GPU can be seen; use gpu:0, or sim:7", False),
        ((803, 0), None, "driver does not start", True),
        ((0, 8), None, "CuPy is not installed", True),
    ],
)
def test_a_missing_card_is_told_from_one_that_cannot_be_used(
    monkeypatch, driver, visible, words, broken
):
    monkeypatch.setattr(cuda_driver, "_ask_driver", lambda: driver)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    status = probe(Place("gpu", 7))
    assert (status.available, status.broken) == (False, broken)
    assert words in status.reason
