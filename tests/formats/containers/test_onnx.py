import hashlib
import os

import numpy as np
import pytest

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.io import protobuf
from tests.formats.containers.samples import CONTAINERS, opened, traced_peak
from tests.formats.samples import by_name, values, written

FLOAT, INT64 = 1, 7


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def tensor(code, length, data, name="w"):
    return field(5, field(1, length) + field(2, code) + field(8, name) + data)


def external(**keys):
    entries = (field(13, field(1, key) + field(2, str(value))) for key, value in keys.items())
    return b"".join(entries) + field(14, 1)


def model(folder, graph):
    return written(folder, field(1, 9) + field(7, graph) + field(8, field(2, 17)), "model.onnx")


def test_metadata():
    metadata = opened(CONTAINERS / "onnx/graph.onnx").metadata
    assert (metadata["producer_name"], metadata["props.licence"]) == ("fixtures", "none")


def test_a_node_is_read_with_its_attributes(tmp_path):
    attributes = [
        field(1, "axis") + field(3, -1),
        field(1, "zero") + field(20, 2),
        field(1, "pads") + field(8, 1) + field(8, 2),
        field(1, "alpha") + b"\x15" + np.float32(0.1).tobytes(),
        field(1, "mode") + field(4, "edge"),
    ]
    node = field(1, "x") + field(2, "y") + field(3, "/act") + field(4, "Op") + field(7, "ai.onnx")
    node += b"".join(field(5, each) for each in attributes)
    path = model(tmp_path, field(1, node) + tensor(FLOAT, 0, b""))
    stated = {"axis": -1, "zero": 0, "pads": (1, 2), "alpha": 0.1, "mode": "edge"}
    assert opened(path).graphs[""].nodes == [("/act", "Op", "", ("x",), ("y",), stated)]


def test_branches_of_nested_ifs_may_repeat_their_names(tmp_path):
    def choice(branch):
        branches = (field(5, field(1, key) + field(6, branch)) for key in ("then", "else"))
        return field(1, field(2, "y") + field(4, "If") + b"".join(branches))

    path = model(tmp_path, choice(choice(tensor(FLOAT, 1, field(9, bytes(4)), "c"))))
    branches = ("then", "else")
    assert set(by_name(path)) == {f"y.{a}/y.{b}/c" for a in branches for b in branches}


def test_narrow_integers_are_noted():
    assert by_name(CONTAINERS / "onnx/raw.onnx")["INT4"].note == "int4 is read as int8"


def test_many_varints_packed_and_not(tmp_path):
    chance = np.random.default_rng(0)
    numbers = (
        chance.integers(-(2**63), 2**63, 60_000) >> chance.integers(64, size=60_000)
    ).tolist()
    data = (
        field(7, b"".join(map(varint, numbers[:-2])))
        + field(7, numbers[-2])
        + field(7, numbers[-1])
    )
    assert values(model(tmp_path, tensor(INT64, len(numbers), data)))["w"].tolist() == numbers


@pytest.mark.parametrize("number", [9, 4], ids=["raw_data", "float_data"])
def test_values_stay_in_the_file(number, tmp_path):
    path = model(tmp_path, tensor(FLOAT, 1 << 22, field(number, bytes(16 << 20))))
    assert traced_peak(path) < 8 << 20


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (tensor(FLOAT, 2, field(9, bytes(7))), "'w' needs 8 bytes, but has 7"),
        (tensor(FLOAT, 2, b""), "'w' needs 8 bytes, but has 0"),
        (tensor(INT64, 2, field(7, b"\1\2\3")), "not the 16 bytes"),
        (tensor(INT64, 2, field(7, b"\1\x80")), "does not end"),
        (tensor(FLOAT, -1, b""), "not a list of sizes"),
        (tensor(0, 0, b""), "has no dtype"),
        (tensor(FLOAT, 0, b"") * 2, "end up with the name 'w'"),
        (tensor(FLOAT, 1, external(offset=0)), "names no file"),
        (tensor(FLOAT, 1, external(location="absent")), "missing: .*absent"),
        (tensor(FLOAT, 1, external(location="data", offset=-4)), "makes no sense"),
        (tensor(FLOAT, 1, external(location="data", length=8)), "needs 4 bytes, but has 8"),
        (tensor(FLOAT, 3, external(location="data")), "data is cut off: 4 bytes .* from 'w' on"),
        (tensor(FLOAT, 1, external(location="data", checksum="0" * 40)), "checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage(graph, message, tmp_path):
    written(tmp_path, bytes(8), "data")
    with pytest.raises(FileError, match=message):
        values(model(tmp_path, graph))


def test_a_cut_says_how_much_is_missing(tmp_path):
    path = model(tmp_path, tensor(FLOAT, 100, field(9, bytes(400))))
    path.write_bytes(path.read_bytes()[:-104])
    with pytest.raises(FileError, match="is cut off: 100 bytes are missing"):
        opened(path)


def test_external_data_with_its_checksum_and_a_tie(tmp_path):
    data = written(tmp_path, np.float32([1, 2, 3]).tobytes(), "data").read_bytes()
    keys = external(location="data", offset=4, checksum=hashlib.sha1(data).hexdigest())
    found = by_name(model(tmp_path, tensor(FLOAT, 2, keys, "a") + tensor(FLOAT, 2, keys, "b")))
    assert found["a"].tensor.tolist() == [2, 3]
    assert found["a"].storage_views == ["a", "b"]


@pytest.mark.parametrize("location", ["../secret", "{}/secret", "link", "up/secret", "a\0b"])
def test_nothing_outside_the_folder_is_read(location, tmp_path):
    written(tmp_path, bytes(4), "secret")
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to("../secret")
    (folder / "up").symlink_to("..")
    with pytest.raises(FileError, match="outside its folder"):
        opened(model(folder, tensor(FLOAT, 1, external(location=location.format(tmp_path)))))


@pytest.mark.parametrize("shared", [False, True])
def test_the_links_of_a_download_cache_are_followed(shared, tmp_path):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0f/onnx"
    for folder in (blobs, snapshot, tmp_path / "blobs/ab"):
        folder.mkdir(parents=True)
    model(blobs, tensor(FLOAT, 1, external(location="model.onnx_data")))
    data = written(tmp_path / "blobs/ab" if shared else blobs, np.float32(7).tobytes(), "hash")
    if shared:
        (blobs / "hash").symlink_to(data)
    for name, blob in [("model.onnx", "model.onnx"), ("model.onnx_data", "hash")]:
        (snapshot / name).symlink_to(os.path.relpath(blobs / blob, snapshot))
    assert values(snapshot / "model.onnx")["w"].tolist() == [7]


def test_limits(tmp_path, monkeypatch):
    graph = b""
    for _ in range(202):
        graph = field(1, field(5, field(6, graph)))
    with pytest.raises(LimitError, match="200 levels"):
        opened(model(tmp_path, graph))
    monkeypatch.setattr(protobuf, "MAX_FIELDS", 100)
    with pytest.raises(LimitError, match="100 fields"):
        opened(model(tmp_path, field(1, b"") * 100))
