"""Running a command's work, judging its report, and printing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

from tensorctl.options import FORMATS, OutputOptions
from tensorctl.output import render
from tensorctl.output.fields import look_up
from tensorctl.output.report import Fields, Report
from tensorctl.output.text import bare, printable
from tensorctl_engine.core.errors import UsageError, choose


def deliver(work: Callable[[], Report], options: OutputOptions) -> int:
    """Return 0 or 1. Every route to those two codes passes through here."""
    style = _style(options)
    paths = [path.strip().lower() for text in options.get or () for path in text.split(",")]
    paths = [path for path in paths if path]
    if options.get and not paths:
        raise UsageError("--get needs the name of a field, as in --get shape")
    expectations = []
    if options.expect:
        from tensorctl.output.expectations import Expectation

        expectations = [Expectation.parse(text) for text in options.expect]
    if sys.stderr.isatty():
        from tensorctl.output.progress_bar import show_progress

        show_progress()

    report = work()
    outcomes = [expectation.judge(report) for expectation in expectations]
    replaced = {each.path for each in expectations if each.relation == "="}
    ok = all(yes or field in replaced for field, yes in report.verdicts.items())
    ok = ok and all(outcome["ok"] for outcome in outcomes)
    whole = {"ok": ok, **report.fields, **({"expect": outcomes} if outcomes else {})}

    stream = sys.stderr if report.stdout_is_data else sys.stdout
    text = _bare_rows(report, whole, paths) if paths else _rendered(report, whole, style, stream)
    if report.finish:
        # A closed pipe here means that a tensor was not delivered, so that one is not hushed.
        report.finish(ok)
    with suppress(BrokenPipeError):
        stream.write(text)
        stream.flush()
    for outcome in outcomes:
        if not outcome["ok"] and not (style == "json" and report.stdout_is_data):
            from tensorctl.output.expectations import failure_message

            with suppress(BrokenPipeError):
                print(f"tensorctl: {printable(failure_message(outcome))}", file=sys.stderr)
    return 0 if ok else 1


def _style(options: OutputOptions) -> str:
    named = choose(options.format, FORMATS, "format") if options.format is not None else None
    if options.json and named not in (None, "json"):
        raise UsageError(f"--json and --format {named} disagree; give one of them")
    style = "json" if options.json else named or "table"
    if options.get and style != "table":
        raise UsageError(f"--get prints bare fields, so it cannot print {style}; give one of them")
    return style


def _bare_rows(report: Report, whole: Fields, paths: list[str]) -> str:
    # With no row to print, a misspelled field must still be an error.
    for row in () if report.rows else (report.all_rows or ())[:1]:
        for path in paths:
            look_up(path, row, whole)
    return "".join(
        "\t".join(printable(bare(look_up(path, row, whole)[0])) for path in paths) + "\n"
        for row in report.rows
    )


def _rendered(report: Report, whole: Fields, style: str, stream: TextIO) -> str:
    if style == "json":
        return render.as_json(whole)
    if style == "csv":
        return render.as_csv(report)
    if style == "markdown":
        return render.as_markdown(report.sections())
    return render.as_text(report.sections(), stream)
