import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorctl_engine as engine
from tensorctl_engine.backends import backend_for, card, simulated
from tensorctl_engine.backends.host import backend as host
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.ops import copy as copy_module
from tensorctl_engine.runtime import sweep
from tests.oracles import DTYPES, WRITABLE, any_bits, seeds, shapes

layouts = st.sampled_from(WRITABLE)


@given(
    shapes, st.sampled_from(DTYPES), layouts, layouts, st.sampled_from(["strict", "strided"]), seeds
)
def test_a_copy_keeps_every_bit_or_is_refused(
    place, other_place, shape, dtype, layout, to_layout, mode, seed
):
    values = any_bits(shape, dtype, seed)
    source = engine.new_tensor(values, place=place, layout=layout)
    asked = engine.create(shape, layout=to_layout)
    result, outcome = engine.verified_copy(source, other_place, to_layout, mode)
    crosses_strictly = mode == "strict" and place != other_place
    if crosses_strictly and not asked.contiguous:
        assert outcome.verdict == "refused"
        return
    assert (outcome.verdict, result.place) == ("ok", other_place)
    assert result.numpy().tobytes() == values.tobytes()
    assert (
        result.strides == (source if crosses_strictly and not source.contiguous else asked).strides
    )


@pytest.mark.parametrize(
    ("shape", "smaller", "dtype"),
    [((3, 5, 512, 151), (3, 5, 64, 37), "float32"), ((2,) * 19, (2,) * 14, "uint16")],
)
def test_copies_of_many_chunks(monkeypatch, place, other_place, shape, smaller, dtype):
    if "gpu" in (place.kind, other_place.kind):  # the rig is slow, so the chunks shrink too
        shape = smaller
        monkeypatch.setattr(card, "STAGING_BYTES", 16 << 10)
        monkeypatch.setattr(sweep, "TASK_ELEMENTS", 1)
    values = any_bits(shape, dtype, 0)
    for layout, to_layout in zip(WRITABLE, WRITABLE[1:] + WRITABLE[:1], strict=True):
        source = engine.new_tensor(values, place=place, layout=layout)
        result, outcome = engine.verified_copy(source, other_place, to_layout, "strided")
        assert outcome.verdict == "ok"
        assert result.numpy().tobytes() == values.tobytes()


@pytest.mark.parametrize(
    ("layout", "to_layout"), list(itertools.product([*WRITABLE, "broadcast"], WRITABLE))
)
def test_a_raw_copy_is_a_memcpy_and_its_damage_is_counted(place, layout, to_layout):
    source = engine.create((2, 3, 4), dtype="int32", layout=layout)
    result, outcome = engine.verified_copy(source, place, to_layout, "raw")
    mark = np.frombuffer(b"\xa5" * 4, np.int32)[0]
    cells = np.full(result.layout.span.stop, mark)
    moved = source.storage.buffer.view(np.int32)[source.offset :][:24][: cells.size - result.offset]
    cells[result.offset :][: moved.size] = moved
    where = result.offset + np.tensordot(result.strides, np.indices((2, 3, 4)), 1)
    assert result.tolist() == cells[where].tolist()
    assert outcome.wrong == (cells[where] != source.numpy()).sum()
    assert outcome.gaps_touched == (np.delete(cells, where.reshape(-1)) != mark).sum()
    assert (outcome.verdict == "ok") == (not outcome.wrong and not outcome.gaps_touched)


def test_a_broadcast_source_arrives_dense(place):
    result, outcome = engine.verified_copy(
        engine.create((2, 3), layout="broadcast", place=place), "sim:1"
    )
    assert (outcome.verdict, result.strides, result.tolist()) == ("ok", (3, 1), [[0, 1, 2]] * 2)


def test_a_copy_onto_its_own_source_reads_before_it_writes(place):
    square = engine.create((600, 600), place=place)
    engine.copy(engine.moveaxis(square, 0, 1), square)
    np.testing.assert_array_equal(square.numpy(), np.arange(360_000).reshape(600, 600).T)


def test_a_destination_that_cannot_hold_the_source_is_an_error():
    for destination in (engine.create((3, 2)), engine.create((2, 3), layout="broadcast")):
        with pytest.raises(UsageError):
            engine.copy(engine.create((2, 3)), destination)


