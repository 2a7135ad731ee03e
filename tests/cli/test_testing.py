import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorctl_engine as engine
from tensorctl.testing import assert_matches, record

WEIGHT = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)
STATE = {"fc": {"weight": WEIGHT, "bias": WEIGHT[0]}}


@pytest.fixture
def saved(tmp_path):
    save_file({"fc.weight": WEIGHT, "fc.bias": WEIGHT[0]}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_paths_tensors_and_nests_match_each_other(saved, place):
    assert_matches(STATE, saved)
    assert_matches(str(saved), {**STATE, "epoch": 3})
    assert_matches(engine.new_tensor(WEIGHT, place=place), f"{saved}::fc.weight")
    assert_matches((WEIGHT, [WEIGHT, None]), [WEIGHT, (WEIGHT,)])
    assert_matches(np.arange(3.0), [0.0, 1.0, 2.0])


def test_a_failure_carries_the_report_of_diff(saved, cli):
    wrong = {"fc.bias": WEIGHT[0], "fc.weight": WEIGHT.T.copy()}
    save_file(wrong, "wrong.safetensors")
    with pytest.raises(AssertionError, match="transposed") as caught:
        assert_matches(wrong, saved)
    assert str(caught.value).endswith(cli("diff", "wrong.safetensors", saved).out)


@pytest.mark.parametrize(
    ("actual", "options"),
    [
        ({"weight": WEIGHT * 1.001, "bias": WEIGHT[0]}, {"rtol": 2e-3}),
        ({"weight": WEIGHT * 1.001, "bias": WEIGHT[0]}, {"max_rel_l2": 2e-3}),
        ({"weight": WEIGHT * 1.001, "bias": WEIGHT[0]}, {"tol": {"*.weight": (2e-3, 0)}}),
        ({"weight": WEIGHT.astype(ml_dtypes.bfloat16), "bias": WEIGHT[0]}, {"cast": True}),
        ({"weight": WEIGHT, "bias": WEIGHT[1]}, {"skip": "*.bias"}),
        ({"weight": WEIGHT}, {"allow_missing": True}),
        ({"kernel": WEIGHT, "bias": WEIGHT[0]}, {"rename": {"kernel": "weight"}}),
    ],
)
def test_each_option_of_diff_changes_the_verdict(actual, options):
    with pytest.raises(AssertionError):
        assert_matches({"fc": actual}, STATE)
    assert_matches({"fc": actual}, STATE, **options)


def test_a_nest_is_dequantized_whatever_config_lies_about(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    scale = abs(WEIGHT).max(axis=1, keepdims=True) / 127
    export = {"weight": np.rint(WEIGHT / scale).astype(np.int8), "weight_scale": scale}
    assert_matches(export, {"weight": WEIGHT}, dequantize=True)
    with pytest.raises(AssertionError, match="scaled"):
        assert_matches(export, {"weight": WEIGHT * 1.1}, dequantize=True)


def test_rules_are_a_path(tmp_path):
    rules = tmp_path / "rules.toml"
    rules.write_text(
        'version = 1\n[[rule]]\nactual = "k"\nexpected = "w"\nrearrange = "a b -> b a"'
    )
    assert_matches({"k": WEIGHT.T}, {"w": WEIGHT}, rules=rules)
    with pytest.raises(AssertionError):
        assert_matches({"k": WEIGHT}, {"w": WEIGHT}, rules=rules)


@pytest.mark.parametrize(("ours", "theirs"), [(0.3, 0.9), ("cat", "dog"), ([1, 2], [1, 3])])
def test_what_lies_beside_the_tensors_of_two_nests_is_compared(ours, theirs):
    assert_matches({**STATE, "extra": ours}, {**STATE, "extra": ours})
    with pytest.raises(AssertionError, match="extra"):
        assert_matches({**STATE, "extra": ours}, {**STATE, "extra": theirs})


@pytest.mark.parametrize(
    ("side", "options", "said"),
    [
        ({}, {}, "holds no tensors"),
        (object(), {}, "such as a state_dict"),
        ({"fc.mode": "train", "fc": {"mode": "eval", "weight": WEIGHT}}, {}, "named 'fc.mode'"),
        ({**STATE, "cache": object()}, {}, "cache cannot be decoded"),
        (STATE, {"rtoll": 1}, "did you mean 'rtol'"),
        (STATE, {"rtol": -1}, "0 or more"),
    ],
)
def test_no_verdict_is_an_error_and_not_a_pass(side, options, said):
    with pytest.raises(engine.TensorctlError, match=said):
        assert_matches(side, side, **options)


def test_record_takes_only_a_module(tmp_path):
    with pytest.raises(engine.TensorctlError, match="not a module"), record(len, tmp_path / "x"):
        pass


def test_lists_of_unequal_lengths_are_compared_one_by_one():
    assert_matches({"ids": [[1, 2], [3]]}, {"ids": [[1, 2], [3]]})
    with pytest.raises(AssertionError, match=r"ids\.1"):
        assert_matches({"ids": [[1, 2], [3]]}, {"ids": [[1, 2], [4]]})
