"""A config's settings under one spelling each, whichever version of transformers wrote it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.files import Files, read_object
from tensorctl_engine.io.validation import damaged

Config = dict[str, Any]

_DESCRIPTION = re.compile(
    # who made it, and from what
    r"_(?!class_name$|sliding_window_pattern$).*|(transformers|peft)_version|.*name_or_path|"
    r"revision|auto_mapping|transformers(\.js_config|_weights)|unsloth_.*|finetuning_task|"
    r"(processor|tokenizer)_class|(feature_extractor|image_processor)_type|"
    # what follows from other settings
    r"mel_filters|"
    # how it is stored
    r"(torch_)?dtype|quantization(_config)?|compression_config|"
    # how it is initialised, trained and run, with the same result
    r"initializer_(range|factor)|init_std|init_lora_weights|gradient_checkpointing|use_cache|"
    r"output_(past|attentions|hidden_states|scores|router_logits)|return_dict(_in_generate)?|"
    r"torchscript|use_bfloat16|tf_legacy_loss|attn_implementation|cache_implementation|"
    r"chunk_size_feed_forward|pretraining_tp|inference_mode"
)
# Older versions kept these in the config, and saving again drops them. But a model may have a
# setting of its own under such a name, so they count where both sides state them.
OF_SAMPLING = re.compile(
    r"(max|min)_length|do_sample|early_stopping|num_(beams|beam_groups|return_sequences)|"
    r"temperature|top_[kp]|typical_p|(diversity|repetition|length|exponential_decay_length)_penalty|"
    r"(encoder_)?no_repeat_ngram_size|bad_words_ids|forced_(bos_token_id|eos_token_id|decoder_ids)|"
    r"remove_invalid_values|(begin_)?suppress_tokens|task_specific_params|prefix"
)
# Other architectures' words for llama's settings.
_SYNONYMS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "encoder_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "intermediate_size": ("n_inner", "d_ff", "d_inner"),
    "max_position_embeddings": ("n_positions",),
    "head_dim": ("d_kv",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "state_size": ("d_state",),
    "conv_kernel": ("d_conv",),
    "sliding_window_pattern": ("_sliding_window_pattern",),
}
_USUAL_KEY = {synonym: key for key, synonyms in _SYNONYMS.items() for synonym in synonyms}
_ROPE_KEYS = {"type": "rope_type", "attn_factor": "attention_factor"}
_OUTSIDE_SCALING = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_SETS = ("eos_token_id", "stop_strings", "target_modules", "exclude_modules", "modules_to_save")
# The defaults that every model has, unless its own row in the table says otherwise.
_COMMON_DEFAULTS = {
    "rope_scaling.rope_type": "default",
    "rope_local_scaling.rope_type": "default",
    "rope_scaling.beta_fast": 32,
    "rope_scaling.beta_slow": 1,
    "rope_scaling.truncate": True,
    "partial_rotary_factor": 1.0,
    "is_decoder": False,
    "is_encoder_decoder": False,
    "position_embedding_type": "absolute",
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
    # an adapter's
    "use_rslora": False,
    "use_dora": False,
    "fan_in_fan_out": False,
    "lora_bias": False,
    "rank_pattern": None,
    "alpha_pattern": None,
}
# Every how many layers one attends to the whole context, and what the others do.
_LAYER_PATTERNS = {
    "gemma2": (2, "sliding_attention"),
    "gpt_oss": (2, "sliding_attention"),
    "gemma3_text": (6, "sliding_attention"),
    "olmo3": (4, "sliding_attention"),
    "qwen3_5_text": (4, "linear_attention"),
}
_SIZES = (
    *("hidden_size", "num_hidden_layers", "intermediate_size", "vocab_size", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)
MOST_LAYERS = 100_000
_MOST_LEVELS = 20


def read_config(side_files: Files, name: str = "config.json") -> Config | None:
    """The settings in the file `name` among `side_files`, or None if it is not there."""
    if (fields := read_object(side_files, name)) is None:
        return None
    return _settings_in(fields, side_files[name].name, 0)


def model_config(checkpoint: Checkpoint) -> Config | None:
    """The language model's settings with their defaults, from its folder or from beside its file.

    The keys are llama's: `hidden_size`, `num_attention_heads`, `head_dim`, `num_experts`.
    """
    config = read_config(checkpoint.side_files)
    config = read_config(checkpoint.beside) if config is None else config
    return None if config is None else with_fitting_defaults(text_model(config))


def text_model(config: Config) -> Config:
    """With the settings of a multimodal model's language part at the top."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    return config | {key: text[key] for key in text if text[key] is not None or key not in config}


def with_defaults(config: Config) -> Config:
    """With each setting whose default is known, also where that follows from other settings."""
    known = _default_table().get(str(config.get("model_type")), {})
    if "rope_scaling.rope_type" in config:  # a stated scaling replaces the whole of the default one
        known = {key: value for key, value in known.items() if not key.startswith("rope_scaling.")}
    filled = {**_COMMON_DEFAULTS, **known, **config}
    implied = _implied(filled)
    filled |= {key: implied[key] for key in implied if filled.get(key) in (None, "auto")}
    return {word: filled[key] for word, key in _USUAL_KEY.items() if key in filled} | filled


def with_fitting_defaults(config: Config) -> Config:
    """The same, but a config that states no size at all is not taken for the default model's."""
    filled = with_defaults(config)
    if any(key in config for key in _SIZES):
        return filled
    return {key: value for key, value in filled.items() if key in config or key not in _SIZES}


def is_part(key: str, value: object) -> bool:
    """Whether this is the config of one part of the model, such as its vision tower."""
    return isinstance(value, dict) and ("model_type" in value or key.endswith("_config"))


