"""llama.cpp's encoders with an importance matrix, on right weights and on wrong ones."""

import shutil

import numpy as np
import pytest

from tensorctl_engine.analysis.diff.compare import compare
from tensorctl_engine.analysis.diff.quantized.ggml_limits import TYPES
from tensorctl_engine.core.tensor import share_array
from tools.calibration.ggml import FAULTS, encoded

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp"),
]

CHANCE = np.random.default_rng(0)
WEIGHT = (0.02 * CHANCE.standard_t(6, (768, 256))).astype(np.float32)
IMPORTANCE = CHANCE.lognormal(0, 1.5, 256).astype(np.float32)
NOT_ROUNDED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]


def judged(kind, quantized, original):
    return compare(encoded(kind, quantized, IMPORTANCE), share_array(original))


@pytest.mark.parametrize("kind", NOT_ROUNDED)
def test_right_weights_pass_and_each_fault_has_its_cause(kind):
    right = judged(kind, WEIGHT, WEIGHT)
    assert (right.verdict, right.doubt) == ("quantized", None)
    assert not judged(kind, FAULTS["1% fine-tune"](WEIGHT), WEIGHT).passed
    for fault in ("zeroed column", "halved row"):
        assert judged(kind, FAULTS[fault](WEIGHT), WEIGHT).why.kind == "confined", fault
    assert judged(kind, WEIGHT * 1.2, WEIGHT).why.kind == "scaled"


@pytest.mark.parametrize("kind", ["IQ2_XS", "IQ2_XXS", "IQ3_XXS"])
def test_a_column_of_massive_activations_may_turn_its_neighbours_signs(kind):
    weight, importance = WEIGHT.copy(), IMPORTANCE.copy()
    weight[::8, 5] *= 1e-5
    importance[5] = 1e8
    tensor = encoded(kind, weight, importance)
    assert (np.count_nonzero(tensor.numpy()[:, :8] * weight[:, :8] < 0, axis=1) > 1).any()
    assert compare(tensor, share_array(weight)).passed


@pytest.mark.parametrize("kind", [kind for kind in TYPES if not kind.startswith("IQ1")])
def test_rows_whose_scales_underflow_pass(kind):
    fading = WEIGHT[:128] * np.logspace(0, -7, 128, dtype=np.float32)[:, np.newaxis]
    assert judged(kind, fading, fading).passed
