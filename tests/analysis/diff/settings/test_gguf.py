"""A GGUF's settings against a folder's, and against another GGUF's."""

import math
import struct

import pytest

from tests.analysis.diff.settings.folders import (
    CONFIG,
    TOKENS,
    adding,
    save_folder,
    save_gguf,
    tokenizer,
)

TOKENIZER = "tokenizer.ggml."
BARE = {"model_type": "llama", "rope_theta": 5e5, "rms_norm_eps": 1e-5, "eos_token_id": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
YARN_KEYS = {"type": "yarn", "factor": 4.0, "original_context_length": 16}
YARN_KEYS = {f"llama.rope.scaling.{key}": value for key, value in YARN_KEYS.items()}


def config(**changes):
    return {"config.json": CONFIG | changes}


def compared(cli, keys=(), files=(), tensors=(), *options):
    return cli("diff", save_gguf("m.gguf", keys, tensors), save_folder("hf", files), *options)


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        ({}, {}),
        ({"llama.rope.freq_base": None}, config(rope_theta=10000)),
        ({"llama.attention.head_count_kv": [4, 4], "general.name": "mine"}, {}),
        (YARN_KEYS, config(rope_scaling=YARN)),
        ({f"{TOKENIZER}eos_token_id": 6}, {"generation_config.json": {"eos_token_id": [1, 6]}}),
        ({f"{TOKENIZER}eot_token_id": 6}, {"generation_config.json": {"eos_token_id": [1, 6]}}),
        ({"llama.attention.sliding_window": 64, "llama.unheard_of": 1}, config(sliding_window=64)),
        ({f"{TOKENIZER}pre": "starcoder"}, {}),
        (
            {f"{TOKENIZER}add_bos_token": True},
            {"tokenizer.json": tokenizer(post_processor=adding("<s>", 0))},
        ),
        ({"llama.rope.freq_base": 1.0}, {"config.json": None}),
        ({}, {"config.json": BARE}),
        ({"llama.rope.freq_base": 283461213.0}, config(rope_theta=283461213)),
    ],
)
def test_what_means_the_same_passes(keys, files, cli):
    outcome = compared(cli, keys, files)
    assert outcome.code == 0, outcome.out + outcome.err
    assert "metadata only in" not in outcome.out


