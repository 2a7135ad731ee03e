"""What llama.cpp's converter does to the tensors of each architecture, beyond renaming them.

gguf-py's TensorNameMap gives the names. Every pattern here is a regular expression that is
searched for in the original's name. A word in braces, or in `shape` or `sizes`, is a size: see
sizes.py.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorctl_engine.analysis.rules.operations import Add, NegativeExp, Operation


class Convention(NamedTuple):
    """One piece of a GGUF's tensor. The pieces that one original gives it lie end to end."""

    of: str
    target: str | None = None  # its name within the block, where the table of names lacks it
    shape: tuple[str | int, ...] | None = None  # what the original is reshaped to first
    take: str | None = None  # a slice; {middle} is half the length of the last axis but one
    rearrange: str | None = None
    sizes: tuple[str, ...] = ()
    # Which factor of a LoRA adapter undergoes it too: "a" for columns, "b" for rows.
    lora_factor: str | None = "b"


class Architecture(NamedTuple):
    conventions: tuple[Convention, ...] = ()
    operations: tuple[tuple[str, Operation], ...] = ()
    respellings: tuple[tuple[str, str], ...] = ()  # made in turn, before anything else
    unused: tuple[str, ...] = ()  # what the converter drops on purpose
    trims_vocabulary: bool = False  # whether it drops the rows of an embedding that have no token


# Tensors that a GGUF may hold one after another in a single tensor.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}

# A text model's GGUF has none of these, whatever its architecture.
UNUSED_EVERYWHERE = (
    r"\.rotary_emb\.inv_freq$",  # loaders compute these afresh
    r"\.(attn|attention)\.(masked_)?bias$",  # causal masks
    r"(^|\.)(visual|vision_tower|vision_model|audio_tower|multi_modal_projector)\.",
)
RESPELLED_EVERYWHERE = ((r"(language|text)_model\.", ""),)

# Hugging Face turns the two halves of a head, and llama.cpp its neighbouring pairs.
_ROTARY = (
    Convention(
        r"q_proj\.(weight|bias)$",
        rearrange="(head half d) ... -> (head d half) ...",
        sizes=("head", "half"),
    ),
    Convention(
        r"k_proj\.(weight|bias)$",
        rearrange="(kv_head half d) ... -> (kv_head d half) ...",
        sizes=("kv_head", "half"),
    ),
)

# Experts that are saved one by one are stacked in any architecture. These are saved stacked.
_STACKED_EXPERTS = (
    Convention(r"experts\.gate_up_proj(\.weight)?$", "ffn_gate_exps.weight", take=":, :{middle}"),
    Convention(r"experts\.gate_up_proj(\.weight)?$", "ffn_up_exps.weight", take=":, {middle}:"),
    Convention(r"experts\.down_proj$", "ffn_down_exps.weight"),
)

_ALL_NORMS_PLUS_ONE = ((r"norm\.weight$", Add(1)),)
_STATE_MATRIX = (r"\.A_log$", NegativeExp())


def _tiled(of: str, take: str | None = None) -> Convention:
    """Qwen 3.5 groups its value heads by key head, and llama.cpp takes the key heads in turn."""
    pattern = "(key_head group d) ... -> (group key_head d) ..."
    return Convention(of, take=take, rearrange=pattern, sizes=("key_head", "group"))


_QWEN35 = Architecture(
    conventions=(
        Convention(r"\.in_proj_qkv\.weight$", take=":{query_and_key_rows}"),
        _tiled(r"\.in_proj_qkv\.weight$", take="{query_and_key_rows}:"),
        Convention(r"linear_attn\.conv1d\.weight$", take=":{query_and_key_rows}, 0"),
        _tiled(r"linear_attn\.conv1d\.weight$", take="{query_and_key_rows}:, 0"),
        _tiled(r"linear_attn\.(in_proj_[zab]\.weight|A_log|dt_proj\.bias)$"),
        Convention(
            r"linear_attn\.out_proj\.weight$",
            rearrange="out (key_head group d) -> out (group key_head d)",
            sizes=("key_head", "group"),
            lora_factor="a",
        ),
        Convention(r"\.mtp_fc\.weight$", "nextn.eh_proj.weight"),
        Convention(r"\.mtp_pre_fc_norm_embedding\.weight$", "nextn.enorm.weight"),
        Convention(r"\.mtp_pre_fc_norm_hidden\.weight$", "nextn.hnorm.weight"),
        Convention(r"\.mtp_norm\.weight$", "nextn.shared_head_norm.weight"),
    ),
    operations=(
        _STATE_MATRIX,
        (r"((?<!linear_attn\.)norm|norm_embedding|norm_hidden)\.weight$", Add(1)),
    ),
    respellings=((r"\.dt_bias$", ".dt_proj.bias"),),
)

