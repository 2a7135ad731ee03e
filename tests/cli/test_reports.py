"""Reports spend their width, and their time, on what matters."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests import oracles
from tests.conftest import ROOT

LARGE = oracles.ordinary((200, 200), "float32", 0)
NEAR = np.nextafter(LARGE, np.float32(9))


def save(actual, expected):
    save_file(actual, "a.safetensors")
    save_file(expected, "e.safetensors")
    return "diff", "a.safetensors", "e.safetensors"


@pytest.mark.parametrize(
    "options",
    [["--json"], ["--all"], ["--format", "csv"], ["--sort", "max_abs"], ["--get", "name,max_abs"]],
)
def test_a_pair_that_passes_has_its_distances_wherever_they_are_shown(cli, options):
    largest = f"{np.abs(NEAR - LARGE).max():.2e}"
    assert largest[:3] in cli(*save({"w": NEAR}, {"w": LARGE}), *options).out


def test_an_expectation_on_a_distance_is_judged_on_the_distance(cli):
    line = save({"w": NEAR}, {"w": LARGE})
    assert cli(*line, "--expect", "max_ulp=1").code == 0
    assert cli(*line, "--expect", "MAX_ULP=0").code == 1
    assert cli(*line, "--expect", "tensors.0.max_ulp=1").code == 0


def test_advice_allows_for_a_pair_that_was_only_proved(cli):
    line = save({"w": NEAR * 1e6, "b": LARGE * 1.001e-6}, {"w": LARGE * 1e6, "b": LARGE * 1e-6})
    choices = cli(*line).out.partition("would pass with ")[2].splitlines()[0].split(" or ")
    assert [cli(*line, *choice.split()).code for choice in choices] == [0, 0, 0]


def test_a_gate_on_finite_values_finds_the_last_element_and_counts_zero_tensors(cli):
    broken = LARGE.copy()
    broken[-1, -1] = -np.inf
    save_file({"a": LARGE, "b": broken, "c": LARGE * 0}, "m.safetensors")
    outcome = cli("inspect", "m.safetensors", "--problems", "--expect", "finite")
    assert outcome.code == 1
    assert "b: 1 inf, first at [199,199]" in outcome.out
    assert "1 all zero" in outcome.out
    assert cli("inspect", "m.safetensors", "--problems", "--expect", "std<2").code == 0
    assert float(cli("inspect", "m.safetensors::a", "--get", "absmax").out) == abs(LARGE).max()


def test_a_weights_file_is_listed_without_its_layout_unless_that_is_odd(cli):
    np.savez("dense.npz", w=LARGE)
    np.savez("turned.npz", w=LARGE.T)
    assert not {"strides", "place", "contiguous"} & set(cli("inspect", "dense.npz").out.split())
    assert "strides" in cli("inspect", "turned.npz").out


def test_a_failure_of_the_whole_error_names_its_limit(cli):
    text = cli(*save({"w": LARGE + 0.5}, {"w": LARGE}), "--max-rel-l2", "0.1").out
    assert "over the limit of 0.1" in text
    assert "rtol" not in text


def test_biases_that_began_at_zero_do_not_top_the_list(cli):
    actual = {"bias": LARGE[0] / 1e3, "same": LARGE, "weight": LARGE * 1.1}
    line = save(actual, {"bias": LARGE[0] * 0, "same": LARGE, "weight": LARGE})
    assert cli(*line, "--sort", "rel_l2", "--get", "name").out.split() == ["weight", "bias", "same"]


def test_many_failures_with_one_cause_are_told_once(cli):
    names = [f"layers.{n}.{part}.weight" for n in range(12) for part in ("q", "k")]
    expected = {name: oracles.ordinary((8, 8), "float32", at) for at, name in enumerate(names)}
    line = save({name: weight.T.copy() for name, weight in expected.items()}, expected)
    text = cli(*line).out
    assert text.count("why: transposed") == 1
    assert "layers.*.k.weight \N{MULTIPLICATION SIGN}12" in text
    assert cli(*line, "--all").out.count("why: transposed") == 24


def test_a_swap_is_found_among_thousands_of_failures(cli):
    values = oracles.ordinary((3000, 4, 16), "float16", 0)
    expected = {f"w{at}": each for at, each in enumerate(values)}
    actual = {name: each + np.float16(0.5) * each[::-1] for name, each in expected.items()}
    actual["w7"] = expected["w2900"]
    assert "ACTUAL equals EXPECTED's w2900" in cli(*save(actual, expected)).out


@pytest.mark.parametrize(
    ("relation", "code"), [("=0.1", 0), ("!=0.1", 1), (">0.1", 1), ("<=0.1", 0), ("!=0.2", 0)]
)
def test_a_float32_number_of_a_file_is_the_decimal_that_it_rounds(cli, relation, code):
    h5py = pytest.importorskip("h5py")
    with h5py.File("m.h5", "w") as file:
        file["w"], file.attrs["dropout"] = LARGE[0], np.float32(0.1)
    assert cli("inspect", "m.h5", "--expect", f"metadata.dropout{relation}").code == code


@pytest.mark.parametrize("jobs", ["0", "many", "-1"])
def test_a_number_of_jobs_that_is_none_is_refused(cli, monkeypatch, jobs):
    monkeypatch.setenv("TENSORCTL_JOBS", jobs)
    assert "TENSORCTL_JOBS" in cli(*save({"w": NEAR}, {"w": LARGE})).err


def test_a_file_of_metadata_alone_is_shown_and_passes_no_gate_on_tensors(cli):
    writer = gguf.GGUFWriter("vocab.gguf", "llama")
    writer.add_eos_token_id(2)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert "tokenizer.ggml.eos_token_id = 2" in cli("inspect", "vocab.gguf").out
    assert cli("inspect", "vocab.gguf", "--expect", "finite").code == 2
    assert cli("inspect", "vocab.gguf", "--fits", "float16").code == 2
    assert cli("diff", "vocab.gguf", "vocab.gguf").code == 2


def test_no_tolerance_is_offered_for_an_adapter_that_was_not_merged(cli):
    base, adapter = (ROOT / "examples" / "lora" / name for name in ("base", "adapter"))
    outcome = cli("diff", base, base, "--lora", adapter)
    assert (outcome.code, "not merged" in outcome.out) == (1, True)
    assert "would pass" not in outcome.out


def test_an_onnx_model_under_other_names_has_no_verdict_unless_a_pair_fails(cli):
    model = ROOT / "tests" / "fixtures" / "containers" / "onnx" / "raw.onnx"
    save_file({"renamed": LARGE}, "e.safetensors")
    outcome = cli("diff", model, "e.safetensors", "--skip", "*string*", "--skip", "*sparse*")
    assert (outcome.code, "tensorctl match" in outcome.err) == (2, True)
    name = cli("inspect", model, "--get", "name").out.split()[0]
    save_file({"renamed": LARGE, name: LARGE}, "e.safetensors")
    assert cli("diff", model, "e.safetensors", "--skip", "*string*").code == 1
