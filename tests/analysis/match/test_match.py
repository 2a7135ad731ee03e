import re
from itertools import combinations, product
from math import prod

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorctl_engine.analysis.match import search
from tensorctl_engine.analysis.rules.rule import Rule
from tests.analysis.match.outcomes import clean_rules, matched, swap
from tests.analysis.ports import (
    as_in_gguf,
    as_in_paddle,
    failures,
    interleaved,
    llama,
    normal,
    renamed,
)


def test_a_port_to_paddle_takes_one_rule_for_each_kind_of_tensor():
    model = llama()
    rules = clean_rules(as_in_paddle(model), model)
    assert len(rules) == 11
    assert rules[2] == (
        "llama.layers.{n}.attention.q_proj.weight = model.layers.{n}.self_attn.q_proj.weight "
        "as a b -> b a"
    )


def test_the_same_model_takes_no_rule():
    assert clean_rules(llama(), llama()) == []


@pytest.mark.parametrize("layers", [2, 4])
@pytest.mark.parametrize("same_names", [False, True])
def test_one_square_matrix_left_untransposed_is_caught_by_match_and_by_its_rules(
    layers, same_names
):
    model = llama(layers)
    port = as_in_paddle(model)
    if same_names:
        port = dict(zip(model, port.values(), strict=True))
    [name] = [name for name in port if ".1." in name and "o_proj" in name]
    port[name] = port[name].T
    found, exceptions, failing = matched(port, model)
    assert (list(exceptions), failing, found.passed) == ([name], {name: "different"}, False)
    assert "not rearranged" in exceptions[name]


@pytest.mark.parametrize("forgotten", ["pooler", "q_proj", "pooler|[qkvo]_proj"])
@pytest.mark.parametrize("same_names", [False, True])
def test_square_matrices_that_no_layer_transposes_are_exceptions(forgotten, same_names):
    model = llama(kv_width=32) | {"model.pooler_proj.weight": normal(32, 32, seed=99)}
    port = as_in_paddle(model)
    if same_names:
        port = dict(zip(model, port.values(), strict=True))
    wrong = {name: w.T for name, w in port.items() if re.search(forgotten, name)}
    found, exceptions, failing = matched(port | wrong, model)
    assert (set(exceptions), set(failing), found.passed) == (set(wrong), set(wrong), False)


def test_square_slices_that_no_layer_transposes_are_exceptions():
    model = {"qk": normal(16, 8), "up": normal(12, 8)}
    port = {"q": model["qk"][:8], "k": model["qk"][8:].T, "up": model["up"].T}
    assert list(matched(port, model)[1]) == ["q"]


@pytest.mark.parametrize(
    ("kind", "heads"), [("q_proj", (32, 4, 8)), ("k_proj", (32, 2, 8)), ("o_proj", (4, 8, 32))]
)
def test_matrices_that_no_layer_transposes_before_it_splits_the_heads_are_exceptions(kind, heads):
    model = llama()
    port = as_in_paddle(model)
    own = {name: w for name, w in port.items() if kind in name}
    port |= {name: w.reshape(heads) for name, w in own.items()}
    clean_rules(port, model)
    clean_rules(model, port)
    port |= {name: w.T.reshape(heads) for name, w in own.items()}
    _, exceptions, failing = matched(port, model)
    assert set(exceptions) == set(own) <= set(failing)
    assert set(matched(model, port)[1]) == {name for name in model if kind in name}


def test_square_tables_and_symmetric_matrices_need_no_transposing():
    model = llama() | {"model.wpe.weight": normal(32, 32), "model.eye": np.eye(9, dtype="f4")}
    clean_rules(as_in_paddle(model), model)


def test_one_rule_pairs_a_weight_and_its_bias():
    model = {f"h.{n}.fc.weight": normal(4, 6, seed=n) for n in range(3)}
    model |= {f"h.{n}.fc.bias": normal(4, seed=n) for n in range(3)}
    port = {k: w.T for k, w in renamed(model, {"weight": "kernel", ".": "/"}).items()}
    assert clean_rules(port, model) == ["h/{n}/fc/kernel +bias = h.{n}.fc.weight as a b -> b a"]
    assert matched(port | {"h/1/fc/bias": np.zeros(4, "f4")}, model)[2] == {
        "h/1/fc/bias": "different"
    }


