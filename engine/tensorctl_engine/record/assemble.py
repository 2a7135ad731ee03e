"""Making one recording from what a program's processes spooled."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, NamedTuple

import psutil

from tensorctl_engine.core.errors import FileError, TensorctlError, UsageError, option
from tensorctl_engine.formats.recording import Recorded, header_of, is_recording
from tensorctl_engine.formats.run_facts import Role, RunFacts
from tensorctl_engine.record.agent.listeners.record import Choices
from tensorctl_engine.record.agent.spool import FAILED, HEADER_ROOM, JOURNAL, WORDS
from tensorctl_engine.record.journal import Journal, Spooled
from tensorctl_engine.record.supervisor import NO_AGENT
from tensorctl_engine.runtime import progress

# A smaller recording is copied, to be rid of the spare room in its header.
_IN_PLACE_BYTES = 32 * HEADER_ROOM
_CHUNK_BYTES = 1 << 20


class NothingRecordedError(TensorctlError):
    """The program ran no module that could be recorded."""

    kind = "record"


class Recording(NamedTuple):
    path: str
    run: RunFacts
    stored: list[Recorded]
    notes: list[str]

    @property
    def tensors(self) -> list[Recorded]:
        """Those that a reader of the file is shown."""
        return [each for each in self.stored if each.facts.role != Role.LAYER_INPUT]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored)


@contextmanager
def spool_folder(path: str) -> Iterator[Path]:
    """A folder beside `path`, so that a spool can become that file by renaming."""
    if not path.lower().endswith(".safetensors"):
        raise UsageError(f"a recording is a safetensors file; end {path} in .safetensors")
    with _writing(path):
        _require_replaceable(path)
        beside = os.path.dirname(os.path.realpath(path))
        folder = TemporaryDirectory(".part", ".tensorctl-", beside, ignore_cleanup_errors=True)
    with folder as name:
        yield Path(name)


def _require_replaceable(path: str) -> None:
    """A model's weights are safetensors too, and the program may be about to load them."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileError(f"cannot write {path}: it is not a regular file")
    if os.path.exists(path) and os.path.getsize(path) and not is_recording(path):
        raise FileError(
            f"{path} is not a recording, so it will not be replaced; give another name, or "
            "delete it first"
        )


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def assemble(folder: Path, path: str, choices: Choices, failure: str | None = None) -> Recording:
    """Put the recording at `path`, whole or not at all.

    `folder` holds the spools, and `failure` says how the program failed, if it did.
    """
    with _writing(path):
        for mark in folder.glob(f"*.{FAILED}"):
            number = int(mark.suffixes[0][1:])
            raise OSError(number, os.strerror(number))
        journal, notes = _chosen([Journal(each) for each in folder.glob(f"*.{JOURNAL}")], choices)
        writing_still = journal.pid != os.getpid() and psutil.pid_exists(journal.pid)
        if writing_still:
            notes.append(f"process {journal.pid} is still running, and the rest is not recorded")
        run = journal.run_facts(choices, failure)
        finished, tensors = _joined(journal, notes, run, ended=not writing_still)
        _require_replaceable(path)  # the program may have saved something there
        with suppress(FileNotFoundError):
            shutil.copymode(path, finished)
        os.replace(finished, os.path.realpath(path))
    return Recording(path, run, tensors, notes + journal.remarks(choices))


def _chosen(journals: list[Journal], choices: Choices) -> tuple[Journal, list[str]]:
    """The one process whose tensors are kept, and what is left out."""
    journals.sort(key=lambda journal: (not journal.tensors, journal.precedence))
    omissions = list(dict.fromkeys(note for each in journals for note in each.omissions()))
    if not (journals and journals[0].tensors):
        raise NothingRecordedError("; ".join([_why_nothing(journals, choices), *omissions]))
    # Where one process has used two runtimes, the lesser one mostly prepares its data.
    runtimes = [each for each in journals if each.pid == journals[0].pid and each.tensors]
    kept = max(runtimes, key=lambda journal: len(journal.tensors))
    notes = kept.omissions()
    notes += [
        f"only {kept.framework} is recorded, and not {each.framework}"
        for each in runtimes
        if each is not kept
    ]
    if others := [each for each in journals if each.tensors and each not in runtimes]:
        count = sum(len(journal.tensors) for journal in others)
        notes.append(
            f"one process is recorded; {count:,} tensors of {len(others)} more are left out"
        )
    return kept, notes


def _why_nothing(journals: list[Journal], choices: Choices) -> str:
    if not journals:
        return (
            "nothing was recorded: the program imported none of PyTorch, Paddle, ONNX Runtime and "
            f"Flax, {NO_AGENT}"
        )
    if any(journal.ended_before_its_steps for journal in journals):
        return f"nothing was recorded: the program ended before step {choices.first_step:,}"
    if not any(journal.ran_modules for journal in journals):
        where = "" if choices.rank is None else f" on rank {choices.rank}"
        return f"nothing was recorded: no call of a module was seen{where} (workers do not count)"
    if choices.only or choices.skip:
        return (
            f"nothing was recorded: {option('only')} and {option('skip')} leave no module; "
            "a pattern must match a whole name, as 'model.layers.3.*' does"
        )
    return "nothing was recorded: no module took or gave a tensor"


def _joined(
    journal: Journal, notes: list[str], run: RunFacts, *, ended: bool
) -> tuple[Path, list[Recorded]]:
    """The finished file, and its tensors. A large spool that has `ended` stays where it lies."""
    spooled = journal.tensors
    order = sorted(spooled, key=_alignment, reverse=True)
    starts, end = {}, 0
    for tensor, _ in order:
        starts[tensor.name], end = end, end + tensor.nbytes
    tensors = [each.tensor._replace(start=starts[each.tensor.name]) for each in spooled]
    header = header_of(tensors, notes, run)
    lying = [each.tensor for each in order if each.part == WORDS]
    kept = sum(tensor.nbytes for tensor in lying)
    unbroken = all(tensor.start == HEADER_ROOM + starts[tensor.name] for tensor in lying)
    if ended and unbroken and kept >= _IN_PLACE_BYTES and len(header) <= HEADER_ROOM - 8:
        finished, length, moved = journal.file(WORDS), HEADER_ROOM - 8, order[len(lying) :]
    else:
        finished, length = journal.file("whole"), len(header) + -len(header) % 8
        moved, kept = order, 0
        finished.touch()
    with finished.open("r+b") as file:
        file.write(length.to_bytes(8, "little") + header.ljust(length))
        file.seek(kept, os.SEEK_CUR)
        _append(moved, journal, file)
        file.truncate()
    return finished, tensors


def _alignment(spooled: Spooled) -> int:
    """What follows this tensor in the file may have elements this wide."""
    return 8 if spooled.part == WORDS else spooled.tensor.dtype.itemsize


def _append(spooled: Sequence[Spooled], journal: Journal, file: BinaryIO) -> None:
    total = sum(tensor.nbytes for tensor, _ in spooled)
    with ExitStack() as stack, progress.task("writing", total) as advance:
        names = {part for _, part in spooled}
        parts = {name: stack.enter_context(journal.file(name).open("rb")) for name in names}
        for tensor, part in spooled:
            parts[part].seek(tensor.start)
            for done in range(0, tensor.nbytes, _CHUNK_BYTES):
                advance(file.write(parts[part].read(min(_CHUNK_BYTES, tensor.nbytes - done))))
