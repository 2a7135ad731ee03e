"""Small model folders and GGUFs, written by hand."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

NORM = np.linspace(1, 2, 32, dtype=np.float32)
CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
TOKENS = ["<s>", "</s>", "c", "a", "t", "ca", "cat"]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
DIGITS = {"type": "Digits", "individual_digits": True}
TEMPLATE = "{% for m in messages %}\n{{ m.content }}</s>{% endfor %}"


def tokenizer(tokens=TOKENS, merges=("c a", "ca t"), **changes):
    model = {"type": "BPE", "vocab": {text: at for at, text in enumerate(tokens)}, "merges": merges}
    added = [{"id": at, "content": tokens[at], "special": True} for at in (0, 1)]
    splitting = {"type": "Sequence", "pretokenizers": [DIGITS, BYTE_LEVEL]}
    return {"model": model, "added_tokens": added, "pre_tokenizer": splitting, **changes}


def adding(token, at):
    text = {"Sequence": {"id": "A", "type_id": 0}}
    slots = [{"SpecialToken": {"id": token, "type_id": 0}}, text]
    ids = {token: {"id": token, "ids": [at]}}
    return {"type": "TemplateProcessing", "single": slots, "pair": slots, "special_tokens": ids}


def without(fields, *keys):
    return {key: value for key, value in fields.items() if key not in keys}


FILES = {
    "config.json": CONFIG,
    "tokenizer.json": tokenizer(),
    "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
}


def save_folder(name, changes=()):
    """`changes` gives files: as JSON, as text, as bytes, or as None to leave one out."""
    Path(name).mkdir()
    save_file({"model.norm.weight": NORM}, f"{name}/model.safetensors")
    for file, content in (FILES | dict(changes)).items():
        if content is not None:
            text = json.dumps(content) if isinstance(content, dict | list) else content
            (path := Path(name, file)).parent.mkdir(exist_ok=True)
            path.write_bytes(text.encode() if isinstance(text, str) else text)
    return name


KEYS = {
    "llama.embedding_length": 32,
    "llama.block_count": 2,
    "llama.context_length": 64,
    "llama.attention.head_count": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.rope.freq_base": 500000.0,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": [*TOKENS, "[PAD7]"],
    "tokenizer.ggml.token_type": [3, 3, 1, 1, 1, 1, 1, 5],
    "tokenizer.ggml.merges": ["c a", "ca t"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 1,
    "tokenizer.chat_template": TEMPLATE,
}


def save_gguf(name, changes=(), tensors=(), architecture="llama"):
    """A change to None leaves the key out."""
    writer = gguf.GGUFWriter(name, architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in (KEYS | dict(changes)).items():
        if value is not None:
            adders[type(value)](key.replace("llama.", f"{architecture}."), value)
    for tensor, values in {"output_norm.weight": NORM, **dict(tensors)}.items():
        writer.add_tensor(tensor, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return name
