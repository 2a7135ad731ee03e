"""Whatever np.load reads as numbers, we read alike."""

import numpy as np
import pytest

from tensorctl_engine.core.errors import FileError
from tests.formats.samples import opened, values, written

ARRAY = np.arange(6.0).reshape(2, 3)


def npy(descr, shape, data, more=""):
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}{more}}}\n".encode()
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + data


@pytest.mark.parametrize(
    "descr",
    [
        *("f4", "=f4", "|f4", ">f4", "f", "<f", ">d", "e", "D", ">F", "?", "b", "B", ">h", "<l"),
        *("q", "Q", "p", "b1", "float32", "double", "float", "int", "uint8", "bool", "complex"),
        *("half", "intc", "longlong", ("<i2", ()), ("<i2", (1,))),
    ],
    ids=str,
)
def test_every_spelling_of_a_dtype(tmp_path, descr):
    data = np.arange(3).astype(np.dtype(descr).base).tobytes()
    path = written(tmp_path, npy(descr, (3,), data))
    found, truth = values(path)[None], np.load(path)
    assert (found.dtype.name, found.tolist()) == (truth.dtype.name, truth.tolist())


@pytest.mark.parametrize(
    "data",
    [
        npy("<f4", [1], bytes(4)),
        npy("<f4", (1,), bytes(4), ", 'more': 1"),
        npy("<f3", (1,), bytes(3)),
        npy("<<f4", (1,), bytes(4)),
        npy("<U2", (2,), bytes(15)),
    ],
)
def test_what_numpy_refuses(tmp_path, data):
    with pytest.raises(ValueError):  # noqa: PT011
        np.load(path := written(tmp_path, data))
    with pytest.raises(FileError):
        opened(path)


def test_appended_arrays(tmp_path):
    with open(path := tmp_path / "a.npy", "wb") as file:
        for content in (ARRAY, np.array(["a"]), {"w": ARRAY.T}, np.zeros(0), np.int8(4)):
            np.save(file, content)
    found = {name: None if v is None else v.tolist() for name, v in values(path).items()}
    assert found == {"0": ARRAY.tolist(), "1": None, "2.w": ARRAY.T.tolist(), "3": [], "4": 4}
    for lost in (1, 100, 126):
        with pytest.raises(FileError, match="cut off"):
            values(written(tmp_path, path.read_bytes()[:-lost]))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_objects_in_an_archive(tmp_path, save):
    ragged = np.array([np.ones(2), np.zeros(50_000)], object)
    numbers = np.array([1, 2.5, np.float32(3)], object)
    members = {"d": {"w": ARRAY, "lr": 0.5}, "ragged": ragged, "numbers": numbers, "a\nb": ARRAY}
    save(path := tmp_path / "a.npz", **members)
    sums = {name: None if v is None else v.sum() for name, v in values(path).items()}
    assert sums == {"d.w": 15, "ragged.0": 2, "ragged.1": 0, "numbers": None, "a\nb": 15}
    assert opened(path).metadata == {"d.lr": 0.5}


def test_a_wrong_header_length_is_not_called_a_cut(tmp_path):
    data = bytearray(npy("<f4", (1,), bytes(4)))
    data[9] = 0x40
    with pytest.raises(FileError, match="misstates the length"):
        opened(written(tmp_path, data))


def test_arrays_among_other_objects(tmp_path):
    np.save(path := tmp_path / "outputs.npy", np.array([ARRAY, None, 3], object))
    assert values(path)["0"].tolist() == ARRAY.tolist()
    assert opened(path).metadata == {"1": None, "2": 3}
