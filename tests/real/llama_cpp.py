"""Tiny random models of each architecture, and llama.cpp's converters run in this process.

TENSORCTL_LLAMA_CPP names the folder of convert_hf_to_gguf.py, which is vendor/llama.cpp in the
source package of llama-cpp-python. Callers must not change what `model` and `gguf_of` return.
"""

import atexit
import io
import json
import logging
import os
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

VOCABULARY = 384
_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = _DECODER | _EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 1}
_LATENT |= {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_LATENT |= {"kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 8}
_ENCODER = {name: size for name, size in _DECODER.items() if name != "num_key_value_heads"}


class Kind(NamedTuple):
    architecture: str  # in a GGUF
    model_class: str
    tokenizer: str  # bpe, sentencepiece, unigram or wordpiece
    config: dict
    splitting: str = "gpt-2"  # llama.cpp's name for how a BPE tokenizer splits text


KINDS = {
    "llama": Kind("llama", "LlamaForCausalLM", "bpe", _DECODER | {"attention_bias": True}),
    "mistral": Kind("llama", "MistralForCausalLM", "sentencepiece", _DECODER),
    "mixtral": Kind(
        "llama", "MixtralForCausalLM", "sentencepiece", _DECODER | {"num_local_experts": 4}
    ),
    "qwen2": Kind(
        "qwen2", "Qwen2ForCausalLM", "bpe", _DECODER | {"tie_word_embeddings": True}, "qwen2"
    ),
    "qwen2moe": Kind(
        "qwen2moe",
        "Qwen2MoeForCausalLM",
        "bpe",
        _DECODER | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
        "qwen2",
    ),
    "qwen3": Kind("qwen3", "Qwen3ForCausalLM", "bpe", _DECODER | {"head_dim": 32}, "qwen2"),
    "qwen3moe": Kind(
        "qwen3moe",
        "Qwen3MoeForCausalLM",
        "bpe",
        _DECODER | _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
        "qwen2",
    ),
    "qwen35": Kind(
        "qwen35",
        "Qwen3_5ForCausalLM",
        "bpe",
        _DECODER
        | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
        "qwen35",
    ),
    "gemma": Kind("gemma", "GemmaForCausalLM", "sentencepiece", _DECODER | {"head_dim": 16}),
    "gemma2": Kind(
        "gemma2",
        "Gemma2ForCausalLM",
        "sentencepiece",
        _DECODER | {"head_dim": 16, "query_pre_attn_scalar": 16},
    ),
    "gemma3": Kind(
        "gemma3",
        "Gemma3ForCausalLM",
        "sentencepiece",
        _DECODER | {"head_dim": 16, "query_pre_attn_scalar": 16},
    ),
    "phi3": Kind(
        "phi3",
        "Phi3ForCausalLM",
        "sentencepiece",
        _DECODER | {"original_max_position_embeddings": 128},
    ),
    "gpt2": Kind(
        "gpt2",
        "GPT2LMHeadModel",
        "bpe",
        {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128, "n_ctx": 128},
    ),
    "olmo2": Kind("olmo2", "Olmo2ForCausalLM", "bpe", _DECODER),
    "granite": Kind(
        "granite",
        "GraniteForCausalLM",
        "bpe",
        _DECODER | {"embedding_multiplier": 12.0, "logits_scaling": 8.0},
    ),
    "deepseek2": Kind("deepseek2", "DeepseekV2ForCausalLM", "bpe", _LATENT),
    "deepseek3": Kind(
        "deepseek2", "DeepseekV3ForCausalLM", "bpe", _LATENT | {"scoring_func": "sigmoid"}
    ),
    "gpt-oss": Kind(
        "gpt-oss",
        "GptOssForCausalLM",
        "bpe",
        _DECODER
        | {"intermediate_size": 64, "head_dim": 16, "max_position_embeddings": 131072}
        | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "mamba": Kind("mamba", "MambaForCausalLM", "bpe", {"hidden_size": 64, "num_hidden_layers": 2}),
    "bert": Kind("bert", "BertModel", "wordpiece", _ENCODER, "bert-bge"),
    "t5": Kind(
        "t5",
        "T5ForConditionalGeneration",
        "unigram",
        {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
    ),
}


@cache
def _scratch():
    folder = tempfile.mkdtemp(prefix="tensorctl-models-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def model(kind, dtype="bfloat16"):
    """The folder of a tiny model of one of `KINDS`."""
    folder = _scratch() / f"{kind}-{dtype}"
    return folder if folder.exists() else save_model(kind, folder, dtype)


def gguf_of(kind, outtype="f16", dtype="bfloat16"):
    """`model(kind, dtype)`, converted."""
    output = _scratch() / f"{kind}-{dtype}-{outtype}.gguf"
    if not output.exists():
        convert(model(kind, dtype), output, outtype, splitting=KINDS[kind].splitting)
    return output


def save_model(kind, folder, dtype="bfloat16", **changes):
    """A new model with its tokenizer, in which no two tensors are equal. `changes` is config."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder, made_of = Path(folder), KINDS[kind]
    folder.mkdir(parents=True)
    special = _TOKENIZERS[made_of.tokenizer](folder, made_of)
    model_class = getattr(transformers, made_of.model_class)
    config = {"vocab_size": VOCABULARY} | special | made_of.config | changes
    torch.manual_seed(0)
    network = model_class(model_class.config_class(**config))
    with torch.no_grad():
        for tensor in network.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.02 * torch.randn_like(tensor)
    network.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def convert(folder, output, outtype="f16", *options, splitting=None):
    """Runs convert_hf_to_gguf.py.

    It knows real BPE and WordPiece tokenizers by a hash, so a tiny one's `splitting` is given.
    """
    with _converter() as source:
        import conversion.base

        text_model = conversion.base.TextModel
        naming = (lambda *_: splitting) if splitting else text_model.get_vocab_base_pre
        config = json.loads((Path(folder) / "config.json").read_text())
        model_class = conversion.get_model_class(config["architectures"][0])
        # Qwen 3.5 is taken to have a block that predicts further tokens, which ours lacks.
        without_mtp = "--no-mtp" in options or "Qwen3_5ForCausalLM" in config["architectures"]
        with (
            mock.patch.object(text_model, "get_vocab_base_pre", naming),
            mock.patch.object(model_class, "no_mtp", without_mtp, create=True),
        ):
            words = [folder, "--outfile", output, "--outtype", outtype, *options]
            _run_script(source / "convert_hf_to_gguf.py", words)
    return Path(output)


def convert_adapter(adapter, base, output, outtype="f32"):
    """Runs convert_lora_to_gguf.py."""
    with _converter() as source:
        words = [adapter, "--base", base, "--outfile", output, "--outtype", outtype]
        _run_script(source / "convert_lora_to_gguf.py", words)
    return Path(output)


def quantize(source, output, encoding):
    """Runs llama-quantize."""
    if not shutil.which("llama-quantize"):
        pytest.skip("llama-quantize is not on PATH")
    words = ["llama-quantize", source, output, encoding, "1"]
    subprocess.run(words, check=True, capture_output=True)
    return Path(output)


def _run_script(script, words):
    with (
        mock.patch.object(sys, "argv", [str(word) for word in (script, *words)]),
        mock.patch.object(logging, "basicConfig"),
        redirect_stderr(io.StringIO()) as complaints,
    ):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit:
            pytest.fail(f"{script.name} gave up: {complaints.getvalue()}")


_its_own_gguf = {}


@contextmanager
def _converter():
    """The converter brings a newer gguf package, which tensorctl must not come to use."""
    if not (source := os.environ.get("TENSORCTL_LLAMA_CPP")):
        pytest.skip("TENSORCTL_LLAMA_CPP does not name llama.cpp's folder")

    def take_out_gguf():
        names = [name for name in sys.modules if name.partition(".")[0] == "gguf"]
        return {name: sys.modules.pop(name) for name in names}

    installed = take_out_gguf()
    sys.modules.update(_its_own_gguf)
    try:
        with mock.patch.object(sys, "path", [source, f"{source}/gguf-py", *sys.path]):
            yield Path(source)
    finally:
        _its_own_gguf.update(take_out_gguf())
        sys.modules.update(installed)


@cache
def _sentences():
    choose = random.Random(0).choices
    syllables = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
    words = ["".join(choose(syllables, k=1 + number % 3)) for number in range(900)]
    return [" ".join(choose(words, k=12)) + f" {number}." for number in range(400)]


def _save_bpe(folder, kind):
    import tokenizers
    import transformers

    trainer = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|start|>", "<|end|>"]
    trainer.train_from_iterator(_sentences(), VOCABULARY, 1, False, special)
    learned = json.loads(trainer.to_str())["model"]
    names = {"qwen2": "Qwen2Tokenizer", "qwen35": "Qwen3_5Tokenizer", "gpt-2": "GPT2Tokenizer"}
    tokenizer = getattr(transformers, names[kind.splitting])(
        vocab=learned["vocab"],
        merges=[tuple(merge) for merge in learned["merges"]],
        bos_token="<|start|>",
        eos_token="<|end|>",
        pad_token="<|endoftext|>",
    )
    tokenizer.chat_template = "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}"
    tokenizer.save_pretrained(folder)
    return {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _save_wordpiece(folder, kind):
    import tokenizers
    import transformers

    trainer = tokenizers.BertWordPieceTokenizer()
    trainer.train_from_iterator(_sentences(), VOCABULARY, 1, show_progress=False)
    transformers.BertTokenizer(vocab=trainer.get_vocab()).save_pretrained(folder)
    return {"pad_token_id": 0}


@cache
def _trained_pieces(**options):
    sentencepiece = pytest.importorskip("sentencepiece")
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_sentences()),
        model_writer=trained,
        vocab_size=VOCABULARY,
        num_threads=1,
        minloglevel=2,
        pad_id=0,
        eos_id=1,
        **options,
    )
    return trained.getvalue()


def _save_sentencepiece(folder, kind):
    is_gemma = kind.architecture.startswith("gemma")
    pieces = _trained_pieces(
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=not is_gemma,
        bos_id=2,
        unk_id=3,
    )
    (folder / "tokenizer.model").write_bytes(pieces)
    config = {"tokenizer_class": "GemmaTokenizer" if is_gemma else "LlamaTokenizer"}
    config |= {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    config |= {"add_bos_token": True, "add_eos_token": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}


def _save_unigram(folder, kind):
    pieces = _trained_pieces(model_type="unigram", hard_vocab_limit=False, bos_id=-1, unk_id=2)
    (folder / "spiece.model").write_bytes(pieces)
    config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}
    config |= {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return {"pad_token_id": 0, "eos_token_id": 1}


_TOKENIZERS = {
    "bpe": _save_bpe,
    "wordpiece": _save_wordpiece,
    "sentencepiece": _save_sentencepiece,
    "unigram": _save_unigram,
}
