"""Runs case scripts inside the interpreter under test.

This file is started by its path and imports nothing of tensorctl, so that the other interpreter
needs only Python 3.9, NumPy and the framework.

    python worker.py MODULE SCRATCH_FOLDER fork|inline SETUP

It imports MODULE, runs the source SETUP and sends a greeting. Each line that it then reads is a
JSON list of scripts. A fork runs them, sending a line for each, so this process stays clean and a
death costs no import.
With `inline`, for systems without fork, the worker runs one list itself and exits. So it does where
the import has started CUDA, which a fork cannot use.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import glob
import importlib
import importlib.util
import json
import math
import os
import queue
import runpy
import signal
import sys
import threading
import traceback
import warnings
from typing import Any

SHOWN_ELEMENTS = 24
SHOWN_CHARACTERS = 120


class Worker:
    def __init__(self, module: str, scratch: str) -> None:
        # Frameworks print, and may read: the pipes move to descriptors that they do not know.
        self.requests = os.fdopen(os.dup(0), encoding="ascii")
        self.replies = os.fdopen(os.dup(1), "w", encoding="ascii")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.module, self.scratch = module, scratch
        self.batches: queue.Queue[list[str]] = queue.Queue()
        self.runner = 0
        self.forking = threading.Lock()
        threading.Thread(target=self.listen, daemon=True).start()

    def send(self, **message: object) -> None:
        # The leading newline ends whatever was printed before the pipes moved.
        self.replies.write("\n" + json.dumps({"tensorctl": message}) + "\n")
        self.replies.flush()

    def listen(self) -> None:
        """Queue the requests. Their end means that the command is gone, however it went."""
        for line in self.requests:
            self.batches.put(json.loads(line))
        with self.forking:
            self.kill_runner()
            os._exit(0)

    def kill_runner(self, gently: bool = False) -> None:
        if self.runner:
            with contextlib.suppress(OSError):
                os.killpg(self.runner, signal.SIGTERM if gently else signal.SIGKILL)
            self.runner = 0

    def greet(self, setup: str) -> bool:
        if importlib.util.find_spec(self.module) is None:
            self.send(absent=True)
            return False
        try:
            for needed in ("numpy.testing", "numpy.random", "concurrent.futures.process"):
                importlib.import_module(needed)
            version = str(importlib.import_module(self.module).__version__)
        except Exception as error:
            self.send(broken=error_text(error))
            return False
        try:
            exec(setup, {})
        except (Exception, SystemExit) as error:
            self.send(broken=error_text(error), in_setup=True)
            return False
        self.send(version=version)
        return True

    def run_and_exit(self, scripts: list[str]) -> None:
        path = os.path.join(self.scratch, f"case_{os.getpid()}.py")
        try:
            for script in scripts:
                os.ftruncate(2, 0)  # after a death, the log holds that case's words alone
                self.send(**run_script(script, path))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def run_in_fork(self, scripts: list[str]) -> None:
        with self.forking:
            pid = os.fork()
            # Both sides set the group, so that it exists whichever runs first.
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            self.runner = pid
        if pid == 0:
            self.run_and_exit(scripts)
        status = os.waitpid(pid, 0)[1]
        # This ends what the cases left running. multiprocessing's tracker outlasts a SIGTERM just
        # long enough to free their semaphores.
        self.kill_runner(gently=status == 0)
        # Paddle and PyTorch free a shared tensor's memory at a normal exit, which forks skip.
        for leftover in glob.glob(f"/dev/shm/{self.module}_{pid}_*"):
            with contextlib.suppress(OSError):
                os.unlink(leftover)
        self.send(ended=os.waitstatus_to_exitcode(status))


def run_script(script: str, path: str) -> dict[str, Any]:
    """Run a script as `python path` would, and say how far it came and what it held."""
    with open(path, "w", encoding="utf-8") as file:
        file.write(script)
    outcome: dict[str, Any] = {}
    try:
        names = runpy.run_path(path, run_name="__main__")
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        names, line = next(
            ((frame.f_globals, line) for frame, line in frames if frame.f_code.co_filename == path),
            ({}, 0),
        )
        outcome = {
            "error": error_text(error),
            "line": line,
            "assertion": isinstance(error, AssertionError),
        }
    values: dict[str, Any] = {name: names[name] for name in ("got", "expected") if name in names}
    return {**outcome, **describe(values, differ="error" in outcome)}


def error_text(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def describe(values: dict[str, Any], differ: bool) -> dict[str, str]:
    """Short text for `got` and `expected`: small arrays whole, large ones where they differ."""
    import numpy as np

    arrays = [value for value in values.values() if isinstance(value, (np.ndarray, np.generic))]
    if differ and len(arrays) == 2:
        got, expected = arrays
        if got.shape != expected.shape:
            return {name: f"shape {list(value.shape)}" for name, value in values.items()}
        unequal = (got != expected) & ((got == got) | (expected == expected))
        if not unequal.any():
            return {name: f"dtype {value.dtype}" for name, value in values.items()}
        if got.size > SHOWN_ELEMENTS or len(str(got.tolist())) > SHOWN_CHARACTERS:
            distance = np.abs(got.astype(complex) - expected.astype(complex))
            worst = np.unravel_index(np.argmax(np.where(unequal, distance, -1)), got.shape)
            where = [int(index) for index in worst]
            return {name: f"{value[worst]!s} at {where}" for name, value in values.items()}
    return {name: describe_value(value) for name, value in values.items()}


def describe_value(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        shape = list(value.shape)
        with contextlib.suppress(Exception):  # a result that should not exist may be unreadable
            if 0 < math.prod(shape) <= SHOWN_ELEMENTS:
                return str(value.tolist())
        return f"shape {shape}"
    return str(value)


def cuda_has_started() -> bool:
    """Asked without loading the driver or starting it: before cuInit, it refuses to count."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def main(module: str, scratch: str, mode: str, setup: str) -> None:
    worker = Worker(module, scratch)
    # The folder of this file holds modules whose names must not shadow the framework's.
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != here]
    warnings.simplefilter("ignore")
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not worker.greet(setup):
        os._exit(0)
    # Paddle's handlers deadlock on a damaged heap, which would make each such death a long hang.
    for name in ("SIGABRT", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    gc.freeze()  # or each fork's collector would touch, and so copy, the whole framework
    forks = mode == "fork" and not cuda_has_started()
    run = worker.run_in_fork if forks else worker.run_and_exit
    while True:
        run(worker.batches.get())


if __name__ == "__main__":
    main(*sys.argv[1:])
