"""Bytes are fetched ahead of the threads that read them, and only those that will be read."""

import os
import sys

import numpy as np
import pytest

from tensorctl_engine import load, reduce, statistics
from tensorctl_engine.io.sources import SourceFile
from tensorctl_engine.runtime import parallel

ROW, HEADER = 4096, 128


@pytest.mark.parametrize("work", [statistics, lambda tensor: reduce(tensor, "max")])
@pytest.mark.parametrize(
    ("key", "rows"),
    [(np.s_[:], (0, 4000)), (np.s_[500:3500], (500, 3500)), (np.s_[:, :1000], None)],
)
def test_what_is_fetched(tmp_path, monkeypatch, work, key, rows):
    np.save(tmp_path / "a.npy", np.ones((4000, ROW), "uint8"))
    fetched, prefetch = [], SourceFile.prefetch
    monkeypatch.setattr(SourceFile, "prefetch", lambda *a: fetched.append(a[1:]) or prefetch(*a))
    monkeypatch.setattr(parallel, "jobs", lambda: 2)
    work(load(tmp_path / "a.npy")[key])
    if rows is None:
        assert not fetched
    else:
        starts, stops = zip(*fetched, strict=True)
        assert (starts[0], stops[-1]) == tuple(HEADER + row * ROW for row in rows)
        assert starts[1:] == stops[:-1]


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="this Python cannot tell")
@pytest.mark.parametrize("cached_bytes", [0, 6000, 10_000])
def test_a_range_that_is_cached_is_not_fetched(tmp_path, monkeypatch, cached_bytes):
    def read_without_waiting(number, buffers, offset, flags):
        if offset >= cached_bytes:
            raise BlockingIOError
        return 1

    (path := tmp_path / "a").write_bytes(bytes(10_000))
    fetched = []
    monkeypatch.setattr(os, "preadv", read_without_waiting)
    monkeypatch.setattr(os, "sendfile", lambda *arguments: fetched.append(arguments[2:]))
    SourceFile(str(path)).prefetch(0, 10_000)
    assert fetched == ([] if cached_bytes == 10_000 else [(0, 10_000)])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to fetch")
def test_a_python_that_cannot_tell_what_is_cached_fetches(tmp_path, monkeypatch):
    (path := tmp_path / "a").write_bytes(bytes(100))
    fetched = []
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    monkeypatch.setattr(os, "sendfile", lambda *arguments: fetched.append(arguments[2:]))
    SourceFile(str(path)).prefetch(0, 100)
    assert fetched == [(0, 100)]
