"""The settings of GGUFs from llama.cpp's converter, and of folders that transformers saved."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tensorctl_engine.analysis.diff.settings import SettingsOptions, compare_settings
from tensorctl_engine.formats import ReadOptions, open_checkpoint
from tests.real import llama_cpp

pytestmark = pytest.mark.real

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

# llama.cpp computes the same whatever these say.
IDLE = {
    "sentencepiece": ["pre"],
    "unigram": ["pre", "context_length"],
    "wordpiece": ["pre", "add_sep_token"],
    "mamba": ["context_length", "feed_forward_length"],
    "qwen35": ["full_attention_interval"],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "long_factor": [2.5] * 8, "short_factor": [1.1] * 8}


def another(value):
    if isinstance(value, list):
        at = len(value) * 3 // 4
        return [*value[:at], another(value[at]), *value[at + 1 :]]
    if isinstance(value, bool):
        return not value
    return value + "x" if isinstance(value, str) else value + type(value)(7)


def keys_that_can_change_unseen(gguf, folder):
    actual, expected = open_checkpoint(str(gguf)), open_checkpoint(str(folder))
    keys = dict(actual.gguf_keys[""])

    def passes(changes):
        side = actual._replace(gguf_keys={"": keys | changes})
        found = compare_settings(side, expected, SettingsOptions())
        return found.passed and not found.refusal

    assert passes({})
    settings = (key for key in keys if not key.startswith("general."))
    return {key.rpartition(".")[2] for key in settings if passes({key: another(keys[key])})}


@pytest.mark.parametrize("kind", llama_cpp.KINDS)
def test_every_key_that_the_converter_writes_is_held_to_the_folder(kind):
    idle = {*IDLE.get(kind, ()), *IDLE.get(llama_cpp.KINDS[kind].tokenizer, ())}
    assert keys_that_can_change_unseen(llama_cpp.gguf_of(kind), llama_cpp.model(kind)) == idle


def edit_json(path, change):
    fields = json.loads(Path(path).read_text())
    change(fields)
    Path(path).write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("kind", "config", "fault", "words"),
    [
        ("llama", {"rope_parameters": LLAMA3}, {"factor": 8.0}, "rope_freqs.weight, item"),
        ("llama", {"rope_parameters": YARN}, {"factor": 2.0}, "scaling factor: 4, expected 2"),
        (
            "gemma3",
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            {"full_attention": {"rope_type": "default", "rope_theta": 1e6}},
            'rope scaling: "linear", expected "none"',
        ),
        (
            "deepseek2",
            {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
            {"mscale_all_dim": 1.0},
            "yarn_log_multiplier",
        ),
        (
            "phi3",
            {"rope_parameters": LONGROPE, "max_position_embeddings": 1024},
            {"long_factor": [3.0] * 8},
            "rope_factors_long.weight, item 0: 2.5, expected 3",
        ),
    ],
)
def test_rope_scaling(kind, config, fault, words, cli):
    folder = llama_cpp.save_model(kind, "hf", **json.loads(json.dumps(config)))
    gguf = llama_cpp.convert(folder, "m.gguf", splitting=llama_cpp.KINDS[kind].splitting)
    right = cli("diff", gguf, folder)
    assert right.code == 0, right.out + right.err
    assert keys_that_can_change_unseen(gguf, folder) <= {"pre"}
    edit_json("hf/config.json", lambda fields: fields["rope_parameters"].update(fault))
    wrong = cli("diff", gguf, folder)
    assert wrong.code == 1
    assert words in wrong.out


@pytest.mark.parametrize(
    ("kind", "config", "words"),
    [
        ("gemma2", {"rope_parameters": {"rope_theta": 5e4}}, "rope base: 10000, expected 50000"),
        ("gemma2", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar: 16, expected 256"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob: true, expected false"),
        ("deepseek3", {"scoring_func": None}, '"softmax", expected "sigmoid"'),
    ],
)
def test_what_the_converter_does_not_carry_fails(kind, config, words, cli):
    folder = llama_cpp.save_model(kind, "hf", **config)
    gguf = llama_cpp.convert(folder, "m.gguf", splitting=llama_cpp.KINDS[kind].splitting)
    outcome = cli("diff", gguf, folder)
    assert outcome.code == 1
    assert f"{words} (ACTUAL does not state it)" in outcome.out


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3moe", "qwen35", "mamba", "bert", "t5"])
def test_saving_a_folder_again_changes_no_setting(kind, cli):
    folder = llama_cpp.model(kind)
    shutil.copytree(folder, "again")
    for loader in (transformers.AutoConfig, transformers.AutoTokenizer):
        loader.from_pretrained(folder).save_pretrained("again")
    outcome = cli("diff", "again", folder)
    assert outcome.code == 0, outcome.out + outcome.err


def test_a_sentencepiece_tokenizer_that_was_converted_without_its_scores_fails(cli):
    folder = llama_cpp.model("mistral")
    shutil.copytree(folder, "hf")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained("hf")
    Path("hf/tokenizer.model").unlink()  # as transformers no longer saves it
    outcome = cli("diff", llama_cpp.convert("hf", "m.gguf"), "hf")
    assert outcome.code == 1
    assert "token scores: all -1000" in outcome.out
    texts = ["badefi golomu nepiro", "kasatu vezobi dufake", "tamozi lenubo rasike"]
    assert llama_cpp_ids("m.gguf", texts) != llama_cpp_ids(llama_cpp.gguf_of("mistral"), texts)


@pytest.mark.parametrize(("window", "code"), [(8, 2), (64, 0), (None, 0)])
def test_a_sliding_window_that_llama_cpp_ignores_leaves_no_verdict(window, code, cli):
    folder = llama_cpp.save_model(
        "mistral", "hf", sliding_window=window, max_position_embeddings=64
    )
    outcome = cli("diff", llama_cpp.convert(folder, "m.gguf"), folder)
    assert (outcome.code, "differs past 8 tokens" in outcome.err) == (code, code == 2)
    assert cli("diff", "m.gguf", folder, "--skip", "sliding window").code == 0


def tokenize_command(gguf, *options):
    if not shutil.which("llama-tokenize"):
        pytest.skip("llama-tokenize is not on PATH")
    return ["llama-tokenize", "-m", gguf, *options]


def llama_cpp_ids(gguf, texts):
    words = tokenize_command(gguf, "--ids", "--log-disable", "--stdin", "--no-escape")
    return [json.loads(subprocess.check_output(words, input=text, text=True)) for text in texts]


def published(name):
    """A public model's config and tokenizer, beside one small tensor."""
    try:
        files = hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    for path in Path(files).rglob("*"):
        if path.suffix in (".json", ".txt", ".model") and path.parent.name != "onnx":
            (copy := "published" / path.relative_to(files)).parent.mkdir(
                exist_ok=True, parents=True
            )
            shutil.copy(path, copy)
    shutil.copy(llama_cpp.model("gpt2") / "model.safetensors", "published")
    return "published"


