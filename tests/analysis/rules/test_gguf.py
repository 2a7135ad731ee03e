"""The built-in rules, on GGUFs that NumPy makes. tests/real has those of the converter."""

import json

import numpy as np
import pytest

from tensorctl_engine.analysis.diff.checkpoints import diff
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.rules.rule import Rule, Rules
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.formats.side_files import files_beside
from tests.analysis.ports import as_in_gguf, checkpoint, failures, interleaved, llama, normal


def gguf(arrays, architecture="llama", **counts):
    metadata = {f"{architecture}.attention.{key}": count for key, count in counts.items()}
    tensors = [entry._replace(format="gguf") for entry in checkpoint(arrays).tensors]
    return checkpoint({})._replace(
        tensors=tensors, metadata={"general.architecture": architecture, **metadata}
    )


def test_a_llama_gguf_needs_no_rules_on_either_side():
    model = llama()
    port = gguf(
        {k: v.astype("f2") for k, v in as_in_gguf(model).items()}, head_count=4, head_count_kv=2
    )
    for result in (diff(port, checkpoint(model)), diff(checkpoint(model), port)):
        assert [row.comparison.verdict for row in result.rows] == ["rounded"] * len(model)
        assert "built-in rules for llama" in result.notes[0]
    assert diff(port, port).passed
    assert not diff(port, port).notes


def test_the_built_in_rules_pair_biases_and_stacked_experts():
    model = llama(layers=2)
    model |= {k.replace("weight", "bias"): w[:, 0] + 1 for k, w in model.items() if "_proj" in k}
    port = as_in_gguf(model)
    for n in range(2):
        moe = f"model.layers.{n}.block_sparse_moe"
        model[f"{moe}.gate.weight"] = port[f"blk.{n}.ffn_gate_inp.weight"] = normal(3, 32, seed=n)
        for w, name in enumerate(("gate", "down", "up"), 1):
            stack = port[f"blk.{n}.ffn_{name}_exps.weight"] = normal(3, 8, 32, seed=3 * n + w)
            model |= {f"{moe}.experts.{e}.w{w}.weight": stack[e] for e in range(3)}
    port["blk.1.attn_k.bias"] = model["model.layers.1.self_attn.k_proj.bias"]
    port["blk.1.ffn_up_exps.weight"] = port["blk.1.ffn_up_exps.weight"][[0, 2, 1]]
    sides = gguf(port, head_count=4, head_count_kv=2), checkpoint(model)
    wrong = ["blk.1.attn_k.bias", "blk.1.ffn_up_exps.weight[1]", "blk.1.ffn_up_exps.weight[2]"]
    assert failures(diff(*sides)) == dict.fromkeys(wrong, "different")
    assert len(failures(diff(*sides[::-1]))) == 3


def test_k_has_its_own_count_of_heads_or_else_that_of_q():
    model = llama(layers=1)
    assert diff(gguf(as_in_gguf(model, 4, 4), head_count=4), checkpoint(model)).passed
    result = diff(gguf(as_in_gguf(model, 4, 4), head_count=4, head_count_kv=2), checkpoint(model))
    assert failures(result) == {"blk.0.attn_k.weight": "different"}
    with pytest.raises(UsageError, match=r"llama\.attention\.head_count in the GGUF"):
        diff(gguf(as_in_gguf(model)), checkpoint(model))


@pytest.mark.parametrize("holder", ["gguf", "original"])
@pytest.mark.parametrize("tied", [True, False])
def test_a_side_with_no_output_matrix_is_held_to_its_embedding(holder, tied):
    model = llama(layers=1)
    full = {**model, "lm_head.weight": model["model.embed_tokens.weight"] * (1 if tied else 2)}
    port, original = (full, model) if holder == "gguf" else (model, full)
    result = diff(gguf(as_in_gguf(port), head_count=4, head_count_kv=2), checkpoint(original))
    assert (len(result.rows), result.passed) == (len(full), tied)
    assert "compared as tied weights" in result.notes[-1]


