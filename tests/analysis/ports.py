"""Small models, and ports of them that NumPy makes."""

import numpy as np

from tensorctl_engine.core.tensor import share_array
from tensorctl_engine.formats import Checkpoint, SavedTensor


def checkpoint(arrays, **fields):
    tensors = [SavedTensor("memory", name, share_array(array)) for name, array in arrays.items()]
    return Checkpoint(tensors, **fields)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("f4")


def interleaved(weight, heads):
    """The order of rows in which llama.cpp keeps q and k."""
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def llama(layers=4, width=32, kv_width=16, hidden=48, words=50):
    shapes = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {
        "model.embed_tokens": (words, width),
        **{f"model.layers.{n}.{name}": s for n in range(layers) for name, s in shapes.items()},
        "model.norm": (width,),
    }
    return {f"{name}.weight": normal(*s, seed=at) for at, (name, s) in enumerate(shapes.items())}


GGUF_WORDS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def renamed(model, words):
    def rename(name):
        for old, new in words.items():
            name = name.replace(old, new)
        return name

    return {rename(name): array for name, array in model.items()}


def as_in_gguf(model, heads=4, kv_heads=2):
    port = renamed(model, GGUF_WORDS)
    for name, array in port.items():
        if count := heads * ("attn_q" in name) + kv_heads * ("attn_k" in name):
            port[name] = interleaved(array, count)
    return port


def as_in_paddle(model):
    """Linear layers are transposed there."""
    port = {name: array.T.copy() if "_proj" in name else array for name, array in model.items()}
    return renamed(port, {"model.": "llama.", "self_attn": "attention"})


def failures(result):
    return {row.pair.label: row.comparison.verdict for row in result.rows if not row.passed}
