"""Kernels for a sweep to find fault with, one fault each, and some that are right."""

import itertools
import os
import time

import numpy as np
from numpy.lib.stride_tricks import as_strided


def right(x, y, out=None):
    return np.add(x * 2, y, out=out)


def right_(x, y):
    return right(x, y, out=x)


def right_into(result, x):
    result[...] = x * 2


def scaled_by_length(x, **options):
    return x / np.float32(x.shape[-1])


def noisy(x):
    return x + np.random.normal(size=x.shape).astype(x.dtype)


turns = itertools.cycle([0, 1])


def races(x):
    """No seed makes it repeat itself."""
    return x + next(turns)


def opaque(x):
    return object()


def as_if_dense(x):
    """A reversed view is overrun a little. A broadcast one, with a far smaller base, is spared."""
    return x if 0 in x.strides else as_strided(x, x.shape, np.empty(x.shape, x.dtype).strides)


def ignores_strides(x, y):
    return x + as_if_dense(y)


def refuses_views(x):
    if not x.flags.c_contiguous:
        raise ValueError("x must be contiguous")
    return x * 2


def trips_on_views(x):
    if not x.flags.c_contiguous and 0 not in x.strides:
        raise RuntimeError("view size is not compatible with input tensor's size and stride")
    return x * 2


def lacks_a_kernel_for_views(x):
    if not x.flags.c_contiguous and 0 not in x.strides:
        raise RuntimeError("no kernel for a DenseTensor with key (CPU, AnyLayout)")
    return x * 2


def small_and_wrong(x):
    return as_if_dense(x) * np.float32(1e-12)


def small_but_for_a_stray_value(x):
    """As when a view is overrun, and the memory beyond it holds less in the wider dtype's run."""
    result = np.ascontiguousarray(x) * np.float32(1e-12)
    if x.dtype == np.float32 and min(x.strides, default=0) < 0:
        result.flat[-1] = 1e-7
    return result


def masked(x):
    return np.where(np.tri(*x.shape, dtype=bool), x, x.dtype.type(-1e4))


def masked_and_wrong(x):
    return masked(as_if_dense(x) / 10)


def masked_and_wrong_(x):
    x[...] = masked(x / 9)
    return x


def all_rounding(x):
    return (x - x.mean(-1, keepdims=True)).sum(-1)


def cancels(x, out=None):
    """Zero in exact arithmetic. A view is added up in its own dtype, which rounds far more."""
    centred = x - x.mean(-1, np.float64, keepdims=True)
    dense = x.flags.c_contiguous and (out is None or out.flags.c_contiguous)
    sums = np.cumsum(centred, -1, np.float64 if dense else x.dtype)[..., -1]
    return np.positive(sums.astype(x.dtype), out=out)


def cancels_but_for_half_views(x):
    misread = as_if_dense(x) if x.dtype == np.float16 else x
    return cancels(x) + (misread - x).sum(-1)


def small_and_wrong_beside_rounding(x):
    return cancels(np.asfortranarray(x)), as_if_dense(x) / 500


def wrong_in_half_and_idle_otherwise(x):
    return as_if_dense(x) / 50 if x.dtype == np.float16 else np.zeros_like(x)


def wrong_residue(x):
    """Small, and a nudge changes it wholly, but it is no rounding."""
    return np.sin(as_if_dense(x) * 5000) / 20


def in_half_only(kernel, x):
    if x.dtype != np.float16:
        raise TypeError("x must be float16")
    return globals()[kernel](x)


def total(x):
    return float(x.sum())


def never_zeroed(x):
    sums = np.empty(x.shape[1:], x.dtype)
    for row in x:
        sums += row
    return sums


def ignores_out(x, out=None):
    return x * 2


def out_as_if_dense(x, out=None):
    return np.multiply(x, 2, out=None if out is None else as_if_dense(out))


def double(x):
    return x * 2


def double_(x):
    x += 2
    return x


def halve_(x):
    as_if_dense(x)[...] /= 2
    return x


def spoils_input(x):
    x *= 2
    return x


def dies_of_empty(x):
    if not x.size:
        os.abort()
    return x * 2


