import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorctl_engine as engine
from tensorctl_engine.core.errors import LimitError, OutOfMemoryError, UsageError
from tests import oracles
from tests.oracles import DTYPES, WRITABLE, any_bits, seeds, shapes

NUMPY_VIEWS = {
    "dense": lambda: np.empty((2, 3, 4, 5))[...],
    "transposed": lambda: np.empty((5, 4, 3, 2)).T,
    "stepped": lambda: np.empty((2, 3, 4, 10))[..., ::2],
    "padded": lambda: np.empty((2, 3, 4, 6))[..., :-1],
    "reversed": lambda: np.empty((2, 3, 4, 5))[::-1],
    "offset": lambda: np.empty(121)[1:].reshape(2, 3, 4, 5),
    "broadcast": lambda: np.broadcast_to(np.empty((3, 4, 5)), (2, 3, 4, 5)),
    "channels-last": lambda: np.empty((2, 4, 5, 3)).transpose(0, 3, 1, 2),
}


@pytest.mark.parametrize("layout", NUMPY_VIEWS)
def test_each_named_layout_is_its_numpy_view(layout):
    view, made = NUMPY_VIEWS[layout](), engine.create((2, 3, 4, 5), layout=layout)
    assert made.strides == tuple(stride // 8 for stride in view.strides)
    assert made.offset == (view.ctypes.data - view.base.ctypes.data) // 8
    assert made.contiguous == view.flags.c_contiguous


@given(shapes, st.sampled_from(DTYPES), st.sampled_from(WRITABLE), seeds)
def test_every_bit_survives_any_layout_and_place(place, shape, dtype, layout, seed):
    values = any_bits(shape, dtype, seed)
    back = engine.new_tensor(values, place=place, layout=layout).numpy()
    assert (back.shape, back.dtype, back.tobytes()) == (shape, values.dtype, values.tobytes())


@given(shapes, st.data())
def test_slicing_is_numpys(place, shape, data):
    from hypothesis.extra.numpy import basic_indices

    key = data.draw(basic_indices(shape, allow_newaxis=True))
    layout = data.draw(st.sampled_from(WRITABLE))
    view = engine.create(shape, place=place, layout=layout)[key]
    expected = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)[key]
    np.testing.assert_array_equal(view.numpy(), expected, strict=True)


@given(shapes, st.data())
def test_strides_are_refused_exactly_where_elements_would_overlap(shape, data):
    strides = data.draw(st.tuples(*[st.integers(-9, 9)] * len(shape)))
    cells = [sum(map(int.__mul__, index, strides)) for index in np.ndindex(shape)]
    if len(set(cells)) < len(cells):
        with pytest.raises(UsageError, match="in one cell"):
            engine.create(shape, layout=strides)
    else:
        made = engine.create(shape, layout=strides)
        assert made.strides == strides
        assert made.numpy().reshape(-1).tolist() == list(range(len(cells)))


@pytest.mark.parametrize("layout", ["dense", "transposed", "stepped", "reversed"])
@pytest.mark.parametrize(
    ("dtype", "period"),
    [
        *[("bool", 2), ("int8", 128), ("uint8", 256), ("uint16", 65536), ("float16", 2049)],
        *[("bfloat16", 257), ("float8_e5m2", 9), ("int64", 2**63 - 1), ("complex64", 2**24 + 1)],
        *[
            ("float8_e4m3fnuz", 17),
            ("float6_e2m3fn", 8),
            ("float6_e3m2fn", 9),
            ("float4_e2m1fn", 5),
        ],
    ],
)
def test_arange_starts_again_after_the_last_exact_integer(place, dtype, period, layout):
    made = engine.create((701, 403), dtype=dtype, place=place, layout=layout).numpy()
    np.testing.assert_array_equal(made.astype(complex).reshape(-1), np.arange(701 * 403) % period)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int16", "bool"])
def test_a_seed_gives_the_same_values_on_every_place_and_layout(place, dtype):
    def drawn(seed=3, **options):
        return engine.create((1100, 1000), "random", dtype=dtype, seed=seed, **options).numpy()

    values = drawn()
    assert drawn(place=place, layout="transposed").tobytes() == values.tobytes()
    assert drawn(seed=4).tobytes() != values.tobytes()
    assert values[:10].tobytes() != values[1048:1058].tobytes()
    mean, std = {"int16": (0, 2**16 / 12**0.5), "bool": (0.5, 0.5)}.get(dtype, (0, 1))
    assert abs(values.astype(complex).mean() - mean) < std / 100
    assert values.astype(complex).std() == pytest.approx(std, rel=0.01)


