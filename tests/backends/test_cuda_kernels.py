"""The transpose, the summary and the conversions of small floats, run through CuPy."""

import itertools

import numpy as np
import pytest

import tensorctl_engine as engine
from tensorctl_engine.backends import backend_for
from tensorctl_engine.backends.cuda import kernels
from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.layout import Layout
from tests import oracles

ITEM_SIZES = ["uint8", "bfloat16", "float32", "float64", "complex128"]
SMALL_FLOATS = [name for name, dtype in DTYPES.items() if dtype.inexact and dtype.itemsize <= 2]


@pytest.fixture
def transposes(monkeypatch):
    launches, real = [], kernels.transpose
    monkeypatch.setattr(kernels, "transpose", lambda *given: launches.append(real(*given)))
    return launches


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_tiles_with_ragged_edges_keep_every_bit(card, transposes, dtype):
    shapes = list(itertools.product((16, 63, 64, 65), (31, 32, 33, 128, 130)))
    for shape in shapes:
        values = oracles.any_bits(shape, dtype, 0)
        turned = engine.contiguous(engine.moveaxis(engine.new_tensor(values, place=card), 0, 1))
        assert turned.numpy().tobytes() == values.T.tobytes()
    assert len(transposes) == len(shapes)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::2], ids=str)
def test_tiles_follow_batches_steps_and_reversed_axes_and_spare_the_gaps(card, order):
    values = oracles.any_bits((3, 70, 2, 40), "uint16", 0)
    key = np.s_[::-1, 1:, :, ::-2]
    expected = np.zeros([2 * length for length in values[key].transpose(order).shape], np.uint16)
    base = engine.new_tensor(expected, place=card)
    into = np.s_[::2, 1::2, ::-2, ::2]
    engine.copy(engine.new_tensor(values, place=card)[key].permuted(order), base[into])
    expected[into] = values[key].transpose(order)
    np.testing.assert_array_equal(base.numpy(), expected)


def test_a_batch_may_be_longer_than_a_grids_third_axis(card, transposes):
    square = engine.create((1, 16, 16), dtype="uint8", place=card, layout="transposed")
    batch = square.view(square.layout._replace(shape=(65_537, 16, 16), strides=(0, 1, 16)))
    assert (engine.contiguous(batch).numpy() == square.numpy()).all()
    assert len(transposes) == 1


def test_both_kernels_reach_cells_past_2_to_the_32(card, transposes):
    values = oracles.any_bits((33, 20), "uint8", 0)
    far_apart = backend_for(card).empty(Layout(values.shape, (1 << 27, 1)), DTYPES["uint8"])
    engine.copy(engine.new_tensor(values, place=card, layout="transposed"), far_apart)
    assert engine.statistics(far_apart).mean == pytest.approx(values.mean(), rel=1e-12)
    assert engine.contiguous(engine.moveaxis(far_apart, 0, 1)).tolist() == values.T.tolist()
    assert len(transposes) == 3  # the upload is one


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float16", "float32", "complex64", "complex128"])
def test_a_summary_counts_each_element_once_however_the_ends_are_aligned(card, dtype):
    values = oracles.ordinary((80,), dtype, 0)
    values[[20, 41]] = np.inf, np.nan
    tensor = engine.new_tensor(values, place=card)
    for start, length in itertools.product(range(17), (1, 3, 16, 33, 63)):
        part = values[start : start + length].astype(np.complex128)
        finite = part[np.isfinite(part)]
        finite = np.abs(finite) if "complex" in dtype else finite.real
        found = backend_for(card).summarise(tensor[start : start + length])
        assert found[:3] == (finite.size, np.isnan(part).sum(), np.isinf(part).sum())
        assert found.total == pytest.approx(finite.sum(), rel=1e-12)
        assert found.first_nonfinite == next(
            zip(*np.nonzero(~np.isfinite(part)), strict=True), None
        )


def test_statistics_download_no_elements(card, monkeypatch):
    tensor = engine.create((300, 400), place=card, layout="stepped")
    monkeypatch.setattr(backend_for(card), "download", None)
    found = engine.statistics(tensor)
    assert (found.min, found.max, found.mean, found.zeros) == (0, 119_999, 59_999.5, 1)


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_every_value_of_a_small_float_is_read_and_written_exactly(card, name):
    dtype = DTYPES[name]
    values = np.arange(1 << dtype.stored_bits).astype(dtype.bits.numpy).view(dtype.numpy)
    wide = np.array(oracles.python_values(values))
    tensor = engine.new_tensor(values, place=card)
    again = engine.reduce(tensor, "max", ()).numpy()
    np.testing.assert_array_equal(oracles.python_values(again), wide)
    assert again[~np.isnan(wide)].tobytes() == values[~np.isnan(wide)].tobytes()
    found, finite = engine.statistics(tensor), wide[np.isfinite(wide)]
    assert (found.nan, found.inf) == (np.isnan(wide).sum(), np.isinf(wide).sum())
    assert (found.min, found.max, found.zeros) == (finite.min(), finite.max(), (wide == 0).sum())
    assert found.std == pytest.approx(finite.std(), rel=1e-12)
