"""A GGUF's settings, with a vocabulary of 150,000, against those of its folder."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import Row, tensorctl, time_process, versus

VOCABULARY = 150_000
PEER = """
import json, sys, gguf
fields = gguf.GGUFReader(sys.argv[1]).fields
config = json.load(open(sys.argv[2] + "/config.json"))
model = json.load(open(sys.argv[2] + "/tokenizer.json"))["model"]
same = fields["llama.rope.freq_base"].contents() == config["rope_theta"]
same &= fields["tokenizer.ggml.tokens"].contents() == sorted(model["vocab"], key=model["vocab"].get)
same &= fields["tokenizer.ggml.merges"].contents() == list(map(" ".join, model["merges"]))
sys.exit(not same)
"""


def run(folder: Path) -> Iterator[Row]:
    path, original = folder / "model.gguf", folder / "original"
    tokens = [f"token{at}" for at in range(VOCABULARY)]
    merges = [("to", f"ken{at}") for at in range(VOCABULARY)]
    norm = np.ones(8, np.float32)
    original.mkdir()
    save_file({"model.norm.weight": norm}, original / "model.safetensors")
    (original / "config.json").write_text(json.dumps({"model_type": "llama", "rope_theta": 5e5}))
    ids = {text: at for at, text in enumerate(tokens)}
    tokenizer = {"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": ids, "merges": merges}}
    (original / "tokenizer.json").write_text(json.dumps(tokenizer, indent=2))
    for label, last, code in (("agree", tokens[-1], 0), ("differ in one token", "other", 1)):
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_rope_freq_base(5e5)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list([*tokens[:-1], last])
        writer.add_token_types([1] * VOCABULARY)
        writer.add_token_merges(list(map(" ".join, merges)))
        writer.add_tensor("output_norm.weight", norm)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        ours = time_process(tensorctl("diff", path, original), code)
        theirs = time_process([sys.executable, "-c", PEER, path, original], code)
        job = f"diff of settings that {label}, vocabulary of {VOCABULARY:,}"
        yield versus(job, ours, {"GGUFReader": theirs})
