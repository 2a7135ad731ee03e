"""`diff`, `record` and `watch` for a test suite."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tensorctl.commands import diff as diff_command
from tensorctl.commands.diff.options import Comparing
from tensorctl.commands.diff.view import Listing
from tensorctl.commands.watch.block import watch
from tensorctl.options.declare import OUTPUT, Argument, call_with, declared
from tensorctl.output.render import as_text
from tensorctl_engine.core.errors import UsageError, suggestion
from tensorctl_engine.formats import open_checkpoint
from tensorctl_engine.record.capture import choices_of, record_model
from tensorctl_engine.record.live import checkpoint_of

__all__ = ["assert_matches", "record", "watch"]

_PATH = (str, os.PathLike)


def assert_matches(actual: Any, expected: Any, **options: Any) -> None:
    """Raise AssertionError, with the report of `tensorctl diff`, unless that would pass.

    Each side is a path, a tensor of any framework, or a nest of them such as a `state_dict()`. The
    options are those of `diff`, as in `max_rel_l2=0.01`. Where there can be no verdict, this raises
    a TensorctlError.
    """
    __tracebackhide__ = True
    sides = {"ACTUAL": actual, "EXPECTED": expected}
    has_file = any(isinstance(side, _PATH) for side in sides.values())
    # Between two nests nothing is incidental, so text beside the tensors has to match too.
    values = _as_typed({"metadata": not has_file, **options})
    comparing = call_with(Comparing, {**values, "actual": "", "expected": ""})
    listing = call_with(Listing, values)
    parsed = diff_command.with_files(comparing.parsed(), values["rules"], values["lora"])
    parsed = parsed._replace(distances=listing.all or listing.sort is not None)
    ours, theirs = (
        open_checkpoint(os.fspath(side), comparing.reading.parsed())
        if isinstance(side, _PATH)
        else checkpoint_of(side, label, like_a_file=has_file, dequantized=parsed.dequantize)
        for label, side in sides.items()
    )
    report = diff_command.compared(ours, theirs, parsed, listing, first=values["first"])
    if report.no_verdict:
        raise UsageError(report.no_verdict)
    if not all(report.verdicts.values()):
        raise AssertionError("ACTUAL does not match EXPECTED\n\n" + as_text(report.sections()))


def _as_typed(options: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each of `diff`'s options, as if these had been typed at a prompt."""
    parameters = {
        parameter.name: parameter
        for parameter, option in declared(diff_command.run)
        if not isinstance(option, Argument) and option.section != OUTPUT
    }
    values = {name: parameter.default for name, parameter in parameters.items()}
    for name, value in options.items():
        if name not in parameters:
            raise UsageError(f"diff has no option '{name}'; {suggestion(name, parameters)}")
        if value is None:
            continue
        kind = parameters[name].annotation
        if kind == list[str] | None:
            value = _words(value)
        values[name] = _word(value) if kind == str | None else value
    return values


def _words(value: str | Sequence[str] | Mapping[Any, Any]) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}={_word(item)}" for key, item in value.items()]
    return [value] if isinstance(value, str) else list(value)


def _word(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


@contextmanager
def record(
    model: Any,
    path: str | os.PathLike[str],
    *,
    steps: int | str = 1,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    gradients: bool = False,
    ops: str | Sequence[str] = (),
) -> Iterator[None]:
    """Save each layer's output while the block calls a model, or an ONNX Runtime session.

    The keywords are the options of `tensorctl record`; `steps` is a count, or as in "295:305".
    The file is written when the block ends, also by an exception. What it lacks is a warning.
    """
    choices = choices_of(str(steps), _words(only), _words(skip), gradients, _words(ops))
    with record_model(model, os.fspath(path), choices) as done:
        yield
    for note in done[0].notes:
        warnings.warn(f"{os.fspath(path)}: {note}", stacklevel=3)
