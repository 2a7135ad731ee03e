"""tensorctl copy."""

from typing import Annotated

from tensorctl.commands.copy.view import (
    CELL_TYPES,
    OUTCOME_TYPES,
    cell_fields,
    copy_lines,
    matrix_sections,
)
from tensorctl.commands.shared.tensor_job import Findings, tensor_report
from tensorctl.options.declare import Option
from tensorctl.options.parsing import parse_layout
from tensorctl.options.tensor_input import TensorInput, TensorOptions
from tensorctl.output.report import Report
from tensorctl_engine.core.errors import UsageError, choose
from tensorctl_engine.core.named_layouts import LAYOUTS
from tensorctl_engine.core.place import Place
from tensorctl_engine.ops.probe import probe_places
from tensorctl_engine.ops.verify import CopyVerdict, copy_matrix, verified_copy
from tensorctl_engine.runtime import trace

# Of rank 4, with no two sizes alike, so that every layout differs from every other.
_MATRIX_SHAPE = "2,3,4,5"


def run(
    options: TensorOptions,
    to: Annotated[
        str | None, Option("--to", metavar="PLACE", help="The destination's place.")
    ] = None,
    to_layout: Annotated[
        str | None,
        Option("--to-layout", metavar="LAYOUT", help="The destination's layout. Default: dense."),
    ] = None,
    mode: Annotated[
        str,
        Option(
            "--mode",
            metavar="strict|strided|raw",
            help="Across places, strict refuses a non-contiguous destination and strided fills "
            "it. raw shows the damage of a copy that ignores strides.",
        ),
    ] = "strict",
    matrix: Annotated[
        bool, Option("--matrix", help="Try every pair of layouts and of available places.")
    ] = False,
) -> Report:
    """Copy into a destination, then check every element bit for bit, and every gap.

    \b
    Example:
      tensorctl copy --shape 4,6 --layout transposed --to sim:0
    """
    place = None if to is None else Place.parse(to)
    if matrix:
        return _every_pair(options, place, to_layout, mode)
    if place is None:
        raise UsageError("name the destination's place with --to, or try them all with --matrix")
    return _one_copy(options, place, to_layout, mode)


def _one_copy(options: TensorOptions, to: Place, to_layout: str | None, mode: str) -> Report:
    layout = parse_layout(to_layout, "--to-layout")
    source = TensorInput(options, fill="random")
    with trace.recording() as events:
        tensor = source.make()
        result, outcome = verified_copy(tensor, to, "dense" if layout is None else layout, mode)
    findings = Findings(
        {"copy": outcome._asdict()},
        {"copy": OUTCOME_TYPES},
        copy_lines(outcome),
        {"copy.verdict": outcome.verdict == CopyVerdict.OK},
        result_has_values=outcome.verdict != CopyVerdict.REFUSED,
        write_anyway=outcome.mode == "raw",
    )
    return tensor_report(options, source, {"input": tensor, "result": result}, events, findings)


def _every_pair(
    options: TensorOptions, to: Place | None, to_layout: str | None, mode: str
) -> Report:
    if options.output is not None or options.trace or options.memory:
        raise UsageError("-o, --trace and --memory are for one copy; leave out --matrix")
    source = TensorInput(options, default_shape=_MATRIX_SHAPE, fill="random")
    fixed = None if options.place is None else source.place, to
    statuses = probe_places() if None in fixed else []
    left_out = [status for status in statuses if not status.available]

    def side(
        place: Place | None, layout: str | None, *, broadcast: bool
    ) -> list[tuple[Place, str]]:
        places = [place] if place else [status.place for status in statuses if status.available]
        layouts = [name for name in LAYOUTS if broadcast or name != "broadcast"]
        if layout is not None:
            layouts = [choose(layout, LAYOUTS, "layout name")]
        return [(each, name) for each in places for name in layouts]

    sources = side(fixed[0], options.layout, broadcast=source.shape is not None)
    cells = copy_matrix(source.make, sources, side(to, to_layout, broadcast=False), mode)
    fields = {
        "cells": [cell_fields(cell) for cell in cells],
        "left_out": [{"place": status.place, "reason": status.reason} for status in left_out],
    }
    none_wrong = all(cell.outcome.verdict != CopyVerdict.WRONG for cell in cells)
    return Report(
        fields,
        {"cells": [CELL_TYPES], "left_out": [{"place": Place, "reason": str}]},
        lambda: matrix_sections(cells, left_out),
        "cells",
        {"verdict": none_wrong},
        row_name="{from} {layout} to {to} {to_layout}".format_map,
    )
