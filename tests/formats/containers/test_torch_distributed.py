import shutil

import pytest

from tensorctl_engine.core.errors import FileError
from tests.formats.containers.samples import CONTAINERS, copied, opened, replace_bytes
from tests.formats.samples import values


@pytest.fixture
def folder(tmp_path):
    return copied("distributed/four_ranks", tmp_path)


@pytest.mark.parametrize("name", ["one_rank", "four_ranks"])
def test_other_items_are_metadata(name):
    metadata = opened(CONTAINERS / "distributed" / name).metadata
    assert metadata["step"] == 12
    assert metadata["optimizer.param_groups.0.lr"] == 0.001
    assert metadata["optimizer.param_groups.0.name"] == "all"


def test_every_missing_file_is_named(folder):
    (folder / "__1_0.distcp").unlink()
    (folder / "__3_0.distcp").unlink()
    with pytest.raises(FileError, match=r"missing: .*__1_0.distcp.*__3_0|missing: .*__3_0.*__1_0"):
        opened(folder)


def test_a_short_file_is_cut_off(folder):
    path = folder / "__2_0.distcp"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(FileError, match=r"__2_0.distcp is cut off: 10 bytes are missing, from '"):
        opened(folder)


def test_a_changed_value_fails_its_checksum(tmp_path):
    folder = copied("distributed/one_rank", tmp_path)
    replace_bytes(folder / "__0_0.distcp", values(folder)["model.rows"].tobytes(), bytes(84))
    with pytest.raises(FileError, match=r"model.rows.*checksum"):
        values(folder)


def test_chunks_that_leave_a_gap_are_refused(tmp_path):
    folder = copied("distributed/own_metadata", tmp_path)
    for path in folder.glob("__2*"):
        path.unlink()
    with pytest.raises(FileError, match="'rows' overlap, or leave part of it out"):
        opened(folder)


def test_a_chunk_of_another_shape_is_refused(tmp_path):
    folder = copied("distributed/own_metadata", tmp_path)
    shutil.copy(folder / "__3_0.distcp", folder / "__0_0.distcp")
    with pytest.raises(FileError, match="is not the chunk that"):
        values(folder)


def test_what_two_ranks_both_saved_is_listed_twice(tmp_path):
    folder = copied("distributed/one_rank", tmp_path)
    shutil.copy(folder / "__0_0.distcp", folder / "__1_0.distcp")
    shutil.copy(folder / ".metadata", folder / "__1.metadata")
    (folder / ".metadata").rename(folder / "__0.metadata")
    path = folder / "__1.metadata"
    path.write_bytes(path.read_bytes().replace(b"__0_0", b"__1_0"))
    found = values(folder)
    assert found["model.rows"].tolist() == found["model.rows#2"].tolist()


def test_no_file_outside_the_folder_is_read(folder):
    shutil.copy(folder / "__0_0.distcp", folder.parent / "outside00")
    replace_bytes(folder / ".metadata", b"__0_0.distcp", b"../outside00")
    with pytest.raises(FileError, match="outside its folder"):
        opened(folder)


def test_a_part_by_itself_is_not_called_damaged(folder):
    with pytest.raises(FileError, match="one part of a distributed checkpoint"):
        opened(folder / "__1_0.distcp")
