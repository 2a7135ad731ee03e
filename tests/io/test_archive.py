"""Zip members: read in any order, checked against their CRC, and never lost."""

import struct
import tempfile
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.formats import open_one, open_tensors
from tensorctl_engine.io.sources import SourceFile
from tensorctl_engine.runtime.checksums import checksums_deferred
from tensorctl_engine.runtime.parallel import imap
from tests.formats.samples import FIXTURES, fixture_bytes, values, write_zip, written, zip_members

ARRAY = np.random.default_rng(0).integers(0, 1000, (700, 1000), dtype="int32")


@pytest.fixture(scope="module")
def deflated(tmp_path_factory):
    path = tmp_path_factory.mktemp("archives") / "deflated.npz"
    np.savez_compressed(path, a=ARRAY)
    return path


@pytest.fixture
def spills(monkeypatch):
    made, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: made.append(1) or make())
    return made


def in_blocks(tensor, starts):
    return np.concatenate([tensor[at : at + 100].numpy() for at in starts])


def patched_directory(data, offset, layout, *numbers):
    """The archive with some fields of its first directory entry replaced."""
    data = bytearray(data)
    struct.pack_into(layout, data, data.index(b"PK\1\2") + offset, *numbers)
    return data


def test_passes_in_order_need_no_temporary_file(deflated, spills):
    tensor = open_one(str(deflated)).tensor
    assert tensor.storage.sequential
    for _ in range(2):
        assert np.array_equal(in_blocks(tensor, range(0, 700, 100)), ARRAY)
        tensor.storage.release()
    assert not spills


def test_any_other_order_spills_once(deflated, spills):
    tensor = open_one(str(deflated)).tensor
    assert np.array_equal(tensor.numpy(), ARRAY)
    keys = [np.s_[600:], np.s_[:100], np.s_[::-3, 5], np.s_[::50, :4], np.s_[:]]
    with ThreadPoolExecutor(4) as pool:
        for key, found in zip(keys, pool.map(lambda key: tensor[key].numpy(), keys), strict=True):
            assert np.array_equal(found, ARRAY[key])
    assert len(spills) == 1


def test_no_room_to_spill(deflated, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(FileError, match=r"temporary file.*TMPDIR"):
        open_one(str(deflated)).tensor[600:].numpy()


def test_inflating_holds_little_in_memory(tmp_path):
    np.savez_compressed(tmp_path / "zeros.npz", a=np.zeros((64, 1 << 19), "uint8"))
    tensor = open_one(str(tmp_path / "zeros.npz")).tensor
    tracemalloc.start()
    try:
        assert not any(tensor[row].numpy().any() for row in [*range(64), 5])
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(("rows", "key"), [(1, np.s_[:]), (400, np.s_[:]), (400, np.s_[300:302])])
def test_a_wrong_checksum_is_an_error_each_time(tmp_path, save, rows, key):
    save(path := tmp_path / "a.npz", a=ARRAY[:rows])
    assert np.array_equal(values(path)["a"], ARRAY[:rows])
    path.write_bytes(patched_directory(path.read_bytes(), 16, "<I", 12345))
    tensor = open_one(str(path)).tensor[key]
    for _ in range(2):
        with pytest.raises(FileError, match="CRC"):
            tensor.numpy()


def test_a_view_of_a_deflated_storage_is_checked_to_its_end(tmp_path):
    members = zip_members(FIXTURES / "torch/bare.pt")
    count = b"K\x18t"  # the storage's 24 elements, of which the tensor keeps the first 24
    members["bare/data.pkl"] = members["bare/data.pkl"].replace(count, b"J\0\0\x10\0t")
    members = {"bare/data/0": members.pop("bare/data/0").ljust(4 << 20, b"\0"), **members}
    path = write_zip(tmp_path / "a.pt", members, zipfile.ZIP_DEFLATED)
    assert np.array_equal(values(path)[None], np.arange(24).reshape(4, 6).T)
    path.write_bytes(patched_directory(path.read_bytes(), 16, "<I", 12345))
    with pytest.raises(FileError, match="CRC"):
        values(path)


@pytest.mark.parametrize(
    ("offset", "layout", "number", "message"),
    [
        (32, "<H", 60_000, "lists 1 of 17 members"),  # a comment that swallows the other entries
        (8, "<H", 1, "encrypted"),
        (10, "<H", zipfile.ZIP_LZMA, "neither stored nor deflated"),
        (20, "<I", 500, "overlaps"),
        (46, "<B", ord("x"), "not where its zip directory says"),
    ],
)
def test_a_damaged_directory(tmp_path, offset, layout, number, message):
    data = patched_directory(fixture_bytes("numpy/stored.npz"), offset, layout, number)
    with pytest.raises(FileError, match=message):
        values(written(tmp_path, data))


def test_members_that_expand_enormously(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", fixture_bytes("numpy/plain.npy"))
        archive.getinfo("a.npy").file_size = 1 << 40
    with pytest.raises(LimitError, match="expands"):
        open_tensors(str(tmp_path / "a.npz"))


def test_a_member_that_is_no_array_is_listed(tmp_path):
    members = {"d/": b"", "d/a.npy": fixture_bytes("numpy/scalar.npy"), "b.pt": b"?"}
    assert values(write_zip(tmp_path / "a.zip", members)) == {"d/a": 2.5, "b.pt": None}


def test_a_zip_of_something_else(tmp_path):
    with pytest.raises(FileError, match=r"not one from numpy\.savez or torch\.save"):
        values(write_zip(tmp_path / "a.zip", {"notes.txt": b"text"}))


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "storage 'bare/data/0' is missing"), (bytes(90), "90 bytes, not 96")],
)
def test_a_storage_that_is_missing_or_short(tmp_path, data, message):
    members = zip_members(FIXTURES / "torch/bare.pt") | {"bare/data/0": data}
    path = write_zip(tmp_path / "a.pt", {name: data for name, data in members.items() if data})
    with pytest.raises(FileError, match=message):
        open_tensors(str(path))


