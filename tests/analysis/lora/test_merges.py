import json
from pathlib import Path

import gguf
import ml_dtypes
import pytest
from safetensors.numpy import save_file

from tests.analysis.ports import normal

BFLOAT16 = ml_dtypes.bfloat16
BASE = (normal(256, 256) * 0.02).astype(BFLOAT16)
DOWN, UP = normal(4, 256) * 0.1, normal(256, 4) * 3e-4
CHANGE = 2 * UP @ DOWN  # about a step of bfloat16
STEM = "base_model.model.fc"
FACTORS = {f"{STEM}.lora_A.weight": DOWN, f"{STEM}.lora_B.weight": UP}


def merged(base=BASE, change=CHANGE):
    return (base.astype("f4") + change).astype(base.dtype)


def save_gguf(path, tensors, encoding=gguf.GGMLQuantizationType.F32, alpha=None):
    writer = gguf.GGUFWriter(path, "other")
    if alpha:
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", alpha)
    for name, values in tensors.items():
        writer.add_tensor(name, gguf.quantize(values.astype("f4"), encoding), raw_dtype=encoding)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def check(cli):
    def run(weight, factors=FACTORS, base=BASE, encoding=None, config=(), text=None):
        Path("adapter").mkdir(exist_ok=True)
        save_file(factors, "adapter/adapter_model.safetensors")
        keys = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | dict(config)
        Path("adapter/adapter_config.json").write_text(text or json.dumps(keys))
        save_file({"fc.weight": base}, "base.safetensors")
        if encoding:
            save_gguf(path := "merged.gguf", {"fc.weight": weight}, encoding)
        else:
            save_file({"fc.weight": weight}, path := "merged.safetensors")
        return cli("diff", path, "base.safetensors", "--lora", "adapter", "--json")

    return run


def cause(outcome):
    [row] = outcome.json["tensors"]
    assert (outcome.code, row["why"]["kind"]) == (1, "lora")
    return row["why"]["detail"]


@pytest.mark.parametrize(
    ("weight", "detail"),
    [
        (BASE, "not merged"),
        (merged(change=CHANGE / 4), "merged at 0.25 times its scale"),
        (merged(change=CHANGE * 0.9), "merged at 0.9 times its scale"),
        (merged(change=-CHANGE), "merged at -1 times its scale"),
        (merged(merged()), "merged twice"),
        (merged(change=CHANGE.T), "merged transposed, as under the other fan_in_fan_out"),
        (
            merged(change=CHANGE[::-1]),
            "it is not the base plus any multiple of this adapter's change",
        ),
    ],
)
def test_a_wrong_merge_says_what_happened(weight, detail, check):
    assert cause(check(weight)) == detail


@pytest.mark.parametrize(
    ("config", "change"),
    [
        ({}, CHANGE),
        ({"use_rslora": True}, 2 * CHANGE),
        ({"r": 16, "rank_pattern": {"fc": 4}, "alpha_pattern": {"c": 1, "f.": 2}}, CHANGE / 4),
        ({"fan_in_fan_out": True}, CHANGE.T),
    ],
)
def test_the_adapters_config_gives_the_change(config, change, check):
    assert check(merged(change=change), config=config).code == 0
    assert check(merged(change=1.5 * change), config=config).code == 1


def test_an_embeddings_change_is_transposed(check):
    factors = {f"{STEM}.lora_embedding_A": DOWN, f"{STEM}.lora_embedding_B": UP}
    assert check(merged(change=CHANGE.T), factors).code == 0
    assert check(merged(), factors).code == 1


def test_a_convolutions_window_is_part_of_its_input(check):
    factors = {
        f"{STEM}.lora_A.weight": DOWN.reshape(4, 16, 4, 4),
        f"{STEM}.lora_B.weight": UP.reshape(256, 4, 1, 1),
    }
    base = BASE.reshape(256, 16, 4, 4)
    assert check(merged().reshape(base.shape), factors, base).code == 0
    assert cause(check(base, factors, base)) == "not merged"


