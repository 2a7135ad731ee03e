"""tensorctl match."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from tensorctl.commands.diff.fields import ROW_TYPES
from tensorctl.commands.diff.options import Comparing
from tensorctl.commands.diff.view import Listing, diff_report
from tensorctl.commands.shared.comparison_view import MEASURED_FIELDS
from tensorctl.options.declare import Option
from tensorctl.options.output import OutputOptions
from tensorctl.output.report import Fields, Line, Report, Section, Table
from tensorctl.output.text import counted
from tensorctl_engine.analysis.match.matching import Match, match
from tensorctl_engine.analysis.rules.file import TEXT_KEYS, rule_as_table, rules_as_toml
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.formats.opening.references import files_behind
from tensorctl_engine.io.atomic import atomic_write, refuse_overwriting

_RULES_UNASKED = 40
_EXCEPTIONS_UNASKED = 20
_TYPES = {
    "tensors": [{**ROW_TYPES, "exception": str}],
    "rules": [{**dict.fromkeys(TEXT_KEYS, str), "sizes": dict, "with_bias": bool}],
    "output": Path,
}


def run(
    *,
    comparing: Comparing,
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="FILE", help="Write the rules, for diff --rules."),
    ] = None,
    listing: Listing,
    printing: OutputOptions,
) -> Report:
    """Find from the values which tensor is which, and how it was rearranged or computed.

    Every pair is verified as diff --cast would. One that breaks the pattern is an exception.

    \b
    Example:
      tensorctl match port.pdparams original.pt -o port.toml
    """
    listing.field(ROW_TYPES)
    shown = printing.prints(MEASURED_FIELDS, in_the_table=listing.all)
    distances = shown or printing.expects(MEASURED_FIELDS) or listing.sort is not None
    options = comparing.parsed()._replace(cast=True, distances=distances)
    if output not in (None, "-"):
        inputs = [*files_behind(comparing.actual), *files_behind(comparing.expected)]
        refuse_overwriting(str(output), inputs)
    result = match(*comparing.open(), options)
    report = diff_report(result.diff, options, listing, exception=result.exceptions)

    def write(ok: bool, files: ExitStack) -> None:
        if output is not None:
            stream = (
                sys.stdout.buffer if output == "-" else files.enter_context(atomic_write(output))
            )
            stream.write(rules_as_toml(result.rules).encode())
            stream.flush()

    rules = [_rule_fields(rule) for rule in result.rules.rules]
    return report._replace(
        fields={**report.fields, "rules": rules, "output": output},
        types={**report.types, **_TYPES},
        sections=lambda: _sections(result, list(report.sections()), output, listing.all),
        verdicts={**report.verdicts, "exception": not any(result.exceptions)},
        finish=write,
        report_to_stderr=output == "-",
        no_verdict=_no_verdict(result, output),
    )


def _rule_fields(rule: Rule) -> Fields:
    return {**dict.fromkeys(TEXT_KEYS), "sizes": {}, "with_bias": False, **rule_as_table(rule)}


def _no_verdict(result: Match, output: str | None) -> str | None:
    if result.unknown_architecture is None:
        return None
    if output in (None, "-"):
        way_forward = "write the rules with -o FILE, check them against its converter"
    else:
        way_forward = f"check the rules in {output} against its converter"
    return (
        f"there is no verdict, since the conventions of {result.unknown_architecture} GGUFs are "
        f"not known; {way_forward}, and then run diff --rules"
    )


def _sections(
    result: Match, of_diff: Sequence[Section], output: str | None, list_all: bool
) -> Iterator[Section]:
    rules = result.rules.rules
    if shown := rules[: None if list_all else _RULES_UNASKED]:
        yield _rule_table(shown)
    if len(shown) < len(rules):
        yield Line(f"--all lists {counted(len(rules) - len(shown), 'more rule')}")
    *details, summary = of_diff
    assert isinstance(summary, Line)
    rows = zip(result.diff.rows, result.exceptions, strict=True)
    exceptions = [f"exception: {row.pair.label}: {text}" for row, text in rows if text]
    # No tolerance would make an exception pass.
    yield from (s for s in details if not (exceptions and isinstance(s, Line) and s.promises_exit))
    listed = exceptions[: None if list_all else _EXCEPTIONS_UNASKED]
    yield from (Line(text, "bad") for text in listed)
    if len(listed) < len(exceptions):
        yield Line(f"--all lists {counted(len(exceptions) - len(listed), 'more exception')}")
    if output is not None:
        cast = any(
            row.comparison.judge and len(set(row.comparison.judge.dtypes)) > 1
            for row in result.diff.rows
        )
        yield Line(f"wrote {output}, for diff --rules{' --cast' * cast}")
    counts = f"{counted(len(rules), 'rule')}, {counted(len(exceptions), 'exception')}"
    yield Line(f"{summary.text}; {counts}", "good" if result.passed else "bad")


def _sides(rule: Rule) -> tuple[str, str]:
    sides = [rule.label, rule.source]
    if rule.operation:
        # An operand lies near its tensor, so the modules that they share need not be repeated.
        parent = rule.ends[rule.computed_side][0].rsplit(".", 2)[0] + "."
        nearby = rule.operation.renamed(lambda name: name.removeprefix(parent))
        sides[rule.computed_side] += f" {nearby}"
    return sides[0], sides[1]


def _rule_table(rules: Sequence[Rule]) -> Table:
    rows = [(*_sides(rule), rule.rearrangement) for rule in rules]

    def stacked() -> Iterator[Line]:
        for actual, expected, rearrangement in rows:
            yield Line(actual)
            yield Line(f"  = {expected}")
            if rearrangement:
                yield Line(f"    as {rearrangement}")
        yield Line("")

    return Table(["actual", "expected", "rearranged"], rows, narrow=stacked)
