"""`inspect` and `diff` on whole models, and on what lies beside their tensors."""

import csv
import io
import json
import pickle
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorctl_engine import create
from tensorctl_engine.analysis.inspection import Totals, inspect
from tensorctl_engine.formats import SavedTensor
from tests import oracles
from tests.formats.samples import FIXTURES

W = oracles.ordinary((8, 8), "float32", 0)
STYLES = ["table", "json", "csv", "markdown"]


@pytest.fixture
def run(cli):
    return lambda line: cli(*shlex.split(line))


@pytest.fixture
def folders(cli):
    for folder, step in (("a", "seventeen"), ("b", "eighteen")):
        Path(folder).mkdir()
        save_file({"w": W}, f"{folder}/model.safetensors", {"Run.Step": step})
        Path(folder, "net.tflite").write_bytes(b"\0\0\0\0TFL3" * 9)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("line", ["inspect a", "inspect a --summary", "diff a b --skip net.tflite"])
def test_metadata_and_unread_files_are_in_every_format(run, folders, line, style):
    outcome = run(f"{line} --format {style}")
    assert outcome.code == 0
    assert "seventeen" in outcome.out
    assert "net.tflite" in outcome.out


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("line", ["inspect FILE", "diff FILE FILE", "create FILE::NAME"])
def test_notes_are_in_every_format(run, line, style):
    file = FIXTURES / "paddle/dtypes.pdparams"
    noted = next(row for row in run(f"inspect {file} --json").json["tensors"] if row["note"])
    line = line.replace("FILE", str(file)).replace("NAME", noted["name"])
    assert noted["note"][-20:] in run(f"{line} --format {style}").out


def test_csv_keeps_one_row_for_each_tensor(run, folders):
    (row,) = csv.DictReader(io.StringIO(run("inspect a --format csv").out))
    assert (row["name"], json.loads(row["metadata"])) == ("w", {"Run.Step": "seventeen"})
    assert run("inspect a/model.safetensors --problems --format csv").out.count("\n") == 1
    assert "net.tflite" in run("inspect a --problems --format csv").out


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("inspect a --expect finite", 2),
        ("inspect a --no-stats --expect dtype=f32", 2),
        ("inspect a --fits fp16", 2),
        ("inspect a --expect finite --skip net.tflite", 0),
        ("inspect a/model.safetensors --expect metadata.Run.Step=seventeen", 0),
        ("inspect a/model.safetensors --expect metadata.Run.Step!=seventeen", 1),
        ("inspect a/model.safetensors --expect metadata.step!=1", 2),
        ("inspect a/model.safetensors --expect unread=[] --expect file=./a/model.safetensors", 0),
        ("diff a b", 2),
        ("diff a b --skip net.tflite --metadata", 1),
        ("diff a b --skip net.tflite --metadata --expect verdict=identical", 1),
        ("diff a a --skip net.tflite --metadata", 0),
    ],
)
def test_gates_on_what_lies_beside_the_tensors(run, folders, line, code):
    assert run(line).code == code


@pytest.mark.parametrize(
    ("text", "expectation", "code"),
    [
        *[("NaN", "!=nan", 1), ("1000", "!=1e3", 1), ("1000", "!=1001", 0), ("1000", "!=x", 0)],
        *[(str(2**60), f"!={2**60 + 1}", 0), ("1.10", "=1.1", 1)],
    ],
)
def test_a_number_that_is_kept_as_text(run, text, expectation, code):
    save_file({"w": W}, "m.safetensors", {"value": text})
    assert run(f"inspect m.safetensors --expect metadata.value{expectation}").code == code


def test_a_header_field_needs_no_decodable_values(run):
    np.savez("odd.npz", fine=np.ones(2), odd=np.array(["a", "b"]))
    assert run("inspect odd.npz --expect shape=2 --expect place=cpu").code == 0
    assert run("inspect odd.npz --expect dtype=float64").code == 1
    for expectation in ("finite", "nan=null", "'max<9'", "contiguous", "'totals.bytes<99'"):
        assert run(f"inspect odd.npz --expect {expectation}").code == 2


def test_numbers_in_metadata_can_be_bounded_also_as_text(run):
    save_file({"w": W}, "m.safetensors", {"step": "900", "tag": "x"})
    Path("m.pkl").write_bytes(pickle.dumps({"w": W, "step": 900, "tag": "x"}))
    for file in ("m.safetensors", "m.pkl"):
        expectations = ("step=900", "step>=1000", "step<1e3", "tag>1")
        codes = [run(f"inspect {file} --expect 'metadata.{each}'").code for each in expectations]
        assert codes == [0, 1, 0, 2]


def test_an_expectation_does_not_rest_on_a_corrupt_header(run):
    np.savez("m.npz", w=np.ones((2, 300), "i4"))
    Path("m.npz").write_bytes(Path("m.npz").read_bytes().replace(b"<i4", b"<f4"))
    assert run("inspect m.npz --no-stats --expect dtype=float32").code == 2


