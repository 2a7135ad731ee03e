"""The two ways to record: a program in a process of its own, and a model in this one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tensorctl_engine.core.errors import UsageError, option
from tensorctl_engine.io.atomic import refuse_overwriting
from tensorctl_engine.record.agent.events import Context
from tensorctl_engine.record.agent.hooks import Hooks
from tensorctl_engine.record.agent.listeners.record import Choices, Recorder
from tensorctl_engine.record.assemble import NothingRecordedError, Recording, assemble, spool_folder
from tensorctl_engine.record.supervisor import how_it_ended, supervise


def choices_of(
    steps: str = "1",
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    gradients: bool = False,
    ops: Sequence[str] = (),
    rank: int | None = None,
) -> Choices:
    """`steps` is how many to save, as in `3`, or a range that counts from 0, as in `295:305`."""
    found = re.fullmatch(r"(?:(\d{0,18}):)?(\d{1,18})", steps.strip())
    first, stop = (int(found[1] or 0), int(found[2])) if found else (0, 0)
    if stop <= first:
        raise UsageError(
            f"{option('steps')} is 1 or more, or a range such as 295:305, which counts from 0 and "
            f"leaves out its end; got '{steps}'"
        )
    return Choices(stop - first, only, skip, gradients, ops, first, rank)


def record_program(command: Sequence[str], path: str, choices: Choices) -> tuple[Recording, int]:
    """The recording, and the program's exit status, which is negative for a signal."""
    refuse_overwriting(path, [word.rpartition("=")[2] for word in command if word != "-"])
    with spool_folder(path) as folder:
        status = supervise(command, "record", folder, choices._asdict())
        try:
            return assemble(folder, path, choices, how_it_ended(status) if status else None), status
        except NothingRecordedError as error:
            if status:
                raise NothingRecordedError(
                    f"the program ended with status {status} before anything was recorded"
                ) from error
            raise


@contextmanager
def record_model(model: Any, path: str, choices: Choices) -> Iterator[list[Recording]]:
    """The list holds the recording once the block has ended.

    Of Flax and ONNX Runtime, any other model that the block runs is recorded too.
    """
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    name = next((name for name in Recorder.frameworks if name in packages), None)
    if name is None:
        raise UsageError(
            f"a {type(model).__name__} is not a module of PyTorch, Paddle or Flax, nor a session "
            "of ONNX Runtime"
        )
    path, done = os.path.abspath(path), list[Recording]()
    with spool_folder(path) as folder:
        context = Context(name, str(folder), choices._asdict())
        try:
            with Hooks(name, Recorder(context), only_model=model):
                yield done
        except BaseException as error:
            with suppress(NothingRecordedError):  # the block's own error says more
                assemble(folder, path, choices, f"raised {type(error).__name__}")
            raise
        done.append(assemble(folder, path, choices))