def test_a_float_with_no_zero_and_no_sign_is_never_filled_with_nan(place):
    with pytest.raises(UsageError, match="no 0 to count from"):
        engine.create((3,), dtype="float8_e8m0fnu", place=place)
    assert engine.statistics(engine.create((99,), "random", dtype="e8m0", place=place)).finite


def test_a_broadcast_layout_repeats_the_first_slice(place):
    assert engine.create((2, 3), layout="broadcast", place=place).tolist() == [[0, 1, 2]] * 2


def test_gaps_hold_zeros_and_not_old_memory(place):
    engine.create((64,), 9, place=place)
    assert engine.create((3,), 1, layout="stepped", place=place).flat_span().tolist() == [
        1,
        0,
        1,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([True], "bool"),
        ([1, True], "int64"),
        ([1, 2.5], "float32"),
        ([1, 2j], "complex64"),
        ([[]], "float32"),
    ],
)
def test_the_widest_kind_of_number_decides_the_dtype(data, dtype):
    made = engine.new_tensor(data)
    assert (made.dtype.name, made.tolist()) == (dtype, data)


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *[(300, "uint8"), (-1, "uint64"), (1.5, "int32"), (1e6, "float16"), (math.nan, "int8")],
        *[(2.0**63, "int64"), (2**63, "int64"), (2, "bool"), (1j, "float32"), (math.inf, "int64")],
        *[(500.0, "float8_e4m3fn"), (math.inf, "float8_e4m3fn"), (1e39j, "complex64")],
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_an_error(value, dtype, as_array):
    with pytest.raises(UsageError, match="cannot hold"):
        engine.new_tensor(np.array([value]) if as_array else [value], dtype=dtype)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float8_e5m2", "float8_e4m3fn"]
)
def test_conversion_rounds_once(place, dtype):
    grid = np.unique(np.abs(oracles.ordinary((400,), dtype, 0).astype(np.float64)))
    above = np.nextafter(
        grid.astype(oracles.numpy_dtype(dtype)), oracles.numpy_dtype(dtype).type(100)
    )
    ties = (grid + above.astype(np.float64)) / 2
    values = np.concatenate(
        [ties, np.nextafter(ties, 0), -np.nextafter(ties, 9), [1e-300, -1e-300]]
    )
    converted = engine.new_tensor(values, dtype=dtype, place=place).tolist()
    assert converted == [oracles.nearest(Fraction(value), dtype) for value in values]


@pytest.mark.parametrize(("dtype", "tie"), [("bfloat16", 2**52), ("float32", 2**36)])
def test_large_integers_round_once(dtype, tie):
    values = [sign * (2**60 + tie + nudge) for sign in (1, -1) for nudge in (-1, 0, 1)]
    expected = [oracles.nearest(value, dtype) for value in values]
    assert engine.new_tensor(values, dtype=dtype).tolist() == expected
    assert engine.new_tensor(np.array(values), dtype=dtype).tolist() == expected


def test_an_integer_beside_a_float_keeps_its_digits():
    assert engine.new_tensor([2**53 + 1, 2.0], dtype="int64").tolist() == [2**53 + 1, 2]


def test_limits_are_refused_before_any_work():
    with pytest.raises(LimitError, match="rank 33"):
        engine.create((1,) * 33)
    with pytest.raises(LimitError, match="repeats"):
        engine.create((10**12, 2), layout="broadcast")
    with pytest.raises(OutOfMemoryError, match="are free"):
        engine.create((10**7, 10**7))


def test_a_card_tensor_refuses_to_pickle():
    with pytest.raises(TypeError, match="only cpu tensors"):
        pickle.dumps(engine.create((2,), place="sim:0"))


def test_dlpack_shares_memory_and_strides_both_ways():
    base = np.arange(24.0).reshape(4, 6)
    shared = engine.from_dlpack(base[::-1, ::2])
    assert (shared.strides, shared.tolist()) == ((-6, 2), base[::-1, ::2].tolist())
    base[3, 0] = -1
    exported = np.from_dlpack(shared)
    assert exported[0, 0] == -1
    assert (exported.strides, np.shares_memory(exported, base)) == ((-48, 16), True)
    with pytest.raises(BufferError, match="simulated"):
        np.from_dlpack(engine.create((2,), place="sim:0"))
