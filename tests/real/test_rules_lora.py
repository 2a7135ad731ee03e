"""Right and wrong merges of LoRA adapters, from peft and from llama.cpp."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.real.llama_cpp import (
    KINDS,
    convert,
    convert_adapter,
    gguf_of,
    model,
    quantize,
    save_model,
)

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore::UserWarning")]
torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

PASSING = ("identical", "rounded", "quantized")


def load(base, dtype="auto"):
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)


def save_adapter(base, size=0.01, **config):
    """As if trained. The usual `size` moves most weights by about a step of bfloat16."""
    torch.manual_seed(1)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    network = peft.get_peft_model(load(base), peft.LoraConfig(**config))
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn_like(parameter)
    network.save_pretrained("adapter")


def save_merged(base, scale=1, times=1, dtype="auto", safe_merge=False, **options):
    network = load(base, dtype)
    for _ in range(times):
        network = peft.PeftModel.from_pretrained(network, "adapter", **options)
        for layer in network.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.scaling["default"] *= scale
        network = network.merge_and_unload(safe_merge=safe_merge)
    for file in Path(base).iterdir():
        Path("merged").mkdir(exist_ok=True)
        Path("merged", file.name).write_bytes(file.read_bytes())
    network.save_pretrained("merged")


def causes(outcome):
    assert outcome.code == 1, outcome.out + outcome.err
    whys = [row["why"] for row in outcome.json["tensors"] if row["verdict"] not in PASSING]
    assert {why and why["kind"] for why in whys} == {"lora"}, whys
    return {why["detail"] for why in whys}


VARIANTS = {
    "plain": ("llama", {}),
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 32}}),
    "fan_in_fan_out": ("gpt2", {"fan_in_fan_out": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "tied embedding": ("qwen2", {"target_modules": ["embed_tokens", "v_proj"]}),
    "tied on purpose": (
        "qwen2",
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "modules_to_save": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "untied by saving": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "biases": ("llama", {"bias": "all"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_right_merge_passes_and_one_at_a_quarter_says_so(variant, cli):
    kind, config = VARIANTS[variant]
    save_adapter(base := model(kind), **config)
    save_merged(base)
    outcome = cli("diff", "merged", base, "--lora", "adapter")
    assert outcome.code == 0, outcome.out + outcome.err
    save_merged(base, scale=0.25)
    outcome = cli("diff", "merged", base, "--lora", "adapter", "--json")
    assert causes(outcome) == {"merged at 0.25 times its scale"}


@pytest.mark.parametrize("size", [0.0003, 0.1])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("options", [{}, {"safe_merge": True}, {"autocast_adapter_dtype": False}])
def test_each_way_of_rounding_a_merge_passes_and_hides_no_fault(options, dtype, size, cli):
    save_adapter(base := model("llama", dtype), size)
    words = "diff", "merged", base, "--lora", "adapter", "--json"
    save_merged(base, **options)
    assert cli(*words).code == 0
    save_merged(base, scale=0.5, **options)
    assert causes(cli(*words)) == {"merged at 0.5 times its scale"}
    save_merged(base, times=2, **options)
    assert all(cause.startswith("merged twice") for cause in causes(cli(*words)))


def test_a_merge_in_a_narrower_dtype_than_the_base_passes_as_a_cast(cli):
    save_adapter(base := model("llama", "float32"))
    save_merged(base, dtype="bfloat16")
    assert cli("diff", "merged", base, "--lora", "adapter", "--cast").code == 0


def test_the_base_itself_is_not_merged(cli):
    save_adapter(base := model("llama"), modules_to_save=["lm_head"])
    found = causes(cli("diff", base, base, "--lora", "adapter", "--json"))
    assert found == {"not merged", "the adapter has a whole new copy of it, which this is not"}


@pytest.mark.parametrize("variant", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_a_variant_that_is_not_known_has_no_verdict(variant, cli):
    save_adapter(base := model("llama", "float32"), **variant)
    outcome = cli("diff", base, base, "--lora", "adapter")
    assert outcome.code == 2
    assert next(iter(variant)) in outcome.err


@pytest.mark.parametrize("encoding", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_a_merge_is_judged_through_a_gguf(encoding, cli):
    base = save_model("llama", "base", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    save_adapter(base, 0.003)
    for scale, cause in ((1, None), (0.5, "merged at 0.5 times"), (0, "not merged")):
        save_merged(base, scale)
        quantize(convert("merged", "f16.gguf", splitting="gpt-2"), "merged.gguf", encoding)
        outcome = cli("diff", "merged.gguf", base, "--lora", "adapter", "--json")
        if cause:
            assert all(found.startswith(cause) for found in causes(outcome)), causes(outcome)
        else:
            assert outcome.code == 0, outcome.out + outcome.err


def test_an_adapter_that_quantising_drowns_has_no_verdict(cli):
    save_adapter(base := model("llama"), 0.00002)
    save_merged(base)
    quantize(convert("merged", "f16.gguf", splitting="gpt-2"), "merged.gguf", "Q4_0")
    outcome = cli("diff", "merged.gguf", base, "--lora", "adapter")
    assert outcome.code == 2
    assert "too little to be seen" in outcome.out + outcome.err


@pytest.mark.parametrize("kind", ["llama", "granite", "qwen3", "gemma2", "phi3"])
def test_a_lora_gguf_passes_against_its_adapter(kind, cli):
    targets = ["qkv_proj" if kind == "phi3" else "q_proj", "k_proj", "down_proj", "embed_tokens"]
    save_adapter(model(kind), target_modules=targets)
    convert_adapter("adapter", model(kind), "lora.gguf", "f16")
    outcome = cli("diff", "lora.gguf", "adapter")
    assert outcome.code == 0, outcome.out + outcome.err
    assert KINDS[kind].architecture in outcome.out + outcome.err


def test_a_lora_gguf_whose_rows_were_not_reordered_fails(cli):
    import gguf

    save_adapter(model("llama"))
    convert_adapter("adapter", model("qwen2"), "lora.gguf")
    reader = gguf.GGUFReader("lora.gguf", "r+")
    reader.fields["general.architecture"].parts[-1][:] = list(b"llama")
    reader.data.flush()
    outcome = cli("diff", "lora.gguf", "adapter", "--json")
    failed = {row["name"] for row in outcome.json["tensors"] if row["verdict"] == "different"}
    assert failed == {f"blk.{n}.attn_{x}.weight.lora_b" for n in "01" for x in "qk"}


def test_a_lora_gguf_that_loses_rslora_fails(cli):
    save_adapter(model("llama"), use_rslora=True)
    convert_adapter("adapter", model("llama"), "lora.gguf")
    outcome = cli("diff", "lora.gguf", "adapter", "--json")
    assert outcome.code == 1
    [wrong] = [each for each in json.loads(outcome.out)["settings"] if not each["agrees"]]
    assert "alpha" in wrong["name"]


def test_what_llama_export_lora_merges_passes(cli):
    if not shutil.which("llama-export-lora"):
        pytest.skip("llama-export-lora is not on PATH")
    save_adapter(model("llama"))
    base, adapter = gguf_of("llama"), convert_adapter("adapter", model("llama"), "lora.gguf")
    for scale, code in (("0.5", 1), ("1", 0)):
        words = ["-m", base, "--lora-scaled", f"{adapter}:{scale}", "-o", "merged.gguf", "-t", "1"]
        subprocess.run(["llama-export-lora", *words], check=True, capture_output=True)
        assert cli("diff", "merged.gguf", base, "--lora", adapter).code == code


def test_a_merge_is_judged_through_bitsandbytes(cli):
    pytest.importorskip("bitsandbytes")
    save_adapter(base := model("llama"), 0.02)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for scale in (1, 0.5):
        save_merged(base, scale)
        options = {"quantization_config": nf4, "dtype": "auto", "device_map": "cpu"}
        transformers.AutoModelForCausalLM.from_pretrained("merged", **options).save_pretrained(
            "nf4"
        )
        outcome = cli("diff", "nf4", base, "--lora", "adapter", "--json")
        if scale == 1:
            assert outcome.code == 0, outcome.out + outcome.err
        else:
            assert all(cause.startswith("merged at 0.5 times") for cause in causes(outcome))
