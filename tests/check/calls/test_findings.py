"""The sweep of real releases: what docs/findings.md lists is found, and nothing else is flagged."""

import os
import re
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from tensorctl_engine.check.calls.call_list import parse_calls
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.check.globs import matches
from tensorctl_engine.core.place import CPU
from tests.check import test_frameworks
from tests.check.running import having, run, run_alone

pytestmark = test_frameworks.pytestmark

FINDINGS = Path(__file__).parents[3] / "docs" / "findings.md"
RELEASES = {"paddle-3.3.1": "Paddle 3.3.1", "torch": "PyTorch 2.13.0"}
WHOLE = bool(os.environ.get("TENSORCTL_WHOLE_SWEEP"))
# By how the operation's name starts.
SAMPLE = ("",) if WHOLE else ("m", "linalg_c", "nn_functional_b", "tensor_sq")
JAX_SAMPLE = SAMPLE if WHOLE else ("ma", "mea", "linalg_ch")  # it compiles each case
# Defects of a kernel that only some processors get, each with a script that says if it shows.
ON_SOME_PROCESSORS = {
    ("torch", "position/nn_functional_gelu"): "import torch; "
    "print(bool(torch.nn.functional.gelu(torch.full((67,), torch.inf)).isnan().any()))",
}


@cache
def shows_here(environment, name):
    script = ON_SOME_PROCESSORS.get((environment, name.partition("-")[0]))
    command = [test_frameworks.python_of(environment), "-c", script]
    return not script or subprocess.check_output(command, text=True).strip() == "True"


def sweep(environment, *only, **options):
    framework = FRAMEWORKS[environment.partition("-")[0]]
    python = test_frameworks.python_of(environment)
    return run(framework, *only, python=python, places=[CPU], **options)


def listed(environment):
    sections = FINDINGS.read_text(encoding="utf-8").split("\n## ")
    text = "".join(each for each in sections if each.startswith(RELEASES[environment]))
    return re.findall(r"^\| `(\S+-[0-9a-f]{8})` \|", text, re.MULTILINE)


def test_the_page_counts_its_rows():
    text = FINDINGS.read_text(encoding="utf-8").partition("## Only in older releases")[0]
    rows = re.findall(r"^\| `\w+/", text, re.MULTILINE)
    assert f"{len(rows)} defects" in text
    assert len(rows) >= 100


# One test for a release, so that it is swept once however the tests are shared among processes.
@pytest.mark.parametrize("environment", RELEASES)
def test_each_finding_is_found_and_its_repro_fails_alone(environment, tmp_path):
    checks = sweep(environment, *listed(environment), shipped_calls=True)
    expected = [name for name in listed(environment) if shows_here(environment, name)]
    assert having("fail", checks) | having("crash", checks) == set(expected)
    for name in expected[:: 1 if WHOLE else 6]:
        check = checks[name]
        alone = run_alone(check.repro, tmp_path, test_frameworks.python_of(environment))
        if check.status == "crash":
            assert alone.returncode != 0, name
        else:
            error = re.match(r"\w+Error", check.got)
            assert (error[0] if error else "AssertionError") in alone.stderr, name


@pytest.mark.parametrize("environment", [*RELEASES, "jax"])
def test_nothing_else_is_flagged(environment):
    globs = [f"*/{start}*" for start in (JAX_SAMPLE if environment == "jax" else SAMPLE)]
    checks = {n: c for n, c in sweep(environment, *globs, shipped_calls=True).items() if c.asks}
    lines = map(str.split, Path(__file__).with_name("flagged.txt").read_text().splitlines())
    known = {
        f"{words[1]}/{name}" for words in lines if words[0] == environment for name in words[2:]
    }
    flagged = {name.partition("-")[0] for name in having("fail", checks) | having("crash", checks)}
    sampled = {name for name in known if any(matches(name, glob) for glob in globs)}
    assert flagged == {name for name in sampled if shows_here(environment, name)}
    assert len(having("pass", checks)) > 100


def test_a_call_that_a_release_lacks_is_unsupported():
    checks = sweep("paddle-3.0.0", "*/narrow-*", "strided/abs-*", shipped_calls=True)
    assert [check.status for name, check in checks.items() if "narrow" in name] == ["unsupported"]


