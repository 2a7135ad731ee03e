"""Writing a file whole or not at all."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.io.stores import is_url, without_secrets


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` once the block ends without an error."""
    require_local(os.fspath(path))
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device such as /dev/null is written to, never replaced.
            with open(path, "wb") as stream:
                yield stream
        else:
            with _replacing(os.path.realpath(path)) as stream:
                yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error


@contextmanager
def _replacing(target: str) -> Iterator[BinaryIO]:
    partial = os.path.join(os.path.dirname(target), f".tensorctl-{os.urandom(6).hex()}.part")
    try:
        with open(partial, "xb") as stream:
            with suppress(FileNotFoundError):
                os.chmod(partial, stat.S_IMODE(os.stat(target).st_mode))
            yield stream
        os.replace(partial, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


def require_local(path: str) -> None:
    if is_url(path):
        raise UsageError(f"cannot write to {without_secrets(path)}; output stays on this machine")


def refuse_overwriting(path: str, inputs: Iterable[str]) -> None:
    """Raise where `path` is one of `inputs` under any name. An input of `-` is standard input."""
    require_local(path)
    for source in inputs:
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.stat(0 if source == "-" else source)):
                raise UsageError(f"{path} is a file that this command reads; write to another name")