@given(shapes, st.sampled_from(DTYPES), layouts, seeds, st.data())
def test_moveaxis_is_numpys(place, shape, dtype, layout, seed, data):
    count = data.draw(st.integers(0, len(shape)))
    source, destination = (data.draw(st.permutations(range(len(shape))))[:count] for _ in "sd")
    values = any_bits(shape, dtype, seed)
    tensor = engine.new_tensor(values, place=place, layout=layout)
    view = engine.moveaxis(tensor, [axis - len(shape) for axis in source], destination)
    dense, expected = engine.contiguous(view), np.moveaxis(values, source, destination)
    assert view.storage is tensor.storage
    assert (dense.shape, dense.contiguous, dense.place) == (expected.shape, True, place)
    assert view.numpy().tobytes() == dense.numpy().tobytes() == expected.tobytes()


def test_a_simulated_card_is_as_strict_as_a_real_one():
    sim = backend_for(engine.Place("sim"))
    on_card, stepped = (
        engine.create((4,), place="sim", layout=name) for name in ("dense", "stepped")
    )
    with pytest.raises(RuntimeError, match="only dense bytes"):
        sim.upload(stepped, np.zeros(16, np.uint8))
    with pytest.raises(RuntimeError, match="two dense byte ranges"):
        sim.download(np.zeros(32, np.uint8)[::2], on_card)
    for elsewhere in ("cpu", "sim:1"):
        with pytest.raises(RuntimeError, match=f"memory that is on {elsewhere}"):
            sim.copy(on_card, engine.create((4,), place=elsewhere))


def test_verifying_a_copy_onto_a_card_downloads_only_checksums(monkeypatch):
    download, downloaded = simulated.SimulatedBackend.download, []

    def counting(self, target, source):
        downloaded.append(target.size)
        download(self, target, source)

    monkeypatch.setattr(simulated.SimulatedBackend, "download", counting)
    source = engine.create((1000, 1001), "random")
    assert engine.verified_copy(source, "sim:0", "padded", "strided")[1].verdict == "ok"
    assert sum(downloaded) < source.nbytes / 50


def copy_nothing(patch):
    patch.setattr(copy_module, "assign", lambda target, source: [])


def drop_strides(patch):
    def assign(target, source, real=copy_module.assign):
        return real(target, source.view(Layout.dense(source.shape)))

    patch.setattr(copy_module, "assign", assign)


def skip_last_chunk(patch):
    boxes = card.memory_boxes
    patch.setattr(card, "memory_boxes", lambda *arguments: list(boxes(*arguments))[:-1])


def flip_a_bit_on_upload(patch):
    def upload(self, target, source, real=simulated.SimulatedBackend.upload):
        spoiled = source.copy()
        spoiled[40] ^= 1
        real(self, target, spoiled)

    patch.setattr(simulated.SimulatedBackend, "upload", upload)


def write_into_a_gap(patch):
    def copy(self, target, source, real=host.HostBackend.copy):
        real(self, target, source)
        if not target.contiguous:
            target.storage.buffer[target.dtype.itemsize + 1] = 1

    patch.setattr(host.HostBackend, "copy", copy)


@pytest.mark.parametrize(
    "plant", [copy_nothing, drop_strides, skip_last_chunk, flip_a_bit_on_upload, write_into_a_gap]
)
def test_verification_catches_a_planted_fault(monkeypatch, plant):
    source = engine.create((1200, 1001), "random", layout="transposed")
    plant(monkeypatch)
    assert engine.verified_copy(source, "sim:0", "stepped", "strided")[1].verdict == "wrong"


@pytest.mark.parametrize("fill", [0, 0xA5, 0xA4])
def test_a_copy_that_does_nothing_is_caught_whatever_the_source_holds(monkeypatch, place, fill):
    source = engine.create((5,), fill, dtype="uint8")
    copy_nothing(monkeypatch)
    assert engine.verified_copy(source, place)[1].wrong == 5


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
@pytest.mark.parametrize("shape", [(), (700, 900)], ids=str)
def test_so_it_is_where_a_strided_source_holds_the_mark(monkeypatch, place, dtype, shape):
    mark = np.full(np.dtype(dtype).itemsize, 0xA5, np.uint8).view(dtype)[0]
    source = engine.new_tensor(np.full(shape, mark), layout="transposed")
    copy_nothing(monkeypatch)
    assert engine.verified_copy(source, place, mode="strided")[1].wrong == source.size


def test_an_element_that_was_never_written_is_wrong_whatever_it_should_hold(place):
    every_byte = engine.create((4096,), dtype="uint8", layout="reversed")
    assert engine.verified_copy(every_byte, place, mode="raw")[1].wrong == 4095
