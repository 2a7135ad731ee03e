"""Running a command's work, judging its report, and printing it."""

import io
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import TextIO

from tensorctl.options.output import OutputOptions
from tensorctl.output import render
from tensorctl.output.expect import Expectation, failure_message
from tensorctl.output.fields import Field
from tensorctl.output.progress_bar import show_progress
from tensorctl.output.report import Fields, Line, Report
from tensorctl.output.text import bare, printable
from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.io.atomic import atomic_write

NO_ANSWER = 2
_OWN_TYPES = {"ok": bool, "expect": [{"expectation": str, "ok": bool, "found": [dict]}]}


def deliver(work: Callable[[], Report], options: OutputOptions) -> int:
    """Return the exit code. Every route to 0 or 1 passes through here."""
    style, paths = options.style, options.paths
    expectations = [Expectation.parse(text) for text in options.expect or ()]
    if sys.stderr.isatty():
        show_progress()

    report = work()
    outcomes = [expectation.judge(report) for expectation in expectations]
    replaced = {each.path.lower() for each in expectations if each.relation == "="}
    ok = all(yes or field in replaced for field, yes in report.verdicts.items())
    ok = ok and all(outcome["ok"] for outcome in outcomes)
    ok = ok and not report.no_verdict
    whole = {"ok": ok, **report.fields, **({"expect": outcomes} if outcomes else {})}
    if report.no_verdict:
        whole["error"] = {"kind": UsageError.kind, "message": report.no_verdict}

    stream: TextIO = sys.stderr if report.report_to_stderr else sys.stdout
    if report.report_file:
        stream = io.StringIO()
    text = _bare_rows(report, whole, paths) if paths else _rendered(report, whole, style, stream)
    with ExitStack() as files:
        if report.finish:
            # A closed pipe here means that a tensor was not delivered, so that one is not hushed.
            report.finish(ok, files)
        if report.report_file:
            files.enter_context(atomic_write(report.report_file)).write("".join(text).encode())
        else:
            _print(text, stream)
        if not (style == "json" and stream is sys.stderr):
            failures = [failure_message(outcome) for outcome in outcomes if not outcome["ok"]]
            if report.no_verdict:
                failures.append(report.no_verdict)
            _print((f"tensorctl: {printable(each)}\n" for each in failures), sys.stderr)
    if report.no_verdict:
        return NO_ANSWER
    return 0 if ok else 1


def _print(text: Iterable[str], stream: TextIO) -> None:
    try:
        with suppress(BrokenPipeError):
            stream.writelines(text)
            stream.flush()
    except OSError as error:
        raise FileError(f"cannot write the report: {error.strerror or error}") from error


def _bare_rows(report: Report, whole: Fields, paths: list[str]) -> list[str]:
    fields = [Field.named(path, {**report.types, **_OWN_TYPES}, report.row_types) for path in paths]
    return [
        "\t".join(printable(bare(field.value_in(row, whole))) for field in fields) + "\n"
        for row in (report.rows if any(field.of_rows for field in fields) else [whole])
    ]


def _rendered(report: Report, whole: Fields, style: str, stream: TextIO) -> Iterable[str]:
    if style == "json":
        return render.as_json(whole)
    if style == "csv":
        return render.as_csv(report)
    # A command cannot foresee what --expect will say.
    sections = (
        section
        for section in report.sections()
        if not ("expect" in whole and isinstance(section, Line) and section.promises_exit)
    )
    if style == "markdown":
        return [render.as_markdown(sections)]
    coloured = stream.isatty() and not os.environ.get("NO_COLOR")
    return [render.as_text(sections, render.terminal_width(stream) or report.width, coloured)]
