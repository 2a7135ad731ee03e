import ctypes
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorctl_engine as engine
from tensorctl_engine.ops import dlpack

VALUES = np.arange(-2, 4, dtype=np.float32).reshape(2, 3)


class Producer:
    """Exports an array of ml_dtypes as a framework would, with DLPack's code for its dtype."""

    def __init__(self, array, code, versioned):
        self.bits, self.code, self.versioned = array.view(f"u{array.itemsize}"), code, versioned

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        capsule = self.bits.__dlpack__(max_version=(1, 0) if self.versioned else None)
        start = dlpack._capsule_pointer(capsule, dlpack._capsule_name(capsule))
        # DLTensor has a pointer and three 32-bit fields before its dtype.
        ctypes.c_uint8.from_address(start + 32 * self.versioned + 8 + 12).value = self.code
        return capsule


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize(("dtype", "code"), [("bfloat16", 4), ("float8_e4m3fn", 10)])
def test_from_dlpack_shares_floats_that_numpy_lacks(dtype, code, versioned):
    array = VALUES.astype(getattr(ml_dtypes, dtype)).T
    shared = engine.from_dlpack(Producer(array, code, versioned))
    array[0, 0] = 8
    assert (shared.dtype.name, shared.strides) == (dtype, (1, 3))
    assert shared.tolist() == [[8, 1], [-1, 2], [0, 3]]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ">f8"])
def test_each_public_function_takes_an_array(dtype, tmp_path):
    array = VALUES.astype(dtype).T
    assert engine.compare(array, expected=array.copy()).verdict == "identical"
    assert engine.statistics(array).max == 3
    assert engine.reduce(array, "sum", axis=0).tolist() == [-3, 6]
    assert engine.moveaxis(array, 0, 1).tolist() == VALUES.tolist()
    assert engine.contiguous(array).strides == (2, 1)
    assert engine.verified_copy(array, "sim:0")[1].verdict == "ok"
    engine.save(array, tmp_path / "a.safetensors")
    assert engine.load(tmp_path / "a.safetensors").tolist() == VALUES.T.tolist()


def test_a_copy_reaches_a_foreign_destination_or_is_refused():
    source = engine.new_tensor(VALUES, place="sim:0", layout="transposed")
    destination = np.zeros_like(VALUES)
    engine.copy(source, destination)
    assert np.array_equal(destination, VALUES)
    destination.flags.writeable = False
    for unfit in (destination, np.zeros((2, 3), ">f4")):
        with pytest.raises(engine.TensorctlError):
            engine.copy(source, unfit)


def test_a_frameworks_pinned_tensor_needs_no_cupy(monkeypatch):
    class Pinned(Producer):
        def __dlpack_device__(self):
            return 3, 0

    monkeypatch.setitem(sys.modules, "cupy", None)
    pinned = Pinned(VALUES.astype(ml_dtypes.bfloat16), 4, versioned=True)
    assert str(engine.from_dlpack(pinned).place) == "gpu_pinned"
    assert engine.statistics(pinned).max == 3
    assert engine.new_tensor(pinned).tolist() == VALUES.tolist()


def test_from_dlpack_shares_a_subclass_of_ndarray():
    assert engine.from_dlpack(np.ma.array(VALUES).T).tolist() == VALUES.T.tolist()
    assert engine.from_dlpack(np.ma.array(VALUES, mask=False)).tolist() == VALUES.tolist()


def test_what_is_no_tensor_is_named():
    with pytest.raises(engine.TensorctlError, match="a dict is not a tensor"):
        engine.compare({}, VALUES)


def test_a_public_function_can_be_sent_to_a_worker():
    assert pickle.loads(pickle.dumps(engine.compare)) is engine.compare


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_cupy_array_stays_on_its_card(dtype):
    cupy = pytest.importorskip("cupy")
    if not engine.probe("gpu:0").available:
        pytest.skip("this machine has no gpu:0")
    array = cupy.asarray(VALUES.astype(dtype)).T
    assert str(engine.reduce(array, "max").place) == "gpu:0"
    assert engine.compare(array, VALUES.astype(dtype).T).verdict == "identical"


def test_a_mask_is_not_ignored():
    values = np.arange(3.0)
    assert engine.compare(np.ma.array(values, mask=False), values).verdict == "identical"
    for call in (engine.statistics, engine.reduce, lambda array: engine.compare(array, values)):
        with pytest.raises(engine.TensorctlError, match="filled"):
            call(np.ma.array(values, mask=[0, 1, 0]))