def test_fused_tensors_are_found_among_very_many_shapes(monkeypatch):
    monkeypatch.setattr(search, "_SHAPE_PAIRS", 1)
    model = {f"h.{n}.qk": normal(2 * n + 4, 3) for n in range(20)}
    port = {
        f"{name}_{half}": part.T
        for name, w in model.items()
        for half, part in zip("ab", np.split(w, 2), strict=True)
    }
    assert not failures(matched(port, model)[0].diff)


@pytest.mark.parametrize("layers", [2, 4, 7])
@pytest.mark.parametrize("convert", [dict, as_in_paddle, as_in_gguf])
def test_two_swapped_layers_are_exceptions_and_nothing_else_is(layers, convert):
    model = llama(layers)
    port = swap(convert(model), ".0.", ".1.")
    _, exceptions, failing = matched(port, model)
    swapped = {name for name in port if ".0." in name or ".1." in name}
    assert set(exceptions) == swapped
    assert swapped <= set(failing)


@pytest.mark.parametrize("layers", [2, 4])
def test_two_tensors_swapped_within_one_layer_are_exceptions(layers):
    model = llama(layers)
    port = swap(as_in_paddle(model), "1.mlp.up_proj", "1.mlp.gate_proj")
    _, exceptions, failing = matched(port, model)
    swapped = {f"llama.layers.1.mlp.{x}_proj.weight" for x in ("up", "gate")}
    assert swapped <= set(exceptions) & set(failing)
    assert layers == 2 or set(exceptions) == swapped


@pytest.mark.parametrize("convert", [as_in_paddle, as_in_gguf])
def test_two_tensors_swapped_in_every_layer_are_exceptions_if_their_words_show_it(convert):
    port = swap(convert(llama()), "gate", "up")
    _, exceptions, failing = matched(port, llama())
    assert set(exceptions) == {name for name in port if re.search("gate|up", name)} <= set(failing)


def with_biases(names, layers):
    shapes = {"weight": (6, 6), "bias": (6,)}
    places = [(name.format(n), last) for n in range(layers) for name in names for last in shapes]
    return {name + last: normal(*shapes[last], seed=at) for at, (name, last) in enumerate(places)}


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("moved", [{"x": "y", "y": "x"}, {"x": "y", "y": "z", "z": "x"}])
@pytest.mark.parametrize("naming", ["b.{}.@.", "b_{}/@/", "b{}_@_"])
def test_biases_that_change_modules_without_their_weights_are_exceptions(layers, moved, naming):
    model = with_biases(["h.{}.query.", "h.{}.key.", "h.{}.value."], layers)
    port = with_biases([naming.replace("@", x) for x in "xyz"], layers)
    clean_rules(port, model)
    wrong = {
        f"{naming.format(n)}bias".replace("@", to): port[f"{naming.format(n)}bias".replace("@", x)]
        for n in range(layers)
        for x, to in moved.items()
    }
    _, exceptions, failing = matched(port | wrong, model)
    assert set(exceptions) == set(wrong) <= set(failing)


def test_a_bias_that_is_given_to_a_module_that_had_none_is_an_exception():
    model = {"fc.weight": normal(4, 6), "fc.bias": normal(4), "out.weight": normal(4, 5)}
    exceptions = matched(dict(zip(("x.w", "y.b", "y.w"), model.values(), strict=True)), model)[1]
    assert exceptions == {"y.b": "it is fc.bias, whereas fc.weight became x.w"}


def test_a_fused_bias_in_another_order_than_its_weight_is_an_exception():
    parts = with_biases(["x.", "y.", "z."], 1)
    weight, bias = ([parts[f"{x}.{last}"] for x in "xyz"] for last in ("weight", "bias"))
    fused = {"qkv.weight": np.concatenate(weight).T, "qkv.bias": np.concatenate(bias)}
    clean_rules(parts, fused)
    fused["qkv.bias"] = np.concatenate(bias[::-1])
    assert set(matched(parts, fused)[1]) == {"x.bias", "z.bias"}
    assert set(matched(fused, parts)[1]) == {"qkv.bias[0:6]", "qkv.bias[12:18]"}


def renumbered(model, kind, by):
    return {re.sub(rf"\d+(?=\.{kind})", lambda n: str(int(n[0]) + by), k): model[k] for k in model}