def stop_tokens(side_files: Files, config: Config) -> list[Any]:
    """The ids that end a generation. A generation config replaces those of `config`."""
    generation = read_config(side_files, "generation_config.json")
    stating = with_defaults(text_model(config)) if generation is None else generation
    return stops if isinstance(stops := stating.get("eos_token_id"), list) else []


@cache
def _default_table() -> dict[str, Config]:
    """Written by tools/config_defaults.py."""
    table: dict[str, Config] = json.loads(files(__package__).joinpath("defaults.json").read_bytes())
    return table


def _implied(config: Config) -> Config:
    def count(key: str) -> int:
        return value if type(value := config.get(key)) is int and value > 0 else 0

    implied: Config = {"label2id": _ids_of_labels(config)}
    heads, width = count("num_attention_heads"), count("hidden_size")
    layers, model_type = min(count("num_hidden_layers"), MOST_LAYERS), config.get("model_type")
    if heads:
        implied["num_key_value_heads"] = heads
    if heads and width:
        implied["head_dim"] = count("qk_rope_head_dim") or width // heads
    if model_type == "gpt2":
        implied["intermediate_size"] = 4 * width
    if model_type in ("deepseek_v2", "deepseek_v3"):
        implied["scoring_func"] = "softmax" if model_type == "deepseek_v2" else "sigmoid"
    if model_type in ("mamba", "falcon_mamba"):
        implied["intermediate_size"] = count("expand") * width
        implied["time_step_rank"] = -(-width // 16)
    if model_type in ("t5", "mt5", "umt5"):
        gated, _, activation = str(config.get("feed_forward_proj")).rpartition("-")
        implied["dense_act_fn"] = "gelu_new" if gated and activation == "gelu" else activation
        implied |= {"is_gated_act": bool(gated), "num_decoder_layers": layers}
    if isinstance(backbone := config.get("backbone_config"), dict) and "backbone" in backbone:
        implied["backbone"] = backbone["backbone"]
    if pattern := _LAYER_PATTERNS.get(str(model_type)):
        period = count("sliding_window_pattern") or count("full_attention_interval") or pattern[0]
        implied["layer_types"] = [
            pattern[1] if (layer + 1) % period else "full_attention" for layer in range(layers)
        ]
    elif config.get("use_sliding_window") is False:
        implied["layer_types"] = ["full_attention"] * layers
    return implied


def _ids_of_labels(config: Config) -> Config | None:
    """The `label2id` that only repeats `id2label`."""
    if not isinstance(labels := config["id2label"], dict):
        return None
    return {str(label): _as_number(at) for at, label in labels.items()}


def _settings_in(fields: Mapping[str, Any], file: str, depth: int) -> Config:
    if depth > _MOST_LEVELS:
        raise damaged(file, f"it nests its settings more than {_MOST_LEVELS} deep")
    config: Config = {}
    for key, value in fields.items():
        if _DESCRIPTION.fullmatch(key):
            continue
        if key in ("rope_parameters", "rope_scaling"):
            _add_rope(config, value, file)
        elif is_part(key, value):
            config[key] = _settings_in(value, file, depth + 1)
        elif key == "label2id" and isinstance(value, dict):  # some scripts save the ids as text
            config[key] = {label: _as_number(at) for label, at in value.items()} or None
        elif key in _SETS and value is not None and not isinstance(value, str):
            config[key] = _as_set(value if isinstance(value, list) else [value])
        else:
            _state(config, _usual_key(key, fields), None if value in ({}, []) else value)
    if config.get("label2id") in (None, _ids_of_labels(_COMMON_DEFAULTS | config)):
        config.pop("label2id", None)
    if config.get("use_sliding_window") is False:
        config.pop("sliding_window", None)
    if config.get("model_type") == "t5":  # where it once said whether the outputs are scaled
        tied = config.pop("tie_word_embeddings", True)
        config.setdefault("scale_decoder_outputs", tied)
    return config


def _as_number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch(r"\d{1,9}", value) else value


def _as_set(items: list[Any]) -> list[Any]:
    by_text = {repr(item): item for item in items}
    return [by_text[text] for text in sorted(by_text, key=lambda text: (len(text), text))]


def _usual_key(key: str, fields: Mapping[str, Any]) -> str:
    """Some models have both words, for two things."""
    usual = _USUAL_KEY.get(key, key)
    rivals = (usual, *_SYNONYMS.get(usual, ()))
    return usual if all(fields.get(rival, fields[key]) == fields[key] for rival in rivals) else key


def _add_rope(config: Config, rope: object, file: str, local: bool = False) -> None:
    if rope is None:
        return
    if not isinstance(rope, dict):
        raise damaged(file, "its rope_parameters or rope_scaling is not a JSON object")
    for key, value in rope.items():
        if key in ("full_attention", "sliding_attention"):
            _add_rope(config, value, file, local=key == "sliding_attention")
        elif local and key == "rope_theta":
            _state(config, "rope_local_base_freq", value)
        elif key in _OUTSIDE_SCALING and not local:
            _state(config, key, value)
        elif value is not None:
            group = "rope_local_scaling" if local else "rope_scaling"
            value = "longrope" if value == "su" else value
            _state(config, f"{group}.{_ROPE_KEYS.get(key, key)}", value)


def _state(config: Config, key: str, value: Any) -> None:
    """Two spellings that contradict each other are both kept, as loaders differ in their choice."""
    earlier = config.get(key)
    if earlier is None or value is None or earlier == value:
        config[key] = earlier if value is None else value
    else:
        config[key] = " or ".join(sorted(map(str, (earlier, value))))
