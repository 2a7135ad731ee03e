"""tensorctl record."""

import signal
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from tensorctl.options.common import Only, Skip
from tensorctl.options.declare import Argument, Option
from tensorctl.output.fields import Indices
from tensorctl.output.report import Line, Report, Section
from tensorctl.output.text import byte_size, counted
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.place import Place
from tensorctl_engine.record.agent.listeners.record import Choices
from tensorctl_engine.record.assemble import Recording
from tensorctl_engine.record.capture import record_program

_ROW_TYPES = {
    "name": str,
    "dtype": DType,
    "shape": Indices,
    "strides": Indices,
    "place": Place,
    "nbytes": int,
}
_TYPES = {
    "output": Path,
    "framework": str,
    "status": int,
    "nbytes": int,
    "notes": [str],
    "tensors": [_ROW_TYPES],
}


def run(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help="The program and its arguments, after --.")
    ],
    output: Annotated[
        str, Option("-o", "--output", metavar="FILE", help="The .safetensors file to write.")
    ],
    steps: Annotated[
        int, Option("--steps", metavar="N", help="How many calls of each outermost module to save.")
    ] = 1,
    only: Only = None,
    skip: Skip = None,
    gradients: Annotated[
        bool, Option("--gradients", help="Also save each output's gradient, as NAME.grad.")
    ] = False,
) -> Report:
    """Save each layer's output while a PyTorch or Paddle program runs unchanged.

    The report goes to standard error. Exit 1 if the program fails; what it ran is still saved.

    \b
    Example:
      tensorctl record -o run.safetensors -- python infer.py
    """
    choices = Choices(steps, only or (), skip or (), gradients)
    recording, status = record_program(command, output, choices)
    fields = {
        "output": output,
        "framework": recording.framework,
        "status": status,
        "nbytes": recording.nbytes,
        "notes": recording.notes,
        "tensors": [{key: getattr(row, key) for key in _ROW_TYPES} for row in recording.tensors],
    }
    return Report(
        fields,
        _TYPES,
        lambda: _sections(recording, status),
        "tensors",
        {"status": status == 0},
        report_to_stderr=True,
    )


def _sections(recording: Recording, status: int) -> Iterator[Section]:
    tensors = recording.tensors
    count = counted(len(tensors), "tensor")
    places = Counter(tensor.place for tensor in tensors)
    where = ", ".join(
        f"{number:,} on {place}" if len(places) > 1 else f"on {place}"
        for place, number in places.most_common()
    )
    yield Line(f"recorded {count} ({byte_size(recording.nbytes)}, {where}) in {recording.path}")
    yield from (Line(f"note: {note}", "warn") for note in recording.notes)
    if status:
        signals = {-each.value: each.name for each in signal.Signals}
        how = f"died of {signals[status]}" if status in signals else f"exited with status {status}"
        yield Line(f"the program {how}; the last tensor saved is {tensors[-1].name}", "bad")
