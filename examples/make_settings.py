"""Writes the files that docs/guides/exports.md names: python examples/make_settings.py"""

import json
from pathlib import Path

import gguf
import numpy as np
from onnx import TensorProto, helper, numpy_helper, save_model
from safetensors.numpy import save_file

HERE = Path(__file__).parent / "exports"
TOKENS = ["<s>", "</s>", "c", "a", "t", "ca", "cat"]
MERGES = ["c a", "ca t"]
CONFIG = {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "rope_theta": 5e5}
CONFIG |= {"rms_norm_eps": 1e-5, "bos_token_id": 0, "eos_token_id": 1}
BYTES = {"type": "ByteLevel", "add_prefix_space": False}
DIGITS = {"type": "Digits", "individual_digits": True}

chance = np.random.default_rng(0)
embedding = chance.normal(0, 0.02, (len(TOKENS), 8)).astype(np.float32)
norm = chance.normal(1, 0.1, 8).astype(np.float32)


def write_folder(name, splitting):
    (folder := HERE / name).mkdir(parents=True, exist_ok=True)
    tensors = {"model.embed_tokens.weight": embedding, "model.norm.weight": norm}
    save_file(tensors, folder / "model.safetensors")
    ids = {text: at for at, text in enumerate(TOKENS)}
    tokenizer = {
        "added_tokens": [{"id": at, "content": TOKENS[at], "special": True} for at in (0, 1)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitting},
        "model": {"type": "BPE", "vocab": ids, "merges": MERGES},
    }
    (folder / "config.json").write_text(json.dumps(CONFIG) + "\n")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer) + "\n")


def write_gguf(name, rope_base, stop):
    writer = gguf.GGUFWriter(HERE / name, "llama")
    writer.add_embedding_length(8)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(rope_base)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(TOKENS)
    writer.add_token_types([3, 3, 1, 1, 1, 1, 1])
    writer.add_token_merges(MERGES)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(stop)
    writer.add_tensor("token_embd.weight", embedding.astype(np.float16))
    writer.add_tensor("output_norm.weight", norm)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_onnx(name, alpha):
    nodes = [
        helper.make_node("Mul", ["x", "norm.weight"], ["scaled"], "/norm"),
        helper.make_node("LeakyRelu", ["scaled"], ["y"], "/act", alpha=alpha),
    ]
    x, y = (helper.make_tensor_value_info(port, TensorProto.FLOAT, [8]) for port in "xy")
    weights = [numpy_helper.from_array(norm, "norm.weight")]
    save_model(helper.make_model(helper.make_graph(nodes, "g", [x], [y], weights)), HERE / name)


write_folder("model", [DIGITS, BYTES])
write_folder("resaved", [BYTES])
write_gguf("model.gguf", rope_base=5e5, stop=1)
write_gguf("faulty.gguf", rope_base=1e4, stop=0)
write_onnx("model.onnx", alpha=0.1)
write_onnx("edited.onnx", alpha=0.01)