def test_bits_are_reinterpreted_by_every_command_that_reads(run):
    halves = W.astype(ml_dtypes.bfloat16)
    Path("bits.pkl").write_bytes(pickle.dumps({"w": halves.view("u2")}))
    save_file({"w": halves}, "e.safetensors")
    for line in ("inspect bits.pkl", "create bits.pkl", "diff bits.pkl e.safetensors"):
        assert run(f"{line} --reinterpret uint16=bf16 --expect dtype=bfloat16").code == 0
        assert run(f"{line} --expect dtype=bfloat16").code == 1
    assert run("inspect bits.pkl --reinterpret uint16").code == 2


def test_sort_and_top_change_what_is_listed_and_not_what_is_judged(run):
    np.savez("e.npz", **dict.fromkeys(("l10", "l9", "l1", "gone"), W))
    np.savez("a.npz", l10=W * 1.5, l9=W * 3, l1=W)
    assert run("inspect a.npz --sort absmax --get name").out.split() == ["l9", "l10", "l1"]
    assert run("inspect a.npz --sort name --top 2 --get name").out.split() == ["l1", "l9"]
    assert run("inspect a.npz --sort name --top 1 --expect 'absmax<4'").code == 1
    rows = run("diff a.npz e.npz --sort rel_l2 --json").json["tensors"]
    assert [(row["name"], row["rel_l2"]) for row in rows] == [
        *(("l9", pytest.approx(2)), ("l10", pytest.approx(0.5)), ("l1", 0), ("gone", None))
    ]
    assert run("diff a.npz e.npz --sort name --skip gone --top 1 --get verdict")[:2] == (
        1,
        b"identical\n",
    )
    assert "l1" in run("diff a.npz a.npz --sort rel_l2").out
    for wrong in ("--sort rel_l3", "--sort worst", "--top 0"):
        assert run(f"diff a.npz e.npz {wrong}").code == 2


def test_distances_are_numpys(run):
    actual = W + oracles.ordinary((8, 8), "float32", 1) / 50
    np.save("a.npy", actual)
    np.save("e.npy", W)
    a, e = actual.astype(float).ravel(), W.astype(float).ravel()
    norm = np.linalg.norm
    wanted = [norm(a - e) / norm(e), a @ e / norm(a) / norm(e), abs(a - e).mean()]
    found = run("diff a.npy e.npy --get rel_l2,cosine,mean_abs").out.split()
    assert list(map(float, found)) == pytest.approx(wanted, rel=1e-6)
    assert run(f"diff a.npy e.npy --max-rel-l2 {wanted[0] * 1.01}").code == 0
    assert run(f"diff a.npy e.npy --max-rel-l2 {wanted[0] * 0.99}").code == 1


@pytest.mark.parametrize(
    "keys",
    [
        [np.s_[:], np.s_[:]],
        [np.s_[:2], np.s_[2:]],
        [np.s_[:3], np.s_[1:], np.s_[:0]],
        [np.s_[:, :2], np.s_[:, 2:4], np.s_[:, 4:], np.s_[:, 4:]],
        [np.s_[1, ::2], np.s_[:], np.s_[::-1]],
        [np.s_[:, :1], np.s_[:, 3:4]],
        [np.s_[0], np.s_[3]],
    ],
)
def test_totals_count_each_cell_of_a_shared_storage_once(keys):
    whole, cells = create((4, 6)), np.arange(24).reshape(4, 6)
    views = [SavedTensor("f", str(at), whole[key], storage_key=0) for at, key in enumerate(keys)]
    used = np.concatenate([cells[key].ravel() for key in keys])
    unique = len(set(used))
    assert Totals.of(inspect(views)) == (len(keys), len(used), unique, 4 * unique)


def test_totals_are_of_all_that_was_chosen_and_of_each_dtype(run):
    tied = np.ones((3, 2), "f4")
    model = {"a": tied, "b": tied, "z": np.zeros(5, "i1"), "none": np.ones(0, "i1")}
    Path("m.pkl").write_bytes(pickle.dumps(model))
    assert run("inspect m.pkl --top 1 --json").json["totals"] == {
        **{"tensors": 4, "elements": 17, "unique_elements": 11, "bytes": 29},
        "dtypes": {
            "float32": {"tensors": 2, "elements": 12, "unique_elements": 6, "bytes": 24},
            "int8": {"tensors": 2, "elements": 5, "unique_elements": 5, "bytes": 5},
        },
    }
    assert run("inspect m.pkl --get totals.unique_elements").out == "11\n"
    summary = run("inspect m.pkl --summary").out
    assert "1 empty, 1 all zero" in summary
    assert "a shares its storage with b" in summary


def test_a_summary_folds_layers_and_finds_the_outlier(run):
    model = {f"h.{n}.ln_{k}.weight": W.copy() for n in range(30) for k in (1, 2)}
    model["h.7.ln_2.weight"][3, 3] = -900
    save_file({**model, "embed": np.tile(W, (20, 1))}, "m.safetensors")
    lines = run("inspect m.safetensors --summary").out.splitlines()
    (folded,) = (line for line in lines if "h.*.ln_1.weight \N{MULTIPLICATION SIGN}30" in line)
    assert "37.5%" in folded
    (outlier,) = (line for line in lines if line.startswith("outliers"))
    assert ("-900" in outlier, outlier.endswith("h.7.ln_2.weight")) == (True, True)


