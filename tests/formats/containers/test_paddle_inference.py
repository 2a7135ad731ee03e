import shutil

import pytest

from tensorctl_engine.core.errors import FileError
from tests.formats.containers.samples import CONTAINERS, copied, opened, replace_bytes
from tests.formats.samples import values, written

LAST_TENSOR_BYTES = 42


@pytest.fixture(params=["paddle", "paddle_old"])
def path(request, tmp_path):
    return copied(f"{request.param}/model/net.pdiparams", tmp_path)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (4, r"4 bytes are missing, or more, from 'linear_1.w_0' on"),
        (LAST_TENSOR_BYTES, r"it ends before 'linear_1.w_0'"),
    ],
)
def test_a_cut_names_its_tensor(path, lost, message):
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(FileError, match=f"is cut off: {message}"):
        opened(path)


def test_a_tensor_that_the_program_lacks_is_refused(path):
    path.write_bytes(path.read_bytes() + path.read_bytes()[-LAST_TENSOR_BYTES:])
    with pytest.raises(FileError, match=r"16 tensors of .* are not those that"):
        opened(path)


def test_without_a_program_tensors_are_numbered(path, tmp_path):
    alone = shutil.copy(path, tmp_path)
    written(tmp_path, b'{"hidden_size": 2}', "net.json")
    assert {n: v.tobytes() for n, v in values(alone).items()} == {
        str(at): array.tobytes() for at, array in enumerate(values(path).values())
    }
    assert "numbered" in opened(alone).notes[0]


def test_of_two_programs_the_one_that_fits_gives_the_names(tmp_path):
    path = copied("paddle_old/model/net.pdiparams", tmp_path)
    names = list(values(path))
    stale = path.with_suffix(".json")
    shutil.copy(CONTAINERS / "paddle/model/net.json", stale)
    replace_bytes(stale, b"linear_0.w_0", b"a_first_name")
    assert list(values(path)) == names
    path.with_suffix(".pdmodel").unlink()
    assert list(values(path))[:2] == ["0", "1"]
    assert "other shapes" in opened(path).notes[0]