@pytest.mark.parametrize("layers", [2, 4])
@pytest.mark.parametrize("kind", ["attn_norm", "ffn_up"])
@pytest.mark.parametrize(("first", "by"), [(0, 1), (1, -1), (1, 1)])
def test_one_kind_of_tensor_renumbered_in_every_layer_is_an_exception(layers, kind, first, by):
    model = llama(layers)
    port = renumbered(as_in_gguf(model), "", first)
    clean_rules(port, model)
    port = renumbered(port, kind, by)
    _, exceptions, failing = matched(port, model)
    assert set(exceptions) == {name for name in port if kind in name} <= set(failing)


@pytest.mark.parametrize("stacked", [False, True])
def test_one_kind_of_tensor_renumbered_in_every_expert_is_an_exception(stacked):
    port = with_biases([f"b.{{}}.{e}.fc." for e in range(3)], 2)
    model = renamed(port, {"b.": "layers."})
    if stacked:
        model = {
            f"layers.{n}.{last}": np.stack([port[f"b.{n}.{e}.fc.{last}"] for e in range(3)])
            for n in range(2)
            for last in ("weight", "bias")
        }
    clean_rules(port, model)
    port = renumbered(port, "fc.bias", 1)
    assert set(matched(port, model)[1]) == {name for name in port if "bias" in name}


@pytest.mark.parametrize(
    "naming",
    [
        lambda n, at, last: f"{last}/{'xy'[at]}{n}",
        lambda n, at, last: f"blocks.{n}.{last[0]}_{'xy'[at]}",
        lambda n, at, last: f"sequence.{2 * n + at}.{last}",
        lambda n, at, last: f"{'xy'[at]}_{n + 6 * at}/{last}",
        lambda n, at, last: f"linear_{2 * n + at}.{last[0]}_0",
    ],
)
def test_layers_and_modules_may_be_split_or_joined(naming):
    model = with_biases(["h.{}.attn.", "h.{}.mlp."], 6)
    names = [naming(n, at, last) for n in range(6) for at in (0, 1) for last in ("weight", "bias")]
    port = dict(zip(names, model.values(), strict=True))
    clean_rules(port, model)
    clean_rules(model, port)


def in_stages(model, lengths, naming):
    places = [(stage, at) for stage, length in enumerate(lengths) for at in range(length)]
    return renamed(model, {f"h.{n}.": naming.format(*place) for n, place in enumerate(places)})


@pytest.mark.parametrize("lengths", [(3, 3), (2, 2), (1, 4, 2), (3, 3, 3)])
@pytest.mark.parametrize("naming", ["stages.{}.{}.", "v2/layer{}/block_{}/"])
def test_layers_may_be_regrouped_into_stages_but_only_in_order(lengths, naming):
    model = with_biases(["h.{}.fc1.", "h.{}.fc2."], sum(lengths))
    model |= {f"h.{n}.gate": normal(3, seed=n) for n in (lengths[0] - 1, lengths[0])}
    port = in_stages(model, lengths, naming)
    clean_rules(port, model)
    clean_rules(model, port)
    for n in range(sum(lengths) - 1):
        wrong = swap(model, f"h.{n}.", f"h.{n + 1}.")
        swapped = {name: w for name, w in wrong.items() if re.match(rf"h.({n}|{n + 1}).", name)}
        in_every_layer = {name: w for name, w in swapped.items() if "fc" in name}
        assert set(in_every_layer) <= set(matched(wrong, port)[1]) <= set(swapped)
        exceptions = set(matched(in_stages(wrong, lengths, naming), model)[1])
        assert set(in_stages(in_every_layer, lengths, naming)) <= exceptions
        assert exceptions <= set(in_stages(swapped, lengths, naming))
    for other in ("h.1.fc2", "h.2.fc2"):
        wrong = swap(model, "h.1.fc1", other)
        assert not matched(in_stages(wrong, lengths, naming), model)[0].passed


LISTS = ["b.{}.attn.", "b.{}.norm."], ["attns.{}.", "norms.{}."]


@pytest.mark.parametrize("ours", LISTS)
@pytest.mark.parametrize("theirs", [["h.{}.a.", "h.{}.ln."], ["a.{}.", "ln.{}."]])
def test_one_list_numbered_unlike_the_others_is_an_exception(ours, theirs):
    model, port = with_biases(theirs, 3), with_biases(ours, 3)
    clean_rules(port, model)
    clean_rules(renumbered(port, "", 1), model)
    norms = {name: w for name, w in port.items() if "norm" in name}
    wrong = renumbered(norms, "", 1)
    port = {name: w for name, w in port.items() if name not in norms} | wrong
    _, exceptions, failing = matched(port, model)
    assert {name for name in wrong if ".3." not in name} <= set(exceptions) & set(failing)


