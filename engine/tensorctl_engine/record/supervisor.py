"""Running a program unchanged, with a listener in each of its Python processes."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.record.agent.process import SETTINGS_VARIABLE

# Why a program may have run without any listener.
NO_AGENT = (
    "or its Python ignored PYTHONPATH (as with -I, -E or -S, in a container, or where a script "
    "sets it)"
)
_STARTUP = Path(__file__).with_name("startup")
_SECONDS_TO_END = 5
_SECONDS_BETWEEN_LOOKS = 0.25


def supervise(
    command: Sequence[str],
    listener: str,
    folder: Path,
    settings: Mapping[str, Any],
    should_stop: Callable[[], bool] = lambda: False,
) -> int:
    """Run `command` to its end, and return its exit status, which is negative for a signal.

    `listener` names a module of `agent/listeners/`. It is given `settings`, by way of JSON, and
    leaves its results in `folder`. `should_stop` is asked a few times a second.

    The program has this process's streams, and Ctrl-C is its own to answer. Unless it succeeds,
    the processes that it started end with it.
    """
    job = json.dumps({"listener": listener, "folder": str(folder.absolute()), "settings": settings})
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.getenv("PYTHONPATH")])),
        SETTINGS_VARIABLE: job,
    }
    with _interrupts_left_to_the_program():
        program = _start(command, environment)
        try:
            with _signals_passed_to(program):
                while not (_ends_within(program, _SECONDS_BETWEEN_LOOKS) or should_stop()):
                    pass
        except SystemExit:
            # As for SIGTERM from a scheduler. The program may need minutes to save a checkpoint.
            program.terminate()
            program.wait()
            raise
        finally:
            if program.poll() != 0:
                _end_all(program, job)
    return program.returncode


def how_it_ended(status: int) -> str:
    """What follows "the program", for a `status` that `supervise` returned."""
    signals = {-each.value: each.name for each in signal.Signals}
    return f"died of {signals[status]}" if status in signals else f"exited with status {status}"


@contextmanager
def _interrupts_left_to_the_program() -> Iterator[None]:
    """The terminal interrupts the program too, which may take its time to end, or go on."""
    handler = signal.getsignal(signal.SIGINT)
    if handler != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)  # the program would inherit SIG_IGN
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def _signals_passed_to(program: subprocess.Popen[bytes]) -> Iterator[None]:
    """Those with which a scheduler warns a job that its time is nearly up."""
    numbers = [each for each in signal.Signals if each.name in ("SIGUSR1", "SIGUSR2")]
    before = {
        each: signal.signal(each, lambda number, _: program.send_signal(number)) for each in numbers
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _start(command: Sequence[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        # The program gets every stream that the shell opened for it.
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise UsageError(
            f"cannot run {command[0]}: {error.strerror}; give a command, as in: python infer.py"
        ) from error


def _ends_within(program: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        program.wait(seconds)
    return program.returncode is not None


def _end_all(program: subprocess.Popen[bytes], job: str) -> None:
    others = [each for each in _processes_of(job) if each.pid != program.pid]
    program.terminate()
    for process in others:
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + _SECONDS_TO_END
    pids = [program.pid, *(each.pid for each in others)]
    while time.monotonic() < deadline and any(map(runs, pids)):
        time.sleep(0.02)
    program.kill()
    program.wait()
    for process in _processes_of(job):  # a launcher may have restarted its ranks meanwhile
        with suppress(psutil.Error):
            process.kill()


def _processes_of(job: str) -> list[psutil.Process]:
    """Known by their environment, which names this job's own folder.

    A rank has a process group of its own, and no parent once its launcher is dead.
    """
    began = psutil.Process().create_time()
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.create_time() >= began and process.environ().get(SETTINGS_VARIABLE) == job:
                found.append(process)
    return found


def runs(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
