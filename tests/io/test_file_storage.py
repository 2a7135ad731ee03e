"""FileStorage gathers the same elements as a NumPy view of the file's bytes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.workspace import Workspace
from tensorctl_engine.io import file_storage
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import ByteSource

DATA = np.random.default_rng(0).bytes(12 << 20)


class Memory(ByteSource):
    """Records each read, and refuses any outside the storage."""

    name, size = "memory", len(DATA)

    def __init__(self, start, stop):
        self.start, self.stop, self.reads = start, stop, []

    def read_runs(self, offsets, length, target):
        self.reads.append((len(offsets), length))
        for run, offset in enumerate(offsets):
            assert self.start <= offset <= self.stop - length
            target[run * length : (run + 1) * length] = DATA[offset : offset + length]


def check_read(shape, strides, name, start=0, swapped=False):
    stored = np.dtype(name).newbyteorder("S" if swapped else "=")
    reach = [max(length - 1, 0) * stride for length, stride in zip(shape, strides, strict=True)]
    offset = -sum(step for step in reach if step < 0)
    nbytes = (sum(map(abs, reach)) + 1) * stored.itemsize
    cells = np.frombuffer(DATA[start : start + nbytes], stored)
    byte_strides = [stride * stored.itemsize for stride in strides]
    expected = np.lib.stride_tricks.as_strided(cells[offset:], shape, byte_strides)
    expected = expected.astype(name)

    source = Memory(start, start + nbytes)
    storage = FileStorage(source, start, nbytes, swapped=swapped)
    found = storage.read(Layout(shape, strides, offset), DTYPES[name], Workspace())
    assert (found.shape, found.dtype) == (shape, name)
    assert found.tobytes() == expected.tobytes()
    return source.reads


axes = st.lists(
    st.tuples(st.integers(0, 6), st.integers(-8, 8) | st.integers(-9000, 9000)), max_size=4
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    axes,
    st.sampled_from(["uint8", "int16", "float32", "complex64", "complex128"]),
    st.integers(0, 9),
    st.booleans(),
    st.sampled_from([64, 1 << 22]),
)
def test_any_view_of_any_alignment_and_byte_order(axes, name, start, swapped, gapped_bytes):
    shape, strides = tuple(n for n, _ in axes), tuple(step for _, step in axes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_storage, "_MAX_GAPPED_BYTES", gapped_bytes)
        check_read(shape, strides, name, start, swapped)


def test_dense_data_in_any_order_is_one_read():
    assert check_read((30, 50), (1, 30), "float32") == [(1, 6000)]


def test_wide_gaps_are_not_read():
    assert check_read((7, 10), (100_000, 1), "float32") == [(7, 40)]


def test_narrow_gaps_do_not_swell_a_read_without_bound():
    reads = check_read((3000,), (1000,), "float32")
    assert max(runs * length for runs, length in reads) <= 4 << 20
