"""tensorctl audit, on programs of the real frameworks."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.check import test_frameworks
from tests.check.test_frameworks import CURRENT, OLDER, python_of

HERE = Path(__file__).parent


def needs_frameworks(test):
    for mark in test_frameworks.pytestmark:
        test = mark(test)
    return test


def audit(folder, *command, options=()):
    """Its exit code, its report, and what the program printed."""
    line = ["audit", "--json", "--report", "report.json", *options, "--", *map(str, command)]
    done = subprocess.run(
        [sys.executable, "-m", "tensorctl", *line], cwd=folder, capture_output=True, text=True
    )
    return done.returncode, json.loads((folder / "report.json").read_text()), done.stdout


def defects(report):
    rows = (row for row in report["checks"] if row["status"] in ("fail", "crash", "warn"))
    return {row["id"].removeprefix("program/").partition("-")[0]: row for row in rows}


def fails_alone(python, folder, operation):
    (script,) = folder.glob(f"repros/*-{operation}-*.py")
    return (
        "Not equal to tolerance"
        in subprocess.run([python, script], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(("program", "code"), [("pass", 2), ("raise SystemExit(3)", 1)])
def test_a_program_with_no_operation_never_passes(tmp_path, program, code):
    found, report, _ = audit(tmp_path, sys.executable, "-c", program)
    assert (found, report["ok"], report["checks"]) == (code, False, [])


@pytest.mark.parametrize("option", ["--baseline=missing.json", "--repro=", "--fail-on=pass"])
def test_a_bad_option_is_refused_before_the_program_runs(cli, tmp_path, option):
    assert cli("audit", option, "--", sys.executable, "-c", "open('ran', 'w')").code == 2
    assert not (tmp_path / "ran").exists()


@needs_frameworks
def test_faults_are_found_with_their_causes_and_a_baseline_excuses_them(tmp_path):
    python, program = python_of("torch"), HERE / "torch_faults.py"
    options = ["--repro", "repros", "--junit", "junit.xml"]
    code, report, _ = audit(tmp_path, python, program, options=options)
    found = defects(report)
    assert (code, report["exit_status"]) == (1, 0)
    assert {name: (row["status"], row["cause"]) for name, row in found.items()} == {
        "median": ("fail", "the layout: right with input.contiguous()"),
        "twice": ("fail", "the layout: right with x.contiguous()"),
        "copy": ("fail", "the layout: right with src.contiguous()"),
        "native_batch_norm_backward": ("fail", "the layout: right with weight.contiguous()"),
        "silu": ("fail", "the dtype: right in float32"),
        "fused_sgd": ("fail", "the dtype: right in float32"),
    }
    median = found["median"]
    assert (median["module"], median["file"]) == ("pool", str(program))
    assert "the line of the median" in program.read_text().splitlines()[median["line"] - 1]
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == "6"
    assert fails_alone(python, tmp_path, "median")
    assert fails_alone(python, tmp_path, "twice")
    (tmp_path / "report.json").rename(tmp_path / "before.json")
    code, report, _ = audit(tmp_path, python, program, options=["--baseline", "before.json"])
    assert (code, report["baseline"]["excused"]) == (0, 6)
    assert not any(row["repro"] for row in report["checks"])


@needs_frameworks
@pytest.mark.parametrize(
    ("environment", "program", "least"),
    [("torch", "torch_healthy.py", 200), (CURRENT, "paddle_training.py", 25)],
)
def test_a_healthy_program_is_quiet_and_gets_the_same_bits(tmp_path, environment, program, least):
    command = [python_of(environment), HERE / program]
    code, report, printed = audit(tmp_path, *command)
    assert (code, defects(report), report["notes"]) == (0, {}, [])
    assert sum(row["status"] == "pass" for row in report["checks"]) > least
    assert not [row for row in report["checks"] if "checking it raised" in (row["reason"] or "")]
    assert printed == subprocess.run(command, capture_output=True, text=True, check=True).stdout


@needs_frameworks
def test_a_norm_of_two_close_values_is_only_a_warning(tmp_path):
    values = "torch.tensor([[17.0], [17 + 7 / 64]]).half(), None, None, training=True"
    program = f"import torch; torch.nn.functional.batch_norm({values})"
    code, report, _ = audit(tmp_path, python_of("torch"), "-c", program)
    assert (code, defects(report)["native_batch_norm"]["status"]) == (0, "warn")


@needs_frameworks
def test_the_gradient_through_a_frozen_norm(tmp_path):
    python = python_of(CURRENT)
    program = [python, HERE / "paddle_training.py", "frozen"]
    code, report, _ = audit(tmp_path, *program, options=["--repro", "repros"])
    ((name, row),) = defects(report).items()
    assert (code, name, row["module"]) == (1, "layer_norm_backward", "norm")
    assert row["cause"] == "a frozen input: right with weight.stop_gradient = False"
    assert fails_alone(python, tmp_path, name)


@needs_frameworks
def test_a_copy_that_ignores_strides_in_an_older_paddle(tmp_path):
    program = "import paddle; paddle.zeros([3, 5]).T.copy_(paddle.randn([5, 3]), True)"
    code, report, _ = audit(tmp_path, python_of(OLDER), "-c", program, options=["--repro=repros"])
    assert fails_alone(python_of(OLDER), tmp_path, "copy")
    assert (code, defects(report)["copy"]["cause"]) == (1, "the layout: right with x0.contiguous()")


@needs_frameworks
@pytest.mark.parametrize(
    ("program", "code", "status"),
    [
        ("torch.ones(3, dtype=torch.float64).exp()", 2, "unsupported"),
        ("torch.pdist(torch.ones(0, 5, requires_grad=True)).backward(torch.ones(0))", 1, "crash"),
    ],
)
def test_nothing_to_compare_is_exit_2_and_a_crash_is_named(tmp_path, program, code, status):
    found, report, _ = audit(tmp_path, python_of("torch"), "-c", f"import torch; {program}")
    assert (found, report["checks"][-1]["status"]) == (code, status)
