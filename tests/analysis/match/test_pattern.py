"""Faults that every layer shares, and sound ports that look like faults."""

import numpy as np
import pytest

from tests.analysis.match.outcomes import clean_rules, matched, swap
from tests.analysis.ports import as_in_gguf, interleaved, llama, normal, renamed
from tools.calibration.match import SOUND, cases

MODEL = llama(3, kv_width=32) | {"lm_head.weight": normal(50, 32, seed=99)}
META = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    **{f"mlp.{x}_proj": f"feed_forward.w{n}" for n, x in enumerate(("gate", "down", "up"), 1)},
}
NAMINGS = {
    "prefixed": lambda model: {f"lm.{name}": array for name, array in model.items()},
    "gguf": lambda model: as_in_gguf(model, 0, 0),
    "meta": lambda model: renamed(model, META),
    "numbered": lambda model: renamed(
        model,
        {"input_layernorm": "ln_1", "post_attention_layernorm": "ln_2", "embed_tokens": "wte"},
    ),
}


def changed(port, sound):
    return {name for name in port if not np.array_equal(port[name], sound[name])}


@pytest.mark.parametrize("naming", NAMINGS.values(), ids=NAMINGS)
@pytest.mark.parametrize(
    "exchanged",
    [
        ("input_layernorm", "post_attention_layernorm"),
        ("model.embed_tokens", "lm_head"),
        ("q_proj", "k_proj"),
        ("v_proj", "o_proj"),
        ("gate_proj", "up_proj"),
    ],
)
def test_tensors_exchanged_in_every_layer_are_exceptions_under_other_words(naming, exchanged):
    port = naming(swap(MODEL, *exchanged))
    _, exceptions, failing = matched(port, MODEL)
    assert set(exceptions) == changed(port, naming(MODEL)) <= set(failing)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (("rnn.kernel", "rnn.recurrent_kernel"), ("rnn.weight_ih_l0", "rnn.weight_hh_l0")),
        (("gate.lora_down", "gate.lora_up"), ("gate.lora_A", "gate.lora_B")),
        (("fc.mu", "fc.nu"), ("fc.exp_avg", "fc.exp_avg_sq")),
    ],
)
def test_the_two_of_a_cell_an_adapter_or_an_optimizer_may_not_be_exchanged(ours, theirs):
    def model(kinds):
        names = [f"layers.{layer}.{kind}" for layer in range(2) for kind in kinds]
        return {name: normal(8, 12, seed=seed) for seed, name in enumerate(names)}

    clean_rules(model(ours), model(theirs))
    _, exceptions, _ = matched(model(ours[::-1]), model(theirs))
    assert set(exceptions) == set(model(ours))


def test_three_tensors_that_each_take_the_next_place_are_exceptions():
    port = as_in_gguf(swap(swap(MODEL, "q_proj", "k_proj"), "k_proj", "v_proj"), 0, 0)
    assert set(matched(port, MODEL)[1]) == changed(port, as_in_gguf(MODEL, 0, 0))


def test_a_fused_name_gives_the_order_of_its_parts():
    parts = {f"h.{n}.{x}.weight": normal(4, 6, seed=3 * n + ord(x)) for n in (0, 1) for x in "qkv"}

    def fused(order):
        return {
            f"b.{n}.qkv.weight": np.concatenate([parts[f"h.{n}.{x}.weight"] for x in order])
            for n in (0, 1)
        }

    clean_rules(parts, fused("qkv"))
    assert set(matched(parts, fused("kqv"))[1]) == {name for name in parts if ".v." not in name}


def test_the_embedding_in_place_of_a_head_is_an_exception_even_if_that_may_be_missing():
    port = as_in_gguf(MODEL | {"lm_head.weight": MODEL["model.embed_tokens.weight"]}, 0, 0)
    assert list(matched(port, MODEL, allow_missing=True)[1]) == ["output.weight"]


def test_a_square_matrix_that_is_transposed_where_no_other_is_is_an_exception():
    wrong = {name: array.T for name, array in MODEL.items() if "o_proj" in name}
    _, exceptions, failing = matched(MODEL | wrong, MODEL)
    assert set(exceptions) == set(wrong) == set(failing)


def test_each_part_of_a_model_may_have_its_own_layout():
    model = {
        f"{part}.{x}": normal(*shape, seed=len(part))
        for part in ("text", "vision")
        for x, shape in (("q", (8, 8)), ("up", (12, 8)))
    }
    port = {name: array.T if "text" in name else array for name, array in model.items()}
    clean_rules(port, model)
    assert list(matched(port | {"vision.q": model["vision.q"].T}, model)[1]) == ["vision.q"]


def test_a_square_table_that_is_transposed_is_an_exception():
    model = {"wpe.weight": normal(8, 8), "fc.weight": normal(12, 8)}
    port = {name: array.T for name, array in model.items()}
    assert list(matched(port, model)[1]) == ["wpe.weight"]


