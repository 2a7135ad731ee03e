"""Files that change, pipes, and more files than a process may keep open."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.formats import open_one
from tests.formats.samples import FIXTURES, TRUTH, fixture_bytes, values

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files or limits")
ARRAY = np.arange(100_000, dtype="float32")


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "a.npy", ARRAY)
    return tmp_path / "a.npy"


def run(script, *args, **options):
    prelude = "import sys; from tensorctl_engine.formats import *\n"
    command = [sys.executable, "-c", prelude + script, *args]
    return subprocess.run(command, capture_output=True, timeout=60, **options)


def test_a_file_that_shrinks(path):
    tensor = open_one(str(path)).tensor
    os.truncate(path, 1000)
    with pytest.raises(FileError, match="shrank"):
        tensor.numpy()


def test_a_file_that_is_rewritten_with_the_same_length(path):
    os.utime(path, (0, 0))
    tensor = open_one(str(path)).tensor
    np.save(path, -ARRAY)
    with pytest.raises(FileError, match="changed"):
        tensor.numpy()


@posix_only
def test_a_file_that_is_replaced_while_its_descriptor_is_closed(path, tmp_path):
    tensor = open_one(str(path)).tensor
    others = [open_one(str(path)) for _ in range(100)]
    np.save(tmp_path / "b.npy", -ARRAY)
    os.replace(tmp_path / "b.npy", others[0].file)
    with pytest.raises(FileError, match="changed"):
        tensor.numpy()


def test_threads_read_one_file_where_there_is_no_preadv(path, monkeypatch):
    monkeypatch.delattr(os, "preadv", raising=False)
    tensor = open_one(str(path)).tensor
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda at: tensor[at : at + 500].numpy(), range(0, ARRAY.size, 500))
        assert np.array_equal(np.concatenate(list(parts)), ARRAY)


@pytest.mark.parametrize(
    ("file", "reference"), [("numpy/plain.npy", "-"), ("torch/views.pt", "-::base")]
)
def test_a_pipe(file, reference):
    script = (
        "print(*files_behind(sys.argv[1]), open_one(sys.argv[1]).tensor.numpy().tobytes().hex())"
    )
    result = run(script, reference, input=fixture_bytes(file))
    assert result.stdout.decode().split() == ["-", TRUTH[file][0]["hex"]]


def test_an_empty_pipe():
    assert b"standard input is empty" in run("open_one('-')", input=b"").stderr


@posix_only
def test_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pipe.write_bytes, fixture_bytes("numpy/plain.npy"))
        assert np.array_equal(values(pipe)[None], np.load(FIXTURES / "numpy/plain.npy"))


@posix_only
def test_a_path_that_leaves_a_link_by_its_parent(path, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/link").symlink_to(tmp_path / "inner")
    assert np.array_equal(values(tmp_path / "elsewhere/link/../a.npy")[None], ARRAY)


@posix_only
def test_more_files_than_descriptors(tmp_path):
    for number in range(300):
        np.save(tmp_path / f"{number}.npy", np.array(number))
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))\n"
        "print(*(saved.tensor.tolist() for saved in open_tensors(sys.argv[1])))"
    )
    assert run(script, tmp_path).stdout.split() == [b"%d" % number for number in range(300)]
