"""How much of a card an operation takes, beside its inputs and results."""

import threading
from unittest.mock import Mock

import numpy as np
import pytest

import tensorctl_engine as engine
from tensorctl_engine.backends import card as card_module
from tensorctl_engine.backends.cuda import backend as cuda_backend
from tensorctl_engine.core.errors import OutOfMemoryError

# Every size is cut by this, so that tensors larger than the allowance are quick on the rig.
SHRINK = 64
SIZES = [
    (cuda_backend, "SCRATCH_BYTES"),
    (card_module, "STAGING_BYTES"),
    (card_module, "ENOUGH_OUTPUTS"),
]
ALLOWANCE = (64 << 20) // SHRINK
SHAPE = (1024, 1536)


@pytest.fixture
def scratch_of(cupy, monkeypatch):
    """The most bytes that a call held on the card, beyond those that it returned."""
    for module, name in SIZES:
        monkeypatch.setattr(module, name, getattr(module, name) // SHRINK)
    pool, lock, peaks = cupy.cuda.MemoryPool(), threading.Lock(), []

    def allocate(size):
        with lock:
            memory = pool.malloc(size)
            peaks.append(pool.used_bytes())
        return memory

    def measure(call):
        usual = cupy.cuda.get_allocator()
        cupy.cuda.set_allocator(allocate)
        try:
            _result = call()
        finally:
            cupy.cuda.set_allocator(usual)
        return max(peaks, default=0) - pool.used_bytes()

    return measure


OPERATIONS = {
    "arange": lambda x: engine.create(x.shape, dtype=x.dtype, place=x.place, layout="transposed"),
    "random": lambda x: engine.create(x.shape, "random", place=x.place, layout="transposed"),
    "upload": lambda x: engine.new_tensor(np.ones(x.shape), place=x.place, layout="stepped"),
    "download": lambda x: engine.new_tensor(x, layout="dense"),
    "contiguous": engine.contiguous,
    "verified_copy": lambda x: engine.verified_copy(x, x.place, "padded"),
    "mean": lambda x: engine.reduce(x, "mean"),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_scratch_memory_is_within_the_allowance(card, scratch_of, operation):
    tensor = engine.create(SHAPE, 1, dtype="float16", place=card, layout="transposed")
    assert scratch_of(lambda: OPERATIONS[operation](tensor)) <= ALLOWANCE


@pytest.mark.parametrize("op", ["mean", "sum", "std"])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("complex128", [1e308 + 1e-300j, 1e307 + 2e-300j]),
        ("complex128", [1.7e308 + (1e9 + 1) * 1j, 1.7e308 + 1e9j]),
        ("int64", [2**61, 2**61 + 1]),
    ],
)
def test_a_reduction_with_many_hard_outputs_is_within_it(card, scratch_of, op, dtype, values):
    tensor = engine.new_tensor(np.tile(np.array(values, dtype), (70_000, 1)), place=card)
    assert scratch_of(lambda: engine.reduce(tensor, op, 1)) <= ALLOWANCE


def test_statistics_take_no_more_of_a_larger_tensor(card, scratch_of):
    row = engine.create((1, 4096), dtype="float16", place=card)
    rows = row.view(row.layout._replace(shape=(4096, 4096), strides=(0, 1)))
    assert scratch_of(lambda: engine.statistics(rows)) < 20 << 20


def test_a_full_card_is_a_clear_error(card, cupy):
    tensor = engine.create((300, 300), place=card)
    with pytest.raises(OutOfMemoryError, match=r"cannot allocate 400,0.* bytes are free"):
        engine.create((10**7, 10**7), place=card)
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=512)
    with (
        cupy.cuda.using_allocator(pool.malloc),
        pytest.raises(OutOfMemoryError, match="cannot allocate scratch memory"),
    ):
        engine.statistics(tensor)


def test_so_is_one_with_no_room_to_load_a_kernel(card, cupy, monkeypatch):
    tensor = engine.create((3,), place=card)
    refusal = Mock(side_effect=cupy.cuda.driver.CUDADriverError(2))
    monkeypatch.setattr(cuda_backend.kernels, "_compiled", refusal)
    with pytest.raises(OutOfMemoryError, match="cannot allocate scratch memory"):
        engine.statistics(tensor)
