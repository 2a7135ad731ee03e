"""The two ways to record: a program in a process of its own, and a model in this one."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.io.atomic import refuse_overwriting
from tensorctl_engine.record.agent import frameworks
from tensorctl_engine.record.agent.events import Context
from tensorctl_engine.record.agent.hooks import Hooks
from tensorctl_engine.record.agent.listeners.record import Choices, Recorder
from tensorctl_engine.record.assemble import NothingRecordedError, Recording, assemble, spool_folder
from tensorctl_engine.record.supervisor import supervise


def record_program(command: Sequence[str], path: str, choices: Choices) -> tuple[Recording, int]:
    """The recording, and the program's exit status, which is negative for a signal."""
    refuse_overwriting(path, [word.rpartition("=")[2] for word in command if word != "-"])
    with spool_folder(path, choices) as folder:
        status = supervise(command, "record", folder, choices._asdict())
        try:
            return assemble(folder, path, choices), status
        except NothingRecordedError as error:
            if status:
                raise NothingRecordedError(
                    f"the program ended with status {status} before anything was recorded"
                ) from error
            raise


@contextmanager
def record_model(model: Any, path: str, choices: Choices) -> Iterator[list[Recording]]:
    """The list holds the recording once the block has ended."""
    imported = {name: frameworks.load(name) for name in ("torch", "paddle") if name in sys.modules}
    name = next((name for name, each in imported.items() if isinstance(model, each.Module)), None)
    if name is None:
        raise UsageError(f"a {type(model).__name__} is not a module of PyTorch or Paddle")
    path, done = os.path.abspath(path), list[Recording]()
    with spool_folder(path, choices) as folder:
        context = Context(name, str(folder), choices._asdict())
        try:
            with Hooks(name, Recorder(context), only_model=model):
                yield done
        except BaseException:
            with suppress(NothingRecordedError):  # the block's own error says more
                assemble(folder, path, choices)
            raise
        done.append(assemble(folder, path, choices))
