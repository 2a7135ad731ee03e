"""tensorctl record."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from tensorctl.options.common import Only, ReportFile, Skip, check_report_file
from tensorctl.options.declare import Argument, Option
from tensorctl.output.fields import Indices
from tensorctl.output.report import Line, Report, Section
from tensorctl.output.text import byte_size, counted
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.place import Place
from tensorctl_engine.record.assemble import Recording
from tensorctl_engine.record.capture import choices_of, record_program
from tensorctl_engine.record.supervisor import how_it_ended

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
    "rank": int,
    "calls_left_out": int,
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
        str,
        Option(
            "--steps",
            metavar="N|A:B",
            help="Save the model's first N calls, or those from A up to B, counted from 0.",
        ),
    ] = "1",
    only: Only = None,
    skip: Skip = None,
    gradients: Annotated[
        bool,
        Option("--gradients", help="Also save the loss, and outputs' and parameters' gradients."),
    ] = False,
    ops: Annotated[
        list[str] | None,
        Option(
            "--ops",
            metavar="GLOB",
            help="Also save each operation inside these modules, with its line. Repeatable.",
        ),
    ] = None,
    rank: Annotated[
        int | None,
        Option("--rank", metavar="N", min=0, help="The rank of a parallel job to record."),
    ] = None,
    report: ReportFile = None,
) -> Report:
    """Save each layer's output while a program runs unchanged.

    It follows PyTorch, Paddle, Flax and ONNX Runtime.
    The report goes to standard error. Exit 1 if the program fails; what it ran is still saved.

    \b
    Example:
      tensorctl record -o run.safetensors -- python infer.py
    """
    choices = choices_of(steps, only or (), skip or (), gradients, ops or (), rank)
    check_report_file(report, command)
    if report and os.path.realpath(report) == os.path.realpath(output):
        raise UsageError("--report and --output name the same file; give each its own")
    recording, status = record_program(command, output, choices)
    fields = {
        "output": output,
        "framework": recording.run.framework,
        "status": status,
        "nbytes": recording.nbytes,
        "rank": recording.run.rank,
        "calls_left_out": recording.run.calls_left_out,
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
        report_file=report,
    )


def _sections(recording: Recording, status: int) -> Iterator[Section]:
    tensors = recording.tensors
    count = counted(len(tensors), "tensor")
    places = Counter(tensor.place for tensor in tensors)
    where = ", ".join(
        f"{number:,} on {place}" if len(places) > 1 else f"on {place}"
        for place, number in places.most_common()
    )
    if recording.run.rank is not None:
        count += f" of rank {recording.run.rank}"
    yield Line(f"recorded {count} ({byte_size(recording.nbytes)}, {where}) in {recording.path}")
    yield from (Line(f"note: {note}", "warn") for note in recording.notes)
    if status:
        how = how_it_ended(status)
        yield Line(f"the program {how}; the last tensor saved is {tensors[-1].name}", "bad")
