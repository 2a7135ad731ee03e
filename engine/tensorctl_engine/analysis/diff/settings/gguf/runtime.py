"""What llama.cpp assumes where a GGUF states nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tensorctl_engine.analysis.diff.settings.gguf.splitting import splittings
from tensorctl_engine.formats.settings.config import MOST_LAYERS

Keys = Mapping[str, Any]

TOKENIZER = "tokenizer.ggml."
_OF_EVERY_MODEL = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "attention.scale": 0.0,
    "attention.q_lora_rank": 0,
    "attention.clamp_kqv": 0.0,
    "attention.max_alibi_bias": 0.0,
    "rope.freq_base": 10000.0,
    "rope.scaling.type": "linear",
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
    "rope.scaling.yarn_ext_factor": 1.0,
    "rope.scaling.yarn_log_multiplier": 0.0,
    "rope.scaling.yarn_truncate": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 1,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": False,
    "expert_gating_func": 1,
    "leading_dense_block_count": 0,
    "nextn_predict_layers": 0,
    "attention.temperature_scale": 0.0,
    "rope.scaling.alpha": 0.0,
    "attn_logit_softcapping": 0.0,
    "final_logit_softcapping": 0.0,
    "logit_scale": 1.0,
    "embedding_scale": 1.0,
    "residual_scale": 1.0,
    "pooling_type": 0,
    "ssm.dt_b_c_rms": False,
}
_OF_ARCHITECTURE: dict[str, dict[str, Any]] = {
    "gemma2": {
        "attention.sliding_window": 4096,
        "attention.sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "gemma3": {"attention.sliding_window_pattern": 6, "rope.freq_base_swa": 10000.0},
    "gpt-oss": {"attention.sliding_window_pattern": 2},
    "granite": {"rope.scaling.finetuned": True},  # which there says whether there is any rope
    "olmo2": {"attention.sliding_window_pattern": 4},
    "qwen35": {"full_attention_interval": 4},
}
# Each key on the left has the value of the one on the right, unless it is stated.
_FOLLOWS = {
    "attention.head_count_kv": "attention.head_count",
    "rope.dimension_count": "attention.key_length",
    "attention.key_length_swa": "attention.key_length",
    "attention.value_length_swa": "attention.value_length",
    "rope.dimension_count_swa": "rope.dimension_count",
    "embedding_length_out": "embedding_length",
    "rope.freq_base_swa": "rope.freq_base",
    "rope.scaling.original_context_length": "context_length",
    "rope.scaling.factor": "rope.scale_linear",
    "decoder_block_count": "block_count",
}
_OF_TOKENIZER: dict[str, dict[str, Any]] = {
    "llama": {
        **{"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0},
        **{"add_bos_token": True, "add_space_prefix": True},
    },
    "gpt2": {"bos_token_id": 11, "eos_token_id": 11, "pre": "default"},
    "bert": {
        **{"bos_token_id": 101, "unknown_token_id": 100, "seperator_token_id": 102},
        **{"padding_token_id": 0, "mask_token_id": 103, "normalizer.lowercase": True},
        **{"add_bos_token": True, "add_eos_token": True},
    },
    "t5": {"eos_token_id": 1, "unknown_token_id": 2, "padding_token_id": 0, "add_eos_token": True},
}
_OFF_UNLESS_STATED = (
    *("add_bos_token", "add_eos_token", "add_space_prefix", "remove_extra_whitespaces"),
    "normalizer.lowercase",
)
# The keys that give further tokens at which llama.cpp stops.
STOP_KEYS = tuple(f"{role}_token_id" for role in ("eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
# It stops at these in any case.
_USUAL_STOPS = re.compile(
    r"<\|(eo[tm](_id)?|im_end|end|return|call|endoftext|end_of_text|fim_pad|repo_name|file_sep)\|>|"
    r"<end_of_(turn|utterance)>|</s>|<eos>|[_▁]?<EOT>|\[EO[ST]\]|<.end▁of▁sentence.>|"
    r"<fim[-_]pad>|<reponame>"
)


def under(keys: Keys, start: str) -> dict[str, Any]:
    """The keys that begin with `start`, without it."""
    return {key.removeprefix(start): keys[key] for key in keys if key.startswith(start)}


def model_defaults(architecture: str, stated: Keys) -> dict[str, Any]:
    """`stated`, whose keys are without the architecture's name, with the defaults filled in."""
    filled = {**_OF_EVERY_MODEL, **_OF_ARCHITECTURE.get(architecture, {}), **stated}

    def count(key: str) -> int:
        return value if type(value := filled.get(key)) is int and value > 0 else 0

    def all_but_every(period: int) -> list[bool]:
        layers = min(count("block_count") - count("nextn_predict_layers"), MOST_LAYERS)
        return [(layer + 1) % period != 0 for layer in range(layers)]

    if (heads := count("attention.head_count")) and (width := count("embedding_length")):
        filled.setdefault("attention.key_length", width // heads)
        filled.setdefault("attention.value_length", width // heads)
    for key, leader in _FOLLOWS.items():
        if leader in filled:
            filled.setdefault(key, filled[leader])
    filled.setdefault("rope.scale_linear", filled.setdefault("rope.scaling.factor", 1.0))
    if period := count("attention.sliding_window_pattern"):
        has_window = count("attention.sliding_window")
        filled["attention.sliding_window_pattern"] = all_but_every(period if has_window else 1)
    if period := count("full_attention_interval"):
        filled.setdefault("attention.recurrent_layers", all_but_every(period))
    return filled


def tokenizer_defaults(stated: Keys) -> dict[str, Any]:
    """`stated`, whose keys are without "tokenizer.ggml.", with the defaults filled in."""
    kind = str(stated.get("model"))
    filled = dict.fromkeys(_OFF_UNLESS_STATED, False) | _OF_TOKENIZER.get(kind, {})
    if kind == "gpt2":
        filled["add_bos_token"] = any(stated.get("pre") in row.adding_bos for row in splittings())
    filled |= stated
    filled.setdefault("normalizer.strip_accents", filled["normalizer.lowercase"])
    return filled


def stops_anyway(token: Any, keys: Keys) -> bool:
    """Whether llama.cpp stops at this id with no key for it. `keys` are the tokenizer's."""
    tokens = keys.get("tokens")
    is_listed = isinstance(tokens, list) and type(token) is int and 0 <= token < len(tokens)
    is_usual = is_listed and _USUAL_STOPS.fullmatch(str(keys["tokens"][token]))
    return bool(is_usual or token == keys.get("eos_token_id"))


def with_runtime_defaults(keys: Keys) -> dict[str, Any]:
    """Under their whole names. What `keys` states stays as it is."""
    model = f"{keys.get('general.architecture')}."
    of_model = model_defaults(model[:-1], under(keys, model))
    return {
        **{model + key: value for key, value in of_model.items()},
        **{TOKENIZER + key: v for key, v in tokenizer_defaults(under(keys, TOKENIZER)).items()},
        **{TOKENIZER + key: None for key in (*STOP_KEYS, "suppress_tokens")},
        **keys,
    }
