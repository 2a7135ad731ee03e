"""Right and wrong GGUFs of each architecture, from llama.cpp's own converter."""

import json
import shutil

import gguf
import numpy as np
import pytest

from tensorctl_engine.analysis.rules.rule import sliced_name
from tests.real import llama_cpp
from tests.real.llama_cpp import KINDS, convert, gguf_of, model, save_model

pytestmark = pytest.mark.real
torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")


def failures(outcome):
    rows = [row for row in outcome.json["tensors"] if row["verdict"] == "different"]
    return {sliced_name(row["name"], row["actual_slice"]): row["why"] for row in rows}


def converted_after(kind, change, tmp_path, outtype="f16"):
    """The GGUF of a converter whose fault has the effect of `change` on the original's tensors."""
    folder = shutil.copytree(model(kind), tmp_path / "changed")
    tensors = safetensors.load_file(folder / "model.safetensors")
    change(tensors)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.save_file(tensors, folder / "model.safetensors")
    return convert(folder, tmp_path / "wrong.gguf", outtype, splitting=KINDS[kind].splitting)


@pytest.mark.parametrize("outtype", ["f16", "q8_0"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_right_export_passes_with_no_option(kind, outtype, cli):
    export = gguf_of(kind, outtype)
    outcome = cli("diff", export, model(kind), "--json")
    assert outcome.code == 0, outcome.out + outcome.err
    compared = {row["name"] for row in outcome.json["tensors"]}
    assert compared == {tensor.name for tensor in gguf.GGUFReader(export).tensors}
    assert cli("diff", model(kind), export).code == 0


@pytest.mark.parametrize("kind", ["gemma3", "qwen35", "mamba"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_arithmetic_passes_in_the_dtype_that_the_converter_does_it_in(kind, dtype, cli):
    assert cli("diff", gguf_of(kind, "f16", dtype), model(kind, dtype)).code == 0


def each(ending, function):
    def change(tensors):
        for name in [name for name in tensors if name.endswith(ending)]:
            tensors[name] = function(tensors[name].float())

    return change


def exchange(first, second):
    def change(tensors):
        for name in [name for name in tensors if name.endswith(first)]:
            other = name.removesuffix(first) + second
            tensors[name], tensors[other] = tensors[other], tensors[name]

    return change


def regroup(*lengths):
    """Exchanges the last two of the groups that the rows are cut into."""
    return lambda w: (
        w.unflatten(0, lengths)
        .transpose(len(lengths) - 2, len(lengths) - 1)
        .flatten(0, len(lengths) - 1)
    )


EMBEDDING = "model.embed_tokens.weight"
NORM_AS_IT_WAS = each("1.input_layernorm.weight", lambda weight: weight - 1)
EXPERTS_EXCHANGED = exchange("1.mlp.experts.0.up_proj.weight", "1.mlp.experts.1.up_proj.weight")
MLP_EXCHANGED = exchange("0.mlp.gate_proj.weight", "0.mlp.up_proj.weight")
NOT_INTERLEAVED = each("0.self_attn.k_proj.weight", regroup(2, 8, 2))
# kind: the fault, a tensor that must fail, and the kind of its cause
FAULTS = {
    "llama": (NOT_INTERLEAVED, "blk.0.attn_k.weight", "permuted"),
    "mistral": (
        each("0.self_attn.q_proj.weight", regroup(4, 8, 2)),
        "blk.0.attn_q.weight",
        "permuted",
    ),
    "mixtral": (exchange("2.w1.weight", "2.w3.weight"), "blk.0.ffn_gate_exps.weight[2]", "swapped"),
    "qwen2": (NOT_INTERLEAVED, "blk.0.attn_k.weight", "permuted"),
    "qwen2moe": (EXPERTS_EXCHANGED, "blk.1.ffn_up_exps.weight[0]", "swapped"),
    "qwen3": (exchange("q_norm.weight", "k_norm.weight"), "blk.0.attn_q_norm.weight", "swapped"),
    "qwen3moe": (EXPERTS_EXCHANGED, "blk.1.ffn_up_exps.weight[1]", "swapped"),
    "qwen35": (
        each("in_proj_z.weight", lambda w: w.view(3, 2, 16, -1).transpose(0, 1).reshape(w.shape)),
        "blk.0.attn_qkv_gate.weight[160:256]",
        "permuted",
    ),
    "gemma": (NORM_AS_IT_WAS, "blk.1.attn_norm.weight", "shifted"),
    "gemma2": (
        exchange("post_attention_layernorm.weight", "pre_feedforward_layernorm.weight"),
        "blk.0.ffn_norm.weight",
        "swapped",
    ),
    "gemma3": (each("q_norm.weight", lambda w: w - 1), "blk.0.attn_q_norm.weight", "shifted"),
    "phi3": (
        each("gate_up_proj.weight", lambda w: w.roll(96, 0)),
        "blk.0.ffn_up.weight",
        "permuted",
    ),
    "gpt2": (each("attn.c_proj.weight", torch.t), "blk.0.attn_output.weight", "transposed"),
    "olmo2": (MLP_EXCHANGED, "blk.0.ffn_gate.weight", "swapped"),
    "granite": (each("embed_tokens.weight", lambda w: 12 * w), "token_embd.weight", "scaled"),
    "deepseek2": (
        each("0.self_attn.kv_b_proj.weight", lambda w: w.view(4, 48, -1).roll(1, 0).view(w.shape)),
        "blk.0.attn_v_b.weight",
        "permuted",
    ),
    "deepseek3": (
        each("e_score_correction_bias", lambda b: b + 1),
        "blk.1.exp_probs_b.bias",
        "shifted",
    ),
    "gpt-oss": (
        each("experts.down_proj", lambda w: w.mT),
        "blk.0.ffn_down_exps.weight",
        "transposed",
    ),
    "mamba": (each("0.mixer.A_log", lambda a: a + np.log(2)), "blk.0.ssm_a", "scaled"),
    "bert": (exchange("query.weight", "key.weight"), "blk.0.attn_q.weight", "swapped"),
    "t5": (
        each("EncDecAttention.q.weight", lambda w: w / 4),
        "dec.blk.0.cross_attn_q.weight",
        "scaled",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_export_fails_with_its_cause(kind, cli, tmp_path):
    change, name, cause = FAULTS[kind]
    outcome = cli("diff", converted_after(kind, change, tmp_path), model(kind), "--json")
    assert outcome.code == 1
    assert failures(outcome)[name]["kind"] == cause


def test_heads_come_from_the_originals_config(cli, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "changed")
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    convert(folder, "wrong.gguf", splitting="gpt-2")
    outcome = cli("diff", "wrong.gguf", model("llama"), "--json")
    assert failures(outcome)["blk.0.attn_q.weight"]["kind"] == "permuted"


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_q_k_and_v_that_the_converter_fuses_on_request_pass(kind, cli):
    convert(model(kind), "fused.gguf", "q8_0", "--fuse-qkv", splitting=KINDS[kind].splitting)
    outcome = cli("diff", "fused.gguf", model(kind), "--json")
    assert outcome.code == 0
    assert any("attn_qkv" in row["name"] for row in outcome.json["tensors"])


@pytest.mark.parametrize("kind", ["mixtral", "qwen3moe", "deepseek2"])
def test_an_original_whose_experts_are_saved_stacked_passes(kind, cli):
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(model(kind))
    shutil.copytree(model(kind), "stacked")
    network.save_pretrained("stacked", save_original_format=False)
    assert any(
        name.endswith("gate_up_proj") for name in safetensors.load_file("stacked/model.safetensors")
    )
    assert cli("diff", gguf_of(kind), "stacked").code == 0


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3moe"])
def test_what_llama_quantize_makes_passes(kind, cli):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    save_model(kind, "model", **sizes, num_hidden_layers=1)
    convert("model", "f16.gguf", splitting=KINDS[kind].splitting)
    outcome = cli("diff", llama_cpp.quantize("f16.gguf", "q4.gguf", "Q4_K_M"), "model")
    assert outcome.code == 0, outcome.out


def test_an_architecture_that_is_not_known_has_no_verdict(cli):
    import transformers

    shutil.copytree(model("llama"), "model")
    config = transformers.StableLmConfig(vocab_size=llama_cpp.VOCABULARY, **KINDS["olmo2"].config)
    transformers.StableLmForCausalLM(config).save_pretrained("model")
    outcome = cli("diff", convert("model", "model.gguf", splitting="gpt-2"), "model")
    assert outcome.code == 2
    assert "stablelm" in outcome.err
    assert "tensorctl match" in outcome.err


def rewritten(folder, change):
    tensors = safetensors.load_file(folder / "model.safetensors")
    safetensors.save_file(change(tensors), folder / "model.safetensors")


def test_gpt_oss_passes_against_an_original_in_mxfp4(cli, tmp_path):
    def in_mxfp4(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(118, 124, groups, dtype=torch.uint8)
        return tensors

    torch.manual_seed(0)
    for name in ("model", "other"):
        folder = shutil.copytree(model("gpt-oss"), tmp_path / name)
        rewritten(folder, in_mxfp4)
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "mxfp4"}
        (folder / "config.json").write_text(json.dumps(config))
    convert("model", "model.gguf", "bf16", splitting="gpt-2")
    outcome = cli("diff", "model.gguf", "model")
    assert outcome.code == 0, outcome.out + outcome.err
    assert len(failures(cli("diff", "model.gguf", "other", "--json"))) == 6


@pytest.mark.parametrize("options", [(), ("--no-mtp",)])
def test_qwen35_passes_as_it_is_published_with_vision_and_a_prediction_block(
    options, cli, tmp_path
):
    def as_published(tensors):
        block = {k.replace("model.layers.1", "mtp.layers.0"): 2 * v for k, v in tensors.items()}
        more = {name: block[name] for name in block if name.startswith("mtp.")}
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        more |= {f"mtp.{norm}.weight": torch.randn(64) for norm in norms}
        more |= {"mtp.fc.weight": torch.randn(64, 128), "model.visual.merger.weight": torch.ones(2)}
        return more | {k.replace("model.", "model.language_model."): v for k, v in tensors.items()}

    folder = shutil.copytree(model("qwen35"), tmp_path / "model")
    rewritten(folder, as_published)
    text = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    del text["architectures"]
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text}))
    outcome = cli(
        "diff", convert(folder, "model.gguf", "f16", *options, splitting="qwen35"), folder
    )
    assert outcome.code == 0, outcome.out + outcome.err


def test_gemma3_may_lose_only_the_rows_that_have_no_token(cli, tmp_path):
    import transformers

    folder = save_model("gemma3", tmp_path / "model")
    rewritten(folder, lambda t: t | {EMBEDDING: torch.cat([t[EMBEDDING], t[EMBEDDING][:8] * 2])})
    outcome = cli("diff", convert(folder, "model.gguf"), folder)
    assert outcome.code == 0, outcome.out + outcome.err
    assert "padding" in outcome.out + outcome.err
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    rows = cli("diff", "model.gguf", folder, "--json").json["tensors"]
    assert [row["name"] for row in rows if row["verdict"] == "shape"] == ["token_embd.weight"]
