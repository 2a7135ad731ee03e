"""For each GGUF architecture, which of its keys say what a config says."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorctl_engine.analysis.diff.settings.gguf.runtime import Keys
from tensorctl_engine.formats.settings.config import MOST_LAYERS, Config


class Row(NamedTuple):
    """A key, and the setting that it repeats. Both sides have their defaults filled in."""

    key: str  # without the architecture's name
    source: str  # in the config
    # The value that the key must have, where that is not the source's own. None is no demand.
    needs: Callable[[Config], Any] | None = None
    # What llama.cpp makes of the key, where that is not its own value.
    means: Callable[[Keys], Any] | None = None
    optional: bool = False  # whether llama.cpp does without it


class Builtin(NamedTuple):
    """A setting that no key carries, as llama.cpp has it built in."""

    source: str
    values: Callable[[Keys], Sequence[Any]]  # each that comes to the same


class Architecture(NamedTuple):
    model_types: str  # those of transformers, with spaces between them
    rows: Sequence[Row]
    builtins: Sequence[Builtin] = ()
    ignores_window: bool = False


def _scaling(config: Config) -> str:
    """Llama 3's scaling and LongRoPE are not named in a GGUF, but stored as tables."""
    kind = config["rope_scaling.rope_type"]
    is_idle = kind in ("linear", "yarn") and config.get("rope_scaling.factor") == 1
    return "none" if is_idle or kind in ("default", "mrope", "llama3", "longrope") else str(kind)


def _stated_scaling(keys: Keys) -> str:
    kind = keys["rope.scaling.type"]
    return "none" if kind == "longrope" or keys["rope.scaling.factor"] in (0, 1) else str(kind)


def _under_yarn(source: str, default: Any = None) -> Callable[[Config], Any]:
    return lambda config: config.get(source, default) if _scaling(config) == "yarn" else None


def _original_context(config: Config) -> Any:
    is_scaled = config["rope_scaling.rope_type"] in ("yarn", "longrope")
    if not is_scaled and config.get("model_type") != "phi3":
        return None
    return config.get("original_max_position_embeddings", config["max_position_embeddings"])


def _longrope_attention(config: Config) -> Any:
    if config["rope_scaling.rope_type"] != "longrope":
        return 1.0
    original = _original_context(config)
    factor = config.get("rope_scaling.factor", config["max_position_embeddings"] / original)
    usual = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    return config.get("rope_scaling.attention_factor", usual)


def _or_zero(source: str) -> Callable[[Config], Any]:
    return lambda config: config.get(source) or 0


def _layers_of(kind: str) -> Callable[[Config], list[bool]]:
    def marks(config: Config) -> list[bool]:
        if types := config.get("layer_types"):
            return [each == kind for each in types]
        return [False] * min(int(config["num_hidden_layers"]), MOST_LAYERS)

    return marks


def _layer_count(keys: Keys) -> int:
    count: int = keys["block_count"] - keys["nextn_predict_layers"]
    return count


