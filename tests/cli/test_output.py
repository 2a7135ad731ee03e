import csv
import io
import re
import shlex

import numpy as np
import pytest
from safetensors.numpy import save_file

NAMES = [
    "=SUM(A1)",
    "-1+cmd",
    "a|b",
    "\x1b[31mred",
    "two\nlines",
    "<b>*x*</b>",
    "权重.λ",
    "\u202eevil",
]


@pytest.mark.parametrize(
    ("expectation", "code"),
    [
        *[(text, 0) for text in ("shape=2", "shape = [2,]", "dtype=FP32", "place=Place(cpu)")],
        *[(text, 0) for text in ("contiguous", "finite=false", "nan>0", "nan<=1", "name=null")],
        *[(text, 0) for text in ("values=0.1,nan", "input.strides=1", "dtype!=bf16", "nbytes==8")],
        *[(text, 0) for text in ("values.0=0.1", "shape.0=2", "shape.0>1")],
        *[(text, 1) for text in ("shape=2,1", "shape=", "dtype=f64", "place=cuda", "finite")],
        *[(text, 1) for text in ("values=0.1", "values=0.2,nan", "values<9", "nan>1", "name=x")],
        *[
            (text, 2)
            for text in (
                "shap=2",
                "name.x=null",
                "nan",
                "nan=x",
                "place=gpus",
                "finite=maybe",
                "shape>1",
            )
        ],
        *[(text, 2) for text in ("", "=1", "copy.verdict=ok", "input.nonsense=1", "dtype!=floot")],
    ],
)
def test_an_expectation_holds_fails_or_has_no_answer(cli, expectation, code):
    outcome = cli("reduce", "--data", "[0.1, nan]", "--axis", "[]", "--expect", expectation)
    assert outcome.code == code
    assert ("found" in outcome.err) == (code == 1)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ("--expect copy.verdict=refused", 0),
        ("--expect copy.verdict=ok", 1),
        ("--expect copy.verdict!=wrong", 1),
        ("--expect copy.verdict!=wrng", 2),
        ("--expect shape=4,6", 1),
        ("--get copy.verdict", 1),
        ("--get ''", 2),
        ("--get shape --json", 2),
    ],
)
def test_only_an_expected_verdict_replaces_the_judgement(cli, options, code):
    refused = f"copy --shape 4,6 --to sim --to-layout padded {options}"
    assert cli(*shlex.split(refused)).code == code


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("create --data [1,nan] --expect values!=nan", 1),
        ("create --data [1,nanj] --expect values!=nan", 1),
        ("create --data [[1,2],[3,0]] --expect values!=0", 1),
        ("create --data [[1,2],[3,4]] --expect values!=0", 0),
        ("create --data [0.1,2] --expect values!=0.1", 1),
        ("create --data [1,2] --expect values!=1,3", 1),
        ("create --data [1,2] --expect values!=2,1", 0),
        ("create --shape 2,3 --expect shape!=2,4", 0),
        ("create --shape 2,3 --memory --expect memory!=5", 1),
        ("create --shape 2,3 --memory --expect memory=[0,1,2,3,4,5]", 0),
        ("copy --shape 2 --to sim --expect copy.mode!=STRICT", 1),
        ("copy --shape 2 --to sim --expect copy.mode!=strikt", 2),
        ("copy --shape 2 --to sim --trace --expect trace.0.place!=CPU", 1),
        ("copy --matrix --place cpu --to cpu --expect layout!=channels_last", 1),
        ("diff z.npy z.npy --expect expected_dtype=fp32 --expect expected_shape=3x2", 0),
        ("diff z.npy z.npy --expect expected_dtype!=fp32", 1),
        ("diff z.npy z.npy --expect expected_shape!=[3,2]", 1),
        ("diff z.npy z.npy --expect why.kind!=shiftd", 2),
        ("diff z.npy z.npy --expect worst=[]", 0),
        ("diff z.npy z.npy --expect why!=shifted", 2),
        ("diff z.npy y.npy --expect verdict=different --expect worst.0.actual=0.1", 0),
        ("inspect z.npy --expect absmax=0.1", 0),
        ("inspect z.npy --expect file!=./z.npy", 1),
    ],
)
def test_each_type_compares_by_meaning_and_element_by_element(cli, line, code):
    np.save("z.npy", np.full((3, 2), 0.1, "f4"))
    np.save("y.npy", np.zeros((3, 2), "f4"))
    assert cli(*line.split()).code == code


