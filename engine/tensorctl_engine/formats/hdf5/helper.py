"""The process in which h5py runs, since a damaged file can make the HDF5 library spin or crash.

It can ask for the bytes that it needs, so any source and its checks will do.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import UnsupportedFormatError, damaged

# How long the library may work without asking for bytes or finishing an object.
STALL_SECONDS = 10.0


class _Helper:
    """One for all files, started when it is first needed and again after a failure."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._inherited: list[object] = []
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        """A forked child starts its own. The parent's is kept, as closing its pipes could write."""
        self._inherited.append(self._process)
        self._process, self._lock = None, threading.Lock()

    def call(self, source: ByteSource, job: str, *arguments: object) -> Any:
        """The result of the function `job` of `library.py` on this file.

        The process is faster when it reads for itself. But then a slow disk looks like a stall,
        so only a failure with the bytes handed over counts.
        """
        own = source.for_another_process()
        with self._lock:
            for readable in (own, None) if own else (None,):
                with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
                    request = job, source.name, source.size, readable, STALL_SECONDS, arguments
                    kind, value = self._answer(request, source)
                    break
            else:
                raise damaged(source.name, "the HDF5 library crashes or stalls on it")
        if kind == "error":
            raise value
        return value

    def _answer(self, request: object, source: ByteSource) -> tuple[str, Any]:
        try:
            self._process = self._process or self._start(source.name)
            kind, value = self._exchange(request)
            while kind == "read":
                kind, value = self._exchange(source.read(*value))
        except BaseException:
            self._stop()
            raise
        return kind, value

    def _start(self, file: str) -> subprocess.Popen[bytes]:
        advice = "pip install h5py, or install tensorctl with its hdf5 extra"
        if not find_spec("h5py"):
            raise UnsupportedFormatError(f"{file} is HDF5, which takes h5py to read; {advice}")
        script = f"from {__package__}.library import serve; serve()"
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(sys.path),
                "HDF5_PLUGIN_PRELOAD": "::",
            },
        )
        assert process.stdout
        if not process.stdout.read(1):
            process.communicate()
            raise UnsupportedFormatError(
                f"{file} is HDF5, and h5py fails to start; install it again"
            )
        return process

    def _exchange(self, message: object) -> Any:
        assert self._process
        assert self._process.stdin
        assert self._process.stdout
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


call = _Helper().call