@pytest.fixture
def with_config(tmp_path):
    def original(arrays, **config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return checkpoint(arrays, beside=files_beside(str(tmp_path / "config.json")))

    return original


def test_the_originals_heads_count_and_not_those_of_the_file_under_test(with_config):
    model = llama(layers=1)
    port = gguf(as_in_gguf(model, 2, 1), head_count=2, head_count_kv=1)
    result = diff(port, with_config(model, num_attention_heads=4, num_key_value_heads=2))
    assert list(failures(result)) == ["blk.0.attn_q.weight", "blk.0.attn_k.weight"]
    assert any("on trust" in note for note in diff(port, checkpoint(model)).notes)


def test_gemmas_norms_must_have_their_one_added():
    norm = normal(8)
    original = checkpoint({"model.norm.weight": norm})
    assert diff(gguf({"output_norm.weight": norm + 1}, "gemma"), original).passed
    assert not diff(gguf({"output_norm.weight": norm}, "gemma"), original).passed
    assert not diff(gguf({"output_norm.weight": norm + 1}, "qwen2"), original).passed


@pytest.mark.parametrize("saved_stacked", [False, True])
def test_the_gate_comes_first_where_experts_are_fused(saved_stacked):
    fused, experts = normal(3, 8, 5), "model.layers.0.mlp.experts"
    original = {f"{experts}.gate_up_proj": fused}
    if not saved_stacked:
        halves = {"gate": fused[:, :4], "up": fused[:, 4:]}
        original = {
            f"{experts}.{e}.{x}_proj.weight": halves[x][e] for e in range(3) for x in halves
        }
    for stored, passes in ((fused, True), (np.roll(fused, 4, 1), False), (fused[:2], False)):
        port = gguf({"blk.0.ffn_gate_up_exps.weight": stored}, "qwen3moe")
        assert diff(port, checkpoint(original)).passed == passes


def test_berts_pooler_may_be_dropped_unless_a_classifier_reads_it():
    original = {"bert.embeddings.LayerNorm.gamma": normal(4), "bert.pooler.dense.bias": normal(5)}
    port = {"token_embd_norm.weight": normal(4)}
    assert diff(gguf(port, "bert"), checkpoint(original)).passed
    original["classifier.weight"] = port["cls.output.weight"] = normal(1, 5)
    result = diff(gguf(port, "bert"), checkpoint(original))
    assert failures(result) == {"bert.pooler.dense.bias": "missing"}


def test_robertas_positions_start_past_its_padding_token(with_config):
    table = normal(10, 4)
    arrays = {"roberta.embeddings.position_embeddings.weight": table}
    original = with_config(arrays, model_type="roberta", pad_token_id=1)
    for stored, passes in ((table[2:], True), (table[:8], False), (table, False)):
        assert diff(gguf({"position_embd.weight": stored}, "bert"), original).passed == passes


def test_only_blocks_past_the_last_layer_may_be_dropped(with_config):
    original = {f"model.layers.{n}.input_layernorm.weight": normal(4, seed=n) for n in range(2)}
    port = gguf({"blk.0.attn_norm.weight": normal(4)}, "deepseek2")
    assert not failures(diff(port, with_config(original, num_hidden_layers=1)))
    assert failures(diff(port, with_config(original, num_hidden_layers=2)))
    assert failures(diff(port, checkpoint(original)))


def test_a_decoder_may_not_lose_the_layers_that_it_has_more_than_its_encoder(with_config):
    names = [f"decoder.block.{n}.layer.0.layer_norm.weight" for n in range(2)]
    original = with_config(dict.fromkeys(names, normal(4)), num_layers=1, num_decoder_layers=2)
    port = gguf({"dec.blk.0.attn_norm.weight": normal(4)}, "t5")
    assert failures(diff(port, original)) == {names[1]: "missing"}


def test_metas_own_names_pair_with_no_reordering():
    original = {"tok_embeddings": normal(5, 8), "output": normal(5, 8, seed=1)}
    original["layers.0.attention.wq"] = normal(8, 8)
    port = dict(zip(("token_embd", "output", "blk.0.attn_q"), original.values(), strict=True))
    port, original = ({f"{name}.weight": side[name] for name in side} for side in (port, original))
    assert diff(gguf(port, head_count=2), checkpoint(original)).passed


def test_an_adapters_heads_are_inferred_and_must_be_of_one_length():
    stem, up = "base_model.model.model.layers.0.self_attn", normal(32, 4)
    adapter = checkpoint({f"{stem}.{x}_proj.lora_B.weight": up for x in "qk"})

    def converted(q, k):
        return gguf({"blk.0.attn_q.weight.lora_b": q, "blk.0.attn_k.weight.lora_b": k})

    result = diff(converted(interleaved(up, 4), interleaved(up, 4)), adapter)
    assert result.passed
    assert "heads of length 8" in result.notes[1]
    assert not diff(converted(interleaved(up, 4), interleaved(up, 2)), adapter).passed
    assert not diff(converted(up, up), adapter).passed


def test_another_architecture_has_a_verdict_only_by_names_or_by_rules():
    arrays = {"token_embd.weight": normal(4, 4), "output_norm.weight": normal(4)}
    names = {"token_embd.weight": "model.embed_tokens.weight", "output_norm.weight": "norm.weight"}
    port, original = gguf(arrays, "novel"), checkpoint({names[n]: arrays[n] for n in names})
    with pytest.raises(UsageError, match=r"architecture novel .* tensorctl match"):
        diff(port, original)
    assert diff(port, checkpoint(arrays)).passed
    assert diff(port, original, DiffOptions(rules=Rules([Rule(*n) for n in names.items()]))).passed
