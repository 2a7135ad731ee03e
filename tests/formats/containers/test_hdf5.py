import os
import zipfile

import numpy as np
import pytest

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.formats.hdf5 import helper, reader
from tests.formats.containers.samples import CONTAINERS, copied, opened, replace_bytes
from tests.formats.samples import by_name, values, write_zip, zip_members

h5py = pytest.importorskip("h5py")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.h5"


def test_attributes_and_strings_are_metadata():
    assert opened(CONTAINERS / "hdf5/chunked.h5").metadata == {
        **{"epoch": 3, "title": "run", "sizes": "[1, 2]", "labels": "['a', 'b']"},
        **{"note": "a string", "layer/scalar.unit": "m"},
    }
    assert "config.json" in opened(CONTAINERS / "hdf5/model.keras").metadata


def test_links_to_one_dataset_share_its_storage():
    found = by_name(CONTAINERS / "hdf5/latest.h5")
    assert found["tied"].storage_views == ["layer/gzip", "tied"]
    assert found["soft"].storage_views == ["layer/lzf", "soft"]


@pytest.mark.parametrize("chunks", [(2, 9, 11), (7, 2, 3), (1, 1, 4)])
def test_chunks_of_any_shape_in_many_blocks(chunks, path, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 400)
    array = np.arange(7 * 9 * 11, dtype=">i4").reshape(7, 9, 11)
    with h5py.File(path, "w") as file:
        file.create_dataset("a", data=array, chunks=chunks, compression="gzip")
    assert values(path)["a"].tolist() == array.tolist()


def test_a_user_block_and_an_integer_of_12_bits(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["plain"] = [1.5, 2.5]
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(12)
        h5py.h5d.create(file.id, b"narrow", narrow, h5py.h5s.create_simple((2,)))
        file["narrow"][:] = [-3, 5]
    assert {n: v.tolist() for n, v in values(path).items()} == {
        "narrow": [-3, 5],
        "plain": [1.5, 2.5],
    }


def test_no_other_file_is_read(path, tmp_path):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["secret"] = np.ones(4)
    with h5py.File(path, "w") as file:
        file["link"] = h5py.ExternalLink(other, "/")
        file["soft"] = h5py.SoftLink("/link/secret")
        file.create_dataset("stored", (4,), "uint8", external=[(other, 0, 4)])
        layout = h5py.VirtualLayout((4,), "float64")
        layout[:] = h5py.VirtualSource(other, "secret", (4,))
        file.create_virtual_dataset("virtual", layout)
    assert values(path) == {"stored": None, "virtual": None}
    assert [unread.file for unread in opened(path).unread] == [str(other)] * 2
    with pytest.raises(FileError, match="no verdict"):
        opened(path).require_all_read()


def test_loops_and_plugins(path):
    with h5py.File(path, "w") as file:
        file["group/a"] = [1]
        file["group/up"], file["loop"] = file["/"], h5py.SoftLink("/loop")
        file.create_dataset("zstd", (4,), "int8", compression=32015, allow_unknown_filter=True)
    found = by_name(path)
    assert list(found) == ["group/a", "loop", "zstd"]
    assert "plugin for filter 32015" in found["zstd"].content.reason


def test_limits(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("never written", (1 << 40,), "uint8", chunks=(1 << 20,))
    with pytest.raises(LimitError, match="expands"):
        opened(path)
    with h5py.File(path, "w") as file:
        file.create_group("/".join("a" * 300))
    with pytest.raises(LimitError, match="200 levels"):
        opened(path)
    with h5py.File(path, "w") as file:
        group = file.create_group("last")
        group.update({str(number): file for number in range(100)})
        for level in range(40):
            inner, group = group, file.create_group(f"level{level}")
            group["left"] = group["right"] = inner
    with pytest.raises(LimitError, match="reached again"):
        opened(path)


def test_checksums(path, tmp_path):
    array = np.arange(1.0, 9.0)
    with h5py.File(path, "w") as file:
        file.create_dataset("a", data=array, fletcher32=True)
    with pytest.raises(FileError, match="fails its checksum"):
        values(replace_bytes(path, array.tobytes(), bytes(64)))
    keras = copied("hdf5/model.keras", tmp_path)
    with pytest.raises(FileError, match="CRC"):
        values(replace_bytes(keras, values(keras)["layers/dense/vars/0"].tobytes(), bytes(24)))


def test_a_keras_archive_that_was_zipped_again(tmp_path):
    original = CONTAINERS / "hdf5/model.keras"
    again = write_zip(tmp_path / "again.keras", zip_members(original), zipfile.ZIP_DEFLATED)
    assert repr(values(again)) == repr(values(original))


def test_a_cut_says_how_much_is_missing(tmp_path):
    path = copied("hdf5/dtypes.h5", tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FileError, match="cut off: 9 bytes are missing"):
        opened(path)


def test_a_file_on_which_the_library_spins_is_refused(path, monkeypatch):
    with h5py.File(path, "w") as file:
        file.attrs["title"] = "12345678"
    data = path.read_bytes()
    end = data.index(b"12345678") + 8
    path.write_bytes(data[:end] + bytes(16) + data[end + 16 :])  # free space of length 0 in a heap
    monkeypatch.setattr(helper, "STALL_SECONDS", 0.3)
    with pytest.raises(FileError, match="is damaged"):
        opened(path)
    monkeypatch.undo()
    assert opened(CONTAINERS / "hdf5/dtypes.h5").tensors


def test_a_file_that_is_replaced_or_changed_after_it_was_opened(path, tmp_path):
    def write(path, value):
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=[value] * 4, chunks=(2,))
        return path

    tensor = opened(write(path, 1)).tensors[0].tensor
    write(tmp_path / "next.h5", 2).replace(path)
    assert tensor.numpy().tolist() == [1] * 4
    tensor = opened(path).tensors[0].tensor
    os.utime(write(path, 3), (1, 1))
    with pytest.raises(FileError, match="changed while"):
        tensor.numpy()


def test_a_path_that_means_another_file_in_another_process():
    path = CONTAINERS / "hdf5/chunked.h5"
    with path.open("rb") as file:
        assert repr(values(f"/dev/fd/{file.fileno()}")) == repr(values(path))


def test_a_stall_that_a_slow_disk_could_explain_is_no_damage(monkeypatch):
    path = CONTAINERS / "hdf5/chunked.h5"
    sound, requests = repr(values(path)), []
    answer = helper._Helper._answer

    def stalls_once(self, request, source):
        requests.append(request)
        if len(requests) == 1:
            raise EOFError
        return answer(self, request, source)

    monkeypatch.setattr(helper._Helper, "_answer", stalls_once)
    assert repr(values(path)) == sound


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_through_a_process_of_its_own():
    path = CONTAINERS / "hdf5/chunked.h5"
    sound, shared = repr(values(path)), helper.call.__self__
    parents = shared._process
    if not (child := os.fork()):
        try:
            os._exit(repr(values(path)) != sound or shared._process is parents)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert (repr(values(path)), shared._process) == (sound, parents)


def test_without_h5py_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(helper, "find_spec", lambda name: None)
    monkeypatch.setattr(helper, "call", helper._Helper().call)
    with pytest.raises(FileError, match="pip install h5py"):
        opened(CONTAINERS / "hdf5/dtypes.h5")
