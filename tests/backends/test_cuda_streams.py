"""Work that the caller has queued, and DLPack. The rig runs queued work as late as it may."""

import numpy as np
import pytest

import tensorctl_engine as engine
from tensorctl_engine.core.errors import LimitError, UsageError

# Large enough that transfers and comparisons go to other threads.
SHAPES = [(3, 4), (2100, 2100)]


@pytest.fixture(params=["blocking", "non_blocking"])
def stream(request, cupy):
    with cupy.cuda.Stream(non_blocking=request.param == "non_blocking") as stream:
        yield stream


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_a_new_tensor_is_safe_from_writes_queued_for_memory_that_it_reuses(
    card, cupy, stream, shape, layout
):
    values = np.random.default_rng(0).integers(10, 99, shape, np.uint8)
    cupy.empty(shape, np.uint8).fill(9)
    made = engine.new_tensor(values, place=card, layout=layout)
    stream.synchronize()
    np.testing.assert_array_equal(made.numpy(), values)


def test_so_is_the_scratch_memory_of_a_fill(card, cupy):
    # A stream's address decides whether the rig runs it before or after the default one.
    for other in [cupy.cuda.Stream(non_blocking=True) for _ in range(8)]:
        with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
            dropped = [cupy.empty(8, np.int64) for _ in range(8)]
            with other:
                while dropped:
                    dropped.pop().fill(9)
            assert engine.create((8,), place=card).tolist() == list(range(8))


def saved_and_loaded(tensor, folder):
    engine.save(tensor, folder / "x.npy")
    return np.load(folder / "x.npy").min()


READERS = {
    "numpy": lambda tensor, folder: tensor.numpy().min(),
    "strided": lambda tensor, folder: tensor[::2, ::3].numpy().min(),
    "convert": lambda tensor, folder: engine.new_tensor(tensor, dtype="int16").numpy().min(),
    "reduce": lambda tensor, folder: engine.reduce(tensor, "min").tolist(),
    "statistics": lambda tensor, folder: engine.statistics(tensor).min,
    "compare": lambda tensor, folder: (
        7 * engine.compare(tensor, engine.create(tensor.shape, 7, dtype="uint8")).passed
    ),
    "verified_copy": lambda tensor, folder: engine.verified_copy(tensor, "cpu")[0].numpy().min(),
    "save": saved_and_loaded,
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("reader", READERS)
def test_every_reader_sees_queued_writes(card, cupy, stream, shape, reader, tmp_path):
    tensor = engine.create(shape, 0, dtype="uint8", place=card)
    cupy.from_dlpack(tensor).fill(7)
    assert READERS[reader](tensor, tmp_path) == 7


WRITERS = {
    "upload": lambda tensor: engine.create(tensor.shape, 7, dtype="uint8"),
    "on_the_card": lambda tensor: engine.create(tensor.shape, 7, dtype="uint8", place=tensor.place),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_copy_lets_queued_reads_finish_first(card, cupy, stream, shape, writer):
    tensor = engine.create(shape, 1, dtype="uint8", place=card)
    source = WRITERS[writer](tensor)
    before = cupy.from_dlpack(tensor).copy()
    engine.copy(source, tensor)
    assert (before.get().max(), tensor.numpy().min()) == (1, 7)


def test_writes_on_a_stream_that_is_no_longer_current_are_seen(card, cupy):
    array = cupy.zeros(4, np.int32)
    tensor = engine.from_dlpack(array)
    with cupy.cuda.Stream(non_blocking=True) as other:
        array.fill(7)
    assert engine.reduce(tensor, "sum").tolist() == 28
    other.synchronize()


def test_an_import_waits_for_the_producer_and_an_export_is_ready_on_any_stream(card, cupy, stream):
    tensor = engine.from_dlpack(cupy.arange(6.0) * 2)
    doubled = engine.contiguous(tensor[::2])
    with cupy.cuda.Stream(non_blocking=True):
        assert cupy.from_dlpack(doubled).get().tolist() == [0, 4, 8]


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "float64", "complex64"])
def test_dlpack_shares_a_cards_memory_and_strides(card, cupy, dtype):
    made = engine.create((4, 6), dtype=dtype, place=card, layout="transposed")[1:, ::2]
    view = cupy.from_dlpack(made)
    assert view.data.ptr == made.storage.address + made.dtype.itemsize
    np.testing.assert_array_equal(view.get(), made.numpy(), strict=True)
    back = engine.from_dlpack(view[::-1])
    assert (back.place, back.strides, back.tolist()) == (card, (-1, 8), made.tolist()[::-1])


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 3)], ids=str)
def test_dlpack_carries_a_tensor_that_has_nothing_to_reverse(card, cupy, shape):
    made = engine.create(shape, place=card)
    view = cupy.from_dlpack(made[::-1] if shape else made)
    assert min(view.strides, default=0) >= 0
    assert engine.from_dlpack(view).tolist() == made.tolist()


def test_managed_memory_is_imported(card, cupy):
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        array = cupy.arange(4.0)
    shared = engine.from_dlpack(array)
    assert (shared.place, engine.reduce(shared, "sum").tolist()) == (card, 6)


def test_what_dlpack_cannot_carry_out_is_refused_with_a_fix_that_works(card, cupy):
    backwards = engine.create((4, 6), place=card, layout="reversed")
    with pytest.raises(BufferError, match=r"negative stride.*share contiguous\(this\)"):
        backwards.__dlpack__()
    assert cupy.from_dlpack(engine.contiguous(backwards)).tolist() == backwards.tolist()
    for dtype in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"):
        narrow = engine.create((4,), dtype=dtype, place=card)
        with pytest.raises(BufferError, match=f"{dtype}.*dtype='bfloat16'"):
            narrow.__dlpack__()
        wider = engine.new_tensor(narrow, dtype="bfloat16", place=card)
        assert cupy.from_dlpack(wider).get().astype(float).tolist() == [0, 1, 2, 3]


def test_what_cannot_be_carried_in_is_refused(card, cupy):
    import ml_dtypes

    memory = cupy.zeros(8, np.float32)
    # CuPy takes this one for an IEEE float of 8 bits, which it exports but does not import.
    with pytest.raises(UsageError, match="view it as uint8"):
        engine.from_dlpack(cupy.ndarray((4,), ml_dtypes.float8_e5m2, memory.data))
    with pytest.raises(UsageError, match="view it as uint8"):
        engine.from_dlpack(cupy.ndarray((4,), ml_dtypes.float8_e4m3fn, memory.data))
    with pytest.raises(UsageError, match="multiple of 8 bytes"):
        engine.from_dlpack(memory[1:5].view(np.complex64))
    # CuPy would round these rows' stride of 12 bytes down to one element.
    with pytest.raises(UsageError, match="multiple of 8 bytes"):
        engine.from_dlpack(memory[:6].reshape(2, 3)[:, :2].view(np.complex64))
    with pytest.raises(LimitError, match="rank 33"):
        engine.from_dlpack(memory[:1].reshape((1,) * 33))
