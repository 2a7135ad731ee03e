"""A crash or a hang costs one case, and no process outlives the command."""

import os
import queue
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tensorctl_engine.check.runner import interpreter
from tests.check.broken_adapter import BROKEN, HANGING
from tests.check.running import having, run, run_alone

HANG = "reduce/any-dense-all"
PATIENCE = 120  # seconds; only a test that is going to fail waits this long


def survivors(pid_file):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    # The first of each line is a worker only where the system forks.
    pids = set(map(int, pid_file.read_text().split())) - {os.getpid()}
    assert pids
    wait_until(lambda: not any(map(alive, pids)))
    return [pid for pid in pids if alive(pid)]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


@pytest.fixture
def pid_file(tmp_path, monkeypatch):
    monkeypatch.setenv("BROKEN_PIDS", str(tmp_path / "pids"))
    (tmp_path / "pids").touch()
    return tmp_path / "pids"


@pytest.mark.parametrize("fork", [interpreter.CAN_FORK, False], ids=["usual", "without fork"])
def test_a_death_costs_one_case(fork, monkeypatch):
    monkeypatch.setattr(interpreter, "CAN_FORK", fork)
    checks = run(BROKEN, "reduce/prod-dense-*-axis0")
    aborted, exited = (
        checks["reduce/prod-dense-int8-axis0"],
        checks["reduce/prod-dense-int32-axis0"],
    )
    assert having("crash", checks) == {aborted.id, exited.id}
    assert aborted.got.endswith("FatalError: the planted crash")
    assert exited.got.startswith("the process exited with status 0")
    assert having("fail", checks) == {"reduce/prod-dense-int64-axis0"}  # sys.exit(0)
    assert "reduce/prod-dense-complex64-axis0" in having("pass", checks)


def test_the_repro_of_a_crash_crashes(tmp_path):
    (check,) = run(BROKEN, "reduce/prod-dense-int8-axis0").values()
    alone = run_alone(check.repro, tmp_path, environment=BROKEN.environment)
    assert alone.returncode != 0
    assert "the planted crash" in alone.stderr


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_repro_fails_when_the_library_exits_with_0_and_passes_once_mended(dtype, tmp_path):
    (check,) = run(BROKEN, f"reduce/prod-dense-{dtype}-axis0").values()
    assert run_alone(check.repro, tmp_path, environment=BROKEN.environment).returncode == 1
    call = next(line for line in check.repro.splitlines() if line.startswith("y = "))
    mended = check.repro.replace(call, "y = np.prod(x, 0)")
    assert run_alone(mended, tmp_path, environment=BROKEN.environment).returncode == 0


def test_a_hang_costs_one_case_and_leaves_no_process(pid_file, monkeypatch):
    class Replies(queue.SimpleQueue):
        """Time runs only once this worker's case has hung, however slow the machine is."""

        def __init__(self):
            self.hung_before = pid_file.read_text()

        def get(self, timeout=None):
            wait_until(lambda: not self.empty() or pid_file.read_text() != self.hung_before)
            return super().get(timeout=timeout)

    monkeypatch.setattr(
        interpreter, "queue", SimpleNamespace(SimpleQueue=Replies, Empty=queue.Empty)
    )
    checks = run(HANGING, HANG, "reduce/all-dense-all", timeout=2)
    assert (checks[HANG].status, checks[HANG].got) == ("crash", "no answer in 2 s")
    assert checks["reduce/all-dense-all"].status == "pass"
    assert survivors(pid_file) == []


def test_the_repro_of_a_hang_ends_and_fails(tmp_path):
    sleeping = {**BROKEN.calls, "reduce:any": '__import__("time").sleep(600)'}
    (check,) = run(replace(BROKEN, calls=sleeping), HANG, timeout=1).values()
    # faulthandler can crash on a thread that is running, so the slow imports go before its timer.
    script = f"import numpy.testing, numpy.random, broken_numpy\n{check.repro}"
    alone = run_alone(script, tmp_path, environment=BROKEN.environment)
    assert alone.returncode == 1
    assert "Timeout" in alone.stderr


def test_a_failure_that_needs_an_earlier_case_is_a_warning():
    checks = run(BROKEN, "reduce/var-dense-all", "reduce/var-dense-axis0")
    assert [check.status for check in checks.values()] == ["pass", "warn"]
    assert "passes alone" in checks["reduce/var-dense-axis0"].reason


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_signal_leaves_no_process_and_the_old_reports(name, code, pid_file, tmp_path):
    driver = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from tests.check.broken_adapter import HANGING;"
        "from tensorctl_engine.check.frameworks import FRAMEWORKS;"
        "from tensorctl.main import main;"
        "FRAMEWORKS['broken'] = HANGING; main()"
    )
    junit = tmp_path / "junit.xml"
    junit.write_text("old")
    arguments = ["check", "broken", "--only", HANG, "--timeout", "600", "--junit", str(junit)]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [sys.executable, "-c", driver, *arguments], cwd=root, env=variables
    ) as command:
        wait_until(pid_file.read_text)
        # Python sleeps through a signal that comes just as it enters a blocking call.
        wait_until(lambda: psutil.Process(command.pid).status() == psutil.STATUS_SLEEPING)
        command.send_signal(getattr(signal, name))
        assert command.wait(PATIENCE) == code
    assert survivors(pid_file) == []
    assert junit.read_text() == "old"
