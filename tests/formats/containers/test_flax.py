import pytest

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.formats import Blob
from tests.formats.containers.samples import CONTAINERS, copied, opened, replace_bytes, traced_peak
from tests.formats.samples import by_name, written


def test_numbers_and_strings_are_metadata():
    assert opened(CONTAINERS / "flax/state.msgpack").metadata == {
        **{"step": 70000, "low": -5, "lr": 0.5, "done": False, "loss": 1.5},
        **{"name": "run", "key": Blob.of([b"\1\2"]), "none": None, "z": "(1+2j)"},
    }


def test_values_stay_in_the_file(tmp_path):
    size = (16 << 20).to_bytes(4)
    array = b"\x93\x91\xce" + size + b"\xa5uint8\xc6" + size + bytes(16 << 20)
    path = written(tmp_path, b"\x81\xa1w\xc9" + len(array).to_bytes(4) + b"\1" + array)
    assert traced_peak(path) < 8 << 20


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("model", b"\x92\x03\x02", b"\x92\x03\x03", "kernel', an array needs 36 bytes, but has 24"),
        ("model", b"\x92\x03\x02", b"\xc4\x01\x02", "is not a list of sizes"),
        ("model", b"layers_1", b"layers_0", "a key is repeated"),
        ("chunked", b"\xa10\x05", b"\xa10\x06", "'large', the chunks of an array do not add up"),
        ("chunked", b"\xa12\xc7", b"\xa13\xc7", "lacks its shape or a chunk"),
    ],
)
def test_damage(file, old, new, message, tmp_path):
    with pytest.raises(FileError, match=message):
        opened(replace_bytes(copied(f"flax/{file}.msgpack", tmp_path), old, new))


def test_bytes_missing_and_spare(tmp_path):
    data = (CONTAINERS / "flax/chunked.msgpack").read_bytes()
    with pytest.raises(FileError, match="cut off: 3 bytes are missing, or more, from 'small' on"):
        opened(written(tmp_path, data[:-3]))
    with pytest.raises(FileError, match="spare bytes: 2 bytes"):
        opened(written(tmp_path, data + b"\0\0"))


@pytest.mark.parametrize(
    "value", [b"\xd4\x09\0", b"\x83\xc4\2nd\xc3\xc4\4type\xa3<f4\xc4\4data\xc4\0"]
)
def test_the_arrays_of_other_writers_are_listed(value, tmp_path):
    saved = by_name(written(tmp_path, b"\x81\xa1w" + value, "other.msgpack"))["w"]
    with pytest.raises(FileError, match="cannot be decoded"):
        _ = saved.tensor


def test_nesting_is_limited(tmp_path):
    with pytest.raises(LimitError, match="200 levels"):
        opened(written(tmp_path, b"\x91" * 5000 + b"\0", "deep.msgpack"))
