"""The two ways to watch: a program in processes of its own, and a block in this one."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorctl_engine.io.atomic import refuse_overwriting
from tensorctl_engine.record.agent.events import Context, StopProgram
from tensorctl_engine.record.agent.hooks import Hooks
from tensorctl_engine.record.agent.listeners.watch import files
from tensorctl_engine.record.agent.listeners.watch.watcher import Watcher
from tensorctl_engine.record.supervisor import NO_AGENT, how_it_ended, runs, supervise
from tensorctl_engine.record.watch.outcome import (
    Body,
    Finding,
    NotWatchedError,
    Outcome,
    bodies,
    earliest_finding,
    finding_from,
    outcome_from,
)
from tensorctl_engine.record.watch.recording import check_output, write_recording
from tensorctl_engine.record.watch.replicas import ReplicaComparison

# A process that has found harm ends by itself. The others get this long to follow it.
_SECONDS_TO_UNWIND = {files.FINDING: 30, files.SYMPTOM: 45}


def watch_program(command: Sequence[str], output: str | None = None) -> Outcome:
    """Run `command` until it ends or is harmed. A finding's tensors are saved at `output`."""
    if output is not None:
        check_output(output)
        refuse_overwriting(output, [word.rpartition("=")[2] for word in command if word != "-"])
    with _folder() as folder:
        replicas = ReplicaComparison(folder)

        def should_stop() -> bool:
            replicas.catch_up()
            return replicas.finding is not None or _has_had_time_to_unwind(folder)

        status = supervise(command, "watch", folder, {"saves": output is not None}, should_stop)
        replicas.catch_up()
        return conclude(folder, output, status, replicas.finding)


@contextmanager
def watch_block(output: str | None = None) -> Iterator[list[Outcome]]:
    """The block ends at the first harm. The list holds the outcome once it has ended."""
    if output is not None:
        check_output(output)
        output = os.path.abspath(output)
    imported = [name for name in Watcher.frameworks if name in sys.modules]
    if not imported:
        raise NotWatchedError("nothing can be watched; import torch or paddle before the block")
    done: list[Outcome] = []
    with _folder() as folder:
        with suppress(StopProgram), ExitStack() as stack:
            for name in imported:
                context = Context(name, str(folder), {"saves": output is not None})
                stack.enter_context(Hooks(name, Watcher(context)))
            yield done
        done.append(conclude(folder, output))


@contextmanager
def _folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix="tensorctl-watch-", ignore_cleanup_errors=True) as name:
        yield Path(name)


def _has_had_time_to_unwind(folder: Path) -> bool:
    return any(
        time.time() - path.stat().st_mtime > seconds
        for suffix, seconds in _SECONDS_TO_UNWIND.items()
        for path in folder.glob(f"*{suffix}")
    )


def conclude(
    folder: Path, output: str | None, status: int = 0, of_replicas: Finding | None = None
) -> Outcome:
    """From what the listeners left in `folder`, and the program's exit `status`."""
    finding, recording = of_replicas, None
    found = earliest_finding(folder)
    if found and (of_replicas is None or found[1]["step"] <= of_replicas.step):
        path, body = found
        finding = finding_from(body)
        if output and write_recording(output, body["tensors"], path.with_suffix(files.TENSORS)):
            recording = output
    states = list(bodies(folder, files.STATE).values())
    active = [state for state in states if state["checks"]]
    ending = f"the program {how_it_ended(status)}"
    errors = [each.get("error", "a full disk") for each in bodies(folder, files.ABANDONED).values()]
    if errors and finding is None:
        raise NotWatchedError(
            f"the watching stopped early, at a fault of tensorctl's own: {errors[0]}; please "
            f"report it. Unwatched from there on, {ending}"
        )
    if not active:
        unseen = [what for state in states for what in state["unseen"]]
        raise NotWatchedError(_why_nothing(bool(states), unseen) + f"; {ending}" * bool(status))
    running = [each["pid"] for each in active if each["pid"] != os.getpid() and runs(each["pid"])]
    if running and finding is None:
        raise NotWatchedError(
            f"process {running[0]} is still running, though the program has ended; watch a command "
            "that waits for it"
        )
    undecided = next(filter(None, (each.get("undecided") for each in active)), None)
    if undecided and finding is None and status == 0:
        raise NotWatchedError(_why_undecided(undecided))
    return outcome_from(active, finding)._replace(status=status, recording=recording)


def _why_undecided(scalar: Body) -> str:
    made_at, born_at = (
        f"{os.path.basename(file)}:{line}" if file else "an unknown line"
        for file, line in (scalar["at"] or (None, None), (scalar["file"], scalar["line"]))
    )
    return (
        f"no weight or output was harmed, but at {made_at} a scalar that is computed from the "
        f"model's output is {scalar['value']}, by {scalar['operation']} at {born_at} "
        f"({scalar['why']}); if it is a loss, that is the cause, and if it is a metric, pass it "
        "through nan_to_num"
    )


def _why_nothing(had_framework: bool, unseen: Sequence[str]) -> str:
    if not had_framework:
        return f"nothing was watched: the program imported neither PyTorch nor Paddle, {NO_AGENT}"
    why = "nothing was watched: no model's output, loss or optimizer's step was seen"
    return f"{why}; out of sight: {', '.join(unseen)}" if unseen else why