def _gemma_query_scalar(layers_of_27b: int) -> Builtin:
    def scalar(keys: Keys) -> list[int]:
        if keys["block_count"] == layers_of_27b:
            return [keys["embedding_length"] // keys["attention.head_count"]]
        return [keys["attention.key_length"]]

    return Builtin("query_pre_attn_scalar", scalar)


def _always(source: str, *values: Any) -> Builtin:
    return Builtin(source, lambda _: values)


_WIDTH = Row("embedding_length", "hidden_size")
_LAYERS = Row("block_count", "num_hidden_layers", means=_layer_count)
_HEADS = Row("attention.head_count", "num_attention_heads")
_RMS_EPSILON = Row("attention.layer_norm_rms_epsilon", "rms_norm_eps")
_ROPE_BASE = Row("rope.freq_base", "rope_theta")
_USED_EXPERTS = Row("expert_used_count", "num_experts_per_tok", _or_zero("num_experts_per_tok"))
_CONTEXT = Row("context_length", "max_position_embeddings")
_FEED_FORWARD = Row("feed_forward_length", "intermediate_size")
_VOCABULARY = Row("vocab_size", "vocab_size", optional=True)
_HEAD_SIZES = (Row("attention.key_length", "head_dim"), Row("attention.value_length", "head_dim"))
_ROPE_SCALING = (
    Row("rope.scaling.type", "rope_scaling.rope_type", _scaling, _stated_scaling),
    Row(
        "rope.scaling.factor",
        "rope_scaling.factor",
        lambda config: None if _scaling(config) == "none" else config["rope_scaling.factor"],
    ),
    Row(
        "rope.scaling.original_context_length",
        "original_max_position_embeddings",
        _original_context,
    ),
    Row("rope.scaling.attn_factor", "rope_scaling.attention_factor", _longrope_attention),
    *(
        Row(
            f"rope.scaling.yarn_{key}",
            f"rope_scaling.{source}",
            _under_yarn(f"rope_scaling.{source}"),
        )
        for key, source in {
            "attn_factor": "attention_factor",
            "ext_factor": "extrapolation_factor",
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
            "truncate": "truncate",
        }.items()
    ),
)
_BLOCKS = (
    *(_WIDTH, _LAYERS, _CONTEXT, _HEADS, _RMS_EPSILON, _ROPE_BASE, *_ROPE_SCALING, _VOCABULARY),
    Row("expert_count", "num_experts", _or_zero("num_experts")),
    _USED_EXPERTS,
    Row(
        "attention.causal",
        "is_causal",
        lambda config: config.get("is_causal", not config.get("use_bidirectional_attention")),
    ),
)
_ATTENTION = (
    *_HEAD_SIZES,
    Row("attention.head_count_kv", "num_key_value_heads"),
    Row(
        "rope.dimension_count",
        "partial_rotary_factor",
        lambda config: int(config["head_dim"] * config["partial_rotary_factor"]),
    ),
)
_DECODER = (*_BLOCKS, *_ATTENTION, _FEED_FORWARD)
_EXPERT_SIZE = Row("expert_feed_forward_length", "moe_intermediate_size", optional=True)
_WINDOW = Row("attention.sliding_window", "sliding_window", _or_zero("sliding_window"))
_WINDOWED_LAYERS = (
    _WINDOW,
    Row("attention.sliding_window_pattern", "layer_types", _layers_of("sliding_attention")),
    Row(
        "rope.freq_base_swa",
        "rope_local_base_freq",
        lambda config: config.get("rope_local_base_freq", config["rope_theta"]),
    ),
)
_FINAL_CAP = Row(
    "final_logit_softcapping", "final_logit_softcapping", _or_zero("final_logit_softcapping")
)
_SILU = _always("hidden_act", "silu", "swish")
# ggml has one GELU, which stands for all.
_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu", "gelu_fast")

# Where the architecture is not known, only these are taken to mean what they usually do.
USUAL_ROWS = (_WIDTH, _HEADS, _RMS_EPSILON, _ROPE_BASE, _USED_EXPERTS, _FINAL_CAP)

ARCHITECTURES = {
    "llama": Architecture("llama mistral mixtral", _DECODER, [_SILU], ignores_window=True),
    "qwen2": Architecture("qwen2", _DECODER, [_SILU], ignores_window=True),
    "qwen3": Architecture("qwen3", _DECODER, [_SILU], ignores_window=True),
    "qwen2moe": Architecture(
        "qwen2_moe",
        [
            *_DECODER,
            _EXPERT_SIZE,
            Row(
                "expert_shared_feed_forward_length",
                "shared_expert_intermediate_size",
                optional=True,
            ),
        ],
        [_SILU, _always("norm_topk_prob", False)],
        ignores_window=True,
    ),
    "qwen3moe": Architecture(
        "qwen3_moe",
        [*_DECODER, _EXPERT_SIZE],
        [_SILU, _always("norm_topk_prob", True)],
        ignores_window=True,
    ),
    "qwen35": Architecture(
        "qwen3_5 qwen3_5_text",
        [
            *_DECODER,
            Row("ssm.conv_kernel", "linear_conv_kernel_dim"),
            Row("ssm.state_size", "linear_key_head_dim"),
            Row("ssm.group_count", "linear_num_key_heads"),
            Row("ssm.time_step_rank", "linear_num_value_heads"),
            Row(
                "ssm.inner_size",
                "linear_value_head_dim",
                lambda config: config["linear_value_head_dim"] * config["linear_num_value_heads"],
            ),
            Row(
                "attention.recurrent_layers",
                "layer_types",
                _layers_of("linear_attention"),
                lambda keys: keys["attention.recurrent_layers"][: _layer_count(keys)],
            ),
            Row(
                "rope.dimension_sections",
                "rope_scaling.mrope_section",
                lambda config: [*config.get("rope_scaling.mrope_section", [11, 11, 10]), 0, 0][:4],
            ),
        ],
        [_SILU],
    ),
    "gemma": Architecture("gemma", _DECODER, [_always("hidden_act", *_GELUS)]),
    "gemma2": Architecture(
        "gemma2",
        [
            *(*_DECODER, *_WINDOWED_LAYERS, _FINAL_CAP),
            Row(
                "attn_logit_softcapping",
                "attn_logit_softcapping",
                _or_zero("attn_logit_softcapping"),
            ),
        ],
        [_always("hidden_activation", *_GELUS), _gemma_query_scalar(46)],
    ),
    "gemma3": Architecture(
        "gemma3 gemma3_text",
        [*_DECODER, *_WINDOWED_LAYERS, _FINAL_CAP],
        [
            _always("hidden_activation", *_GELUS),
            _always("rope_local_scaling.rope_type", "default"),
            _gemma_query_scalar(62),
        ],
    ),
    "phi3": Architecture("phi3", [*_DECODER, _WINDOW], [_SILU], ignores_window=True),
    "gpt2": Architecture(
        "gpt2",
        [
            *(_WIDTH, _LAYERS, _CONTEXT, _HEADS, _FEED_FORWARD),
            Row("attention.layer_norm_epsilon", "layer_norm_epsilon"),
            Row("attention.causal", "is_causal", lambda _: True),
        ],
        [
            _always("activation_function", *_GELUS),
            _always("scale_attn_weights", True),
            _always("scale_attn_by_inverse_layer_idx", False),
        ],
    ),
    "olmo2": Architecture("olmo2 olmo3", [*_DECODER, *_WINDOWED_LAYERS], [_SILU]),
    "granite": Architecture(
        "granite",
        [
            *_DECODER,
            Row(
                "attention.scale",
                "attention_multiplier",
                means=lambda keys: keys["attention.scale"] or keys["attention.key_length"] ** -0.5,
            ),
            Row("embedding_scale", "embedding_multiplier"),
            Row("residual_scale", "residual_multiplier"),
            Row("logit_scale", "logits_scaling"),
        ],
        [_SILU],
    ),
    "deepseek2": Architecture(
        "deepseek_v2 deepseek_v3 kimi_k2",
        [
            *(*_BLOCKS, _FEED_FORWARD, _EXPERT_SIZE),
            # Its attention is stored as one wide head of keys and values.
            Row("attention.head_count_kv", "num_key_value_heads", lambda _: 1),
            Row(
                "attention.key_length",
                "kv_lora_rank",
                lambda config: config["kv_lora_rank"] + config["qk_rope_head_dim"],
            ),
            Row("attention.value_length", "kv_lora_rank"),
            Row("attention.kv_lora_rank", "kv_lora_rank"),
            Row("attention.q_lora_rank", "q_lora_rank", _or_zero("q_lora_rank")),
            Row(
                "attention.key_length_mla",
                "qk_nope_head_dim",
                lambda config: config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
            ),
            Row("attention.value_length_mla", "v_head_dim"),
            Row("rope.dimension_count", "qk_rope_head_dim"),
            Row(
                "rope.scaling.yarn_log_multiplier",
                "rope_scaling.mscale_all_dim",
                lambda config: 0.1 * config.get("rope_scaling.mscale_all_dim", 0),
            ),
            Row("leading_dense_block_count", "first_k_dense_replace"),
            Row("expert_shared_count", "n_shared_experts", _or_zero("n_shared_experts")),
            Row("expert_weights_scale", "routed_scaling_factor"),
            Row("expert_weights_norm", "norm_topk_prob"),
            Row("expert_group_count", "n_group", lambda config: config["n_group"] or 1),
            Row("expert_group_used_count", "topk_group"),
            Row(
                "expert_gating_func",
                "scoring_func",
                means=lambda keys: {1: "softmax", 2: "sigmoid"}.get(keys["expert_gating_func"]),
            ),
        ],
        [_SILU, _always("rope_interleave", True)],
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        [*_DECODER, *_WINDOWED_LAYERS, Row("expert_feed_forward_length", "intermediate_size")],
        [_always("swiglu_limit", 7.0), _always("swiglu_alpha", 1.702)],
    ),
    "mamba": Architecture(
        "mamba falcon_mamba",
        [
            *(_WIDTH, _LAYERS),
            Row("attention.layer_norm_rms_epsilon", "layer_norm_epsilon"),
            Row("attention.head_count", "num_attention_heads", lambda _: 0),
            Row("ssm.conv_kernel", "conv_kernel"),
            Row("ssm.inner_size", "intermediate_size"),
            Row("ssm.state_size", "state_size"),
            Row("ssm.time_step_rank", "time_step_rank"),
            Row("ssm.dt_b_c_rms", "model_type", lambda c: c["model_type"] == "falcon_mamba"),
        ],
        [_SILU],
    ),
    "bert": Architecture(
        "bert camembert roberta xlm-roberta",
        [
            *(_WIDTH, _LAYERS, _HEADS, _FEED_FORWARD),
            # RoBERTa's positions start after its padding token's id, and the converter cuts them.
            _CONTEXT._replace(
                needs=lambda config: (
                    config["max_position_embeddings"]
                    - (config["pad_token_id"] + 1 if "roberta" in config["model_type"] else 0)
                )
            ),
            Row("attention.layer_norm_epsilon", "layer_norm_eps"),
            Row("attention.causal", "is_decoder"),
        ],
        [_always("hidden_act", *_GELUS), _always("position_embedding_type", "absolute")],
    ),
    "t5": Architecture(
        "t5 mt5 umt5",
        [
            *(_WIDTH, _LAYERS, _HEADS, _FEED_FORWARD, *_HEAD_SIZES),
            _CONTEXT._replace(optional=True),
            Row("decoder_block_count", "num_decoder_layers"),
            Row("attention.layer_norm_rms_epsilon", "layer_norm_epsilon"),
            Row("attention.layer_norm_epsilon", "layer_norm_epsilon", optional=True),
            Row("attention.relative_buckets_count", "relative_attention_num_buckets"),
            Row("decoder_start_token_id", "decoder_start_token_id"),
        ],
        [
            _always("feed_forward_proj", "relu", "gated-gelu"),
            _always("relative_attention_max_distance", 128),
        ],
    ),
}
