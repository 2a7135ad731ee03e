"""The process: its streams, its signals, and how errors become exit codes."""

import contextlib
import gc
import itertools
import json
import os
import signal
import sys
import traceback
from typing import NoReturn

from tensorctl.app import PIPE_CLOSED, dispatch
from tensorctl.output.deliver import NO_ANSWER
from tensorctl.output.text import printable
from tensorctl_engine.core.errors import TensorctlError, options_spelled
from tensorctl_engine.io.stores import without_secrets
from tensorctl_engine.runtime import parallel

INTERRUPTED = 130


def main() -> NoReturn:
    # The engine runs its own threads, and a BLAS pool would only compete with them.
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        os.putenv("OPENBLAS_NUM_THREADS", "1")  # os.environ is what a recorded program inherits
    # Imports and file headers make many objects and little garbage.
    gc.set_threshold(100_000)
    parallel.owns_process.set(True)
    _prepare_streams()
    # Unwinding removes a half-written file and stops workers.
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    code = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError as error:
        if code == 0 and not isinstance(error, BrokenPipeError):
            _report(error, [])
            code = NO_ANSWER
    # After a failed write, the flush at exit would fail again, and change the code.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if code == INTERRUPTED:
        os._exit(code)  # without waiting for threads that are in the middle of a block
    gc.freeze()
    sys.exit(code)


def _prepare_streams() -> None:
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w", errors="replace")  # noqa: SIM115
    if sys.stdout is None:
        print("tensorctl: standard output is closed; send it to a file instead", file=sys.stderr)
        sys.exit(NO_ANSWER)
    # Opened anew because under PYTHONUNBUFFERED a short write would lose the rest in silence.
    sys.stdout = open(  # noqa: SIM115
        sys.stdout.fileno(),
        "w",
        encoding=sys.stdout.encoding,
        errors="backslashreplace",
        closefd=False,
    )


def run(arguments: list[str]) -> int:
    """Run one command line, and return its exit code."""
    try:
        with options_spelled(lambda name: f"--{name.replace('_', '-')}"):
            return dispatch(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return PIPE_CLOSED
    except Exception as error:
        _report(error, arguments)
        return NO_ANSWER


def _report(error: Exception, arguments: list[str]) -> None:
    kind, message = _describe(error)
    message = without_secrets(message)
    arguments = list(itertools.takewhile("--".__ne__, arguments))  # the rest is no option of ours
    wants_json = "--json" in arguments or _given(arguments, ("--format",), "json")
    supervises = arguments[:1] in (["record"], ["watch"], ["audit"])
    stdout_is_data = supervises or _given(arguments, ("-o", "--output"), "-")
    with contextlib.suppress(OSError):
        if "--debug" in arguments:
            traceback.print_exception(error)
        if not (wants_json and stdout_is_data):
            lines = [printable(line) for line in message.split("\n")]
            # Indented, so that a line break in a name cannot pass for a message of its own.
            print("tensorctl:", "\n  ".join(lines), file=sys.stderr)
        if wants_json:
            body = json.dumps({"ok": False, "error": {"kind": kind, "message": message}})
            print(body, file=sys.stderr if stdout_is_data else sys.stdout)


def _given(arguments: list[str], names: tuple[str, ...], value: str) -> bool:
    """Whether an option has this value. The command line may be one that did not parse."""
    pairs = [*itertools.pairwise(arguments), *(word.partition("=")[::2] for word in arguments)]
    return any(name in names and given.strip().lower() == value for name, given in pairs)


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, TensorctlError):
        return error.kind, str(error)
    if isinstance(error, MemoryError):
        return "memory", f"out of memory: {error}".removesuffix(": ")
    if isinstance(error, OSError):
        return "file", f"{error.filename or 'input or output failed'}: {error.strerror or error}"
    return "internal", f"internal error: {error!r}; run again with --debug, and please report it"
