"""The configs and tokenizers of two folders."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.analysis.diff.settings.folders import (
    BYTE_LEVEL,
    CONFIG,
    FILES,
    NORM,
    TEMPLATE,
    TOKENS,
    adding,
    save_folder,
    tokenizer,
    without,
)

OF_TOKENIZER = FILES["tokenizer_config.json"]
PETS = {"id2label": {"0": "cat", "1": "dog"}}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}


def config(*lost, **changes):
    return {"config.json": without(CONFIG, *lost) | changes}


def stopping_at(ids):
    return {"generation_config.json": {"eos_token_id": ids, "temperature": len(str(ids))}}


def generating(**keys):
    return {"generation_config.json": {"eos_token_id": 1, **keys}}


def prompting(**prompts):
    return {"config_sentence_transformers.json": {"prompts": prompts}}


def splitting_by(**keys):
    return {"tokenizer_config.json": OF_TOKENIZER | keys}


def cutting_at(length):
    return {"tokenizer.json": tokenizer(truncation={"max_length": length, "direction": "Right"})}


def falling_back(tab):
    fields = tokenizer([*TOKENS, tab])
    return fields | {"model": fields["model"] | {"byte_fallback": True}}


def compared(cli, actual, expected=(), *options):
    return cli("diff", save_folder("actual", actual), save_folder("expected", expected), *options)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (config("rope_theta", rope_parameters={"rope_theta": 5e5, "rope_type": "default"}), {}),
        (config(rms_norm_eps=9.999999747378752e-06), {}),
        (config(head_dim=8, num_key_value_heads=4, mlp_bias=False, never_heard_of=3), {}),
        ({}, config(head_dim=8, hidden_act="silu", rope_scaling=None)),
        (config(dtype="float16", transformers_version="5"), config(torch_dtype="bfloat16")),
        (
            config("rope_theta", rope_parameters={"rope_theta": 5e5, "rope_type": "yarn", **YARN}),
            config(rope_scaling={"type": "yarn", **YARN}),
        ),
        (stopping_at([5, 1]) | config(eos_token_id=[1, 5]), stopping_at([1, 5])),
        (stopping_at(1), {}),
        (generating(stop_strings=["a", "b"]), generating(stop_strings=["b", "a"])),
        (prompting(query="q: ", document=""), prompting(query="q: ")),
        ({"config.json": {"dtype": "float16"}}, {}),
        ({}, config(max_length=20, num_beams=4)),
        (config(**PETS, label2id={"cat": "0", "dog": "1"}), config(**PETS)),
        (splitting_by(model_max_length=1e30), splitting_by(model_max_length=10**30)),
        (splitting_by(padding_side="left") | cutting_at(8), {}),
        (
            splitting_by(model_max_length=256) | cutting_at(256),
            splitting_by(model_max_length=512)
            | cutting_at(128)
            | {"sentence_bert_config.json": {"max_seq_length": 256}},
        ),
        (
            splitting_by(tokenizer_class="BertTokenizer"),
            splitting_by(tokenizer_class="DistilBertTokenizerFast"),
        ),
        (
            {"preprocessor_config.json": {"size": {"height": 8, "width": 8}, "do_rescale": True}},
            {"preprocessor_config.json": {"size": 8}},
        ),
        ({"config.json": b"\xef\xbb\xbf" + json.dumps(CONFIG).encode()}, {}),
        ({"config.json": None, "tokenizer.json": None, "tokenizer_config.json": None}, {}),
        ({"tokenizer.json": falling_back("\t")}, {"tokenizer.json": falling_back("<0x09>")}),
        ({"tokenizer.json": tokenizer(merges=[["c", "a"], ["ca", "t"]])}, {}),
        ({"tokenizer.json": tokenizer(post_processor=BYTE_LEVEL, truncation={"stride": 0})}, {}),
        (
            {
                "tokenizer_config.json": without(OF_TOKENIZER, "chat_template"),
                "chat_template.jinja": TEMPLATE.replace("\n", "\r\n") + "\n",
            },
            {},
        ),
    ],
)
def test_the_same_in_other_words_passes(actual, expected, cli):
    outcome = compared(cli, actual, expected)
    assert outcome.code == 0, outcome.out + outcome.err


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (config(rope_theta=10000), {}, "rope base: 10000, expected 500000"),
        (config("rope_theta"), {}, "rope base: 10000, expected 500000 (ACTUAL does not state it)"),
        (config(rope_parameters={"rope_theta": 1e4}), {}, "rope base"),
        ({}, config(rope_scaling={"rope_type": "yarn", **YARN}), 'expected "yarn"'),
        (config(rope_scaling={"type": "linear", "factor": 2}), {}, 'rope scaling: "linear"'),
        (config(hidden_act="relu"), {}, 'hidden_act: "relu", expected "silu"'),
        (config(num_key_value_heads=2), {}, "key-value heads: 2, expected 4"),
        ({}, config(never_heard_of=3), "never_heard_of: none, expected 3"),
        (config(rms_norm_eps=1e-50), config(rms_norm_eps=1e-60), "norm epsilon"),
        (
            config(id2label={"0": "dog", "1": "cat"}),
            config(id2label={"0": "cat", "1": "dog"}),
            'id2label, item 0: "dog", expected "cat"',
        ),
        (
            config(text_config={"model_type": "gemma2", "sliding_window": 8}),
            config(text_config={"model_type": "gemma2"}),
            "text_config.sliding window: 8, expected 4096",
        ),
        (config(top_k=1), config(top_k=2), "top_k: 1, expected 2"),
        (config(**PETS, label2id={"cat": 1, "dog": 0}), config(**PETS), "label2id, item cat: 1"),
        (generating(lang_to_id={"de": 5}), generating(lang_to_id={"de": 4}), "item de: 5, exp"),
        (splitting_by(padding_side="right"), splitting_by(padding_side="left"), "padding_side"),
        (splitting_by(truncation_side="left"), splitting_by(truncation_side="right"), "truncation"),
        (splitting_by(model_max_length=8), splitting_by(model_max_length=1e30), '"no limit"'),
        (cutting_at(8), cutting_at(128), "model_max_length: 8, expected 128"),
        (
            splitting_by(tokenizer_class="LlamaTokenizer"),
            splitting_by(tokenizer_class="GPT2Tokenizer"),
            "tokenizer_class",
        ),
        (config(n_positions=8), config(n_positions=64), "n_positions: 8, expected 64"),
        (
            {"preprocessor_config.json": {"size": {"height": 8, "width": 4}}},
            {"preprocessor_config.json": {"size": 8}},
            "preprocessor_config/size: ",
        ),
        ({"tokenizer.json": None, "chat_template.jinja": "a"}, {"tokenizer.json": None}, "chat"),
        (stopping_at(1), stopping_at([1, 5]), "stop tokens: [1], expected [1, 5]"),
        ({}, stopping_at([1, 5]), "stop tokens: [1], expected [1, 5]"),
        (stopping_at(5) | {"config.json": None}, stopping_at(1), "stop tokens: [5], expected [1]"),
        (generating(), generating(stop_strings=["a"]), 'stop strings: none, expected ["a"]'),
        (
            generating(decoder_start_token_id=0),
            generating(decoder_start_token_id=2),
            "start token: 0, expected 2",
        ),
        (prompting(), prompting(query="q: "), 'none, expected "q: "'),
        *(
            ({file: {"mean": 0.4}}, {file: {"mean": 0.5}}, "mean: 0.4, expected 0.5")
            for file in ("video_preprocessor_config.json", "open_clip_config.json")
        ),
        ({"unet/config.json": {"eps": 1}}, {"unet/config.json": {"eps": 2}}, "unet/eps: 1"),
        (
            {"adapter_config.json": {"lora_alpha": 8, "target_modules": ["q", "v"]}},
            {"adapter_config.json": {"lora_alpha": 16, "target_modules": ["v", "q"]}},
            "lora alpha: 8, expected 16\nif",
        ),
        (
            {"tokenizer.json": tokenizer([*TOKENS[:6], "dog"])},
            {},
            'token 6 is "dog", expected "cat"',
        ),
        ({"tokenizer.json": tokenizer(TOKENS[:6])}, {}, 'token 6 is none, expected "cat"'),
        ({"tokenizer.json": tokenizer(merges=["ca t", "c a"])}, {}, 'merge 0 is "ca t"'),
        ({"tokenizer.json": tokenizer(pre_tokenizer=BYTE_LEVEL)}, {}, "splitting: ByteLevel, exp"),
        ({"tokenizer.json": tokenizer(normalizer={"type": "NFKC"})}, {}, "normalising: NFKC"),
        (
            {"tokenizer.json": tokenizer(post_processor=adding("<s>", 0))},
            {},
            '"<s> A", expected "A"',
        ),
        (
            {
                "tokenizer.json": tokenizer(
                    added_tokens=[{"id": 1, "content": "</s>", "special": False}]
                )
            },
            {},
            "added tokens, id 1: added, expected added, special",
        ),
        ({"tokenizer_config.json": OF_TOKENIZER | {"eos_token": "<s>"}}, {}, 'eos token: "<s>"'),
        ({"special_tokens_map.json": {"eos_token": {"content": "<s>"}}}, {}, 'eos token: "<s>"'),
        ({"tokenizer_config.json": OF_TOKENIZER | {"add_bos_token": True}}, {}, "add_bos_token"),
        ({"tokenizer_config.json": OF_TOKENIZER | {"extra_special_tokens": ["<x>"]}}, {}, '"<x>"'),
        (
            {},
            {"tokenizer_config.json": OF_TOKENIZER | {"additional_special_tokens": ["ca"]}},
            "added tokens, id 5: an ordinary token",
        ),
        ({"chat_template.jinja": TEMPLATE.replace("</s>", "")}, {}, "chat template, line 2: "),
        ({"tokenizer_config.json": without(OF_TOKENIZER, "chat_template")}, {}, "template: none"),
        ({"vocab.txt": "a\nb\n"}, {"vocab.txt": "a\nc\n"}, 'vocab.txt: vocabulary, item 1: "b"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_differs_fails_and_is_named(actual, expected, words, cli):
    outcome = compared(cli, actual, expected)
    assert outcome.code == 1, outcome.err
    assert words in outcome.out


@pytest.mark.parametrize(
    ("file", "content", "group"),
    [
        ("config.json", json.dumps(CONFIG)[:-9], "config"),
        ("config.json", [], "config"),
        ("config.json", CONFIG | {"rope_scaling": 3}, "config"),
        ("generation_config.json", "", "config"),
        ("tokenizer.json", json.dumps(tokenizer())[:-9], "tokenizer"),
        ("tokenizer.json", {}, "tokenizer"),
        ("tokenizer.json", tokenizer(merges=[3]), "tokenizer"),
        ("tokenizer.json", tokenizer(added_tokens=[{"id": -1, "content": "a"}]), "tokenizer"),
        ("tokenizer.json", tokenizer(post_processor={"type": "New"}), "tokenizer"),
        ("tokenizer_config.json", {"eos_token": 1}, "tokenizer"),
        ("chat_template.jinja", b"\xff", "tokenizer"),
    ],
)
def test_a_damaged_file_is_named_and_gives_no_verdict(file, content, group, cli):
    outcome = compared(cli, {file: content})
    assert outcome.code == 2
    assert f"{file} is damaged" in outcome.err
    if file != "config.json":  # which also says how the weights are stored
        assert f"--skip {group}" in outcome.err
        assert cli("diff", "actual", "expected", "--skip", group).code == 0


def test_a_tokenizer_that_cannot_be_read_passes_only_as_a_copy(cli):
    assert compared(cli, {"tekken.json": "1"}, {"tekken.json": "2"}).code == 2
    assert cli("diff", "actual", "expected", "--skip", "tekken.json").code == 0
    assert cli("diff", save_folder("copy", {"tekken.json": "2"}), "expected").code == 0


def test_a_tokenizer_without_its_vocabulary_has_no_verdict(cli):
    assert compared(cli, {"tokenizer.json": None}).code == 2


def test_only_and_skip_choose_among_settings(cli):
    outcome = compared(cli, config(rope_theta=1.0), {}, "--json")
    (row,) = (row for row in outcome.json["settings"] if not row["agrees"])
    assert (row["name"], row["actual"], row["expected"]) == ("rope base", 1, 500000)
    for options, code in [
        (["--skip", "rope base"], 0),
        (["--skip", "rope_theta"], 0),
        (["--skip", "config"], 0),
        (["--skip", "tokenizer"], 1),
        (["--only", "model.*"], 0),
        (["--only", "heads"], 0),
        (["--only", "rope*"], 1),
        (["--expect", "verdict=identical"], 1),
    ]:
        assert cli("diff", "actual", "expected", *options).code == code, options


def test_the_last_line_counts_the_settings(cli):
    assert compared(cli, config(rope_theta=1.0)).out.endswith(" settings agree, 1 differs\n")
    bare = cli("diff", "actual/model.safetensors", "expected")
    assert bare.code == 0
    assert bare.out.endswith("no settings were compared\n")


@pytest.mark.parametrize(("input_scale", "code"), [(0.5, 0), (0, 1), (np.nan, 1)])
def test_an_activation_scale_is_never_extra_but_must_be_positive(input_scale, code, cli):
    weight = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)
    scale = abs(weight).max(axis=1, keepdims=True) / 127
    parts = {"fc.weight": np.rint(weight / scale).astype(np.int8), "fc.weight_scale": scale}
    save_file({"fc.weight": weight}, "original.safetensors")
    save_file(parts | {"fc.input_scale": np.float32([input_scale])}, "int8.safetensors")
    words = "diff", "int8.safetensors", "original.safetensors", "--dequantize"
    assert cli(*words).code == (code or 2)
    outcome = cli(*words, "--skip", "calibration")
    assert outcome.code == code
    assert ("expected a positive number" in outcome.out) == bool(code)


def test_an_adapters_config_that_was_left_in_a_model_gives_no_verdict(cli):
    outcome = compared(cli, {"adapter_config.json": {"r": 8}}, {})
    assert (outcome.code, "--skip 'adapter_config.json'" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("file", "ours", "theirs", "code", "words"),
    [
        ("config.yaml", "eps: 0.1", "eps: 0.2", 2, "config.yaml differs"),
        ("voice.onnx.json", {"audio": {"rate": 8}}, {"audio": {"rate": 16}}, 2, "audio.rate (8, "),
        ("genai_config.json", '{"a": 1, "b": 2}', '{"b":2,"a":1}', 0, "agree"),
        ("training_args.json", {"lr": 0.1}, {"lr": 0.2}, 0, "agree"),
        ("eval_results.json", {"loss": 0.1}, {"loss": 0.2}, 0, "logs and do not count"),
    ],
)
def test_another_file_that_a_runtime_may_load_must_be_the_same(
    file, ours, theirs, code, words, cli
):
    outcome = compared(cli, {file: ours}, {file: theirs})
    assert (outcome.code, words in " ".join((outcome.out + outcome.err).split())) == (code, True)
    assert cli("diff", "actual", "expected", "--skip", file).code == 0


TABLE = np.arange(64, dtype=np.float32).reshape(2, 32)
HEAD = {"lm_head.weight": TABLE}


@pytest.mark.parametrize(
    ("ours", "theirs", "ties", "code"),
    [
        ({}, HEAD, (True, True), 0),
        (HEAD, {}, (False, True), 0),
        ({"lm_head.weight": TABLE + 1}, {}, (False, True), 1),
        ({}, {"lm_head.weight": TABLE + 1}, (True, True), 1),
        ({}, HEAD, (False, False), 1),
        ({}, {}, (False, True), 1),
        (HEAD, HEAD, (True, False), 1),
        ({}, {"embeddings.position_ids": np.arange(8), "h.0.attn.bias": TABLE}, (True, True), 0),
        ({}, {"h.0.attn.bias": NORM}, (True, True), 1),
    ],
)
def test_a_folder_need_not_hold_what_its_loader_ties_or_computes(ours, theirs, ties, code, cli):
    for name, more, is_tied in zip(("actual", "expected"), (ours, theirs), ties, strict=True):
        save_folder(name, config(tie_word_embeddings=is_tied))
        save_file({"model.embed_tokens.weight": TABLE, **more}, f"{name}/model.safetensors")
    assert cli("diff", "actual", "expected").code == code


def test_rules_may_still_name_what_needs_no_partner(cli):
    save_folder("expected", config(tie_word_embeddings=True))
    weights = {"model.embed_tokens.weight": TABLE, "embeddings.position_ids": np.arange(8)}
    save_file(weights, "expected/model.safetensors")
    save_file({"wte": TABLE, **HEAD}, "port.safetensors")
    rules = (
        f'[[rule]]\nactual = "{name}"\nexpected = "model.embed_tokens.weight"'
        for name in ("wte", *HEAD)
    )
    Path("rules.toml").write_text("\n".join(['version = 1\nleave_out = ["*_ids"]', *rules]))
    assert cli("diff", "port.safetensors", "expected", "--rules", "rules.toml").code == 0
    assert cli("match", "port.safetensors", "expected").code == 0


def embedding_model(*lost, mode="mean_tokens", then=()):
    modules = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]
    modules += [{"path": f"2_{kind}", "type": f"models.{kind}"} for kind in then]
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {f"pooling_mode_{mode}": True},
        "sentence_bert_config.json": {"max_seq_length": 8},
    }
    return without(files, *lost)


PIPELINE = {
    "model_index.json": {"scheduler": ["diffusers", "DDIMScheduler"]},
    "scheduler/scheduler_config.json": {"beta_end": 0.012},
}


@pytest.mark.parametrize(
    ("ours", "theirs", "lost"),
    [
        *((embedding_model(name), embedding_model(), name) for name in embedding_model()),
        *((without(PIPELINE, name), PIPELINE, name) for name in PIPELINE),
        ({}, embedding_model(mode="cls_token"), "modules.json"),
        ({}, embedding_model(then=["Normalize"]), "modules.json"),
    ],
)
def test_a_model_that_lost_a_part_of_its_assembly_has_no_verdict(cli, ours, theirs, lost):
    result = compared(cli, ours, theirs)
    assert (result.code, lost in result.err) == (2, True)
    assert cli("diff", "actual", "expected", "--skip", lost).code == 0


def test_a_model_that_pools_by_the_mean_may_be_saved_without_its_assembly(cli):
    assert compared(cli, {}, embedding_model()).code == 0