def flipped(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("deferred", [nullcontext, checksums_deferred])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("key", [np.s_[:2], np.s_[:], np.s_[::-9, 5], np.s_[100:300]])
def test_no_part_of_a_corrupt_member_gets_out(tmp_path, deferred, save, key):
    save(path := tmp_path / "a.npz", a=ARRAY[:400])
    with deferred():
        assert np.array_equal(open_one(str(path)).tensor[key].numpy(), ARRAY[:400][key])
    flipped(path, -2000)
    with pytest.raises(FileError, match="damaged"), deferred():
        open_one(str(path)).tensor[key].numpy()


def test_blocks_in_any_order_are_checked_without_a_second_read(tmp_path, monkeypatch):
    np.savez(path := tmp_path / "a.npz", a=ARRAY)
    tensor, counts, read = open_one(str(path)).tensor, [], SourceFile.read_runs
    monkeypatch.setattr(SourceFile, "read_runs", lambda *a: counts.append(len(a[3])) or read(*a))
    with checksums_deferred():
        list(imap(lambda at: tensor[at : at + 100].numpy(), [300, 0, 600, 100, 500, 200, 400]))
    assert ARRAY.nbytes <= sum(counts) <= ARRAY.nbytes + 128


@pytest.mark.parametrize("seed", range(20))
def test_overlapping_reads_join_into_the_right_checksum(tmp_path, seed):
    chance = np.random.default_rng(seed)
    np.savez(path := tmp_path / "a.npz", a=ARRAY[:40])

    def read_parts():
        tensor = open_one(str(path)).tensor
        with checksums_deferred():
            for start, count in np.random.default_rng(seed).integers(0, 20, (6, 2)):
                tensor[start : start + count + 1].numpy()

    read_parts()
    flipped(path, chance.integers(300, ARRAY[:40].nbytes))
    with pytest.raises(FileError, match="CRC"):
        read_parts()


@pytest.mark.parametrize("file", ["views.pt", "undecodable.pt", "extra_files.pt"])
def test_every_member_of_a_pytorch_file_is_checked(tmp_path, file):
    members = zip_members(FIXTURES / "torch" / file)
    for name in members:
        with zipfile.ZipFile(path := tmp_path / "a.pt", "w") as archive:
            for member, data in members.items():
                archive.writestr(member, data)
            archive.getinfo(name).CRC ^= 1
        with pytest.raises(FileError, match="CRC"):
            values(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data + bytes(3_000_000), "spare bytes: 3,000,000"),
        (lambda data: data + b"PK\5\6" * 50_000 + b"x", "spare bytes: 200,001"),
        (lambda data: data[:500] + bytes(200_000), "ends in zeros"),
        (lambda data: data[:-22] + b"Q" + data[-21:], "garbled"),
    ],
)
@pytest.mark.parametrize("file", ["torch/views.pt", "numpy/stored.npz"])
def test_an_archive_is_called_cut_off_only_if_it_is(tmp_path, file, change, message):
    with pytest.raises(FileError, match=message):
        values(written(tmp_path, change(fixture_bytes(file))))


@pytest.mark.parametrize("dtype", ["<f4", "<U1"])
def test_a_header_that_was_changed_into_another_valid_one(tmp_path, dtype):
    np.savez(path := tmp_path / "a.npz", a=np.zeros((20, 30), dtype))
    open_one(str(path)).verify_header()
    path.write_bytes(path.read_bytes().replace(b"(20, 30)", b"(30, 20)"))
    with pytest.raises(FileError, match="CRC"):
        open_one(str(path)).verify_header()
