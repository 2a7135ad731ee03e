"""Each kind of damage gets its own name."""

import gzip
import json

import numpy as np
import pytest
from safetensors import SafetensorError, deserialize

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.formats import open_tensors
from tests.formats.samples import fixture_bytes, values, written

ONE_OF_EACH = [
    *("numpy/plain.npy", "numpy/stored.npz", "numpy/deflated.npz"),
    *("safetensors/dtypes.safetensors", "torch/views.pt", "torch/views_legacy.pt"),
    *("paddle/dtypes.pdparams", "paddle/protocol2.pdparams"),
]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def refusal(folder, data, error=FileError):
    with pytest.raises(error) as raised:
        open_tensors(str(written(folder, data)))
    return str(raised.value).replace(str(folder), "")


def safetensors(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, shape=(2,)):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


def npy(header):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header


@pytest.mark.parametrize("file", ONE_OF_EACH)
def test_a_cut_off_file(tmp_path, file):
    data = fixture_bytes(file)
    for length in (40, len(data) // 2, len(data) - 1):
        assert "is cut off" in refusal(tmp_path, data[:length])


@pytest.mark.parametrize("file", ONE_OF_EACH)
def test_spare_bytes(tmp_path, file):
    assert "spare bytes: 3 bytes" in refusal(tmp_path, fixture_bytes(file) + b"abc")


@pytest.mark.parametrize("file", ONE_OF_EACH[1:])
def test_two_files_end_to_end_do_not_pass_as_one(tmp_path, file):
    assert "again" in refusal(tmp_path, fixture_bytes(file) * 2)


def test_a_cut_says_how_much_is_missing_and_from_where(tmp_path):
    data = safetensors({"a": entry(0, 8), "b": entry(8, 16), "c": entry(16, 24)}, bytes(10))
    assert "14 bytes are missing, from 'b' on" in refusal(tmp_path, data)
    assert "1 byte is missing" in refusal(tmp_path, fixture_bytes("numpy/plain.npy")[:-1])
    legacy = fixture_bytes("torch/dtypes_legacy.pt")
    assert "100 bytes are missing, from '" in refusal(tmp_path, legacy[:-100])
    for file in ("paddle/dtypes.pdparams", "paddle/protocol2.pdparams"):
        assert "from 'long' on" in refusal(tmp_path, fixture_bytes(file)[:-2000])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (b"a,b\r\n1,2\r\n", "is text; tensorctl reads .npy, .npz, safetensors"),
        (b'{"error": "gated"}', "is JSON, but no index"),
        (gzip.compress(b"abc", mtime=0), "compressed"),
        (bytes(100), "no known format"),
        (safetensors({}), "holds no tensors"),
        (npy(b"{'descr': '<f4', 'shape': (1,)}"), "cannot be parsed"),
        (npy(b"{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}"), "shape"),
    ],
)
def test_what_is_no_tensor_file(tmp_path, data, message):
    assert message in refusal(tmp_path, data)