def test_a_square_kernel_must_have_its_axes_as_the_others_do():
    model = {"stem.weight": normal(4, 3, 2, 5), "conv.weight": normal(4, 4, 3, 3)}
    port = {name: array.transpose(2, 3, 1, 0) for name, array in model.items()}
    clean_rules(port, model)
    for order in ((2, 3, 0, 1), (3, 2, 1, 0)):
        wrong = port | {"conv.weight": model["conv.weight"].transpose(order)}
        assert list(matched(wrong, model)[1]) == ["conv.weight"]


@pytest.mark.parametrize(
    ("heads", "odd"),
    [
        ({"q_proj": 4, "k_proj": 4}, None),
        ({"q_proj.weight": 4, "k_proj.weight": 4}, "_proj.bias"),
        ({"q_proj": 4}, "k_proj"),
        ({"k_proj": 4}, "q_proj"),
        ({"q_proj": 4, "k_proj": 2}, "_proj"),
        ({"q_proj": 4, "k_proj": 4, "v_proj": 4}, "v_proj"),
    ],
)
def test_rotary_order_is_for_all_of_q_and_k_alike(heads, odd):
    model = MODEL | {
        f"model.layers.{n}.self_attn.{x}_proj.bias": normal(32, seed=50 + 2 * n + (x == "k"))
        for n in range(3)
        for x in "qk"
    }
    port = dict(model)
    for part, count in heads.items():
        port |= {name: interleaved(model[name], count) for name in model if part in name}
    exceptions = matched(port, model)[1]
    assert bool(exceptions) == bool(odd)
    assert all(odd in name for name in exceptions)


@pytest.mark.parametrize("naming", ["norms.{}", "norm_{}"])
@pytest.mark.parametrize(
    ("first", "passes"),
    [("embed_norm", True), ("final_norm", False), ("other", False), ("", False)],
)
def test_a_list_may_start_later_only_for_what_comes_before_the_layers(naming, first, passes):
    model = {f"h.{n}.{x}.weight": normal(6, seed=n + ord(x)) for n in range(4) for x in "am"}
    names = {f"h.{n}.a": naming.format(n + 1) for n in range(4)}
    if first:
        model[f"{first}.weight"] = normal(6)
        names[first] = naming.format(0)
    assert matched(renamed(model, names), model)[0].passed == passes


@pytest.mark.parametrize(
    ("first", "passes"), [("conv1", True), ("bn_init", True), ("other", False)]
)
def test_a_shared_counter_may_start_with_a_stem_but_not_with_any_module(first, passes):
    modules = [first, *(f"h.{n}.{x}" for n in range(4) for x in "ab")]
    model = {f"{module}.weight": normal(6, seed=at) for at, module in enumerate(modules)}
    model |= {f"h.{n}.m.weight": normal(6, seed=20 + n) for n in range(4)}
    names = {module: f"norm_{at}" for at, module in enumerate(modules)}
    names |= {f"h.{n}.m": f"dense_{n}" for n in range(4)}
    assert matched(renamed(model, names), model)[0].passed == passes


def test_every_layer_one_too_high_is_an_exception_if_the_names_are_otherwise_the_same():
    port = renamed(NAMINGS["prefixed"](MODEL), {f".{n}.": f".{n + 1}." for n in (2, 1, 0)})
    assert set(matched(port, MODEL)[1]) == {name for name in port if "layers" in name}


def test_one_kind_one_too_high_is_an_exception_even_against_serial_names():
    model = {f"h.{n}.{x}": normal(6, seed=2 * n + ord(x)) for n in range(3) for x in "ab"}
    counted = {f"norm_{at}": array for at, array in enumerate(model.values())}
    port = renamed(model, {f"{n}.b": f"{n + 1}.b" for n in (2, 1, 0)})
    assert not matched(port, counted)[0].passed


def test_tensors_exchanged_in_one_layer_are_exceptions_where_each_kind_has_its_own_list():
    model = {f"{x}.{n}": normal(6, seed=2 * n + ord(x)) for n in range(3) for x in "ab"}
    port = renamed(model, {"a": "x", "b": "y"})
    assert set(matched(swap(port, "x.1", "y.1"), model)[1]) == {"x.1", "y.1"}


def test_a_norm_is_known_by_the_sublayer_that_it_is_in():
    t5 = {
        "input_layernorm": "layer.0.layer_norm",
        "self_attn": "layer.0.SelfAttention",
        "post_attention_layernorm": "layer.1.layer_norm",
        "mlp": "layer.1.DenseReluDense",
    }
    clean_rules(renamed(MODEL, t5), MODEL)
    port = renamed(swap(MODEL, "input_layernorm", "post_attention_layernorm"), t5)
    assert set(matched(port, MODEL)[1]) == {name for name in port if "layer_norm" in name}