def paths_in(value, prefix=""):
    items = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, item in items:
        yield f"{prefix}{key}"
        if isinstance(item, dict | list):
            yield from paths_in(item, f"{prefix}{key}.")


@pytest.mark.parametrize(
    "line",
    [
        "reduce --shape 2 --place sim --against cpu --trace --memory",
        "copy --shape 2 --to sim",
        "copy --matrix --layout dense",
        "place list",
        "inspect z.npy --hist --values --fits bf16",
        "diff z.npy y.npy --map",
    ],
)
def test_every_field_of_the_json_declares_its_type(cli, line):
    np.save("z.npy", np.ones((3, 2)))
    np.save("y.npy", np.full((3, 2), 2.0))
    whole = cli(*line.split(), "--json")
    assert cli(*line.split(), "--get", ",".join(paths_in(whole.json))).code == whole.code


def test_values_that_were_not_computed_are_no_answer(cli):
    assert "values" in cli("create", "--shape", 1000, "--json").json["result"]
    for shape in ("1001", "1000000000,0"):
        assert "values" not in cli("create", "--shape", shape, "--json").json["result"]
        assert cli("create", "--shape", shape, "--expect", "values>-1").code == 2


def test_json_is_strict_and_exact(cli):
    integers = cli("create", "--data", f"[{2**64 - 1}]", "--dtype", "uint64", "--json")
    assert integers.json["result"]["values"] == [2**64 - 1]
    words = cli("create", "--data", "[nan, inf, -inf]", "--json").json["result"]["values"]
    assert words == ["nan", "inf", "-inf"]
    (text,) = cli("create", "--data", "[1.5-infj]", "--json").json["result"]["values"]
    assert complex(text) == complex(1.5, -np.inf)


@pytest.fixture(params=["inspect", "diff"])
def report_on_odd_names(request, cli):
    for file, value in (("a b.safetensors", 1), ("c.safetensors", 2)):
        save_file({name: np.full(2, value, np.int8) for name in NAMES}, file)
    command = {"inspect": ["inspect"], "diff": ["diff", "--all", "c.safetensors"]}[request.param]
    return lambda *options: cli(*command, "a b.safetensors", *options)


def test_names_reach_no_output_as_control_characters(report_on_odd_names):
    for options in (
        [],
        ["--format", "markdown"],
        ["--format", "csv"],
        ["--get", "name"],
        ["--expect", "name=x"],
    ):
        outcome = report_on_odd_names(*options)
        assert all(line.isprintable() for line in (outcome.out + outcome.err).split("\n"))
        assert "权重.λ" in outcome.out
    assert {row["name"] for row in report_on_odd_names("--json").json["tensors"]} == set(NAMES)


def test_names_neither_split_a_markdown_cell_nor_become_markup(report_on_odd_names):
    text = report_on_odd_names("--format", "markdown").out
    table = [line for line in text.splitlines() if line.startswith("|")]
    assert len(table) == len(NAMES) + 2
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in table}) == 1
    assert not re.search(r"(?<!\\)[<*]", text)


def test_names_are_no_formulas_in_csv(report_on_odd_names):
    rows = list(csv.DictReader(io.StringIO(report_on_odd_names("--format", "csv").out)))
    assert len(rows) == len(NAMES)
    assert {"'=SUM(A1)", "'-1+cmd", "a|b"} <= {row["name"] for row in rows}


def test_csv_has_a_row_for_the_input_and_one_for_the_result(cli):
    line = "copy --shape 2,3 --layout reversed --to sim --format csv"
    first, second = csv.DictReader(io.StringIO(cli(*line.split()).out))
    assert (first["tensor"], first["strides"], first["place"]) == ("input", "-3,1", "cpu")
    assert (second["place"], second["copy.verdict"]) == ("sim:0", "ok")


@pytest.mark.parametrize("other", ["a.npy", "wide.npy"])
def test_the_columns_of_csv_keep_their_places(cli, other):
    for name, shape in (("a.npy", "2"), ("wide.npy", "3")):
        cli("create", "--shape", shape, "-o", name)
    assert cli("diff", "a.npy", other, "--format", "csv").out.startswith(
        "name,dtype,shape,finite,verdict,elements,mismatches,first_at,max_abs,max_abs_at,max_rel,"
        "max_ulp,rtol,atol,matched_nonfinite,rounded_to_zero,worst,why,expected_dtype,"
        "expected_shape,"
    )
