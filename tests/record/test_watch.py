"""The parts of `watch` and of the supervisor that need no framework."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tensorctl.commands.watch.drawing import drawings
from tensorctl_engine.record.agent.listeners.watch import files, history
from tensorctl_engine.record.agent.listeners.watch.steps import Steps
from tensorctl_engine.record.supervisor import supervise
from tensorctl_engine.record.watch.outcome import Point
from tensorctl_engine.record.watch.replicas import ReplicaComparison


def steps_seen(program, rounds=4):
    """The step at each call of the model. `m` is one, `b` a backward pass, a capital an update."""
    steps, seen, optimizers = Steps(), [], {name: object() for name in program if name.isupper()}
    if optimizers:
        steps.optimizer_made()
    for event in program * rounds:
        if event == "m":
            steps.model_called(len(seen))
            seen.append(steps.current)
        elif event == "b":
            steps.backward_ended()
        else:
            steps.optimizer_entered(optimizers[event])
            steps.optimizer_left()
    assert steps.begun == rounds
    return seen


@pytest.mark.parametrize(
    ("program", "calls_in_a_step"),
    [("m", 1), ("mb", 1), ("mmb", 2), ("mbA", 1), ("mbmbmbA", 3), ("mbAB", 1), ("mbDmbG", 2)],
)
def test_steps_are_counted_as_the_programs_own_loop_counts(program, calls_in_a_step):
    expected = [step for step in range(4) for _ in range(calls_in_a_step)]
    # In the first step, nothing tells that a second optimizer is yet to come.
    assert steps_seen(program)[calls_in_a_step:] == expected[calls_in_a_step:]


def history_of(steps, **size_at):
    kept = history.History()
    for step in range(steps):
        kept.at(step).loss = 1.0
        for module, size in size_at.items():
            kept.add_size(step, module, size(step))
    return kept


def test_the_first_module_to_grow_is_named_and_not_one_that_follows_it():
    def grows(step):
        return 1.2 ** max(0, step - 2950)

    kept = history_of(
        3000,
        steady=lambda step: 5 + math.sin(step),
        late=lambda step: 3.0 ** max(0, step - 2990),
        cause=grows,
        squares_it=lambda step: grows(step) ** 2,
    )
    assert (kept.first_to_grow()["module"], kept.first_to_grow()["step"]) == ("cause", 2957)
    assert [row["step"] for row in kept.rows()] == list(range(3000 - history.STEPS, 3000))
    assert history_of(50, spike=lambda step: 99 if step == 20 else 1).first_to_grow() is None


def test_a_drawing_fits_and_shows_a_spike_and_the_end():
    losses = [1.0] * 999 + [math.nan]
    losses[500] = 1e6
    (lines,) = drawings([Point(step, loss, None) for step, loss in enumerate(losses)])
    assert max(map(len, lines)) <= 80
    assert lines[0] == "loss (logarithmic)"
    label, _, top = lines[1].strip().partition(" ")
    assert (label, len(top[1:].split())) == ("1e+06", 2)
    assert top.endswith("!")
    assert "steps 0 to 999" in lines[-1]


def test_replicas_are_compared_at_the_same_moment_whenever_their_checksums_come(tmp_path):
    comparison = ReplicaComparison(tmp_path)

    def report(rank, step, **checksums):
        body = {"moment": str(step), "step": step, "rank": rank, "source": ["train.py", 9]}
        path = tmp_path / f"{rank}-{step}{files.CHECKSUMS}"
        files.put(str(path), {**body, "checksums": checksums})
        comparison.catch_up()
        return comparison.finding

    assert not any([report(1, 0, a=1, b=2), report(1, 1, a=3, b=4), report(0, 0, a=1, b=2)])
    finding = report(0, 1, a=3, b=5)
    assert (finding.step, finding.rank, finding.chain[0].line) == (1, 1, 9)
    assert finding.harm.endswith("rank 0: b")
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(sys.platform == "win32", reason="uses sessions")
@pytest.mark.parametrize(("end", "status"), [("sys.exit(3)", 3), ("time.sleep(60)", -15)])
def test_no_rank_outlives_a_launcher_that_fails_or_is_stopped(tmp_path, end, status):
    written = tmp_path / "pid"
    launcher = f"""
import os, subprocess, sys, time
rank = subprocess.Popen(["sleep", "60"], start_new_session=True)
os.symlink(str(rank.pid), {str(written)!r})
{end}
"""

    def should_stop():
        return status < 0 and written.is_symlink()

    command = [sys.executable, "-c", launcher]
    assert supervise(command, "watch", tmp_path, {"saves": False}, should_stop) == status
    pid = int(os.readlink(written))
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("options", "program", "said"),
    [
        ([], "pass", "imported neither PyTorch nor Paddle"),
        ([], "exit(4)", "exited with status 4"),
        (["-o", "nan.npz"], "open('ran', 'w')", ".safetensors"),
        (["-o", "absent/nan.safetensors"], "open('ran', 'w')", "cannot write"),
        (["-o", "a.safetensors", "--report", "a.safetensors"], "open('ran', 'w')", "both name"),
    ],
)
def test_no_answer_names_its_cause_and_leaves_nothing(cli, options, program, said):
    done = cli("watch", *options, "--", sys.executable, "-c", program)
    assert (done.code, os.listdir()) == (2, [])
    assert said in done.err


def test_a_release_that_cannot_be_hooked_runs_to_its_end_and_is_no_answer(cli):
    Path("torch.py").write_text("ANSWER = 42")
    done = cli("watch", "--json", "--", sys.executable, "-c", "import torch; open('ran', 'w')")
    assert (done.code, Path("ran").exists()) == (2, True)
    assert "this release of torch cannot be followed" in json.loads(done.err)["error"]["message"]


@pytest.mark.skipif(sys.platform == "win32", reason="uses signals")
def test_a_schedulers_signals_reach_the_program_which_ends_in_its_own_time():
    program = """
import signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: print("warned", flush=True))
signal.signal(signal.SIGTERM, lambda *_: (print("saving", flush=True), input(), sys.exit("saved")))
print("ready", flush=True)
while True:
    time.sleep(0.01)
"""
    start = "from tensorctl_engine.record import supervisor as s; s._SECONDS_TO_END = 0; "
    command = [sys.executable, "-c", start + "import tensorctl.__main__", "watch", "--"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, sys.executable, "-c", program], text=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        for number, answer in ((signal.SIGUSR1, "warned\n"), (signal.SIGTERM, "saving\n")):
            process.send_signal(number)
            assert process.stdout.readline() == answer
        assert process.communicate("go on\n")[1] == "saved\n"