def opened(gguf, folder):
    """The GGUF may hold a vocabulary alone."""
    return open_checkpoint(str(gguf), ReadOptions(allow_empty=True)), open_checkpoint(folder)


TEXTS = ["The  1234 cats' café, isn't it?\n\n  x = 10 ", "Hello World"]


def ids_of(folder):
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    return [tokenizer.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        "google-bert/bert-base-cased",
        "google-t5/t5-small",
        "google/flan-t5-small",
    ],
)
def test_a_public_model_that_is_saved_again_fails_just_if_its_ids_change(name, cli):
    folder = published(name)
    shutil.copytree(folder, "again")
    for loader in (transformers.AutoConfig, transformers.AutoTokenizer):
        loader.from_pretrained(folder).save_pretrained("again")
    outcome = cli("diff", "again", folder)
    assert outcome.code == (ids_of("again") != ids_of(folder)), outcome.out + outcome.err


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ("pre", "gpt-2")),
        ("distilbert/distilgpt2", ("add_bos_token", True)),
        ("sentence-transformers/all-MiniLM-L6-v2", ("normalizer.lowercase", False)),
    ],
)
def test_a_public_tokenizer_agrees_just_if_llama_cpp_makes_its_ids(name, fault, cli):
    folder = published(name)
    gguf = llama_cpp.convert(folder, "v.gguf", "f16", "--vocab-only")
    assert llama_cpp_ids(gguf, TEXTS) == ids_of(folder)
    actual, expected = opened(gguf, folder)
    right = compare_settings(actual, expected, SettingsOptions())
    assert [row for row in right.rows if not row.agrees] == []
    assert not right.refusal
    keys = {**actual.gguf_keys[""], f"tokenizer.ggml.{fault[0]}": fault[1]}
    assert not compare_settings(
        actual._replace(gguf_keys={"": keys}), expected, SettingsOptions()
    ).passed


@pytest.mark.parametrize("are_listed", [False, True])
def test_t5_has_no_verdict_just_if_its_sentinels_get_other_ids(are_listed, cli):
    folder, texts = published("google-t5/t5-small"), ["The<extra_id_0>"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if are_listed:
        ids = {name: at for name, at in tokenizer.get_vocab().items() if "<extra_id_" in name}
        Path(folder, "added_tokens.json").write_text(json.dumps(ids))
    gguf = llama_cpp.convert(folder, "v.gguf", "f16", "--vocab-only")
    # llama-tokenize adds no special token for a model that wants no BOS.
    needed = tokenizer(texts, add_special_tokens=False).input_ids
    assert (llama_cpp_ids(gguf, texts) == needed) == are_listed
    found = compare_settings(*opened(gguf, folder), SettingsOptions())
    assert [row for row in found.rows if not row.agrees] == []
    assert found.refusal is None if are_listed else "lacks 100 <extra_id_N>" in str(found.refusal)


@pytest.mark.parametrize(("stop", "is_lost"), [("<|endoftext|>", False), ("<|im_start|>", True)])
def test_a_stop_token_leaves_no_verdict_just_if_llama_cpp_runs_past_it(stop, is_lost, cli):
    folder = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stops = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(stop)]
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    gguf = llama_cpp.convert(folder, "v.gguf", "f16", "--vocab-only")
    words = tokenize_command(gguf, "--prompt", "a")
    log = subprocess.check_output(words, stderr=subprocess.STDOUT, text=True, errors="replace")
    ends = [int(at) for at in re.findall(r"EOG token\s+= (\d+)", log)]
    assert stops[0] in ends
    assert (stops[1] not in ends) == is_lost
    found = compare_settings(*opened(gguf, folder), SettingsOptions())
    assert stop in str(found.refusal) if is_lost else found.refusal is None
