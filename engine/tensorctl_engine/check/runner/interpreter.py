"""This side of a worker: start it, feed it scripts, notice a death or a hang, and end it."""

import contextlib
import json
import os
import queue
import re
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from tensorctl_engine.check.framework import Framework
from tensorctl_engine.core.errors import TensorctlError, option

WORKER = Path(__file__).with_name("worker.py")
IMPORT_SECONDS = 300
CAN_FORK = hasattr(os, "fork")


class FrameworkError(TensorctlError):
    """A framework that cannot be checked."""

    kind = "framework"


class FrameworkAbsentError(FrameworkError):
    """The interpreter has no such package."""


@dataclass(frozen=True)
class Outcome:
    """What became of one script."""

    got: str | None = None
    expected: str | None = None
    error: str | None = None
    line: int = 0
    assertion: bool = False
    died: str | None = None
    hung: bool = False


class Interpreter:
    """One framework in one Python. Its worker starts when needed, and again after a hang."""

    def __init__(self, python: str, framework: Framework, timeout: float, setup: str = "") -> None:
        """`setup` is source that the worker runs once, after the import."""
        self.python, self.framework, self.timeout, self.setup = python, framework, timeout, setup
        self._scratch = TemporaryDirectory(prefix="check-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "log")
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False

    def start(self) -> str:
        """Import the framework in a new worker, and give its version."""
        self._launch()
        name = self.framework.name
        too_slow = {"broken": f"the import took more than {IMPORT_SECONDS} s"}
        greeting: dict[str, Any] = self._reply(IMPORT_SECONDS) or too_slow
        if "version" in greeting:
            return str(greeting["version"])
        cause = greeting.get("broken") or self._death(greeting.get("ended", 0))
        self._stop()
        if "absent" in greeting:
            raise FrameworkAbsentError(
                f"{name} is not installed for {self.python}; "
                f"install it, or name an interpreter that has it with {option('python')}"
            )
        if "in_setup" in greeting:
            raise FrameworkError(
                f"the imports of the cases fail in {self.python}: {cause[:300]}; install what "
                f"they need, or name an interpreter that has it with {option('python')}"
            )
        raise FrameworkError(
            f"{self.python} cannot import {name}: {cause[:300]}; "
            "mend that installation (it needs Python 3.9 or later, and NumPy)"
        )

    def run(self, scripts: Sequence[str], at_least: float = 0) -> Iterator[Outcome]:
        """Run scripts in one clean process. A death or a hang is the last outcome given."""
        if self._process is None:
            self.start()
        self._send(scripts)
        for _ in scripts:
            reply = self._reply(max(self.timeout, at_least))
            if reply is None:
                yield Outcome(died=f"no answer in {self.timeout:g} s", hung=True)
                return
            if "ended" in reply:
                yield Outcome(died=self._death(reply["ended"]))
                return
            yield Outcome(**reply)
        self._reply(self.timeout)  # every case has answered, and the process is to end

    def close(self) -> None:
        """End the worker and all that it started. Safe while another thread is in `run`."""
        self._closed = True
        self._stop()
        self._scratch.cleanup()

    def _launch(self) -> None:
        mode = "fork" if CAN_FORK else "inline"
        command = [self.python, str(WORKER), self.framework.module, self._scratch.name, mode]
        command.append(self.setup)
        # The frameworks' own temporary files go where `close` removes them.
        environment = {**os.environ, **self.framework.environment, "TMPDIR": self._scratch.name}
        with self._lock:
            if self._closed:
                raise FrameworkError("the check was stopped")
            try:
                with self._log.open("ab") as log:
                    self._process = subprocess.Popen(
                        command,
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=log,
                        env=environment,
                        start_new_session=True,  # a Ctrl-C must not look like a crash
                    )
            except OSError as error:
                raise FrameworkError(
                    f"cannot run {self.python}: {error.strerror}; "
                    f"give {option('python')} the path of an interpreter, such as .venv/bin/python"
                ) from error
            self._replies = queue.SimpleQueue()
            arguments = (self._process, self._replies)
            threading.Thread(target=_listen, args=arguments, daemon=True).start()

    def _send(self, scripts: Sequence[str]) -> None:
        process = self._process
        if process and process.stdin:
            # If the worker is gone, the next reply says so.
            with contextlib.suppress(OSError, ValueError):
                process.stdin.write(json.dumps(list(scripts)).encode() + b"\n")
                process.stdin.flush()

    def _reply(self, seconds: float) -> dict[str, Any] | None:
        """None for a hang. A worker that hangs or has ended is stopped."""
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            reply = None
        if reply is None or reply.get("worker"):
            self._stop()
        return reply

    def _stop(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return
        family = []
        if process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(process.pid).children(recursive=True)
        if process.stdin:
            with contextlib.suppress(OSError):
                process.stdin.close()  # the worker's cue to end its fork, and itself
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.2)
        process.kill()
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()

    def _death(self, code: int) -> str:
        signals = {-each.value: each.name for each in signal.Signals}
        how = f"died of {signals[code]}" if code in signals else f"exited with status {code}"
        lines = self._log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        causes = [line for line in lines if re.search(r"what\(\)|Error:", line)] or lines[-1:]
        return ": ".join([f"the process {how}", *(line.strip() for line in causes[:1])])


def _listen(process: subprocess.Popen[bytes], replies: queue.SimpleQueue[dict[str, Any]]) -> None:
    assert process.stdout
    with process.stdout as pipe:
        for line in pipe:
            if line.startswith(b'{"tensorctl": ') and line.endswith(b"}\n"):
                replies.put(json.loads(line)["tensorctl"])
    replies.put({"ended": process.wait(), "worker": True})
