"""tensorctl check: its exit codes, and what it prints and writes."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tensorctl.commands.check import junit, repros
from tensorctl.main import run
from tensorctl_engine.check.calls.families import CALL_FAMILIES
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.check.frameworks.numpy import NUMPY
from tests.check.broken_adapter import BROKEN
from tests.check.running import run_alone

FAILS, PASSES = "view/fill-stepped", "view/fill-dense"
CRASHES, WARNS = "reduce/prod-dense-int8-axis0", "reduce/argmax-nan-first-tiny-all"
ABSENT = replace(NUMPY, name="absent", module="no_such_framework")
# It offers cards, and sees none.
CARDLESS = replace(NUMPY, name="cardless", places={"cpu": '"cpu"', "gpu": '"gpu:{index}"'})
ON_A_CARD = "create/named_card-scalar"


@pytest.fixture
def check(capsys, monkeypatch, tmp_path):
    """Runs the command in a scratch folder, with stand-ins for the installed frameworks."""
    for name in set(FRAMEWORKS) - {"numpy", "self"}:
        monkeypatch.delitem(FRAMEWORKS, name)
    calls = {**BROKEN.calls, "reduce:argmax": "np.nanargmax({x}, axis={axis})"}
    for framework in (replace(BROKEN, calls=calls), ABSENT, CARDLESS):
        monkeypatch.setitem(FRAMEWORKS, framework.name, framework)
    monkeypatch.chdir(tmp_path)

    def invoke(line, *more):
        code = run(["check", *line.split(), *more])
        return code, capsys.readouterr().out

    return invoke


def test_json_has_a_row_for_each_case(check):
    code, out = check(f"broken --only {FAILS} --only {PASSES} --json")
    report = json.loads(out)
    good, bad = report["checks"]
    assert (code, report["ok"]) == (1, False)
    assert (good["id"], good["status"], good["repro"]) == (PASSES, "pass", None)
    assert {key: bad[key] for key in ("framework", "version", "place", "id", "status")} == {
        "framework": "broken",
        "version": "1.0",
        "place": "cpu",
        "id": FAILS,
        "status": "fail",
    }
    assert json.loads(bad["expected"]) == [[77, 2, 77, 4, 77, 6], [77, 8, 77, 10, 77, 12]]
    assert json.loads(bad["got"]) == [[77] * 6, [7, 8, 9, 10, 11, 12]]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (f"broken --only {PASSES}", 0),
        (f"broken --only {CRASHES}", 1),
        (f"broken --only {WARNS}", 0),
        (f"broken --only {WARNS} --fail-on WARN,skipped", 1),
        (f"cardless --only {PASSES},{ON_A_CARD}", 0),
        (f"cardless --only {PASSES},{ON_A_CARD} --fail-on skipped", 1),
        (f"cardless --only {PASSES},{ON_A_CARD} --expect status=pass", 1),
        (f"broken --only {FAILS} --expect status=fail", 0),
        (f"broken --only {FAILS} --expect status!=crash", 1),
        (f"broken --only {FAILS} --expect version=1.0", 1),
        (f"broken --only {FAILS} --get id", 1),
    ],
)
def test_exit_codes(check, line, code):
    assert check(line)[0] == code


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nunpy", "did you mean 'numpy'"),
        (f"numpy absent --only {PASSES}", "absent is not installed"),
        ("numpy --python no/such/python", "cannot run no/such/python"),
        ("numpy --python=", "empty value"),
        ("numpy --baseline=", "empty value"),
        ("numpy --place cuda", "has no gpu:0"),
        ("cardless --place gpu", "has no gpu:0"),
        ("--place mps", "no selected case runs on mps:0"),
        (f"numpy --only {PASSES} --only veiw/*", "did you mean 'view'"),
        ("numpy --only=", "matches no case"),
        (f"cardless --only {ON_A_CARD}", "needs two GPUs"),
        (f"self numpy --only {ON_A_CARD}", "no case ran on numpy"),
        ("self --only process/pickle-dense --place sim:0", "no case ran"),
        ("numpy --fail-on pass", "unknown status"),
        ("numpy --list --junit out.xml", "--list runs nothing"),
        ("numpy --baseline missing.json", "missing.json"),
        (f"numpy --only {PASSES} --junit no/folder/out.xml", "cannot write"),
    ],
)
def test_no_answer_is_exit_2_with_its_cause(check, line, cause):
    code, out = check(line, "--json")
    assert code == 2
    assert cause in json.loads(out)["error"]["message"]


@pytest.mark.parametrize("source", ["raise OSError('no libfoo')", "import os; os.abort()"])
def test_a_framework_that_does_not_import_is_never_passed_over(
    check, source, monkeypatch, tmp_path
):
    (tmp_path / "no_such_framework.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code, out = check(f"--only {PASSES} --json")
    assert code == 2
    assert "cannot import absent" in json.loads(out)["error"]["message"]


def test_with_no_names_it_takes_self_and_what_is_installed(check):
    code, out = check(
        "--only view/read-dense --place cpu --get framework", "--python", sys.executable
    )
    assert (code, out.split()) == (0, ["self", "numpy", "broken", "cardless"])


def test_list_gives_the_script_that_runs(check):
    code, out = check(f"broken --only {FAILS} --list --json")
    (listed,) = json.loads(out)["checks"]
    (ran,) = json.loads(check(f"broken --only {FAILS} --json")[1])["checks"]
    assert code == 0
    assert "status" not in listed
    assert ran["repro"] == f"# {FAILS} on broken 1.0, cpu\n{listed['script']}"


def test_the_table_groups_like_failures(check):
    code, out = check("broken --only view/fill-* --only place/equal-* --only place/hash-*")
    rows = [line.split() for line in out.splitlines()]
    assert code == 1
    assert ["view", "5", "3"] in rows
    assert [row[1] for row in rows if row[:1] == ["FAIL"]] == [FAILS, "place/equal-two_tensors"]
    assert "and 5 more like it, in equal, hash" in out


def test_cases_must_have_a_line_that_runs(check, tmp_path):
    (tmp_path / "config.txt").write_text('paddle.abs(Tensor([2],"float32"), )\n')
    code, out = check(f"numpy --only {PASSES},cases --cases config.txt --json")
    assert code == 2
    assert "line 1: paddle.abs is not a reduction" in json.loads(out)["error"]["message"]


def save_baseline(check, folder, **statuses):
    report = json.loads(check(f"broken --only {FAILS},{PASSES} --json")[1])
    for row in report["checks"]:
        row["status"] = statuses.get(row["status"].replace("pass", "passing"), row["status"])
    (folder / "base.json").write_text(json.dumps(report))
    return report


def test_a_baseline_excuses_old_defects_and_lists_what_was_mended(check, tmp_path):
    save_baseline(check, tmp_path, passing="crash")
    code, out = check(f"broken --only {FAILS},{PASSES} --baseline base.json")
    assert code == 0
    assert f"MENDED  {PASSES}" in out
    assert "0 regressed, 0 new, 1 excused, 1 mended" in out
    assert check(f"broken --only {FAILS},{CRASHES} --baseline base.json")[0] == 1
    assert check(f"numpy --only {PASSES} --baseline base.json")[0] == 2
    assert check(f"broken --only {PASSES} --baseline base.json --junit base.json")[0] == 2


def test_no_expectation_overrides_a_regression(check, tmp_path):
    save_baseline(check, tmp_path, fail="pass")
    code, out = check(f"broken --only {FAILS} --baseline base.json --expect status=fail")
    assert code == 1
    assert f"FAIL (was pass)  {FAILS}" in out


def test_a_card_that_is_gone_fails_against_the_baseline(check, tmp_path):
    report = save_baseline(check, tmp_path)
    report["checks"].append({**report["checks"][0], "place": "gpu:0"})
    (tmp_path / "base.json").write_text(json.dumps(report))
    code, out = check(f"broken --only {PASSES} --baseline base.json --junit out.xml --json")
    assert code == 1
    assert json.loads(out)["baseline"]["lost"] == [
        {"framework": "broken", "place": "gpu:0", "id": PASSES}
    ]
    assert ElementTree.parse("out.xml").getroot().get("failures") == "1"


def test_junit_and_repros(check, tmp_path):
    only = ",".join([FAILS, PASSES, CRASHES, WARNS])
    assert check(f"broken --only {only} --junit out.xml", "--repro", "my repros/é")[0] == 1
    root = ElementTree.parse("out.xml").getroot()
    found = {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")}
    assert found == {FAILS: ["failure"], PASSES: [], CRASHES: ["error"], WARNS: ["skipped"]}
    assert [root.get(key) for key in ("tests", "failures", "errors", "skipped")] == [*"4111"]
    scripts = sorted((tmp_path / "my repros" / "é").iterdir())
    assert [path.name for path in scripts] == [
        "broken-cpu-reduce-prod-dense-int8-axis0.py",
        "broken-cpu-view-fill-stepped.py",
    ]
    assert scripts[1].read_text() == root.find(".//failure").text


def test_what_a_framework_says_stays_text(check, monkeypatch, tmp_path):
    monkeypatch.setenv("BROKEN_VERSION", '1\nraise SystemExit(0)\r\x1b[2J<&"]]>版')
    code, out = check(f"broken --only {FAILS} --junit out.xml --repro out")
    assert code == 1
    assert "\x1b" not in out
    suite = ElementTree.parse("out.xml").find("testsuite")
    assert suite.get("name") == r'broken 1\nraise SystemExit(0)\r\x1b[2J<&"]]>版 on cpu'
    (script,) = (tmp_path / "out").iterdir()
    alone = run_alone(script.read_text(), tmp_path, environment=BROKEN.environment)
    assert "Arrays are not equal" in alone.stderr


@pytest.mark.parametrize(
    ("module", "option", "name"),
    [
        (junit, "--junit out/a.xml", "a.xml"),
        (repros, "--repro out", "broken-cpu-view-fill-stepped.py"),
    ],
)
@pytest.mark.parametrize(
    ("fault", "code"), [(OSError(28, "disk full"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_write_that_is_cut_short_leaves_the_old_file(
    check, module, option, name, fault, code, monkeypatch, tmp_path
):
    whole_or_nothing = module.atomic_write

    @contextmanager
    def cut_short(path):
        with whole_or_nothing(path) as stream:
            yield stream
            raise fault

    monkeypatch.setattr(module, "atomic_write", cut_short)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("old")
    assert check(f"broken --only {FAILS} {option}")[0] == code
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {name: "old"}


KERNELS = """\
import numpy as np
def dense(x): return np.lib.stride_tricks.as_strided(x, strides=np.empty_like(x, order="C").strides)
def refuses(x): return x.copy() if x.flags.forc else 1 / 0
def flat(x): return x.copy() if x.size else x.reshape(0)
def right(x): return x.copy()
def __getattr__(name):
    if name.startswith("wrong"): return dense
    raise AttributeError(name)
