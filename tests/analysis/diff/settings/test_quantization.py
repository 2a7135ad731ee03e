"""Two folders with the same codes, which their configs may give other meanings."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

CODES = np.random.default_rng(0).integers(-126, 127, (8, 64), dtype=np.int8)
CODES[:, 0] = 127
SCALES = np.full((8, 1), 2**-7, np.float32)
PARTS = {"fc.weight": CODES, "fc.weight_scale": SCALES}
WEIGHTS = {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": True}


def scheme(group=(), top=(), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": WEIGHTS | weights, **dict(group)}}
    stated = {"quant_method": "compressed-tensors", "format": "int-quantized", "version": "0.9.1"}
    return stated | {"ignore": ["a", "b"], "config_groups": groups} | dict(top)


def folder(name, quantization, tensors=PARTS):
    Path(name).mkdir()
    save_file(tensors, f"{name}/model.safetensors")
    stated = {"quantization_config": quantization} if quantization else {}
    Path(name, "config.json").write_text(json.dumps({"model_type": "mine", **stated}))
    return name


@pytest.mark.parametrize(
    "changed",
    [
        None,
        scheme(num_bits=4),
        scheme(symmetric=False),
        scheme(strategy="tensor"),
        scheme(group={"input_activations": {"num_bits": 8, "dynamic": True}}),
        scheme(top={"ignore": ["a", "fc"]}),
    ],
)
def test_equal_codes_fail_under_another_config(changed, cli):
    sides = folder("changed", changed), folder("original", scheme())
    for command, order in (("diff", sides), ("diff", sides[::-1]), ("match", sides)):
        outcome = cli(command, *order)
        assert outcome.code == 1
        assert "quantization_config" in outcome.out
    assert cli("diff", *sides, "--skip", "quantization_config").code == 0


def test_saving_again_may_respell_the_config(cli):
    again = scheme(top={"version": "0.12.0", "ignore": ["b", "a"], "new": {}}, observer="mse")
    sides = folder("again", again), folder("original", scheme())
    assert cli("diff", *sides).code == cli("diff", *sides[::-1]).code == 0


@pytest.mark.parametrize(("quantization", "code"), [(scheme(), 0), (None, 2)])
def test_a_config_must_say_that_there_are_codes(quantization, code, cli):
    original = folder("original", None, {"fc.weight": CODES * SCALES})
    outcome = cli("diff", folder("export", quantization), original, "--dequantize")
    assert outcome.code == code
    assert ("does not tell a loader" in outcome.err) == bool(code)