_DEEPSEEK2 = Architecture(
    conventions=(
        *_STACKED_EXPERTS,
        Convention(r"kv_b_proj\.weight$"),  # as older files have it
        Convention(
            r"kv_b_proj\.weight$",
            "attn_k_b.weight",
            shape=("head", -1, "latent"),
            take=":, :-{value_length}",
            rearrange="head d latent -> head latent d",
        ),
        Convention(
            r"kv_b_proj\.weight$",
            "attn_v_b.weight",
            shape=("head", -1, "latent"),
            take=":, -{value_length}:",
        ),
    ),
    respellings=((r"e_score_correction_bias$", "e_score_correction.bias"),),
)

_EACH_TURNED = "expert a b -> expert b a"
_GPT_OSS = Architecture(
    conventions=(
        Convention(r"down_proj$", "ffn_down_exps.weight", rearrange=_EACH_TURNED),
        Convention(
            r"gate_up_proj$", "ffn_gate_exps.weight", take="..., ::2", rearrange=_EACH_TURNED
        ),
        Convention(
            r"gate_up_proj$", "ffn_up_exps.weight", take="..., 1::2", rearrange=_EACH_TURNED
        ),
        Convention(r"down_proj_bias$", "ffn_down_exps.bias"),
        Convention(r"gate_up_proj_bias$", "ffn_gate_exps.bias", take="..., ::2"),
        Convention(r"gate_up_proj_bias$", "ffn_up_exps.bias", take="..., 1::2"),
    ),
    respellings=((r"\.sinks$", ".sinks.weight"),),
)

_BERT = Architecture(
    # RoBERTa numbers its positions from one past its padding token.
    conventions=(
        Convention(r"^embeddings\.position_embeddings\.weight$", take="{first_position}:"),
    ),
    respellings=(
        (r"^(bert|distilbert|roberta)\.", ""),
        (r"\.gamma$", ".weight"),
        (r"\.beta$", ".bias"),
        (r"^classifier\.(?=weight$|bias$)", "classifier.out_proj."),
    ),
    unused=(r"^pooler\.", r"^embeddings\.position_ids$", r"^(cls\.|vocab_|lm_head\.)"),
)

ARCHITECTURES = {
    "llama": Architecture(
        conventions=(*_ROTARY, *_STACKED_EXPERTS),
        respellings=((r"^model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts"),),
    ),
    "granite": Architecture(_ROTARY),
    "qwen2": Architecture(),
    "qwen3": Architecture(),
    "qwen2moe": Architecture(_STACKED_EXPERTS),
    "qwen3moe": Architecture(_STACKED_EXPERTS),
    "qwen35": _QWEN35,
    "gemma": Architecture(operations=_ALL_NORMS_PLUS_ONE),
    "gemma2": Architecture(operations=_ALL_NORMS_PLUS_ONE),
    "gemma3": Architecture(operations=_ALL_NORMS_PLUS_ONE, trims_vocabulary=True),
    "phi3": Architecture(),
    "olmo2": Architecture(),
    "gpt2": Architecture(
        # An adapter's factors are already the way round that llama.cpp needs.
        (Convention(r"\.c_(attn|proj|fc)\.weight$", rearrange="a b -> b a", lora_factor=None),)
    ),
    "deepseek2": _DEEPSEEK2,
    "gpt-oss": _GPT_OSS,
    "mamba": Architecture(
        conventions=(Convention(r"conv1d\.weight$", rearrange="channel 1 tap -> channel tap"),),
        operations=(_STATE_MATRIX,),
    ),
    "bert": _BERT,
    "t5": Architecture(respellings=((r"^(en|de)coder\.embed_tokens\.", "shared."),)),
}
