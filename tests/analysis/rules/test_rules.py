from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFWriter, quants

from tensorctl_engine.analysis.diff.checkpoints import diff
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.rules.file import load_rules, rules_as_toml
from tensorctl_engine.analysis.rules.rule import Rule, Rules, escaped
from tensorctl_engine.core.errors import TensorctlError, UsageError
from tensorctl_engine.formats import open_checkpoint
from tests.analysis.ports import checkpoint, failures, interleaved, normal

SAMPLE = Path(__file__).with_name("version_1.toml")
TURN = "a b -> b a"


def ruled(actual, expected, *rules, leave_out=(), **options):
    options = DiffOptions(rules=Rules(rules, leave_out), **options)
    return diff(checkpoint(actual), checkpoint(expected), options)


def sample_sides():
    expected, actual = {"pooler.w": normal(3)}, {}
    for n in range(2):
        q, kv = normal(8, 8, seed=n), normal(8, 16, seed=n)
        expected |= {f"layers.{n}.q.weight": q, f"layers.{n}.kv.weight": kv}
        actual[f"blk.{n}.attn_q.weight"] = interleaved(q, 2)
        actual[f"h_{n}.key.kernel"] = kv[:, :8].reshape(8, 2, 4)
    actual["values"] = np.stack([expected[f"layers.{n}.kv.weight"][:, 8:] for n in range(2)])
    return actual, expected


@pytest.mark.parametrize(
    "saved",
    [
        bytes,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b" -> ", "\xa0->\xa0".encode()),
    ],
)
def test_the_kept_sample_of_version_1_pairs_its_port(saved, tmp_path):
    (tmp_path / "r.toml").write_bytes(saved(SAMPLE.read_bytes()))
    options = DiffOptions(rules=load_rules(tmp_path / "r.toml"))
    result = diff(*map(checkpoint, sample_sides()), options)
    assert [row.comparison.verdict for row in result.rows] == ["identical"] * 6
    assert result.notes == ["not compared, since the rules leave them out: pooler.w"]


def test_positions_are_in_actuals_own_shape():
    actual, expected = sample_sides()
    for name, index in (("blk.1.attn_q.weight", (5, 2)), ("values", (1, 3, 6))):
        actual[name][index] += 1
    result = diff(checkpoint(actual), checkpoint(expected), DiffOptions(rules=load_rules(SAMPLE)))
    assert {
        row.pair.label: row.pair.position(row.comparison.tally.first_at)
        for row in result.rows
        if not row.passed
    } == {"blk.1.attn_q.weight": (5, 2), "values[1]": (1, 3, 6)}
    [why] = [row.comparison.why for row in result.rows if row.pair.label == "values[1]"]
    assert why.within_slice == "1"
    assert why.detail.startswith("every mismatch is in [3, 6]")


def test_a_bias_alone_does_not_make_a_rule_match():
    model = {"fc.weight": normal(4, 4), "fc.bias": normal(4)}
    with pytest.raises(UsageError, match="matches no pair"):
        ruled(model, model, Rule("fc.wieght", "fc.wieght", rearrange=TURN, with_bias=True))


def test_any_name_survives_being_written(tmp_path):
    name = 'a"b\\c\n\x7f\x1b{n}{{é\U0001f600'
    rules = Rules([escaped(Rule(name, "w", None, "0:2", "(a b) -> b a", (("a", 1),)))], ["x*"])
    (tmp_path / "r.toml").write_text(rules_as_toml(rules), encoding="utf-8")
    assert load_rules(tmp_path / "r.toml") == rules
    assert next(rules.rules[0].instances([name], [])).actual == name