@pytest.mark.parametrize(
    ("keys", "files", "words"),
    [
        ({"llama.rope.freq_base": 1e4}, {}, "rope base: 10000, expected 500000"),
        ({"llama.rope.freq_base": None}, {}, "rope base: 10000, expected 500000"),
        ({"llama.attention.layer_norm_rms_epsilon": 1e-6}, {}, "epsilon: 1e-06, expected 1e-05"),
        ({"llama.attention.head_count_kv": 2}, {}, "key-value heads: 2, expected 4"),
        ({"llama.block_count": None}, {}, "layers: none, expected 2"),
        ({}, config(rope_scaling=YARN), 'rope scaling: "none", expected "yarn"'),
        ({}, config(rope_scaling={"type": "dynamic", "factor": 2.0}), 'expected "dynamic"'),
        ({"llama.rope.scaling.factor": 2.0}, {}, 'rope scaling: "linear", expected "none"'),
        (YARN_KEYS, config(rope_scaling=YARN | {"beta_fast": 16}), "beta_fast: 32, expected 16"),
        ({}, config(rope_scaling=LLAMA3), "rope_freqs.weight: none"),
        ({}, config(hidden_act="relu"), 'hidden_act: "silu", expected "relu"'),
        ({}, config(model_type="qwen2"), 'architecture: "llama", expected "qwen2"'),
        (
            {},
            {"tokenizer.json": tokenizer([*TOKENS[:6], "dog"])},
            'token 6 is "cat", expected "dog"',
        ),
        (
            {},
            {"tokenizer.json": tokenizer([*TOKENS, "new"])},
            'token 7 is "[PAD7]", expected "new"',
        ),
        ({f"{TOKENIZER}merges": ["c a"]}, {}, 'merge 1 is none, expected "ca t"'),
        ({f"{TOKENIZER}token_type": [3, 1, 1, 1, 1, 1, 1, 5]}, {}, "normal, expected control"),
        ({f"{TOKENIZER}token_type": None}, {}, "normal, expected control"),
        ({f"{TOKENIZER}eos_token_id": 0}, {}, "eos token: 0 (<s>), expected 1 (</s>)"),
        ({f"{TOKENIZER}eos_token_id": None}, {}, "eos token: 11, expected 1 (</s>)"),
        ({f"{TOKENIZER}eot_token_id": 0}, {}, "eot token: 0 (<s>), expected one of the stop"),
        ({f"{TOKENIZER}fim_pad_token_id": 4}, {}, "fim_pad token: 4"),
        ({f"{TOKENIZER}suppress_tokens": [4]}, {}, "suppress_tokens: [4], expected none"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "softcapping: 30, expected 0"),
        ({"llama.attention.sliding_window": 8}, {}, "sliding_window: 8, expected 0"),
        ({"llama.embedding_length_out": 16}, {}, "length_out: 16, expected 32"),
        ({f"{TOKENIZER}add_bos_token": True}, {}, "add_bos_token: true, expected false"),
        ({f"{TOKENIZER}pre": "gpt-2"}, {}, 'splitting: "gpt-2", expected "smollm"'),
        ({f"{TOKENIZER}pre": None}, {}, 'splitting: "default", expected "smollm"'),
        ({f"{TOKENIZER}model": "llama"}, {}, "tokenizer type"),
        ({f"{TOKENIZER}tokens": None}, {}, "vocabulary: none"),
        ({"tokenizer.chat_template": None}, {}, "chat template: none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_differs_fails_and_is_named(keys, files, words, cli):
    outcome = compared(cli, keys, files)
    assert outcome.code == 1, outcome.err
    assert words in outcome.out


@pytest.mark.parametrize(("stop", "code"), [(6, 2), (50256, 0)])
def test_a_stop_token_that_the_gguf_can_run_past_leaves_no_verdict(stop, code, cli):
    outcome = compared(cli, {}, {"generation_config.json": {"eos_token_id": [1, stop]}})
    assert (outcome.code, "stop token 6 (cat)" in outcome.err) == (code, code == 2)
    assert cli("diff", "m.gguf", "hf", "--skip", "stop tokens").code == 0


def test_a_gguf_may_be_expected(cli):
    outcome = cli("diff", save_folder("hf"), save_gguf("m.gguf", {"llama.rope.freq_base": 1e4}))
    assert "rope base: 500000, expected 10000" in outcome.out


@pytest.mark.parametrize(("last", "code"), [(8, 0), (7.9, 1), (math.nan, 1)])
def test_llama_3_rope_factors_are_computed_from_the_config(last, code, cli):
    turns = 512 / (2 * math.pi * 5e5**0.25)  # of the one frequency between the two limits
    between = 1 / ((1 - (turns - 1) / 3) / 8 + (turns - 1) / 3)
    table = {"rope_freqs.weight": [1, between, 8, last]}
    assert compared(cli, {}, config(rope_scaling=LLAMA3), table).code == code


@pytest.mark.parametrize(("factor", "code"), [(8, 0), (math.nan, 1), (0, 1)])
def test_rope_factors_without_a_config_must_be_positive(factor, code, cli):
    table = {"rope_freqs.weight": [1, factor]}
    assert compared(cli, {}, {"config.json": None}, table).code == code


def test_there_must_be_a_token_for_each_row_of_the_embedding(cli):
    outcome = compared(cli, {}, {}, {"token_embd.weight": [[1.0] * 32] * 7}, "--allow-extra")
    assert "tokens for the embedding: 8, expected 7" in outcome.out


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        ({f"{TOKENIZER}pre": "unheard-of"}, {}),
        (
            {},
            {"tokenizer.json": tokenizer(pre_tokenizer={"type": "ByteLevel", "use_regex": False})},
        ),
    ],
)
def test_splitting_that_is_not_known_has_no_verdict(keys, files, cli):
    outcome = compared(cli, keys, files)
    assert outcome.code == 2
    assert "--skip 'splitting'" in outcome.err
    assert cli("diff", "m.gguf", "hf", "--skip", "splitting").code == 0


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        ({f"{TOKENIZER}tokens": [1, 2]}, {}),
        ({f"{TOKENIZER}token_type": [1]}, {}),
        ({f"{TOKENIZER}model": ["gpt2"]}, {}),
        ({}, config(partial_rotary_factor="half")),
    ],
)
def test_a_setting_of_the_wrong_type_has_no_verdict(keys, files, cli):
    assert compared(cli, keys, files).code == 2