@pytest.mark.parametrize("name", ["m.onnx", "m.msgpack", "m.pdiparams"])
@pytest.mark.parametrize(
    ("data", "what"), [(b"Entry not found", "text"), (gzip.compress(b"abc", mtime=0), "compressed")]
)
def test_a_name_alone_does_not_make_a_file_damaged(tmp_path, name, data, what):
    with pytest.raises(FileError, match=f"{name} is {what}"):
        open_tensors(written(tmp_path, data, name))


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        ({"a": entry(0, 8), "b": entry(4, 12)}, 12, "overlap"),
        ({"a": entry(0, 8), "b": entry(12, 20)}, 20, "leave a gap"),
        ({"a": entry(800, 808)}, 8, "outside the file"),
        ({"a": entry(0, 12)}, 12, "needs 8 bytes"),
        ({"a": entry(8, 0)}, 8, "make no sense"),
        ({"a": entry(0, 8, [2.0])}, 8, "shape of 'a'"),
        ({"a": entry(0, 4, [True])}, 4, "shape of 'a'"),
        ({"a": [1]}, 0, "lacks"),
        ({"a": {**entry(0, 8, [100]), "dtype": "F8_E8M0"}}, 8, "needs 100 bytes"),
        ({"a": {**entry(0, 2, [3]), "dtype": "F4"}}, 2, "inside a byte"),
        ({"a": {**entry(0, 4, [4]), "dtype": "F6_E2M3"}}, 4, "needs 3 bytes"),
        ({"a": {**entry(0, 16, [1]), "dtype": "C128"}}, 16, "the dtype C128"),
        ({"a": entry(0, 8), "__metadata__": {"step": 0}}, 8, "other than strings"),
        ({"a": entry(0, 8), "__metadata__": []}, 8, "other than strings"),
        ({"a": {**entry(0, 8), "x": float("nan")}}, 8, "not valid JSON"),
        ({"\ud800": entry(0, 8)}, 8, "not valid JSON"),
        (json.dumps({"a": entry(0, 8)}) + " \0\0", 8, "padded with NUL"),
        ('{"a": ', 0, "not valid JSON"),
        ('{"a": ' + "[" * 100_000, 0, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_safetensors_headers_that_the_library_refuses_too(tmp_path, header, size, message):
    data = safetensors(header, bytes(size))
    with pytest.raises(SafetensorError):
        deserialize(data)
    assert message in refusal(tmp_path, data)


def test_a_wrong_length_is_not_called_a_cut(tmp_path):
    data = bytearray(safetensors({"a": entry(0, 8)}, bytes(8)))
    data[2] = 1
    assert "misstates the length" in refusal(tmp_path, data)
    data = bytearray(fixture_bytes("paddle/dtypes.pdparams"))
    data[data.index(b"B" + (4400).to_bytes(4, "little")) + 4] = 1
    assert "asks for more bytes than it has" in refusal(tmp_path, data)


def test_a_name_that_a_safetensors_header_gives_twice(tmp_path):
    header = json.dumps({"a": entry(0, 8), "b": entry(0, 8)}).replace('"b"', '"a"')
    assert "names 'a' twice" in refusal(tmp_path, safetensors(header, bytes(8)))


def test_unaligned_safetensors_are_read_and_come_in_natural_order(tmp_path):
    header = {"w2": entry(9, 17), "x": {**entry(0, 1, [1]), "dtype": "U8"}, "w10": entry(1, 9)}
    data = safetensors(header, b"\7" + np.arange(4, dtype="<f4").tobytes())
    found = values(written(tmp_path, data))
    assert list(found) == ["w2", "w10", "x"]
    for name, truth in deserialize(data):
        assert found[name].tobytes() == truth["data"]


def test_a_header_from_python_2(tmp_path):
    data = npy(b"{'descr': '|u1', 'fortran_order': False, 'shape': (1L, 2L), }\n") + b"\3\4"
    assert values(written(tmp_path, data))[None].tolist() == [[3, 4]]


def test_an_8_bit_float_whose_name_numpy_lost_is_not_guessed(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3, DTYPES["float8_e4m3fn"].numpy))
    assert values(tmp_path / "a.npy") == {None: None}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (safetensors({"a": entry(0, 4, [1] * 33)}, bytes(4)), "rank 33"),
        (safetensors({"a": entry(0, 0, [0, 1 << 40, 1 << 40])}), "2^56"),
        ((1 << 60).to_bytes(8, "little") + b'{"a":{"dtype"', "100 MB"),
    ],
)
def test_headers_past_a_limit(tmp_path, data, message):
    assert message in refusal(tmp_path, data, LimitError)


def test_a_raw_dump(tmp_path):
    array = np.arange(6, dtype="int16")
    path, int16 = written(tmp_path, array.tobytes()), DTYPES["int16"]
    assert np.array_equal(values(path, (int16, None))[None], array)
    assert np.array_equal(values(path, (int16, (2, 3)))[None], array.reshape(2, 3))
    with pytest.raises(FileError, match=r"12 bytes, but int16 of shape \[5\] takes 10"):
        values(path, (int16, (5,)))
    with pytest.raises(FileError, match="no whole number of float64"):
        values(path, (DTYPES["float64"], None))


def test_raw_applies_only_without_a_signature(tmp_path):
    raw = DTYPES["uint8"], None
    assert values(written(tmp_path, fixture_bytes("numpy/scalar.npy")), raw) == {None: 2.5}
    with pytest.raises(FileError, match="Git LFS"):
        values(written(tmp_path, LFS_POINTER), raw)


@pytest.mark.parametrize("start", [b"\x80\2", b"\x80\4", b"\x80\2}", b"{", b'{"', b"PK", b"<"])
def test_a_dump_that_starts_like_a_format_is_still_raw(tmp_path, start):
    data = start + np.random.default_rng(0).bytes(600)
    assert values(written(tmp_path, data), (DTYPES["uint8"], None))[None].tobytes() == data
