import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorctl_engine.analysis.diff.checkpoints import diff
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.rules.computed import computed
from tensorctl_engine.analysis.rules.file import load_rules, rules_as_toml
from tensorctl_engine.analysis.rules.operations import (
    Add,
    AddLowRank,
    FoldBias,
    FoldWeight,
    Multiply,
    NegativeExp,
)
from tensorctl_engine.analysis.rules.rule import Rule, Rules
from tensorctl_engine.core.errors import TensorctlError
from tensorctl_engine.core.tensor import share_array
from tensorctl_engine.core.tolerance import Tolerance
from tests.analysis.ports import checkpoint, failures, normal

BFLOAT16 = ml_dtypes.bfloat16
ORIGINAL = {
    "w": normal(12, 20),
    "gamma": normal(12, seed=1),
    "beta": normal(12, seed=2),
    "mean": normal(12, seed=3),
    "var": np.abs(normal(12, seed=4)) * 1e-2,
    "b": normal(12, seed=5),
    "up": normal(12, 3) * 0.1,
    "down": normal(3, 20),
}


def factors(t, epsilon=1e-3):
    return t["gamma"] / np.sqrt(t["var"] + t["var"].dtype.type(epsilon))


def low_rank(t, scale=0.5):
    return t["w"] + (t["up"] @ t["down"]).astype(t["w"].dtype) * t["w"].dtype.type(scale)


NORM = {"scale": "gamma", "variance": "var", "epsilon": 1e-3}
# The tensor worked on, the operation, how a tool does it, and how one does it slightly wrong.
CASES = {
    "add": ("w", Add(1), lambda t: t["w"] + 1, lambda t: t["w"] + 1.1),
    "multiply": (
        "w",
        Multiply(768**0.5),
        lambda t: t["w"] * t["w"].dtype.type(768**0.5),
        lambda t: t["w"] * 28.5,
    ),
    "exponential": ("w", NegativeExp(), lambda t: -np.exp(t["w"]), lambda t: -np.exp2(t["w"])),
    "weight": (
        "w",
        FoldWeight(**NORM),
        lambda t: t["w"] * factors(t)[:, None],
        lambda t: t["w"] * factors(t, 1e-5)[:, None],
    ),
    "bias": (
        "beta",
        FoldBias(**NORM, mean="mean", layer_bias="b"),
        lambda t: t["b"] * factors(t) + (t["beta"] - t["mean"] * factors(t)),
        lambda t: t["beta"] - t["mean"] * factors(t),
    ),
    "low rank": (
        "w",
        AddLowRank(up="up", down="down", scale=0.5),
        low_rank,
        lambda t: low_rank(t, 0.55),
    ),
}


def ruled(actual, expected, *rules, **options):
    options = DiffOptions(rules=Rules(rules), **options)
    return diff(checkpoint(actual), checkpoint(expected), options)


