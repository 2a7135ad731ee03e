"""What a command hands back: its fields, its own judgement, and how people should see it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Fields = dict[str, Any]


class OnDemand(NamedTuple):
    """A costly field, left out of the report unless --get or --expect names it."""

    compute: Callable[[], Any]


class Table(NamedTuple):
    """Cells hold raw text; escaping is done on the way out."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    right_aligned: Sequence[str] = ()  # headers
    tones: Sequence[str | None] = ()  # for each row: good, bad, warn or None
    # What to show instead in a terminal that is too narrow. Without it, a first cell that does
    # not fit gets a line of its own.
    narrow: Callable[[], Iterable[Section]] | None = None


class Line(NamedTuple):
    """A sentence, wrapped to fit a terminal. Lines that follow each other form one paragraph."""

    text: str
    tone: str | None = None


class Drawing(NamedTuple):
    """Lines whose spacing matters."""

    lines: Sequence[str]


Section = Table | Line | Drawing


class Report(NamedTuple):
    # The JSON object, less `ok`. Values are Python's own: NaN and complex numbers included.
    fields: Fields
    # Called only for the table and Markdown formats.
    sections: Callable[[], Iterable[Section]]
    # The key of `fields` that bare field names refer to: one object, or a list of rows.
    subject: str | None = None
    # Whether each verdict field says yes. `--expect THAT_FIELD=...` replaces that judgement.
    verdicts: Mapping[str, bool] = {}
    # The rows that --expect judges, where `fields` lists only some of them.
    all_rows: Sequence[Fields] | None = None
    # Why --expect can have no answer, such as a tensor that could not be decoded.
    unanswerable: str | None = None
    # Called with the final answer before anything is printed, to write output files.
    finish: Callable[[bool], None] | None = None
    # True where standard output carries a tensor, so that the report goes to standard error.
    stdout_is_data: bool = False

    @property
    def rows(self) -> Sequence[Fields]:
        subject = self.fields if self.subject is None else self.fields[self.subject]
        return subject if isinstance(subject, list) else [subject]
