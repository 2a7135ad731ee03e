"""Hands one framework's own tensors to the library: python library.py torch|paddle|jax"""

import importlib
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorctl_engine as engine
from tensorctl.testing import assert_matches

name = sys.argv[1]
framework = importlib.import_module("jax.numpy" if name == "jax" else name)
values = np.arange(-4, 8, dtype=np.float32).reshape(3, 4)
x = (framework.to_tensor if name == "paddle" else framework.asarray)(values.copy())
cases = {
    "dense": (x, values),
    "view": (x[1:, 1::2].T, values[1:, 1::2].T),
    "one": (x.sum(), values.sum()),
}
for dtype in ("bfloat16", "float8_e4m3fn"):
    cast = x.to(getattr(framework, dtype)) if name == "torch" else x.astype(dtype)
    cases[dtype] = cast, values.astype(getattr(ml_dtypes, dtype))
cases["bool"] = x > 0, values > 0
without_values = []
if name == "torch":
    turned = framework.complex(x, x + 1).conj()
    cases["conjugated"] = turned, np.conj(values + 1j * (values + 1))
    cases["negated"] = turned.imag, -(values + 1)
    cases["parameter"] = framework.nn.Parameter(x), values
    assert_matches(x.to_sparse(), values)
    # As in a DTensor, a subclass that wraps other tensors has no memory of its own.
    wrapper = importlib.import_module("torch.testing._internal.two_tensor").TwoTensor(x, x)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    jagged = framework.nested.nested_tensor([x, x[:1]], layout=framework.jagged)
    without_values = [wrapper, wrapper[1:], freed, jagged]
if name == "paddle":
    cases["parameter"] = framework.to_tensor(values, stop_gradient=False), values
    cases["reversed"] = x[::-1], values[::-1]
    with framework.LazyGuard():
        without_values = [framework.nn.Linear(3, 4).weight]

for tensor in without_values:
    with pytest.raises(engine.TensorctlError, match=r"has no (memory|values|one shape)"):
        engine.compare(tensor, tensor)

for label, (tensor, array) in cases.items():
    assert engine.compare(tensor, array).verdict == "identical", label
    assert engine.new_tensor(tensor).tolist() == engine.new_tensor(array).tolist(), label
    assert engine.statistics(tensor).zeros == np.count_nonzero(array == 0), label
assert_matches(*({label: pair[side] for label, pair in cases.items()} for side in (0, 1)))
assert engine.compare(x + 1, x).verdict == "different"
assert engine.reduce(x, "sum", axis=0).tolist() == values.sum(0).tolist()
try:
    engine.copy(values + 1, x)
except engine.TensorctlError:
    assert name != "torch"
    assert np.array_equal(x, values)
else:
    assert name != "jax"
    assert np.array_equal(x, values + 1)
