"""Uses tensorctl.testing as a test would: python uses_testing.py torch|paddle"""

import copy

import pytest
from network import Module, framework, model, nn, x

from tensorctl.testing import assert_matches, record

call, broken = Module.__call__, copy.deepcopy(model)
broken.blocks[2].act = nn.GELU()
with record(model, "good.safetensors", steps=2), record(broken, "bad.safetensors", steps=2):
    for _ in range(3):
        outputs = model(x), broken(nn.Identity()(x))
assert Module.__call__ is call
assert_matches(outputs[0], "good.safetensors::output#2")
with pytest.raises(AssertionError, match=r"the runs part at blocks\.2\.act"):
    assert_matches("bad.safetensors", "good.safetensors", first=True)

framework.save(model.state_dict(), "weights")
assert_matches(model.state_dict(), "weights")

with pytest.raises(ZeroDivisionError), record(model, "cut.safetensors", only="stem"):
    model(x), 1 / 0
assert_matches("cut.safetensors", model.stem(x))

model.spare = nn.ReLU()
with pytest.warns(UserWarning, match="never called.*spare"), record(model, "spare.safetensors"):
    model(x)