def test_gradients_that_cancel_raise_no_alarm(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch.nn.functional import batch_norm\n"
        "def fused(x, bias): return batch_norm(x + bias, None, None, training=True)\n"
    )
    calls = parse_calls("import mine\nmine.fused(float32[33,64], float32[64])")
    checks = sweep("torch", "gradient", calls=replace(calls, folder=str(tmp_path)))
    assert {check.status for check in checks.values()} == {"pass"}


def test_gradients_that_cancel_do_not_fail_in_one_dtype_or_over_many_equal_rows(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch.nn.functional import batch_norm\n"
        "def fused(x, bias, dtype):\n"
        "    assert dtype in str(x.dtype)\n"
        "    return batch_norm(x + bias, None, None, training=True)\n"
    )
    calls = parse_calls(
        "import mine\nmine.fused(bfloat16[33,64], bfloat16[64], 'bfloat16')\n"
        "mine.fused(float32[2048,16], float32[16], 'float')"
    )
    checks = sweep("torch", "gradient", calls=replace(calls, folder=str(tmp_path)))
    assert {check.status for check in checks.values()} - {"warn"} == {"pass"}


def test_a_custom_backward_that_assumes_a_dense_gradient(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "class Twice(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda context, x: x * 2)\n"
        "    backward = staticmethod(lambda context, g: g.as_strided(g.shape, (5, 1)) * 2)\n"
    )
    calls = parse_calls("import mine\nmine.Twice.apply(bfloat16[3,5])")
    checks = sweep("torch", "gradient", calls=replace(calls, folder=str(tmp_path)))
    assert {"-".join(name.split("-")[1:3]) for name in having("fail", checks)} == {
        f"{layout}-upstream" for layout in ("transposed", "stepped", "broadcast")
    }


KERNEL_BUGS = {
    "ignores_strides(float32[4,64], {})": "strided",
    "ignores_offset(float32[4,64], {})": "strided",
    "never_zeroes(float32[4,64], {})": "strided",
    "spoils_input(float32[4,64], {})": "inplace",
    "skips_tail(float32[4,64], {})": "position",
    "adds_in_bfloat16(bfloat16[4,64], {})": "precision",
    "online_softmax(float32[4,64], {}) == torch.softmax(x0, -1)": "reference",
    "Silu.apply(float32[4,64], {})": "derivative",
    "FusedAdd.apply(float32[3], float32[3], {})": "derivative",
    "Twice.apply(float32[3], {})": "gradient",
}


def test_classic_kinds_of_kernel_bug_are_caught_and_their_right_twins_pass():
    lines = [f"torch_kernels.{line.format(bug)}" for line in KERNEL_BUGS for bug in (True, False)]
    calls = parse_calls("\n".join(["import torch_kernels", *lines]))
    checks = sweep("torch", calls=replace(calls, folder=str(Path(__file__).parent))).values()
    flagged = [check for check in checks if check.status in ("fail", "crash", "warn")]
    assert [check.id for check in flagged if "False" in check.call] == []
    for line, family in KERNEL_BUGS.items():
        kernel = line.partition("(")[0]
        assert family in {check.family for check in flagged if kernel in check.call and check.repro}


def test_a_call_with_no_backward_does_not_pass_for_its_gradient():
    calls = parse_calls("import torch_kernels\ntorch_kernels.NoBackward.apply(float32[3])")
    checks = sweep(
        "torch",
        "gradient",
        "derivative",
        "inplace",
        calls=replace(calls, folder=str(Path(__file__).parent)),
    )
    assert [check.reason for check in checks.values()] == [None, *["it needs a backward"] * 2]


def test_an_out_that_the_docs_do_not_list_is_only_a_warning():
    checks = sweep("paddle-3.3.1", "out/acos-stepped-*", "out/add-stepped-*", shipped_calls=True)
    assert {(name.partition("-")[0], check.status) for name, check in checks.items()} >= {
        ("out/acos", "warn"),
        ("out/add", "fail"),
    }
    assert not any("acos" in name for name in having("fail", checks))
