"""The judge of `audit`, with NumPy standing in for a framework."""

import numpy as np
import pytest

from tensorctl_engine.record.agent.listeners.audit.inputs import (
    Input,
    Trial,
    Values,
    from_bfloat16,
    input_of,
    strided,
    to_bfloat16,
)
from tensorctl_engine.record.agent.listeners.audit.misses import BLOCK, Reference, least_precise

X = np.random.default_rng(0).normal(size=(40, 300)).astype("float32")


def miss(function, x, got=None, has_ties=False, writes=False):
    """Of `got`, or of `function(x)`, against `function` in float64."""

    def values(array):
        return [Values(np.asarray(array), str(array.dtype))]

    def run(trial):
        return values(function(trial.inputs[0].array.astype(trial.inputs[0].dtype)))

    trial = Trial([Input("x", x, str(x.dtype), "cpu", None)]).widened()
    with np.errstate(all="ignore"):
        precision = least_precise([str(x.dtype)])
        reference = Reference(run, trial, precision, {0: x} if writes else {}, has_ties)
        return reference.miss(values(function(x) if got is None else got))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x @ x.T, X),
        (lambda x: (x - x.mean(1, keepdims=True)).sum(1), X),
        (lambda x: np.floor(x * 7), X.astype("float16")),
        (lambda x: np.exp(x * 9), X.astype("float16")),
        (lambda x: np.sin(x * 9999), X),
        (np.log, X),
        (lambda x: x * 1e-9, X.astype("float16")),
    ],
)
def test_rounding_cancellation_steps_and_range_are_no_miss(function, x):
    assert miss(function, x) is None


@pytest.mark.parametrize("x", [X.clip(max=0), np.where(X > 0, np.inf, X), (X > 0).astype(int)])
def test_any_of_equal_elements_may_be_picked_but_no_other(x):
    def first(x):
        return x.argmax(1)

    last = x.shape[1] - 1 - x[:, ::-1].argmax(1)
    assert miss(first, x, last, has_ties=True) is None
    assert miss(first, X, X.argmin(1), has_ties=True)


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 0.0])
def test_one_wrong_element_is_found_in_any_block_and_beside_a_mask(wrong):
    x = np.where(np.arange(2 * BLOCK + 5) % 2, np.finfo("f4").min, 1).astype("float32")
    got = x.copy()
    got[-1] = wrong
    assert miss(np.positive, x, got).at == (x.size - 1,)


def test_a_small_update_that_was_skipped_is_found():
    assert miss(lambda x: x + 1e-5, X, X, writes=True)
    assert miss(lambda x: x + 1e-5, X, writes=True) is None


def test_an_update_of_a_few_steps_of_a_half_is_found_when_most_of_it_is_skipped():
    def step(x):
        return x * x.dtype.type(1 + 2**-8)

    x = X.astype("float16")
    assert miss(step, x, np.where(np.arange(300) < 288, x, step(x)), writes=True).excess == np.inf
    assert miss(step, x, writes=True) is None
    assert miss(lambda x: x * x.dtype.type(1 + 2**-12), x, writes=True) is None  # absorbed


def test_a_miss_is_gross_where_it_is_much_of_a_steady_result():
    x = X.astype("float16")
    assert miss(np.tanh, x, np.tanh(x) / 2).is_gross
    assert not miss(np.tanh, x, np.tanh(x) * 0.9).is_gross


def test_a_wrong_shape_is_found():
    assert miss(np.positive, X, X.T).got == "shape [300, 40]"


@pytest.mark.parametrize(
    "view",
    [X, X.T, X[3:, ::2], X[::-1], np.broadcast_to(X[:1], (3, 300)), X[:0], X[0, 0, ...]],
    ids=range(7),
)
def test_a_copy_keeps_its_layout(view):
    strides = [step // 4 for step in view.strides]
    copy = input_of("x", Values(view.copy(), "float32"), "cpu", strides, offset=0)
    cells, kept, start = copy.cells()
    np.testing.assert_array_equal(strided(cells[start:], view.shape, kept), view)
    assert copy.is_view != view.flags.c_contiguous
    assert not copy.is_view or list(kept) == strides


def test_bfloat16_goes_there_and_back():
    bits = np.arange(2**16, dtype=np.uint16)
    np.testing.assert_array_equal(to_bfloat16(from_bfloat16(bits)), bits)
    assert from_bfloat16(np.array([0x3FC0], np.uint16)).tolist() == [1.5]


def test_zeros_that_were_not_written_are_found():
    x = X.astype("float16")
    assert miss(np.zeros_like, x, x, writes=True)
    assert miss(lambda x: x * 1e-12, X, X * np.float32(2e-12))