def pieces(scores):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    types = [3, 3, 1, 1, 1, 1, 1]
    listed = (
        field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", score) + bytes([0x18, kind]))
        for text, score, kind in zip(TOKENS, scores, types, strict=True)
    )
    return b"".join(listed) + field(2, b"\x18\2") + field(3, field(1, b"identity"))


def test_sentencepiece(cli):
    scores = [0.0, 0.0, -1.0, -2.0, -3.0, -4.0, -5.5]
    keys = {"model": "llama", "pre": "default", "merges": None, "scores": [*scores, -1e4]}
    save_gguf("m.gguf", {TOKENIZER + key: value for key, value in keys.items()})
    for name, data, code, words in [
        ("right", pieces(scores), 0, "settings agree"),
        ("other", pieces([*scores[:6], -1.5]), 1, "token scores, id 6: -5.5, expected -1.5"),
        ("cut", pieces(scores)[:40], 2, "tokenizer.model is damaged"),
    ]:
        folder = save_folder(name, {"tokenizer.json": None, "tokenizer.model": data})
        outcome = cli("diff", "m.gguf", folder)
        assert outcome.code == code
        assert words in outcome.out + outcome.err
    assert cli("diff", "other", "right").code == 1


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.name": "mine", "general.file_type": 7, "llama.unheard_of": 1}, None),
        ({"llama.attention.head_count_kv": 4, f"{TOKENIZER}add_bos_token": False}, None),
        ({"llama.rope.freq_base": None}, "freq_base: 10000, expected 500000"),
        ({f"{TOKENIZER}eot_token_id": 1}, None),
        ({f"{TOKENIZER}eot_token_id": 0}, "eot_token_id: 0, expected none"),
        ({"tokenizer.chat_template.tool_use": "a"}, "tool_use"),
        ({"llama.rope.scale_linear": 2.0}, "scale_linear: 2, expected 1"),
        ({"llama.attention.clamp_kqv": 8.0}, "clamp_kqv: 8, expected 0"),
        ({"llama.attention.max_alibi_bias": 8.0}, "max_alibi_bias: 8, expected 0"),
        ({f"{TOKENIZER}add_bos_token": True}, "add_bos_token: true, expected false"),
        (
            {f"{TOKENIZER}tokens": [*TOKENS[:6], "dog", "[PAD7]"]},
            'token 6 is "dog", expected "cat"',
        ),
    ],
)
def test_two_ggufs(keys, words, cli):
    outcome = cli("diff", save_gguf("a.gguf", keys), save_gguf("e.gguf"))
    assert outcome.code == bool(words)
    assert (words or "settings agree") in outcome.out


@pytest.mark.parametrize(("pooling_type", "code"), [(1, 0), (2, 1), (None, 1)])
def test_the_pooling_of_an_embedding_model(pooling_type, code, cli):
    files = {
        "modules.json": [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}],
        "1_Pooling/config.json": {
            "pooling_mode_cls_token": False,
            "pooling_mode_mean_tokens": True,
        },
    }
    assert compared(cli, {"llama.pooling_type": pooling_type}, files).code == code
