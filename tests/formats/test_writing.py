"""What `save` writes, and what release 0.1.0 wrote, reads back whole."""

import numpy as np
import pytest
from safetensors import deserialize

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.tensor import share_array
from tensorctl_engine.formats import load, writing
from tests.formats.samples import FIXTURES, by_name


@pytest.mark.parametrize(
    ("file", "name", "dtype"),
    [("output.npy", None, "float32"), ("output.safetensors", "tensor", "bfloat16")],
)
def test_output_of_release_0_1_0(file, name, dtype):
    tensor = by_name(FIXTURES / "release_0_1_0" / file)[name].tensor
    assert (tensor.dtype.name, tensor.tolist()) == (dtype, [[0, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"])
def test_small_floats_are_packed_from_the_lowest_bit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(writing, "_CHUNK_BYTES", 56)  # so that chunks end inside a byte
    dtype, path = DTYPES[name], tmp_path / "a.safetensors"
    codes = np.random.default_rng(0).integers(0, 1 << dtype.stored_bits, (12, 7), "uint8")
    writing.save(share_array(codes.view(dtype.numpy)), path)
    ((_, stored),) = deserialize(path.read_bytes())
    number = sum(int(code) << at * dtype.stored_bits for at, code in enumerate(codes.flat))
    assert (stored["shape"], int.from_bytes(stored["data"], "little")) == ([12, 7], number)
    for key in (np.s_[:], np.s_[3:8, 1:6], np.s_[::-5, ::2], np.s_[11, 6:]):
        assert np.array_equal(load(path)[key].numpy().view("uint8"), codes[key])


def test_small_floats_that_end_inside_a_byte_leave_no_file(tmp_path):
    with pytest.raises(UsageError, match="inside a byte"):
        writing.save(
            share_array(np.ones(3, DTYPES["float4_e2m1fn"].numpy)), tmp_path / "a.safetensors"
        )
    assert not list(tmp_path.iterdir())
