import tomllib
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorctl_engine.formats import ReadOptions, open_checkpoint
from tests.analysis.ports import as_in_gguf, as_in_paddle, llama

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = llama(width=64, kv_width=32, hidden=96)
UNTURNED = "llama.layers.2.attention.o_proj.weight"


@pytest.fixture(autouse=True)
def files(cli):
    port = as_in_paddle(MODEL)
    save_file(MODEL, "original.safetensors")
    np.savez("port.npz", **port)
    np.savez("bad.npz", **port | {UNTURNED: port[UNTURNED].T})


def write_gguf(path, tensors, architecture="llama"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    for name, array in tensors.items():
        kind = gguf.GGMLQuantizationType["Q4_0" if array.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quants.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_the_rules_that_match_writes_are_those_that_diff_takes(cli):
    assert "tensorctl match" in cli("diff", "port.npz", "original.safetensors").out
    report = cli("match", "port.npz", "original.safetensors", "-o", "port.toml", "--json").json
    written = tomllib.loads(Path("port.toml").read_text())["rule"]
    assert written == [{k: v for k, v in rule.items() if v} for rule in report["rules"]]
    assert [row["expected_name"] for row in report["tensors"]] == list(MODEL)
    assert {(row["verdict"], row["exception"]) for row in report["tensors"]} == {
        ("identical", None)
    }
    assert cli("diff", "port.npz", "original.safetensors", "--rules", "port.toml").code == 0


def test_an_exception_is_exit_1_and_fails_under_the_rules_that_are_still_written(cli):
    found = cli("match", "bad.npz", "original.safetensors", "-o", "port.toml")
    assert found.code == 1
    assert f"exception: {UNTURNED}: it is not rearranged" in found.out
    assert found.out.endswith("; 11 rules, 1 exception\n")
    rows = cli("diff", "bad.npz", "original.safetensors", "--rules", "port.toml", "--json").json
    assert [row["name"] for row in rows["tensors"] if row["verdict"] != "identical"] == [UNTURNED]


@pytest.mark.parametrize(
    "options", [["--top", "1"], ["--expect", "verdict=identical"], ["--rtol", "9"]]
)
def test_no_way_of_listing_or_judging_hides_an_exception(cli, options):
    assert cli("match", "bad.npz", "original.safetensors", *options).code == 1


def test_the_rules_can_go_to_standard_output_but_not_over_an_input(cli):
    piped = cli("match", "port.npz", "original.safetensors", "-o", "-")
    assert len(tomllib.loads(piped.out)["rule"]) == 11
    before = Path("port.npz").read_bytes()
    assert cli("match", "port.npz", "original.safetensors", "-o", "port.npz").code == 2
    assert Path("port.npz").read_bytes() == before
    assert cli("match", "port.npz", "original.safetensors", "-o", "r.toml", "--only", "x").code == 2
    assert not Path("r.toml").exists()


@pytest.mark.parametrize("command", ["diff", "match"])
def test_a_quantised_llama_gguf_passes_on_either_side(cli, command):
    write_gguf("m.gguf", as_in_gguf(MODEL))
    for sides in (["m.gguf", "original.safetensors"], ["original.safetensors", "m.gguf"]):
        report = cli(command, *sides, "--json").json
        assert {row["verdict"] for row in report["tensors"]} == {"quantized", "identical"}
        assert report["ok"]


def test_q_and_k_left_unpermuted_in_every_layer_are_exceptions_to_the_builtin_rules(cli):
    write_gguf("m.gguf", as_in_gguf(MODEL, 0, 0))
    wrong = {f"blk.{n}.attn_{x}.weight" for n in range(4) for x in "qk"}
    rows = cli("match", "m.gguf", "original.safetensors", "--json").json["tensors"]
    assert {row["name"] for row in rows if row["exception"]} == wrong
    rows = cli("diff", "m.gguf", "original.safetensors", "--json").json["tensors"]
    assert {row["name"] for row in rows if row["verdict"] == "different"} == wrong


def test_a_real_port_from_pytorch_to_paddle(cli):
    folder = Path(__file__).parents[2] / "examples"
    original, unturned = folder / "original.pt", folder / "unturned.pdparams"
    assert cli("match", folder / "port.pdparams", original, "-o", "right.toml").code == 0
    rows = cli("match", unturned, original, "-o", "port.toml", "--json").json["tensors"]
    assert [row["name"] for row in rows if row["exception"]] == ["layers.1.self_attn.k_proj.weight"]
    assert Path("port.toml").read_text() == Path("right.toml").read_text()
    assert tomllib.loads(Path("port.toml").read_text())["rule"][2] == {
        "actual": "layers.{n}.self_attn.k_proj.weight",
        "expected": "layers.{n}.self_attn.in_proj_weight",
        "expected_slice": "8:16",
        "rearrange": "a b -> b a",
    }
    rows = cli("diff", unturned, original, "--rules", "port.toml", "--json").json["tensors"]
    assert [row["name"] for row in rows if row["why"]] == ["layers.1.self_attn.k_proj.weight"]


def test_an_onnx_export_with_int8_weights_pairs_with_its_original(cli):
    [export] = (FIXTURES / "quantized" / "onnx_column").glob("*.onnx")
    arguments = "match", export, FIXTURES / "quantized" / "original.safetensors", "--allow-missing"
    report = cli(*arguments, "--json").json
    assert report["ok"]
    assert "quantized" in {row["verdict"] for row in report["tensors"]}
    joined = open_checkpoint(str(export), ReadOptions(dequantize=True)).tensors
    assert {saved.format for saved in joined} == {"onnx"}


def test_an_unknown_architecture_has_no_verdict_until_its_rules_have_been_read(cli):
    write_gguf("m.gguf", as_in_gguf(MODEL), architecture="novel")
    found = cli("match", "m.gguf", "original.safetensors", "-o", "novel.toml")
    assert found.code == 2
    assert "novel GGUFs are not known; check the rules in novel.toml" in found.err
    assert "blk.{n}.attn_q.weight" in found.out
    assert cli("diff", "m.gguf", "original.safetensors", "--rules", "novel.toml").code == 0
    assert not cli("match", "m.gguf", "original.safetensors", "--json").json["ok"]


def test_a_constant_is_exit_1_and_passes_under_the_rule_that_is_written(cli):
    np.savez("plus.npz", **{k: w + 1 if "norm" in k else w for k, w in MODEL.items()})
    found = cli("match", "plus.npz", "original.safetensors", "-o", "plus.toml", "--json")
    assert (found.code, {rule["add"] for rule in found.json["rules"]}) == (1, {1})
    assert cli("diff", "plus.npz", "original.safetensors", "--rules", "plus.toml").code == 0


def test_a_folder_of_ranks_is_an_ordinary_side(cli):
    for rank in range(2):
        Path(f"ranks/mp_rank_0{rank}").mkdir(parents=True)
        own = {k: np.split(w, 2, -1)[rank].copy() if w.ndim > 1 else w for k, w in MODEL.items()}
        save_file(own, f"ranks/mp_rank_0{rank}/model.safetensors")
    assert cli("match", "ranks", "original.safetensors", "-o", "ranks.toml").code == 0
    assert cli("diff", "ranks", "original.safetensors", "--rules", "ranks.toml").code == 0
    for old, new in (("00", "tmp"), ("01", "00"), ("tmp", "01")):
        Path(f"ranks/mp_rank_{old}").rename(f"ranks/mp_rank_{new}")
    assert "out of order" in cli("match", "ranks", "original.safetensors").out
    assert cli("diff", "ranks", "original.safetensors", "--rules", "ranks.toml").code == 1
