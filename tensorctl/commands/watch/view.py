"""The report of `watch`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorctl.commands.watch.drawing import drawings
from tensorctl.output.report import Drawing, Fields, Line, Report, Section
from tensorctl.output.text import counted, number
from tensorctl_engine.core.wording import some
from tensorctl_engine.record.supervisor import how_it_ended
from tensorctl_engine.record.watch.outcome import Finding, Harmless, Link, Outcome

_PHASES = ("forward", "backward", "optimizer")
_PLACE = {"phase": _PHASES, "operation": str, "module": str, "file": Path, "line": int}
_LINK = {"value": str, **_PLACE}
_FINDING = {
    "step": int,
    "rank": int,
    **_PLACE,
    "why": str,
    "chain": [_LINK],
    "harm": str,
    "became_nan": _LINK,
    "model_call": int,
    "first_to_grow": {"module": str, "step": int, "usual": float, "last": float},
    "history": [{"step": int, "loss": float, "gradient_norm": float}],
}
_TYPES = {
    "finding": _FINDING,
    "framework": str,
    "status": int,
    "steps": int,
    "operations": int,
    "ranks": int,
    "masks": int,
    "skipped_steps": int,
    "harmless": [{**_LINK, "why": str, "count": int, "clamp": _LINK}],
    "notes": [str],
    "output": Path,
}
_MOST_LISTED = 3


def watch_report(outcome: Outcome, output: str | None) -> Report:
    """`output` is where a recording was asked for."""
    finding, notes = outcome.finding, _notes(outcome, output)
    fields = {
        "finding": finding and _finding_fields(finding),
        "framework": outcome.framework,
        "status": outcome.status,
        "steps": outcome.steps,
        "operations": outcome.operations,
        "ranks": outcome.ranks,
        "masks": outcome.masks,
        "skipped_steps": outcome.skipped_steps,
        "harmless": [
            {**each.link._asdict(), "why": each.why, "count": each.times, "clamp": _of(each.clamp)}
            for each in outcome.harmless
        ],
        "notes": notes,
        "output": outcome.recording,
    }
    # Expecting an operation makes its finding the right answer. The status is then of our making.
    verdicts = {"finding.operation": not finding, "status": bool(finding) or outcome.status == 0}
    return Report(
        fields, _TYPES, lambda: _sections(outcome, notes), verdicts=verdicts, report_to_stderr=True
    )


def _of(record: Any) -> Fields | None:
    return None if record is None else dict(record._asdict())


def _finding_fields(finding: Finding) -> Fields:
    last = finding.chain[-1]._asdict()
    return {
        "step": finding.step,
        "rank": finding.rank,
        **{key: last[key] for key in _PLACE},
        "why": finding.why,
        "chain": [_of(link) for link in finding.chain],
        "harm": finding.harm,
        "became_nan": _of(finding.became_nan),
        "model_call": finding.model_call,
        "first_to_grow": _of(finding.first_to_grow),
        "history": [_of(point) for point in finding.history],
    }


def _notes(outcome: Outcome, output: str | None) -> list[str]:
    notes = [f"out of sight: {what}" for what in outcome.unseen]
    if outcome.spoilt_weights and not outcome.finding:
        names = some([f"{name} ({value})" for name, value in outcome.spoilt_weights.items()], 3)
        notes.append(f"not finite from the start, though that reached no output: {names}")
    if output and not outcome.recording:
        reason = "it has no tensors" if outcome.finding else "there is no finding"
        notes.append(f"{output} was not written, since {reason}")
    return notes


def warnings_of(outcome: Outcome) -> list[str]:
    """What a run with no finding should not keep quiet about."""
    clamped = [_harmless_text(each) for each in outcome.harmless if each.clamp]
    return [*clamped[:1], *_notes(outcome, None)]


def _sections(outcome: Outcome, notes: list[str]) -> Iterator[Section]:
    if outcome.finding:
        yield from _finding_sections(outcome.finding)
    else:
        yield from _healthy_sections(outcome)
    if outcome.recording:
        yield Line(f"the batch and the operation's inputs are in {outcome.recording}")
    yield from (Line(f"note: {note}", "warn") for note in notes)
    if outcome.status and not outcome.finding:
        yield Line(f"the program {how_it_ended(outcome.status)}", "bad")


def _finding_sections(finding: Finding) -> Iterator[Section]:
    rank = "" if finding.rank is None else f", rank {finding.rank}"
    yield Line(f"step {finding.step}{rank}: {finding.harm}", "bad")
    rows = [
        [link.value or "", _operation(link), link.module or "", _line(link)]
        for link in finding.chain
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width)
        yield Line(f"  {'  '.join(cells)}".rstrip())
    yield Line(f"  why: {finding.why}")
    if finding.became_nan:
        yield Line(f"  it became a NaN in {_place(finding.became_nan)}")
    if growth := finding.first_to_grow:
        yield Line(
            f"  first to grow: {growth.module}, from step {growth.step}; its outputs went "
            f"from {number(growth.usual, 3)} to {number(growth.last, 3)}"
        )
    yield from map(Drawing, drawings(finding.history))


def _healthy_sections(outcome: Outcome) -> Iterator[Section]:
    ranks = f" on {outcome.ranks} ranks" * (outcome.ranks > 1)
    what = "reached an output, a loss or a weight" if outcome.status else "did harm"
    yield Line(
        f"no NaN or infinity {what} in {counted(outcome.steps, 'step')} "
        f"({counted(outcome.operations, 'operation')}{ranks})",
        None if outcome.status else "good",
    )
    others = sum(each.times for each in outcome.harmless)
    counts = {
        f"{counted(outcome.masks, 'mask')} of infinities": outcome.masks,
        f"{counted(outcome.skipped_steps, 'step')} that a scaler skipped": outcome.skipped_steps,
        counted(others, "NaN or infinite result"): others,
    }
    if any(counts.values()):
        # A NaN may be what the program failed at, as when a distribution refuses one.
        lead = "until it failed" if outcome.status else "harmless"
        yield Line(f"  {lead}: {', '.join(text for text, count in counts.items() if count)}")
    # Logarithms of 0 need no listing, nor the overflows that a scaler's skips are made of.
    listed = [
        each
        for each in outcome.harmless
        if not each.is_intended and (each.link.phase == "forward" or not outcome.skipped_steps)
    ]
    for each in listed[:_MOST_LISTED]:
        yield Line(f"  {_harmless_text(each)}", "warn" if each.clamp else None)
    if len(listed) > _MOST_LISTED:
        yield Line(f"  and {len(listed) - _MOST_LISTED:,} more, which --json lists")


def _harmless_text(each: Harmless) -> str:
    clamped = f"; clamped at {_line(each.clamp)}" if each.clamp else ""
    times = counted(each.times, "time")
    return f"{each.link.value} from {_place(each.link)}, {times}: {each.why}{clamped}"


def _operation(link: Link) -> str:
    return link.operation + " (backward)" * (link.phase == "backward")


def _line(link: Link) -> str:
    return f"{os.path.basename(link.file)}:{link.line}" if link.file else ""


def _place(link: Link) -> str:
    where = ", ".join(filter(None, [link.module, _line(link)]))
    return f"{_operation(link)} ({where})" if where else _operation(link)
