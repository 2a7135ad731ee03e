"""What `diff` says of the settings."""

import json
from collections.abc import Iterator
from shlex import quote

from tensorctl.output.report import Fields, Line, Rows
from tensorctl.output.text import counted
from tensorctl_engine.analysis.diff.settings import Setting, SettingsDiff, Words

SETTINGS_TYPES = {
    "settings": [
        {"name": str, "actual": object, "expected": object, "agrees": bool, "where": str},
    ]
}
_SHOWN_UNASKED = 10
_LONGEST_VALUE = 200
# The parts that need no more than their number to be understood.
_SELF_EVIDENT = ("token", "merge")


def settings_fields(settings: SettingsDiff) -> Fields:
    def fields(at: int) -> Fields:
        row = settings.rows[at]
        values = {"actual": row.actual, "expected": row.expected}
        return {"name": row.name, **values, "agrees": row.agrees, "where": _where(row)}

    return {"settings": Rows(fields, range(len(settings.rows)))}


def settings_lines(settings: SettingsDiff, *, in_full: bool) -> Iterator[Line]:
    """Those that differ; `in_full` lists all of them, after those that agree."""
    differing = [row for row in settings.rows if not row.agrees]
    if in_full:
        agreeing = (row for row in settings.rows if row.agrees)
        yield from (Line(f"{row.name}: {_text(row.actual)}") for row in agreeing)
    shown = differing if in_full else differing[:_SHOWN_UNASKED]
    yield from (Line(_difference(row), "bad") for row in shown)
    if len(shown) < len(differing):
        yield Line(f"--all lists {counted(len(differing) - len(shown), 'more setting')}")
    if differing:
        yield Line(f"if a change is meant, leave it out: --skip {quote(differing[0].name)}")


def settings_summary(settings: SettingsDiff) -> str:
    agreeing = sum(row.agrees for row in settings.rows)
    differing = len(settings.rows) - agreeing
    if not settings.rows:
        return "no settings were compared"
    text = f"{counted(agreeing, 'setting')} {'agrees' if agreeing == 1 else 'agree'}"
    if differing:
        text += f", {differing:,} {'differs' if differing == 1 else 'differ'}"
    return f"{text}, {settings.skipped:,} skipped" if settings.skipped else text


def _difference(row: Setting) -> str:
    if row.part in _SELF_EVIDENT:
        label = f"{_where(row)} is"
    elif row.position is None:
        label = f"{row.name}: {row.part or ''}".rstrip()
    else:
        label = f"{row.name}, {_where(row)}:"
    text = f"{label} {_text(row.actual)}, expected {_text(row.expected)}"
    if row.more:
        text += f"; {row.more:,} more {'differs' if row.more == 1 else 'differ'}"
    if row.unstated_in is not None:
        text += f" ({row.unstated_in.name} does not state it)"
    return text


def _where(row: Setting) -> str | None:
    if row.position is None:
        return row.part
    position = f"{row.position:,}" if isinstance(row.position, int) else row.position
    return f"{row.part or 'item'} {position}"


def _text(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    text = value if isinstance(value, Words) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