@pytest.mark.parametrize(("encoding", "times"), [("Q8_0", 1), ("Q4_0", 4)])
def test_a_scale_is_seen_through_an_error_that_is_larger_than_the_change(encoding, times, check):
    options = {"encoding": gguf.GGMLQuantizationType[encoding], "config": {"lora_alpha": 8 * times}}
    assert check(merged(change=times * CHANGE), **options).code == 0
    assert cause(check(merged(change=times * CHANGE / 2), **options)).startswith("merged at 0.5 ")
    assert cause(check(BASE, **options)) == "not merged"


def test_a_change_that_the_error_drowns_has_no_verdict(check):
    options = {"encoding": gguf.GGMLQuantizationType.Q4_0, "config": {"lora_alpha": 0.02}}
    outcome = check(BASE.astype("f4"), base=BASE.astype("f4"), **options)
    assert outcome.code == 2
    assert "too little to be seen" in outcome.out + outcome.err


def test_a_gguf_can_be_the_adapter(cli):
    save_gguf("base.gguf", {"fc.weight": BASE})
    save_gguf("lora.gguf", {"fc.weight.lora_a": DOWN, "fc.weight.lora_b": UP}, alpha=8)
    for change, code in ((CHANGE, 0), (CHANGE / 2, 1)):
        save_gguf("merged.gguf", {"fc.weight": merged(BASE.astype("f4"), change)})
        assert cli("diff", "merged.gguf", "base.gguf", "--lora", "lora.gguf").code == code


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        ({"text": '{"peft_type": "LORA", "r": 4,'}, "not valid JSON"),
        ({"config": {"peft_type": "IA3"}}, "its peft_type is IA3"),
        ({"config": {"use_dora": True}}, "it sets use_dora"),
        ({"config": {"invented_later": {"gain": 2}}}, "it sets invented_later"),
        ({"config": {"init_lora_weights": "olora"}}, "changes the base"),
        ({"config": {"lora_alpha": None}}, "lora_alpha must be a number"),
        ({"config": {"lora_alpha": float("nan")}}, "lora_alpha must be a number"),
        ({"config": {"use_rslora": "no"}}, "true or false"),
        ({"config": {"r": 8}}, "the rank 8, and its tensors 4"),
        ({"config": {"alpha_pattern": {"(": 2}}}, "faulty pattern"),
        ({"config": {"modules_to_save": ["score"]}}, "modules_to_save has score"),
        ({"factors": {f"{STEM}.lora_A.weight": DOWN}}, "lacks the other factor"),
        ({"factors": FACTORS | {f"{STEM}.lora_magnitude_vector": UP[0]}}, "not a plain LoRA"),
        ({"factors": FACTORS | {f"{STEM}.lora_B.weight": UP[:8]}}, "does not fit"),
        ({"factors": {k.replace("fc", "f2"): v for k, v in FACTORS.items()}}, "base model lacks"),
        ({"factors": {"fc.weight": BASE}}, "no lora_A or lora_B"),
    ],
)
def test_an_adapter_that_is_damaged_or_not_known_has_no_verdict(adapter, message, check):
    outcome = check(merged(), **adapter)
    assert outcome.code == 2
    assert message in outcome.out + outcome.err


def test_a_base_in_an_older_layout_pairs_with_the_model_that_was_saved_from_it(check, cli):
    check(merged(), {name.replace("fc", "transformer.fc"): FACTORS[name] for name in FACTORS})
    save_file({"fc.weight": BASE, "h.attn.bias": UP, "norm.bias": UP}, "base.safetensors")
    saved = {"transformer.fc.weight": merged(), "transformer.norm.bias": UP}
    for code in (0, 1):
        save_file(saved, "merged.safetensors")
        outcome = cli("diff", "merged.safetensors", "base.safetensors", "--lora", "adapter")
        assert outcome.code == code
        saved.pop("transformer.norm.bias", None)
