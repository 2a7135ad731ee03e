import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.analysis.match.outcomes import clean_rules, matched, swap
from tests.analysis.ports import failures, interleaved, llama, normal

AXES = {"embed": 0, "q_": 0, "k_": 0, "v_": 0, "gate_": 0, "up_": 0, "o_": 1, "down_": 1}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
RANK_NAMES = ("consolidated.{:02}.", "mp_rank_{:02}/model.")


def original(layers=2, *, kv_width=16, biases=None, trained=True):
    model = llama(layers, kv_width=kv_width, words=48)
    for at, (name, weight) in enumerate(dict(model).items()):
        if weight.ndim == 1 and not trained:
            model[name] = np.ones_like(weight)
        if biases and "_proj" in name:
            model[name.replace("weight", "bias")] = normal(len(weight), seed=99 + at) * trained
    return model


def fused(model):
    model = dict(model)
    for whole, parts in FUSED.items():
        for name in [name for name in model if parts[0] in name]:
            pieces = [model.pop(name.replace(parts[0], part)) for part in parts]
            model[name.replace(parts[0], whole)] = np.concatenate(pieces)
    return model


def in_ranks(model, ranks, *, fusing=False, prefix=RANK_NAMES[0], change=lambda name, w: w):
    tensors = {}
    for rank in range(ranks):
        own = {}
        for name, array in model.items():
            axis = next((axis for word, axis in AXES.items() if f".{word}" in name), 9)
            own[name] = np.split(array, ranks, axis)[rank] if axis < array.ndim else array
        own = fused(own) if fusing else own
        tensors |= {prefix.format(rank) + name: change(name, w) for name, w in own.items()}
    return tensors


def test_the_axis_of_each_split_is_found():
    rules = clean_rules(in_ranks(original(), 2), original())
    layer = "model.layers.{n}"
    assert (
        f"consolidated.01.{layer}.mlp.up_proj.weight = {layer}.mlp.up_proj.weight[24:48]" in rules
    )
    assert (
        f"consolidated.01.{layer}.mlp.down_proj.weight = {layer}.mlp.down_proj.weight[:, 24:48]"
    ) in rules


def test_ranks_may_hold_q_and_k_in_rotary_order():
    def rotary(name, w):
        return interleaved(w, len(w) // 8) if "q_" in name or "k_" in name else w

    clean_rules(in_ranks(original(), 2, change=rotary), original())


def test_heads_of_k_and_v_may_be_repeated_where_there_are_fewer_than_ranks():
    model = original()
    repeated = {
        name: np.repeat(w.reshape(2, 8, 32), 2, axis=0).reshape(32, 32)
        for name, w in model.items()
        if "k_" in name or "v_" in name
    }
    clean_rules(in_ranks(model | repeated, 4), model)
    clean_rules(in_ranks(model | repeated, 4, fusing=True), model)


@settings(max_examples=12)
@given(
    ranks=st.sampled_from([2, 4]),
    kv_width=st.sampled_from([8, 16, 32]),
    flags=st.tuples(*[st.booleans()] * 6),
    prefix=st.sampled_from(RANK_NAMES),
)
def test_rules_that_a_passing_match_writes_pass_diff(ranks, kv_width, flags, prefix):
    biases, trained, fusing, fused_original, transposed, backwards = flags
    model = original(kv_width=kv_width, biases=biases, trained=trained)
    change = (lambda name, w: w.T if "_proj" in name else w) if transposed else lambda _, w: w
    port = in_ranks(model, ranks, fusing=fusing, prefix=prefix, change=change)
    sides = port, fused(model) if fused_original else model
    clean_rules(*(reversed(sides) if backwards else sides))


@pytest.mark.parametrize("fusing", [False, True])
def test_ranks_out_of_order_are_exceptions(fusing):
    port = swap(in_ranks(original(), 4, fusing=fusing), ".01.", ".02.")
    found, exceptions, failing = matched(port, original())
    split = {name for name in port if "norm" not in name and (".01." in name or ".02." in name)}
    assert {label.partition("[")[0] for label in exceptions} == split <= set(failing)
    assert not failures(found.diff)
    assert not matched(original(), port)[0].passed


@pytest.mark.parametrize("error", [1e-7, 0.01, 5])
@pytest.mark.parametrize("rank", ["00", "01"])
def test_copies_that_differ_are_exceptions(error, rank):
    port, name = in_ranks(original(), 2), f"consolidated.{rank}.model.norm.weight"
    port[name] = port[name] + np.float32(error) * normal(32, seed=500)
    [(odd, text)] = matched(port, original())[1].items()
    assert "differs from its copy" in text
    assert odd == name or error < 1e-6


def test_a_rank_that_lacks_a_copy_or_is_absent_fails():
    port = in_ranks(original(), 2)
    del port["consolidated.01.model.norm.weight"]
    assert list(matched(port, original())[1].values()) == ["rank 1 has no copy of it"]
    three = {name: w for name, w in in_ranks(original(), 4).items() if ".03." not in name}
    assert set(failures(matched(three, original())[0].diff).values()) == {"missing"}


def test_a_fused_tensor_that_is_split_as_a_whole_is_an_exception():
    model = fused(original())
    port = in_ranks(original(), 2, fusing=True)
    for name in (name for name in model if "gate_up" in name):
        for rank, share in enumerate(np.split(model[name], 2)):
            port[RANK_NAMES[0].format(rank) + name] = share
    assert {name for name in port if "gate_up" in name} == set(matched(port, model)[1])


def test_a_fault_within_every_rank_is_an_exception():
    wrong = swap(original(), "input_layernorm", "post_attention_layernorm")
    port = in_ranks(wrong, 2)
    assert set(matched(port, original())[1]) == {name for name in port if "layernorm" in name}
