"""A LoRA GGUF's alpha, and what merging an adapter may change in a model's settings."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.analysis.diff.settings.folders import CONFIG, FILES, TOKENS, save_folder, tokenizer

MODULE = "model.layers.0.self_attn.v_proj"
DOWN, UP = np.eye(4, 8, dtype=np.float32), np.eye(8, 4, dtype=np.float32)


def save_adapter(files=(), **changes):
    Path("adapter").mkdir()
    stem = f"base_model.model.{MODULE}"
    factors = {f"{stem}.lora_A.weight": DOWN, f"{stem}.lora_B.weight": UP}
    save_file(factors, "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, **changes}
    for name, fields in {"adapter_config.json": config, **dict(files)}.items():
        Path("adapter", name).write_text(json.dumps(fields))
    return "adapter"


@pytest.mark.parametrize(
    ("changes", "words"),
    [({}, None), ({"lora_alpha": 4}, "8, expected 4"), ({"use_rslora": True}, "8, expected 16")],
)
def test_the_alpha_of_a_lora_gguf(changes, words, cli):
    writer = gguf.GGUFWriter("lora.gguf", "llama")
    writer.add_type("adapter")
    writer.add_float32("adapter.lora.alpha", 8)
    writer.add_tensor("blk.0.attn_v.weight.lora_a", DOWN)
    writer.add_tensor("blk.0.attn_v.weight.lora_b", UP)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    outcome = cli("diff", "lora.gguf", save_adapter(**changes))
    assert outcome.code == bool(words)
    assert (f"lora alpha: {words}" if words else "1 setting agrees") in outcome.out


GROWN = {"tokenizer.json": tokenizer([*TOKENS, "new"])}


@pytest.mark.parametrize(
    ("merged", "code"),
    [(GROWN, 0), ({}, 1), (GROWN | {"config.json": CONFIG | {"rope_theta": 1.0}}, 1)],
)
def test_a_merge_must_have_the_adapters_tokenizer_and_the_bases_config(merged, code, cli):
    for folder, files, scale in (("base", {}, 0), ("merged", merged, 2)):
        weights = {f"{MODULE}.weight": 1 + scale * UP @ DOWN}
        save_file(weights, f"{save_folder(folder, files)}/model.safetensors")
    adapter = save_adapter(GROWN | {"tokenizer_config.json": FILES["tokenizer_config.json"]})
    outcome = cli("diff", "merged", "base", "--lora", adapter)
    assert outcome.code == code, outcome.out + outcome.err
