"""What a command hands back: its fields, its own judgement, and how people should see it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

Fields = dict[str, Any]
Types = Mapping[str, Any]  # see fields.py


@dataclass
class Rows(Sequence[Fields]):
    """Rows that are made each time they are read, where there may be too many to keep."""

    make: Callable[[int], Fields]
    positions: Sequence[int]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, at: Any) -> Any:
        found = self.positions[at]
        return Rows(self.make, found) if isinstance(at, slice) else self.make(found)


class Table(NamedTuple):
    """Cells hold raw text; escaping is done on the way out."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    right_aligned: Sequence[str] = ()  # headers
    tones: Sequence[str | None] = ()  # for each row: good, bad, warn or None
    # The headers of the columns to leave out of a terminal that is too narrow, in that order.
    dispensable: Sequence[str] = ()
    # What to show instead if that is not enough. Without it, a first cell that does not fit gets
    # a line of its own.
    narrow: Callable[[], Iterable[Section]] | None = None


class Line(NamedTuple):
    """A sentence, wrapped to fit a terminal. Lines that follow each other form one paragraph."""

    text: str
    tone: str | None = None
    promises_exit: bool = False  # whether it says how to get exit 0


class Drawing(NamedTuple):
    """Lines whose spacing matters."""

    lines: Sequence[str]


Section = Table | Line | Drawing


class Report(NamedTuple):
    # The JSON object, less `ok`. Values are Python's own: NaN and complex numbers included.
    fields: Fields
    # The type of each field, by which --expect reads what it is compared with.
    types: Types
    # Called only for the table and Markdown formats.
    sections: Callable[[], Iterable[Section]]
    # The key of `fields` that bare field names refer to: one object, or a list of rows.
    subject: str | None = None
    # Whether each verdict field says yes. `--expect THAT_FIELD=...` replaces that judgement.
    verdicts: Mapping[str, bool] = {}
    # The rows that --expect judges, where `fields` lists only some of them.
    all_rows: Sequence[Fields] | None = None
    # How a failed expectation names a row.
    row_name: Callable[[Fields], object] = itemgetter("name")
    # Called with the path of each expectation. It raises if that can have no answer.
    before_expecting: Callable[[str], None] | None = None
    # What CSV lists, where that is more than the rows.
    csv_rows: Callable[[], Sequence[Fields]] | None = None
    # Called with the final answer before anything is printed, to write output files. What it
    # enters on the stack ends once the report is out, so that exit 2 can leave no file.
    finish: Callable[[bool, ExitStack], None] | None = None
    # True where standard output carries something else, such as a tensor.
    report_to_stderr: bool = False
    # Where to write it instead of a standard stream.
    report_file: str | None = None
    # Why there is no answer, although the report and its files are worth having. It is exit 2.
    no_verdict: str | None = None
    # The columns that the table format must fit where it goes to no terminal.
    width: int | None = None

    @property
    def rows(self) -> Sequence[Fields]:
        subject = self.fields if self.subject is None else self.fields[self.subject]
        return subject if isinstance(subject, list | Rows) else [subject]

    @property
    def judged_rows(self) -> Sequence[Fields]:
        return self.rows if self.all_rows is None else self.all_rows

    @property
    def row_types(self) -> Types:
        subject = self.types if self.subject is None else self.types[self.subject]
        return subject[0] if isinstance(subject, list) else subject
