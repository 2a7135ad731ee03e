"""Values as text, and users' text kept harmless in each output format."""

import json
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

from tensorctl.output.fields import OnDemand, Unknown
from tensorctl.output.report import Rows


def printable(text: str) -> str:
    """Escape control characters, direction overrides and lone surrogates, as Python would."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def markdown_text(text: str) -> str:
    # An underscore inside a word, and a bracket that opens no link, mean nothing in Markdown.
    markup = r"[\\`*|<>&~$@]|(?<=\])[(\[:]|(?<![^\W_])_|_(?![^\W_])|^[#+]|^-(?=\s)"
    return re.sub(markup, r"\\\g<0>", printable(text))


def csv_text(text: str) -> str:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    text = printable(text)
    is_numbers = re.fullmatch(r"-(inf|[0-9][0-9.,ej+-]*)", text)
    return f"'{text}" if text.lstrip()[:1] in tuple("=+-@") and not is_numbers else text


def strict_json(value: Any) -> Any:
    """The value with whatever strict JSON lacks turned into strings."""
    kind = type(value)
    if kind is str or kind is int or kind is bool or value is None:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items() if type(item) is not OnDemand}
    if kind is Unknown:
        return None
    if kind is list or kind is tuple or kind is Rows:
        return [strict_json(item) for item in value]
    return str(value).strip("()") if isinstance(value, complex) else str(value)


def bare(value: Any) -> str:
    """A field as a shell script wants it: `2,4`, `true`, `gpu:0`."""
    value = strict_json(value)
    if isinstance(value, str):
        return value
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return ",".join(map(bare, value))
    if type(value) in (int, float):
        return repr(value)
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def bracketed(numbers: Sequence[int]) -> str:
    """A shape, strides or an index, for a table."""
    return f"[{','.join(map(str, numbers))}]"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def number(value: complex | None, digits: int = 4) -> str:
    """For a table: integers whole, floats to a few significant digits, and a dash for nothing."""
    if value is None:
        return "-"
    return str(int(value)) if isinstance(value, int) else f"{value:.{digits}g}"


def cell(value: Any) -> str:
    """Any field, for a table."""
    if isinstance(value, str):
        return value
    if type(value) is tuple:
        return bracketed(value)
    if value is None or isinstance(value, Unknown):
        return "-"
    return number(value, 3) if isinstance(value, float) else bare(value)


def drawn_with(signs: str, ascii_signs: str) -> str:
    """Whichever standard output can carry."""
    return signs if (sys.stdout.encoding or "").lower().startswith("utf") else ascii_signs