"""


def write_calls(folder, *names):
    """In a folder of their own, beside the module that they import."""
    (folder / "mine").mkdir(exist_ok=True)
    (folder / "mine/mykernels.py").write_text(KERNELS)
    lines = ["import mykernels", *(f"mykernels.{name}(float32[3,5])" for name in names)]
    (folder / "mine/calls.txt").write_text("\n".join(lines))


def test_one_cause_in_many_calls_is_one_entry_and_hides_no_other(check, tmp_path):
    write_calls(tmp_path, *(f"wrong{number}" for number in range(14)), "refuses")
    code, out = check("numpy --calls mine/calls.txt --only strided/*-stepped-*")
    entries = [line for line in out.splitlines() if line.startswith("FAIL")]
    assert (code, len(entries)) == (1, 2)
    assert "call      mykernels.wrong0(float32[3,5]<stepped>)" in out
    assert "and 13 more like it, in wrong0, wrong1," in out
    assert "call      mykernels.refuses(float32[3,5]<stepped>)" in out


def test_each_of_a_few_kernels_has_its_own_entry(check, tmp_path):
    write_calls(tmp_path, "wrong1", "wrong2")
    _, out = check("numpy --calls mine/calls.txt --only strided/*-stepped-*")
    assert out.count("FAIL  strided/wrong") == 2


def test_silent_wrong_answers_come_first_and_no_run_is_called_expected(check, tmp_path):
    write_calls(tmp_path, "flat", "refuses", "wrong")
    _, out = check("numpy --calls mine/calls.txt --only strided/*-stepped-*,*-shape-*,reference")
    entries = [line.split()[1].split("-")[0] for line in out.splitlines() if line[:4] == "FAIL"]
    assert entries == ["strided/wrong", "strided/refuses", "degenerate/flat"]
    assert "  dense  " in out
    assert "  view  " in out
    assert "expected" not in out
    assert "Not applied: reference, to flat, refuses, wrong" in out


def test_calls_run_alone_and_have_baselines_junit_and_repros(check, tmp_path):
    write_calls(tmp_path, "right", "refuses")
    code, out = check("numpy --calls mine/calls.txt --json --repro repros")
    assert code == 1
    assert {row["id"].partition("/")[0] for row in json.loads(out)["checks"]} <= set(CALL_FAMILIES)
    assert len(list((tmp_path / "repros").iterdir())) == 4
    (tmp_path / "before.json").write_text(out)
    assert check("numpy --calls mine/calls.txt --baseline before.json")[0] == 0
    write_calls(tmp_path, "refuses", "wrong")
    options = "--baseline before.json --junit j.xml --only strided/*-stepped-*"
    code, out = check(f"numpy --calls mine/calls.txt {options}")
    (failure,) = ElementTree.parse("j.xml").iterfind(".//failure")
    assert code == 1
    assert "mykernels.wrong(float32[3,5]<stepped>)" in failure.get("message")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--calls mine/calls.txt", "needs the name of the one framework"),
        ("self --calls mine/calls.txt", "self has no sweep"),
        ("numpy --calls mine/calls.txt --sweep", "runs nothing else"),
        ("numpy --calls elsewhere.txt", "No module named 'mykernels'"),
        ("numpy --only strided", "runs with --sweep"),
    ],
)
def test_a_sweep_that_cannot_run_says_why(check, tmp_path, line, message):
    write_calls(tmp_path, "right")
    (tmp_path / "elsewhere.txt").write_text((tmp_path / "mine/calls.txt").read_text())
    code, out = check(line, "--json")
    assert code == 2
    assert message in out
