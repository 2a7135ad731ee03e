"""What create, reduce, moveaxis and copy do around their one call to the engine."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from tensorctl.output.report import Fields, Line, Report, Section
from tensorctl.tensor_input import TensorInput
from tensorctl.tensor_options import TensorOptions
from tensorctl.views import tensors as views
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.place import CPU, Place
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.runtime.trace import Event

if TYPE_CHECKING:
    from tensorctl_engine.analysis.diff.compare import Comparison


class Findings(NamedTuple):
    """What a command adds to the description of its tensors."""

    fields: Fields
    sections: Iterable[Section]
    verdicts: Mapping[str, bool]
    result_has_values: bool = True
    write_anyway: bool = False


NO_FINDINGS = Findings({}, (), {})


def check_output(options: TensorOptions) -> None:
    """Refuse a bad -o before any work is done."""
    if options.output is None:
        return
    from tensorctl_engine.formats.writing import format_for
    from tensorctl_engine.io.atomic import refuse_overwriting

    format_for(options.output)
    if options.output == "-" and sys.stdout.isatty():
        raise UsageError("-o - writes binary data; pipe or redirect it")
    if options.output != "-" and options.input is not None:
        from tensorctl_engine.formats import files_behind

        refuse_overwriting(options.output, files_behind(options.input))


def against_place(against: str | None, options: TensorOptions) -> Place | None:
    other = None if against is None else Place.parse(against)
    if other == CPU and options.place is None:
        raise UsageError("--against cpu would compare cpu with itself; name the other with --place")
    return other


def against_findings(place: Place, result: Tensor, comparison: Comparison) -> Findings:
    from tensorctl.views.comparisons import against_sections, comparison_fields

    fields = {"against": {"place": place, **comparison_fields(comparison, result)}}
    sections = against_sections(place, result, comparison)
    return Findings(fields, sections, {"against.verdict": comparison.passed})


def tensor_report(
    options: TensorOptions,
    source: TensorInput,
    tensors: Mapping[str, Tensor],
    events: list[Event],
    findings: Findings = NO_FINDINGS,
) -> Report:
    """`tensors` holds the `result`, after the `input` where there is one."""
    result = tensors["result"]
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

    def write(ok: bool) -> None:
        if options.output is None or not (ok or findings.write_anyway):
            return
        if not findings.result_has_values:
            raise UsageError("the copy was refused, so -o has nothing to write")
        from tensorctl_engine.formats import writing

        if options.output == "-":
            writing.write(
                result, sys.stdout.buffer, writing.format_for("-", result.dtype), source.name
            )
            sys.stdout.buffer.flush()
        else:
            writing.save(result, options.output, source.name)

    return Report(
        fields,
        sections,
        "result",
        findings.verdicts,
        finish=write,
        stdout_is_data=options.output == "-",
    )