def test_a_list_may_make_room_for_another_tensor_or_follow_on_from_another():
    model = with_biases(["h.{}.a.", "h.{}.ln."], 3) | {"first.weight": normal(6, seed=99)}
    moved = {f"h.{n}.ln": f"norms.{n + 1}" for n in range(3)}
    clean_rules(renamed(model, moved | {"first": "norms.0"}), model)
    model = with_biases(["encoder.{}.", "decoder.{}."], 3)
    moved = {f"decoder.{n}": f"layers.{n + 3}" for n in range(3)}
    port = renamed(model, moved | {"encoder": "layers"})
    clean_rules(port, model)
    clean_rules(model, port)
    for first, second in combinations(model, 2):
        if first.endswith("bias") == second.endswith("bias"):
            assert not matched(swap(model, first, second), port)[0].passed


def test_every_layer_may_have_a_copy_of_what_only_the_first_had():
    model = with_biases(["h.{}.fc."], 3) | {"h.0.table": normal(5, 3)}
    port = renamed(model, {"h.": "b."}) | {f"b.{n}.table": normal(5, 3) for n in range(3)}
    clean_rules(port, model)


def test_copies_of_one_layer_are_exceptions_even_if_the_others_may_be_missing():
    model = {f"l.{n}.w": normal(4, 6, seed=n) for n in range(3)}
    port = {f"b.{n}.w": model["l.0.w"] for n in range(3)}
    assert set(matched(port, model, allow_missing=True)[1]) == {"b.1.w", "b.2.w"}
    clean_rules(port, {"l.0.w": model["l.0.w"]})


def test_two_swapped_experts_are_exceptions_and_nothing_else_is():
    model = {f"l.{n}.e.{e}.w": normal(4, 6, seed=4 * n + e) for n in range(3) for e in range(4)}
    port = {f"b.{n}.w": np.stack([model[f"l.{n}.e.{e}.w"] for e in range(4)]) for n in range(3)}
    port["b.1.w"] = port["b.1.w"][[0, 2, 1, 3]]
    assert set(matched(port, model)[1]) == {"b.1.w[1]", "b.1.w[2]"}


def test_names_that_are_only_counted_must_rise_with_the_layers():
    model = {
        f"layer.{n}.{x}": normal(8, 8, seed=2 * n + len(x)) for n in range(4) for x in ("q", "kk")
    }
    port = {f"onnx::MatMul_{787 + 3 * at}": w.T for at, w in enumerate(model.values())}
    assert len(clean_rules(port, model)) == 8
    _, exceptions, _ = matched(swap(port, "_787", "_799"), model)
    assert set(exceptions) == {"onnx::MatMul_787", "onnx::MatMul_799"}


SERIALS = [
    lambda at, last: f"linear_{at}.{last[0]}_0",
    lambda at, last: f"layers/dense{f'_{at}' * (at > 0)}/vars/{int(last == 'bias')}",
]