@pytest.mark.parametrize(
    ("saved", "worked", "stored"),
    [
        ("f8", "f8", "f8"),
        ("f8", "f4", "f4"),
        ("f4", "f4", "f4"),
        ("f4", "f8", "f4"),
        ("f4", "f4", "f2"),
        ("f2", "f2", "f4"),
        (BFLOAT16, "f4", "f4"),
        (BFLOAT16, "f4", "f2"),
        (BFLOAT16, BFLOAT16, BFLOAT16),
        ("f4", BFLOAT16, BFLOAT16),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_what_a_tool_computes_passes_and_a_near_miss_fails(case, saved, worked, stored):
    name, operation, right, wrong = CASES[case]
    original = {key: ORIGINAL[key].astype(saved) for key in (name, *operation.operands)}
    loaded = {key: array.astype(saved).astype(worked) for key, array in ORIGINAL.items()}
    rule = Rule("x", name, operation=operation)
    for tool, verdict in ((right, "rounded"), (wrong, "different")):
        export = {"x": tool(loaded).astype(stored)}
        for result in (ruled(export, original, rule), ruled(original, export, rule.reversed())):
            assert [row.comparison.verdict for row in result.rows] == [verdict]


@pytest.mark.parametrize("fault", [np.nan, np.inf, 0, "step"])
@pytest.mark.parametrize("dtype", ["f4", BFLOAT16])
def test_one_wrong_element_of_a_large_tensor_fails(dtype, fault):
    original = {"w": normal(700, 300).astype(dtype), "up": normal(700, 4), "down": normal(4, 300)}
    rule = Rule("w", "w", operation=AddLowRank(up="up", down="down", scale=1e-3))
    merged = (original["w"] + 1e-3 * original["up"] @ original["down"]).astype(dtype)
    assert ruled({"w": merged}, original, rule).passed
    merged[650, 7] = (
        merged[650, 7] * (1.02 if dtype == BFLOAT16 else 1.00001) if fault == "step" else fault
    )
    [row] = ruled({"w": merged}, original, rule).rows
    assert (row.passed, row.comparison.tally.first_at) == (False, (650, 7))


def test_a_result_that_is_not_finite_must_be_so_on_both_sides():
    original = {"w": np.array([100, np.nan, 0, -np.inf], "f4")}
    rule = Rule("w", "w", operation=NegativeExp())
    assert ruled({"w": np.array([-np.inf, np.nan, -1, 0], "f4")}, original, rule).passed
    for wrong in ([-1e38, np.nan, -1, 0], [-np.inf, 0, -1, 0]):
        assert not ruled({"w": np.array(wrong, "f4")}, original, rule).passed


@given(st.permutations(range(3)), st.integers(0, 2), st.data())
def test_any_view_of_a_computed_tensor_has_numpys_values(order, axis, data):
    weight = normal(4, 5, 6).transpose(order)
    variance = np.abs(normal(weight.shape[axis]))
    operation = FoldWeight(variance="v", epsilon=0.5, axis=axis)
    tensor = computed(share_array(weight), operation, {"v": share_array(variance)})
    folded = np.moveaxis(np.moveaxis(weight, axis, -1) / np.sqrt(variance + 0.5), -1, axis)
    key = tuple(data.draw(st.slices(length)) for length in weight.shape)
    np.testing.assert_allclose(tensor[key].numpy(), folded[key], rtol=1e-6)


def test_a_scalar_can_be_computed():
    rule = Rule("w", "w", operation=Multiply(2))
    assert ruled({"w": np.array(3, "f4")}, {"w": np.array(1.5, "f4")}, rule).passed


def test_arithmetic_that_was_left_out_is_the_cause():
    [row] = ruled({"w": normal(9)}, {"w": normal(9)}, Rule("w", "w", operation=Add(1))).rows
    assert row.comparison.why.detail == "it holds the original values, and should hold them + 1"


def test_a_tolerance_applies_to_the_exact_result():
    sides = {"w": normal(9) + 1.01}, {"w": normal(9)}, Rule("w", "w", operation=Add(1))
    assert ruled(*sides, tolerance=Tolerance(atol=0.02)).passed
    assert not ruled(*sides, tolerance=Tolerance(atol=0.005)).passed


def test_only_the_tensors_that_a_fold_reads_need_no_partner():
    names = {"w": "c.0.weight", "gamma": "n.0.weight", "beta": "n.0.bias"}
    names |= {"mean": "n.0.running_mean", "var": "n.0.running_var"}
    original = {new: ORIGINAL[old] for old, new in names.items()}
    original["n.0.num_batches_tracked"] = np.array(5)
    fold = FoldWeight(scale="n.{n}.weight", variance="n.{n}.running_var", epsilon=1e-3)
    export = {"w.0": CASES["weight"][2](ORIGINAL)}
    result = ruled(export, original, Rule("w.{n}", "c.{n}.weight", operation=fold))
    assert failures(result) == {"n.0.bias": "missing", "n.0.running_mean": "missing"}


def test_a_tensor_that_is_fused_head_by_head_is_reshaped_before_it_is_sliced():
    fused = normal(24, 5)
    export = {name: fused.reshape(4, 3, 2, 5)[:, at].reshape(8, 5) for at, name in enumerate("qkv")}
    rules = [
        Rule(name, "qkv", None, f":, {at}", "h d c -> (h d) c", expected_shape=(4, 3, -1, 5))
        for at, name in enumerate("qkv")
    ]
    assert ruled(export, {"qkv": fused}, *rules).passed
    del export["k"], rules[1]
    assert ruled(export, {"qkv": fused}, *rules).rows[-1].pair.uncovered == (2, 0)


def test_each_operation_survives_its_file(tmp_path):
    rules = [Rule("x", name, operation=operation) for name, operation, *_ in CASES.values()]
    rules += [rules[3].reversed(), Rule("a", "b", None, "0", expected_shape=(2, -1), padded=True)]
    (tmp_path / "r.toml").write_text(text := rules_as_toml(Rules(rules)))
    assert text.startswith("version = 2")
    assert load_rules(tmp_path / "r.toml").rules == rules
    assert rules_as_toml(Rules([Rule("a", "b")])).startswith("version = 1")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('add = "1"', "add must be a finite number"),
        ("multiply = nan", "multiply must be a finite number"),
        ("add = 1\nmultiply = 2", "one operation"),
        ("negative_exp = false", "must be true"),
        ('fold_weight = "bn"', "table in braces"),
        ('fold_weight = { scale = "gamma" }', "needs variance"),
        ('fold_weight = { varience = "var" }', "did you mean 'variance'"),
        ('fold_weight = { variance = "v.{n}" }', "{n} in v.{n}"),
        ('fold_weight = { variance = "vars" }', "EXPECTED lacks; did you mean 'var'"),
        ('fold_weight = { variance = "var", axis = 1 }', r"must have \[20\]"),
        ('fold_weight = { variance = "var", axis = 2 }', "has no axis 2"),
        ('add_low_rank = { up = "down", down = "up" }', r"does not give \[12, 20\]"),
        ('add = 1\ncomputed_side = "both"', "computed_side must be"),
        ("expected_shape = [-1, -1]", "at most one -1"),
        ("expected_shape = [7, -1]", "cannot be reshaped"),
    ],
)
def test_faulty_arithmetic_is_refused_with_its_cause(keys, message, tmp_path):
    (path := tmp_path / "r.toml").write_text(
        f'version = 2\n[[rule]]\nactual = "w"\nexpected = "w"\n{keys}'
    )
    with pytest.raises(TensorctlError, match=message):
        ruled(ORIGINAL, ORIGINAL, *load_rules(path).rules)