RULE = 'version = 1\n[[rule]]\nactual = "a"\nexpected = "e"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "first line must be version = 1"),
        ("version = 3", "reads up to 2"),
        ('version = "1"', "with no quotes"),
        ("version = 1\n[[rules]]", "did you mean 'rule'"),
        ("version = 1\n[rule]", "double brackets"),
        ('version = 1\nleave_out = "x"', "list of patterns"),
        ('version = 1\n[[rule]]\nactual = "a"', "rule 1: it needs expected"),
        ("version = 1\nactual = a", "not valid TOML.*line 2"),
        (RULE + 'rearange = "a -> a"', "did you mean 'rearrange'"),
        (RULE + 'leave_out = ["x"]', "before the first"),
        (RULE + 'rearrange = "transpose"', "einops"),
        (RULE + 'rearrange = "a -> a"\nsizes = { a = 0 }', "whole number above 0"),
        (RULE + "sizes = { a = 2 }", "axes in rearrange"),
        (RULE + 'with_bias = true\nactual_slice = "0"', "a rule of its own"),
        (RULE + "actual_slice = 3", "text in quotes"),
        (RULE + 'actual_slice = "exit(3)"', "basic indexing"),
        (RULE.replace('"a"', '"a.{n}"'), "{n} must be on both sides"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(text, message, tmp_path):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(TensorctlError, match=message):
        load_rules(tmp_path / "r.toml")


def test_a_rearrangement_is_required_even_of_a_tensor_of_the_same_name():
    expected = {f"{n}.w": normal(6, 6, seed=n) for n in range(3)}
    actual = {name: array if name == "1.w" else array.T for name, array in expected.items()}
    result = ruled(actual, expected, Rule("{n}.w", "{n}.w", rearrange=TURN))
    assert failures(result) == {"1.w": "different"}
    assert result.rows[1].comparison.why.kind == "transposed"


def test_a_tensor_that_a_rule_names_does_not_fall_back_on_its_name():
    w = normal(4, 4)
    result = ruled(
        {"a.0": w.T, "a.1": w}, {"e.0": w, "a.1": w}, Rule("a.{n}", "e.{n}", rearrange=TURN)
    )
    assert [row.comparison.verdict for row in result.rows] == ["identical", "extra", "missing"]


def test_what_no_slice_covers_is_missing_or_extra():
    fused = normal(4, 9)
    parts = {"q": fused[:, :3], "v": fused[:, 6:]}
    rules = [Rule("q", "qkv", None, ":, :3"), Rule("v", "qkv", None, "..., -3:")]
    result = ruled(parts, {"qkv": fused}, *rules)
    assert failures(result) == {"qkv": "missing"}
    assert "[0,3]" in result.rows[-1].comparison.why.detail
    assert failures(ruled({"qkv": fused}, parts, *map(Rule.reversed, rules))) == {"qkv": "extra"}


@pytest.mark.parametrize(
    ("rule", "leave_out", "message"),
    [
        (Rule("a.{n}.wieght", "e.{n}.weight"), (), "rule 1 .* did you mean 'a.0.weight'"),
        (Rule("e.{n}.weight", "a.{n}.weight"), (), "the other way round"),
        (Rule("a.0.weight", "e.0.weight", "5:9", "5:9"), (), "takes nothing"),
        (Rule("a.0.weight", "e.0.weight", "0, 0"), (), "names 2 axes"),
        (Rule("a.0.weight", "e.0.weight", rearrange=TURN), (), "the rule for a.0.weight"),
        (Rule("a.0.weight", "e.0.weight"), ["pooler.*"], "leave_out 'pooler.*' matches no"),
        (Rule("a.0.weight", "e.0.weight"), ["e.*"], "leave_out leaves no tensor"),
    ],
)
def test_rules_that_compare_nothing_are_refused(rule, leave_out, message):
    with pytest.raises(UsageError, match=message):
        ruled({"a.0.weight": normal(4)}, {"e.0.weight": normal(4)}, rule, leave_out=leave_out)


def test_only_and_skip_take_the_name_on_either_side():
    actual, expected = (
        {"a.0": normal(4), "a.1": normal(4) + 1},
        {"e.0": normal(4), "e.1": normal(4)},
    )
    for options in ({"skip": ["e.1"]}, {"skip": ["a.1"]}, {"only": ["e.0"]}):
        result = ruled(actual, expected, Rule("a.{n}", "e.{n}"), **options)
        assert [(row.pair.name, row.passed) for row in result.rows] == [("a.0", True)]


def test_swapped_slices_of_a_quantised_stack_are_named(tmp_path):
    stack, kind = normal(3, 8, 32), GGMLQuantizationType.Q8_0
    writer = GGUFWriter(tmp_path / "m.gguf", "other")
    writer.add_tensor("stack", quants.quantize(stack[[0, 2, 1]], kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = DiffOptions(rules=Rules([Rule("stack", "e.{n}", "{n}")]))
    experts = checkpoint({f"e.{n}": expert for n, expert in enumerate(stack)})
    rows = diff(open_checkpoint(str(tmp_path / "m.gguf")), experts, options).rows
    assert [row.comparison.why.detail for row in rows if not row.passed] == [
        f"ACTUAL equals EXPECTED's e.{n}" for n in (2, 1)
    ]
