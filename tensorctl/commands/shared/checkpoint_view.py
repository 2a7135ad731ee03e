"""What lies beside the tensors of a file or folder: metadata, notes, and what was left unread."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorctl.output.report import Fields, Line, Rows
from tensorctl.output.text import bare
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Blob, MetadataValue, Unread

CAVEAT_TYPES = {
    "notes": [str],
    "unread": [{"file": Path, "reason": str, "name": str, "set_aside": bool}],
}


def metadata_field(value: MetadataValue) -> object:
    return value._asdict() if isinstance(value, Blob) else value


def metadata_text(value: MetadataValue) -> str:
    return str(value) if isinstance(value, Blob) else bare(value)


def caveat_fields(notes: Sequence[str], unread: Sequence[Unread]) -> Fields:
    return {"notes": list(notes), "unread": [each._asdict() for each in unread]}


def caveat_lines(notes: Sequence[str], unread: Sequence[Unread]) -> Iterator[Line]:
    yield from (Line(f"note: {note}", "warn") for note in notes)
    files: dict[tuple[bool, str], list[str]] = {}
    for each in unread:
        files.setdefault((each.set_aside, each.reason), []).append(each.name or each.file)
    for (set_aside, reason), names in files.items():
        label, tone = ("set aside", None) if set_aside else ("not read", "warn")
        yield Line(f"{label}: {some(list(dict.fromkeys(names)), 10)} ({reason})", tone)


def csv_rows(fields: Fields) -> Sequence[Fields]:
    """The tensors. What is said of them all is in further columns of the first row.

    With no tensor to list, a row stands alone only for a note or something unread.
    """
    rest = {key: value for key, value in fields.items() if key != "tensors"}
    for key in rest.keys() & {"metadata", "settings"}:
        rest[key] = bare(rest[key])  # one column, whatever it holds
    if not (fields["tensors"] or fields["notes"] or fields["unread"] or fields.get("settings")):
        return []
    rows = fields["tensors"] or [{"name": None}]
    return Rows(lambda at: rows[at] if at else rows[0] | rest, range(len(rows)))