@pytest.mark.parametrize(("start", "passes"), [(0, True), (1, False), (6, True)])
def test_a_counter_starts_with_the_others_or_after_a_whole_model(start, passes):
    model = {f"h.{n}.{x}.weight": normal(6, seed=3 * n + ord(x)) for n in range(3) for x in "abc"}
    names = {f"h.{n}.c": f"linear_{n}" for n in range(3)}
    for n, at in np.ndindex(3, 2):
        names[f"h.{n}.{'ab'[at]}"] = f"layer_norm_{start + 2 * n + at}"
    assert matched(renamed(model, names), model)[0].passed == passes


def test_a_head_that_is_counted_before_the_stem_is_an_exception():
    model = {
        name: normal(4, 6, seed=len(name))
        for name in ("stem.w", "h.0.x.w", "h.1.xx.w", "classifier.w")
    }
    port = {f"linear_{at}.w": array for at, array in enumerate(model.values())}
    clean_rules(port, model)
    assert set(matched(swap(port, "_0", "_3"), model)[1]) >= {"linear_0.w"}


def staged(lengths, naming):
    places = [(stage, block) for stage, length in enumerate(lengths) for block in range(length)]
    return {
        f"{naming.format(*place)}.{x}.weight": normal(4, 6, seed=2 * n + (x == "fc"))
        for n, place in enumerate(places)
        for x in ("attn", "fc")
    }


@pytest.mark.parametrize("naming", ["stages.{}.{}", "layer{}.blocks.{}"])
def test_stages_may_be_cut_anew_but_only_in_order(naming):
    model, port = staged((2, 2, 2), "stages.{}.{}"), staged((1, 3, 2), naming)
    clean_rules(port, model)
    assert not matched(swap(port, naming.format(0, 0), naming.format(1, 0)), model)[0].passed


def test_a_convnext_may_be_counted_through_its_two_lists():
    modules = []
    for stage, blocks in enumerate((2, 2, 3, 2)):
        modules.append(f"downsample_layers.{stage}.{min(stage, 1)}")
        modules += [
            f"stages.{stage}.{n}.{x}"
            for n in range(blocks)
            for x in ("dwconv", "pwconv1", "pwconv2")
        ]
    model = {f"{name}.weight": normal(4, 6, seed=at) for at, name in enumerate(modules)}
    port = {f"onnx::Conv_{100 + 3 * at}": array for at, array in enumerate(model.values())}
    clean_rules(port, model)
    clean_rules(model, port)
    assert not matched(swap(port, "_103", "_112"), model)[0].passed


def test_downsampling_may_end_a_stage_or_begin_the_next():
    model = staged((2, 2, 2), "layers.{}.blocks.{}")
    between = [normal(5, 6, seed=stage) for stage in range(2)]
    port = renamed(model, {"layers": "stages"})
    port |= {f"stages.{n + 1}.downsample.weight": array for n, array in enumerate(between)}
    clean_rules(port, model | {f"layers.{n}.downsample.weight": w for n, w in enumerate(between)})


def test_a_stack_of_layers_may_be_fused_layer_by_layer():
    stacks = {f"scan.{x}": normal(3, 4, 6, seed=ord(x)) for x in "qkv"}
    fused = {f"h.{n}.qkv": np.concatenate([w[n] for w in stacks.values()]) for n in range(3)}
    assert clean_rules(stacks, fused)[1] == "scan.k[{n}] = h.{n}.qkv[4:8]"
    clean_rules(fused, stacks)


def test_equal_norms_are_told_apart_by_what_their_names_mean():
    model = {name: np.ones_like(w) if w.ndim == 1 else w for name, w in MODEL.items()}
    assert "blk.{n}.ffn_norm.weight = model.layers.{n}.post_attention_layernorm.weight" in (
        clean_rules(as_in_gguf(model, 0, 0), model)
    )


def test_random_ports_in_the_styles_of_real_frameworks():
    """What passes also passes under the rules that are written."""
    made = list(cases(seed=7, ports_for_each_fault=2))
    sound = [case for case in made if case.fault == SOUND]
    for case in sound[::12]:
        clean_rules(case.port, case.original)
    for case in made[len(sound) :]:
        if case.names_show_it:
            assert not matched(case.port, case.original)[0].passed, (case.fault, case.styles)


def test_the_numbered_matrices_of_an_mlp_may_not_be_exchanged():
    names = [f"layers.{layer}.mlp.w{n}.weight" for layer in range(3) for n in (1, 2, 3)]
    model = {name: normal(8, 8, seed=seed) for seed, name in enumerate(names)}
    port = {f"lm.{name}": weight for name, weight in swap(model, "w2", "w3").items()}
    assert set(matched(port, model)[1]) == {name for name in port if "w1" not in name}
