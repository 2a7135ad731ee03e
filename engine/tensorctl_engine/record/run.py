"""The two ways to record: a program in a process of its own, and a model in this one."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.io.atomic import refuse_overwriting
from tensorctl_engine.record.agent import frameworks
from tensorctl_engine.record.agent.process import SETTINGS_VARIABLE
from tensorctl_engine.record.agent.recorder import Choices, Recorder
from tensorctl_engine.record.agent.spool import Spool
from tensorctl_engine.record.assemble import NothingRecordedError, Recording, assemble, spool_folder

_STARTUP = Path(__file__).with_name("startup")
_SECONDS_TO_END = 5


def record_program(command: Sequence[str], path: str, choices: Choices) -> tuple[Recording, int]:
    """The recording, and the program's exit status, which is negative for a signal."""
    refuse_overwriting(path, [word.rpartition("=")[2] for word in command if word != "-"])
    with spool_folder(path, choices) as folder:
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.getenv("PYTHONPATH")])),
            SETTINGS_VARIABLE: json.dumps({"folder": str(folder), "choices": choices}),
        }
        with _interrupts_left_to_the_program():
            status = _run(command, environment)
        try:
            return assemble(folder, path, choices), status
        except NothingRecordedError as error:
            if status:
                raise NothingRecordedError(
                    f"the program ended with status {status} before anything was recorded"
                ) from error
            raise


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


def _run(command: Sequence[str], environment: dict[str, str]) -> int:
    try:
        # The program gets every stream that the shell opened for it.
        program = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise UsageError(
            f"cannot run {command[0]}: {error.strerror}; give a command, as in: python infer.py"
        ) from error
    try:
        return program.wait()
    finally:
        program.terminate()
        with suppress(subprocess.TimeoutExpired):
            program.wait(_SECONDS_TO_END)
        program.kill()


@contextmanager
def record_model(model: Any, path: str, choices: Choices) -> Iterator[list[Recording]]:
    """The list holds the recording once the block has ended."""
    imported = {name: frameworks.load(name) for name in frameworks.names() if name in sys.modules}
    name = next((name for name, each in imported.items() if isinstance(model, each.Module)), None)
    if name is None:
        raise UsageError(f"a {type(model).__name__} is not a module of PyTorch or Paddle")
    path, done = os.path.abspath(path), list[Recording]()
    with spool_folder(path, choices) as folder:
        spool = Spool(str(folder), name)
        spool.log(attached=True)
        try:
            with Recorder(imported[name], spool, choices, model):
                yield done
        except BaseException:
            with suppress(NothingRecordedError):  # the block's own error says more
                assemble(folder, path, choices)
            raise
        done.append(assemble(folder, path, choices))