@pytest.mark.parametrize("serial", SERIALS)
@pytest.mark.parametrize("naming", ["h.{2}.{3}.", "{3}.{2}.", "layer{0}.{1}.{3}."])
def test_names_that_are_only_counted_take_every_layer_in_one_order(serial, naming):
    modules = [naming.format(n // 2, n % 2, n, x) for n in range(6) for x in "qkv"]
    model = with_biases(modules, 1)

    def counted(modules):
        places = product(enumerate(modules), ("weight", "bias"))
        return {serial(at, last): model[module + last] for (at, module), last in places}

    clean_rules(counted(modules), model)
    clean_rules(model, counted(modules))
    for at in range(len(modules) - 1):
        wrong = [*modules[:at], modules[at + 1], modules[at], *modules[at + 2 :]]
        exceptions = matched(counted(wrong), model)[1]
        assert {serial(at, "weight"), serial(at + 1, "bias")} & set(exceptions)
        if "{2}" in naming:  # of two blocks that disagree, either may be the wrong one
            assert set(exceptions) <= set(counted(wrong[: at + 2])) - set(counted(wrong[:at]))
        assert not any("dense_0" in text for text in exceptions.values())
        assert not matched(model, counted(wrong))[0].passed


@pytest.mark.parametrize("serial", SERIALS)
def test_counted_names_may_run_through_layers_of_several_kinds(serial):
    kinds = {"encoder": "qkv", "decoder": "qkvxy"}
    modules = [f"{part}.{n}.{x}." for part in kinds for n in range(3) for x in kinds[part]]
    modules.insert(3, "encoder.0.shortcut.")
    model = with_biases(["stem.", *modules, "head."], 1)
    names = [serial(at, last) for at in range(len(model) // 2) for last in ("weight", "bias")]
    counted = dict(zip(names, model.values(), strict=True))
    clean_rules(counted, model)
    clean_rules(model, counted)
    for first, second in (
        ("decoder.1.q", "decoder.1.k"),
        ("encoder.1.v", "decoder.1.v"),
        ("encoder.2.v", "decoder.0.q"),
    ):
        assert not matched(swap(model, first, second), counted)[0].passed


@pytest.mark.parametrize("serial", [*SERIALS, lambda at, last: f"h.{at // 2 + 1}.{at % 2}.{last}"])
def test_two_lists_that_are_counted_in_turn_may_not_overlap_where_they_meet(serial):
    def counted(order):
        modules = [f"{lists[part]}.{n}.{x}." for part, n in order.split() for x in "qk"]
        places = product(enumerate(modules), ("weight", "bias"))
        return {serial(at, last): model[module + last] for (at, module), last in places}

    lists = {"e": "encoder", "d": "decoder"}
    model = with_biases([f"{part}.{{}}.{x}." for part in lists.values() for x in "qk"], 3)
    for order, passes in (("e0 e1 e2 d0 d1 d2", True), ("e0 e1 d0 e2 d1 d2", False)):
        assert matched(counted(order), model)[0].passed == passes
        assert matched(model, counted(order))[0].passed == passes


@pytest.mark.parametrize("layers", [2, 3])
def test_names_that_are_only_counted_may_be_expected_too(layers):
    names = [*(f"layer.{n}.{x}" for n in range(layers) for x in "qkv"), "pooler"]
    model = {name: normal(8, 8, seed=at) for at, name in enumerate(names)}
    port = {f"onnx::MatMul_{787 + 3 * at}": w.T for at, w in enumerate(model.values())}
    clean_rules(model, port)
    for first, second in [*combinations(names[:-1], 2), (".0.", ".1.")]:
        assert not matched(swap(model, first, second), port)[0].passed


def test_two_tensors_swapped_in_every_second_layer_are_exceptions():
    model = {f"h.{n}.{x}": normal(4, 6, seed=2 * n + len(x)) for n in range(4) for x in ("a", "bb")}
    port = renamed(model, {"h.": "l.", "a": "x", "bb": "y"})
    assert not matched(swap(swap(port, "1.x", "1.y"), "3.x", "3.y"), model)[0].passed


def test_a_damaged_tensor_is_judged_against_its_partner():
    model = llama()
    port = as_in_gguf(model)
    port["blk.1.attn_v.weight"] = port["blk.1.attn_v.weight"].copy()
    port["blk.1.attn_v.weight"][3, 4] = np.nan
    port["blk.2.attn_q.weight"] = np.zeros((32, 32), "f4")
    found, exceptions, failing = matched(port, model)
    wanted = {"blk.1.attn_v.weight": "different", "blk.2.attn_q.weight": "different"}
    assert (failures(found.diff), exceptions, failing) == (wanted, {}, wanted)


def test_rotary_interleaving_is_found_in_both_directions_and_through_a_cast():
    model = llama()
    port = {name: w.astype(ml_dtypes.bfloat16) for name, w in as_in_gguf(model).items()}
    assert "as (head half d) a -> (head d half) a, head=4, half=2" in clean_rules(port, model)[2]
    assert "as (head d half) a -> (head half d) a, head=2, half=2" in clean_rules(model, port)[3]


def test_pairs_are_found_through_heavy_noise_and_still_judged():
    model = llama()
    port = {k: w + 0.3 * normal(*w.shape, seed=999) for k, w in as_in_gguf(model).items()}
    assert len(clean_rules(port, model, max_rel_l2=0.5)) == 11
    found, exceptions, _ = matched(port, model)
    assert (set(failures(found.diff).values()), exceptions) == ({"different"}, {})


@settings(max_examples=60)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.data())
def test_any_order_of_axes_with_a_reshape_before_or_after(shape, data):
    array = normal(*shape)
    turned = array.transpose(data.draw(st.permutations(range(len(shape)))))
    cut = data.draw(st.integers(0, len(shape)))
    merged = turned.reshape(prod(turned.shape[:cut]), -1)
    port = data.draw(st.sampled_from([turned, merged]))
    clean_rules({"a": port}, {"e": array})
    clean_rules({"a": array}, {"e": port})


QKV = normal(40, 16)
FUSIONS = {
    "equal parts": (normal(16, 48), lambda w: np.split(w, 3, axis=1)),
    "unequal parts": (QKV, lambda w: np.split(w, [7, 18, 31])),
    "transposed": (QKV, lambda w: [part.T for part in np.split(w, [24, 32])]),
    "heads": (normal(16, 48), lambda w: [part.reshape(16, 2, 8) for part in np.split(w, 3, 1)]),
    "rotary": (QKV, lambda w: [interleaved(w[:24], 3).T, interleaved(w[24:32], 1), w[32:]]),
    "alternating": (QKV, lambda w: [w[:, ::2], w[:, 1::2]]),
    "stacked": (normal(3, 6, 8), lambda w: [part.T for part in w]),
    "a bias": (normal(48), lambda w: np.split(w, 3)),
}


@pytest.mark.parametrize("kind", FUSIONS)
def test_the_slices_of_a_fused_tensor_on_either_side(kind):
    whole, split = FUSIONS[kind]
    fused = {f"h.{n}.fused": whole * normal(*whole.shape, seed=n + 1) for n in range(3)}
    parts = {
        name.replace("fused", letter): part
        for name, array in fused.items()
        for letter, part in zip("qkvw", split(array), strict=False)
    }
    assert len(clean_rules(parts, fused)) == len(clean_rules(fused, parts)) == len(parts) // 3


def test_layers_that_are_stacked_take_one_rule():
    layers = {f"layers.{n}.w": normal(6, 8, seed=n) for n in range(5)}
    stack = np.stack([w.T for w in layers.values()])
    assert clean_rules({"scan": stack}, layers) == ["scan[{n}] = layers.{n}.w as a b -> b a"]
    assert clean_rules(layers, {"scan": stack}) == ["layers.{n}.w = scan[{n}] as a b -> b a"]
    assert set(matched({"scan": stack[[0, 1, 3, 2, 4]]}, layers)[1]) == {"scan[2]", "scan[3]"}


def test_a_padded_tensor_is_partly_extra():
    words = normal(50, 8)
    found, _, failing = matched({"w": np.pad(words, ((0, 14), (0, 0)))}, {"w": words})
    assert found.rules.rules == [Rule("w", "w", "0:50")]
    assert failures(found.diff) == failing == {"w": "extra"}


def fresh(layers):
    """As it is before training: every bias is 0, and every norm's weight is 1."""
    model = {}
    for n in range(layers):
        for at, (name, shape) in enumerate({"qkv": (8, 24), "out": (8, 8)}.items()):
            model[f"h.{n}.{name}.weight"] = normal(*shape, seed=2 * n + at)
            model[f"h.{n}.{name}.bias"] = np.zeros(shape[1], "f4")
        model |= {f"h.{n}.ln.weight": np.ones(8, "f4"), f"h.{n}.ln.bias": np.zeros(8, "f4")}
    return model


@pytest.mark.parametrize("layers", [1, 3])
def test_equal_tensors_are_settled_by_the_pattern(layers):
    model, port = fresh(layers), {}
    for name, array in renamed(model, {"h.": "block_", "ln": "norm", "out": "dense"}).items():
        pieces = zip("qkv", np.split(array, 3, -1), strict=True) if "qkv" in name else [("", array)]
        port |= {name.replace("qkv", letter): piece for letter, piece in pieces}
    n = "{n}" if layers > 1 else "0"
    assert f"block_{n}.k.bias = h.{n}.qkv.bias[8:16]" in clean_rules(port, model)
    assert f"h.{n}.qkv.bias[8:16] = block_{n}.k.bias" in clean_rules(model, port)


def test_equal_tensors_that_nothing_tells_apart_are_ambiguous():
    model = {"w": normal(4, 4), "first": np.ones(4), "second": np.ones(4)}
    found, exceptions, failing = matched({"v": model["w"], "x": np.ones(4), "y": np.ones(4)}, model)
    assert (set(exceptions), failing, found.passed) == ({"x", "y"}, {}, False)
    assert exceptions["x"].startswith("ambiguous")


def test_tensors_that_agree_on_a_sample_are_told_apart_by_their_other_elements():
    model = {name: np.zeros(5000, "f4") for name in ("p", "q", "r")}
    for at, array in enumerate(model.values()):
        array[at + 1] = 1
    assert clean_rules(dict(zip("zyx", model.values(), strict=True)), model)[0] == "z = p"


def test_a_tied_tensor_that_only_one_side_repeats():
    model = {"embed": normal(9, 4), "w": normal(4, 4)}
    both = {**model, "head": model["embed"].T}
    assert clean_rules(both, model) == ["embed = embed", "head = embed as a b -> b a"]
    found, _, _ = matched(model, {**model, "head": model["embed"]})
    assert [row.comparison.why.kind for row in found.diff.rows if not row.passed] == ["tied"]


def test_unrelated_models_pair_nothing():
    found, _, _ = matched({f"a{n}": normal(16, 16, seed=99 + n) for n in range(9)}, llama(1, 16))
    assert set(failures(found.diff).values()) == {"extra", "missing"}
    assert not any(row.passed for row in found.diff.rows)


def test_convolutions_of_several_sizes_are_no_exception():
    shapes = [(4, 4, 3, 3), (4, 4, 1, 1), (6, 4, 3, 3), (6, 6, 3, 3)]
    model = {f"{n}.weight": normal(*shape) for n, shape in enumerate(shapes)}
    clean_rules({f"conv_{name}": w.transpose(2, 3, 1, 0) for name, w in model.items()}, model)


def test_what_is_skipped_is_left_out_of_the_written_rules():
    model = {**llama(1), "pooler.w": normal(5)}
    found, _, _ = matched(as_in_paddle(llama(1)), model, skip=["pooler.*", "net.tflite"])
    assert (found.passed, found.rules.leave_out) == (True, ["pooler.*"])


def test_zeros_do_not_pair_with_zeros_that_are_taken_or_wanted_by_others():
    zeros, w = np.zeros(6, "f4"), normal(6, 6)
    model = {"fc.weight": w, "fc.bias": zeros}
    found, _, _ = matched({"dense.kernel": w.T, "dense.bias": zeros, "stray": zeros}, model)
    assert failures(found.diff) == {"stray": "extra"}
    found, exceptions, _ = matched({"k": w, "x": zeros, "y": zeros}, model)
    assert (list(exceptions), failures(found.diff)) == (["x"], {"y": "extra"})


def test_a_tensor_that_was_never_loaded_fails_against_its_own_partner():
    model = fresh(3) | {"h.1.out.bias": normal(8)}
    port = renamed(fresh(3), {"h.": "block_"})
    for actual, name in ((port, "block_1.out.bias"), (fresh(3), "h.1.out.bias")):
        found, exceptions, failing = matched(actual, model)
        assert (failures(found.diff), exceptions, failing) == (
            {name: "different"},
            {},
            {name: "different"},
        )


def test_a_reshape_in_place_of_a_transpose_is_an_exception():
    _, exceptions, failing = matched({"w": normal(4, 8).reshape(8, 4)}, {"w": normal(4, 8)})
    assert (list(exceptions), failing) == (["w"], {"w": "different"})


NAMINGS = [
    lambda n, part: f"layers.{n}.{part}.weight",
    lambda n, part: f"block{n}.{part}",
    lambda n, part: f"gpt2/h_{n}/{part}/kernel",
    lambda n, part: f"t5.stage{n + 1}.mlp.{'qkv'.index(part)}.w",
]


@pytest.mark.parametrize("ours", NAMINGS)
@pytest.mark.parametrize("theirs", NAMINGS)
@pytest.mark.parametrize("layers", [2, 3])
def test_one_fault_is_caught_however_the_layers_are_named(ours, theirs, layers):
    places = [(n, part) for n in range(layers) for part in "qkv"]
    model = {theirs(*place): normal(6, 6, seed=at) for at, place in enumerate(places)}
    port = {ours(*place): model[theirs(*place)].T for place in places}
    clean_rules(port, model)
    name = ours(1, "k")
    faulty = [port | {name: port[name].T}, port | {name: port[ours(0, "k")]}]
    for other in (ours(0, "k"), ours(1, "v")):
        faulty.append(port | {name: port[other], other: port[name]})
    for actual in faulty:
        found, _, failing = matched(actual, model)
        assert not found.passed
        assert failing