def leaves_sums_unwritten(x):
    return x.sum(0) if len(x) else np.empty(x.shape[1], x.dtype)


def empty_in_float64(x):
    return x * 2 if x.size else np.zeros(x.shape)


def vector_sqrt(x):
    return x * (1 / np.sqrt(x)) if x.size >= 16 else np.sqrt(x)


class OnCard(np.ndarray):
    def get(self):
        return np.asarray(self)


def on(data, place):
    return np.array(data).view(OnCard if place == "gpu" else np.ndarray)


def wrong_on_card(x):
    return x * (3 if isinstance(x, OnCard) else 2)


tape = []


def product(x, y, fault=None):
    tape[:] = x, y, fault
    return x * y


def gradients(function, inputs, upstream=None):
    result = function(*inputs)
    x, y, fault = tape
    upstream = np.ones_like(result) if upstream is None else upstream
    if fault == "raises":
        raise RuntimeError("no backward")
    if fault == "upstream":
        upstream = as_if_dense(upstream)
    if fault == "frozen" and len(inputs) == 1:
        return [upstream]
    return [upstream * (y if each is x else x) for each in inputs]


def tail_is_skipped(x):
    result = np.array(x, order="C")
    whole_blocks = result.reshape(-1)[: x.size // 64 * 64]
    np.tanh(whole_blocks, out=whole_blocks)
    return result


def tanh(x):
    return np.tanh(x)


def normalised(x):
    """Nearly elementwise on a long row."""
    wide = x.astype(float)
    return (wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def narrow_sum(x):
    return np.cumsum(x, -1)[..., -1]


def wide_sum(x):
    return x.sum(-1, np.float64).astype(x.dtype)


def drops_the_tail_of_a_sum(x):
    return x[:, : x.shape[-1] // 16 * 16].sum(-1)


def sums_tiles_in_half(x):
    """Whatever dtype it is given."""
    return np.cumsum(block_sums(x.astype("f4")).astype("f2"), -1)[:, -1].astype(x.dtype)


def minus_its_group(x):
    return x - (block_sums(x) / 128).repeat(128, -1)[:, : x.shape[-1]]


def at_the_largest(keys, values):
    return np.take_along_axis(values, keys.argmax(-1)[:, None], -1)


def window_sum(x):
    return x[:, -128:].sum(-1)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def unshifted_softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def online_softmax(x, rescales):
    largest, total = np.full((len(x), 1), -np.inf, x.dtype), 0
    for start in range(0, x.shape[-1], 1024):
        tile = x[:, start : start + 1024]
        before, largest = largest, np.maximum(largest, tile.max(-1, keepdims=True))
        total = total * np.exp((before - largest) * rescales) if start else 0
        total = total + np.exp(tile - largest).sum(-1, keepdims=True)
    return np.exp(x - largest) / total


def misreads_float64(x):
    return np.frombuffer(x.tobytes(), np.float32, x.size).reshape(x.shape).astype(x.dtype)


def flat_when_empty(x):
    return x * 2 if x.size else x.reshape(0)


def block_sums(x):
    return np.add.reduceat(x, np.arange(0, x.shape[-1], 128), -1)


def promotes_0d(x):
    return x * 2 if x.ndim else np.float64(x)


def sleeps_when_large(x):
    time.sleep(600 * (x.size > 4000))
    return x


# Each function, with what its backward takes for its derivative.
SLOPES = {
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "tanh_in_float16": (lambda x: np.tanh(x.astype("f2")), lambda x: 1 - np.tanh(x) ** 2),
    "abs": (abs, np.sign),
    "round": (np.round, np.ones_like),
    "tanh_5_percent_off": (np.tanh, lambda x: 1.05 * (1 - np.tanh(x) ** 2)),
    "leaking_relu": (lambda x: np.maximum(x, 0), np.ones_like),
    "stale_tail": (np.sin, lambda x: np.cos(x) * (np.arange(x.shape[-1]) < 1024)),
}


def with_slope(x, name, only=None):
    if only and x.dtype != only:
        raise TypeError(f"x must be {only}")
    function, slope = SLOPES[name]
    tape[:] = x, slope(x), None
    return function(x).astype(x.dtype)