def test_a_summary_fits_a_screen_whatever_the_names(run):
    names = [chr(0x100 + n) + "_long" * (n % 16) for n in range(300)]
    save_file({name: W[: n % 8 + 1] for n, name in enumerate(names)}, "m.safetensors")
    lines = run("inspect m.safetensors --summary").out.splitlines()
    assert (len(lines) < 24, max(map(len, lines)) <= 80) == (True, True)
    assert run("inspect m.safetensors --summary --no-stats --top 40").out.count("\n") > 40


@pytest.mark.parametrize(
    ("values", "counts", "code"),
    [
        ([1, 65504], "0\t0", 0),
        ([1, 7e4], "1\t0", 1),
        ([1, 1e-9], "0\t1", 0),
        ([1e-9, 0], "0\t1", 1),
    ],
)
def test_fits_agrees_with_a_diff_of_the_cast(run, values, counts, code):
    with np.errstate(over="ignore"):
        np.savez("half.npz", w=np.array(values, "f2"), n=[10**6])
    np.savez("m.npz", w=np.array(values, "f4"), n=[10**6])
    outcome = run("inspect m.npz --fits fp16 --get overflow,underflow")
    assert (outcome.code, outcome.out) == (code, f"{counts}\nnull\tnull\n")
    assert run("diff half.npz m.npz --cast").code == run("inspect m.npz --fits fp16").code == code
    assert run("inspect m.npz --fits fp16 --problems --get name").out == "w\n" * code
    for wrong in ("--fits int8", "--fits fp16 --only n", "--fits fp16 --no-stats"):
        assert run(f"inspect m.npz {wrong}").code == 2


def test_first_lists_only_the_row_at_which_the_runs_part(run):
    np.savez("e.npz", **{f"layer{n}": W for n in range(30)})
    np.savez("a.npz", **{f"layer{n}": W * np.float32(1 + (n >= 12)) for n in range(30)})
    outcome = run("diff a.npz e.npz --first")
    assert (outcome.code, "layer12" in outcome.out.splitlines()[0]) == (1, True)
    assert "layer13" not in outcome.out
    assert "layer13" in run("diff a.npz e.npz --first --all").out
    assert run("diff a.npz e.npz --first --get divergence.name").out == "layer12\n"
    assert run("diff e.npz e.npz --first --expect divergence=null").code == 0
    assert run("diff e.npz e.npz --expect divergence=null").code == 2


def test_many_unpaired_names_take_a_line_and_advice_is_given_once(run):
    np.savez("a.npz", **{f"{kind}{n}": W.astype("f2") for kind in "wx" for n in range(30)})
    np.savez("e.npz", **{f"w{n}": W for n in range(30)})
    text = run("diff a.npz e.npz").out
    assert "extra: x0, x1, x2 and 27 more" in text
    assert (text.count("--cast"), "x29" in text) == (1, False)
    assert "x29" in run("diff a.npz e.npz --all").out


def test_engine_errors_name_flags_and_leave_names_alone(run):
    np.savez("m.npz", w=W)
    assert "--only '`skip`' matches no tensor" in run("inspect m.npz --only '`skip`'").err


def test_a_long_table_is_cut_but_keeps_each_cause_and_scripts_get_every_row(run):
    values = np.random.default_rng(0).standard_normal((2, 1100, 8, 8), np.float32)
    # Names with no numbers do not fold.
    names = [f"{at:04}".translate(str.maketrans("0123456789", "abcdefghij")) for at in range(1100)]
    expected = dict(zip(names, values[0], strict=True))
    actual = dict(zip(names, values[0] + values[1] / 100, strict=True))
    actual[names[1090]] = expected[names[1050]]  # both lie past the first batch of samples
    save_file(actual, "a.safetensors")
    save_file(expected, "e.safetensors")
    line = "diff a.safetensors e.safetensors"
    table = run(line).out
    assert table.count(" different  ") == 100
    assert "--all lists 1,000 more" in table
    assert f"swapped: ACTUAL equals EXPECTED's {names[1050]}" in table
    assert [row["name"] for row in json.loads(run(f"{line} --json").out)["tensors"]] == [*actual]
    rows = csv.DictReader(io.StringIO(run(f"{line} --format csv").out))
    assert {row["name"]: row["why.kind"] for row in rows if row["why.kind"]} == {
        names[1090]: "swapped"
    }


def test_completion_offers_the_names_that_dequantize_gives(run):
    parts = {"fc.weight": np.ones((2, 2), "i1"), "fc.weight_scale": np.ones((2, 1), "f4")}
    save_file(parts, "q.safetensors")
    offered = run("__complete reduce --dequantize q.safetensors::").out
    assert offered.split() == ["words", "q.safetensors::fc.weight"]
