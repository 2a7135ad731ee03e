"""`watch` on real releases, each in its own environment under $TENSORCTL_FRAMEWORKS."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from tensorctl_engine.formats import open_checkpoint
from tensorctl_engine.record.watch.outcome import NotWatchedError
from tensorctl_engine.record.watch.watching import conclude

FOLDER = os.environ.get("TENSORCTL_FRAMEWORKS")
WATCHED = Path(__file__).with_name("watched")
ENVIRONMENTS = ["torch", "paddle-3.0.0", "paddle-3.3.1"]
pytestmark = [
    pytest.mark.framework,
    pytest.mark.skipif(not FOLDER, reason="run .ci/real to test against real frameworks"),
]

# The step, the phase, the operation, the module, and words of `why`.
PLANTED = {
    "masked_row": (3, "forward", "softmax", "middle", "row 7 of its input is all -inf"),
    "negative_root": (3, "forward", "sqrt", "middle", "root of a negative number"),
    "quotient_by_zero": (3, "forward", "div|divide", "middle", "division by 0"),
    "overflow_of_float16": (3, "forward", "to|cast", "middle", "overflow of float16"),
    "logarithm_in_the_loss": (3, "forward", "mul|multiply", None, "logarithm of 0; then 0 times"),
    "infinite_loss": (3, "forward", "log", None, "logarithm of 0"),
    "validation_by_hand": (3, "forward", "sqrt", None, "negative number"),
    "validation_that_overflows": (0, "forward", "exp", None, "overflow of float32"),
    "validation_of_a_logarithm_of_zero": (0, "forward", "log", None, "logarithm of 0"),
    "validation_by_the_function_of_training": (3, "forward", "div|divide", None, "0 by 0"),
    "root_of_zero_in_backward": (3, "backward", "sqrt", "middle", "derivative of sqrt"),
    "dropped_but_differentiated": (3, "backward", "sqrt", "middle", "dropped"),
    "hook_on_a_gradient": (3, "backward", "div|divide", ..., "division by 0"),
    "inside_a_checkpoint": (3, "backward", "sqrt", "middle", "derivative of sqrt"),
    "scaler_that_never_recovers": (3, "backward", "sqrt", "middle", "derivative of sqrt"),
    "optimizer_divides_by_zero": (0, "optimizer", "addcdiv|adam", None, "eps"),
    "nan_in_the_data": (3, "forward", "tensor|input", ..., "with the data"),
    "minus_infinity_in_the_data": (0, "forward", "tensor|input", ..., "with the data"),
    "nan_in_the_weights": (0, "forward", "parameter", "last", "weights, in last.weight"),
    "nan_in_weights_that_are_loaded_later": (1, "forward", "addmm|linear", "last", "last.weight"),
    "overflow_in_a_buffer": (0, "forward", "batch_norm", ..., "overflow of float32"),
    "on_another_thread": (0, "forward", "log", "middle", "negative number"),
}
PLANTED_IN_TORCH = {
    "loss_that_is_logged_and_skipped": (3, "forward", "sqrt", None, "negative number"),
    "validation_that_is_named_later": (0, "forward", "sqrt", None, "negative number"),
    "optimizer_whose_state_is_spoilt_later": (3, "optimizer", "step", None, "optimizer's state"),
    "learning_rate_that_becomes_nan": (3, "optimizer", "add", None, "NaN as a number"),
    "validation_over_no_labels": (0, "forward", "mean", None, "no values"),
    "target_too_long_for_ctc": (3, "forward", "ctc_loss", None, "too long"),
    "gradient_that_a_fused_optimizer_takes": (3, "backward", "sqrt", "middle", "derivative"),
    "no_labels": (3, "forward", "nll_loss", None, "no labels"),
    "foreach_optimizer_divides_by_zero": (0, "optimizer", "addcdiv", None, "eps"),
    "fused_optimizer_divides_by_zero": (0, "optimizer", "fused_adam", None, "eps"),
    "optimizer_overflows": (3, "optimizer", "add", None, "state is not finite"),
    "optimizer_of_ones_own": (3, "optimizer", "div", None, "0 by 0"),
    "in_an_optimizers_closure": (3, "forward", "sqrt", None, "negative number"),
    "update_by_hand_in_the_last_step": (3, ..., "div", None, "division by 0"),
    "nan_in_data_that_is_scaled_in_place": (0, "forward", "div", None, "with the data"),
    "nan_from_a_data_loaders_worker": (3, "forward", "load", None, "with the data"),
    "accumulated_gradients": (3, "forward", "sqrt", "middle", "negative number"),
    "under_inference_mode": (0, "forward", "softmax", "middle", "row 7"),
    "inside_compiled_code": (0, "forward", "output", ..., "compiled code"),
    "inside_a_compiled_step": (3, "forward", "backward|ones_like", None, "compiled code"),
    "from_a_compiled_function": (0, "forward", "output", "<lambda>", "compiled code"),
    "in_a_distribution": (0, "forward", "sqrt", "Policy", "negative number"),
}
# Their causes lie in functions that other cases share.
UNMARKED = {"overflow_of_float16", "nan_in_the_weights", "nan_in_weights_that_are_loaded_later"}


def python_of(environment):
    return Path(FOLDER, environment, "bin", "python")


def marked_line(file, after):
    """The number of the first line that is marked, from the one that starts with `after`."""
    lines = (WATCHED / file).read_text().split("\n")
    start = next(at for at, line in enumerate(lines) if line.strip().startswith(after))
    return next(at + 1 for at in range(start, len(lines)) if lines[at].endswith("# born"))


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    @cache
    def run_cases(environment):
        folder = tmp_path_factory.mktemp("cases")
        command = [python_of(environment), WATCHED / "cases.py", environment.split("-")[0], folder]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return folder

    return lambda environment, case, output=None: conclude(run_cases(environment) / case, output)


@pytest.mark.parametrize(
    ("environment", "case"),
    [(each, case) for each in ENVIRONMENTS for case in PLANTED]
    + [("torch", case) for case in PLANTED_IN_TORCH],
)
def test_a_planted_cause_is_named_at_its_line(outcome_of, environment, case):
    step, phase, operation, module, why = (PLANTED | PLANTED_IN_TORCH)[case]
    finding = outcome_of(environment, case).finding
    last = finding.chain[-1]
    assert (finding.step, Path(last.file).name) == (step, "cases.py")
    assert re.fullmatch(operation, last.operation)
    assert why in finding.why
    assert phase in (..., last.phase)
    assert module in (..., last.module)
    assert case in UNMARKED or last.line == marked_line("cases.py", f"def {case}(")


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_what_healthy_programs_make_is_counted_and_is_no_finding(outcome_of, environment):
    cases = re.findall(r"@both\ndef healthy_(\w+)", (WATCHED / "cases.py").read_text())
    cases.append("unusual_tensors" if environment == "torch" else "unusual_gradients")
    found = {case: outcome_of(environment, f"healthy_{case}") for case in cases}
    assert {case: each.finding for case, each in found.items() if each.finding} == {}
    assert (found["masks"].masks, found["masks"].harmless) == (11, [])
    assert found["stand_in_for_a_mask"].masks == 1
    (dropped,) = found["dropped_nan"].harmless
    assert (dropped.link.value, dropped.link.operation, dropped.times) == ("NaN", "log", 5)
    (clamped,) = found["clamped_overflow"].harmless
    assert clamped.clamp.operation in ("clamp", "clip")
    assert 0 < found["skips"].skipped_steps < found["skips"].steps == 12
    assert found["frozen_and_unused_weights"].spoilt_weights == {"spare.bias": "NaN"}


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_a_nan_that_may_be_a_loss_stops_nothing_and_is_no_answer(outcome_of, environment):
    case = "scalar_that_may_be_a_metric"
    line = marked_line("cases.py", f"def {case}(")
    with pytest.raises(NotWatchedError, match=rf"at cases.py:{line} a scalar .* 0 by 0"):
        outcome_of(environment, case)


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_the_way_to_an_overflow_is_kept(outcome_of, environment):
    finding = outcome_of(environment, "growth").finding
    assert finding.first_to_grow.module == "middle"
    assert finding.first_to_grow.step in (41, 42, 43)
    assert [point.step for point in finding.history] == list(range(finding.step + 1))
    assert not np.isfinite(finding.history[-1].loss)
    assert finding.history[-2].gradient_norm > 100 * finding.history[0].gradient_norm


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_the_batch_and_the_operations_inputs_make_a_recording(outcome_of, environment, tmp_path):
    path = str(tmp_path / "nan.safetensors")
    assert outcome_of(environment, "masked_row", path).recording == path
    assert [each.name for each in open_checkpoint(path).tensors] == ["input", "softmax.input.0"]
    values = load_file(path)
    batch = np.random.default_rng(3).normal(size=(8, 4)).astype("float32")
    assert np.array_equal(values["input"], batch)
    assert np.isneginf(values["softmax.input.0"]).all(-1).tolist() == [False] * 7 + [True]


def watch(*command, options=()):
    words = [sys.executable, "-m", "tensorctl", "watch", "--json", "--report", "report.json"]
    done = subprocess.run([*words, *options, "--", *command], capture_output=True, text=True)
    report = Path("report.json")
    return done, json.loads(report.read_text()) if report.exists() else None


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("environment", ["torch", "paddle-3.3.1"])
def test_a_program_keeps_its_output_results_and_random_numbers(environment):
    program = [python_of(environment), WATCHED / "unchanged.py", environment.split("-")[0]]
    alone = subprocess.run(program, capture_output=True, text=True)
    done, report = watch(*program, options=["-o", "nan.safetensors"])
    assert (alone.returncode, done.returncode) == (0, 0), done.stderr
    assert (done.stdout, done.stderr) == (alone.stdout, alone.stderr)
    assert (report["finding"], report["steps"]) == (None, 4)
    assert os.listdir() == ["report.json"]


def test_a_fault_in_the_hook_lets_the_program_finish_and_is_no_answer():
    program = """
import sys, torch
model = torch.nn.Linear(2, 2)
model(torch.ones(2))
sys.modules["_tensorctl_agent.listeners.watch.tensors.torch"].is_finite = lambda _: 1 / 0
print(model(torch.ones(2) * torch.nan).isnan().tolist())
"""
    done, _ = watch(python_of("torch"), "-c", program)
    assert (done.returncode, done.stdout) == (2, "[True, True]\n")
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(
    ("cause", "phase", "operation"),
    [
        ("forward", "forward", "log"),
        ("backward", "backward", "sqrt"),
        ("drift", "optimizer", "step"),
    ],
)
def test_the_rank_on_which_it_began_is_named_and_none_is_left(cause, phase, operation):
    launcher = [python_of("torch"), "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done, report = watch(*launcher, WATCHED / "ranks.py", cause)
    finding = report["finding"]
    assert (done.returncode, finding["step"], finding["rank"]) == (1, 12, 1)
    assert (finding["phase"], finding["operation"]) == (phase, operation)
    assert finding["line"] == marked_line("ranks.py", f'if cause == "{cause}"')
    for pid in map(int, re.findall(r"pid (\d+)", done.stdout)):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert done.stdout.count("pid ") == 2
