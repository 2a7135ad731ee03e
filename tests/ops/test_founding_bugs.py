import itertools
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tensorctl_engine as engine
from tensorctl_engine import Place
from tensorctl_engine.runtime import trace

WAYS = {
    "nothing": lambda path, **where: engine.new_tensor(**where),
    "sizes": lambda path, **where: engine.create((2, 3), "random", **where),
    "data": lambda path, **where: engine.new_tensor([[1, 2]], **where),
    "scalar": lambda path, **where: engine.new_tensor(7, **where),
    "file": lambda path, **where: engine.new_tensor(engine.load(path), **where),
}


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6.0))
    return tmp_path / "x.npy"


@pytest.mark.parametrize("way", WAYS)
def test_a_tensor_lands_on_cpu_unless_a_place_is_named(way, path):
    assert WAYS[way](path).place == Place("cpu")


def test_a_tensor_made_from_a_tensor_elsewhere_lands_on_cpu(place):
    made = engine.new_tensor(engine.create((3,), place=place))
    assert (made.place, made.tolist()) == (Place("cpu"), [0, 1, 2])


@pytest.mark.parametrize("way", WAYS)
def test_memory_is_allocated_directly_on_the_named_place(way, path, place):
    with trace.recording() as events:
        made = WAYS[way](path, place=str(place))
    assert made.place == place
    assert [event["place"] for event in events if event["event"] == "alloc"] == [place]
    assert {(e["from"], e["to"]) for e in events if "from" in e} <= {(Place("cpu"), place)}


@pytest.mark.parametrize("fill", ["arange", "zeros", 2.5])
def test_constant_and_arange_fills_transfer_nothing(fill, place):
    with trace.recording() as events:
        engine.create((300, 400), fill, dtype="float16", place=place)
    assert [event["event"] for event in events] == ["alloc"]


def test_the_driver_agrees_about_where_the_memory_is(place):
    if not place.kind.startswith("gpu"):
        pytest.skip("only CUDA has a driver to ask")
    import cupy

    for made in (engine.new_tensor(7, place=place), engine.create((4, 6), place=place)):
        attributes = cupy.cuda.runtime.pointerGetAttributes(made.storage.address)
        assert attributes.type == (1 if place.on_host else 2)
        assert place.on_host or attributes.device == place.number


@pytest.mark.parametrize("method", ["spawn"] if sys.platform == "win32" else ["fork", "spawn"])
def test_a_cpu_tensor_pickles_into_a_child_with_its_strides_and_without_cuda(method, tmp_path):
    script = f"""
        import multiprocessing, sys
        import tensorctl_engine as engine

        def describe(tensor):
            cuda = [name for name in sys.modules if "cupy" in name or "backends.cuda" in name]
            return tensor.strides, tensor.tolist(), engine.reduce(tensor, "sum").tolist(), cuda

        if __name__ == "__main__":
            engine.reduce(engine.create((1 << 24,)))  # the parent has used its threads
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(pool.apply(describe, [engine.create((2, 3), layout=(-1, 4))]))
    """
    (tmp_path / "child.py").write_text(textwrap.dedent(script))
    printed = subprocess.check_output(
        [sys.executable, tmp_path / "child.py"], text=True, timeout=60
    )
    assert printed.strip() == "((-1, 4), [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]], 15.0, [])"


def test_a_python_int_is_int64_with_all_its_digits(place):
    made = engine.new_tensor(2**53 + 1, place=place)
    assert (made.dtype.name, made.shape, made.tolist()) == ("int64", (), 2**53 + 1)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_moveaxis_takes_complex_numbers(dtype, place):
    values = (np.arange(24) + 1j * np.arange(24)[::-1]).astype(dtype).reshape(2, 3, 4)
    moved = engine.moveaxis(engine.new_tensor(values, place=place), 0, -1)
    np.testing.assert_array_equal(moved.numpy(), np.moveaxis(values, 0, -1), strict=True)


def test_a_strided_source_arrives_intact_and_the_destination_takes_its_strides(place):
    source = engine.create((4, 6), place=place, layout="transposed")
    destination = engine.create((4, 6), -1, place="sim:1")
    engine.copy(source, destination)
    assert (destination.strides, destination.place) == ((1, 4), Place("sim", 1))
    assert destination.tolist() == np.arange(24).reshape(4, 6).tolist()


def test_a_strided_destination_is_refused_with_the_fix_and_left_untouched(place):
    destination = engine.create((4, 6), -1, place=place, layout="stepped")
    before = destination.flat_span().tolist()
    with pytest.raises(engine.CopyRefusedError, match=r"contiguous destination, or `mode` strided"):
        engine.copy(engine.create((4, 6), place="sim:1"), destination)
    assert (destination.strides, destination.flat_span().tolist()) == ((12, 2), before)


def test_the_mean_over_an_empty_axis_is_nan(place):
    mean = engine.reduce(engine.create((2, 0, 4), place=place), "mean", 1)
    assert (mean.shape, mean.dtype.name, mean.place) == ((2, 4), "float32", place)
    assert np.isnan(mean.numpy()).all()


SPELLINGS = {
    "cpu": ["CPU", "cpu:0", "CPUPlace()", "paddle.CPUPlace()", "Place(cpu)", "device(type='cpu')"],
    "gpu:0": [
        *("gpu", " Cuda ", "cuda:0", "CUDAPlace(0)", "Place(gpu:0)", "<CUDA Device 0>"),
        *("device(type='cuda', index=0)", 'torch.device("cuda:0")', "CudaDevice(id=0)"),
    ],
    "gpu:1": ["cuda:1", "paddle.CUDAPlace(1)", "torch.device('cuda', 1)", "CudaDevice(id=1)"],
    "gpu_pinned": ["pinned", "CUDAPinnedPlace()", "Place(gpu_pinned)", "gpu-pinned"],
    "sim:0": ["sim", "SIM:0"],
    "xpu:1": ["XPUPlace(1)", "Place(xpu:1)"],
}


def test_places_are_equal_and_hash_alike_however_they_are_spelled():
    places = [(name, Place.parse(text)) for name, texts in SPELLINGS.items() for text in texts]
    for (name, first), (other_name, second) in itertools.product(places, repeat=2):
        assert str(first) == name
        assert (first == second) == (len({first, second}) == 1) == (name == other_name)
