"""What create, reduce, moveaxis and copy do around their one call to the engine."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from tensorctl.commands.shared import tensor_view as views
from tensorctl.commands.shared.comparison_view import (
    COMPARISON_TYPES,
    against_lines,
    comparison_fields,
)
from tensorctl.options.tensor_input import TensorInput, TensorOptions
from tensorctl.output.report import Fields, Line, Report, Section, Types
from tensorctl_engine.analysis.diff.verdict import Comparison
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.place import CPU, Place
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats import writing
from tensorctl_engine.runtime.trace import Event


class Findings(NamedTuple):
    """What a command adds to the description of its tensors."""

    fields: Fields
    types: Types
    sections: Iterable[Section]
    verdicts: Mapping[str, bool]
    result_has_values: bool = True
    write_anyway: bool = False


_EXTRA_TYPES = {
    "note": str,
    "trace": [
        {"event": ("alloc", "transfer"), "place": Place, "from": Place, "to": Place, "bytes": int}
    ],
    "memory": [int],
}


def against_place(against: str | None, options: TensorOptions) -> Place | None:
    other = None if against is None else Place.parse(against)
    if other == CPU and options.place is None:
        raise UsageError("--against cpu would compare cpu with itself; name the other with --place")
    return other


def against_findings(place: Place, result: Tensor, comparison: Comparison) -> Findings:
    fields = {"against": {"place": place, **comparison_fields(comparison, result)}}
    sections = against_lines(place, result, comparison)
    types = {"against": {"place": Place, **COMPARISON_TYPES}}
    return Findings(fields, types, sections, {"against.verdict": comparison.passed})


def tensor_report(
    options: TensorOptions,
    source: TensorInput,
    tensors: Mapping[str, Tensor],
    events: list[Event],
    findings: Findings | None = None,
) -> Report:
    """`tensors` holds the `result`, after the `input` where there is one."""
    findings = findings or Findings({}, {}, (), {})
    result, to_stdout = tensors["result"], options.output == "-"
    fields: Fields = {
        role: views.tensor_fields(each, source.name) for role, each in tensors.items()
    }
    fields |= findings.fields
    if source.note:
        fields["note"] = source.note
    if options.trace:
        fields["trace"] = events
    if options.memory:
        fields["memory"] = views.memory_cells(result)

    def sections() -> Iterator[Section]:
        yield views.tensor_table(tensors)
        if findings.result_has_values:
            yield views.preview(result)
        if options.memory:
            yield views.memory_drawing(result, fields["memory"])
        if options.trace:
            yield views.trace_section(events)
        if source.note:
            yield Line(source.note, "warn")
        yield from findings.sections

    def write(ok: bool, files: ExitStack) -> None:
        if options.output is None or not (ok or findings.write_anyway):
            return
        if not findings.result_has_values:
            raise UsageError("the copy was refused, so -o has nothing to write")

        if to_stdout:
            suffix = writing.format_for(options.output, result.dtype)
            writing.write(result, sys.stdout.buffer, suffix, source.name)
            sys.stdout.buffer.flush()
        else:
            files.enter_context(writing.saving(result, options.output, source.name))

    def csv_rows() -> list[Fields]:
        rows = [{"tensor": role, **fields[role]} for role in tensors]
        rows[-1] |= {key: value for key, value in fields.items() if key not in tensors}
        return rows

    return Report(
        fields,
        {**dict.fromkeys(tensors, views.TENSOR_TYPES), **_EXTRA_TYPES, **findings.types},
        sections,
        "result",
        findings.verdicts,
        csv_rows=csv_rows,
        finish=write,
        report_to_stderr=to_stdout,
    )
