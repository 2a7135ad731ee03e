"""--expect: conditions on a report's fields, compared by the meaning of each field's type."""

import operator
import os
import re
from contextlib import suppress
from decimal import Decimal
from enum import EnumType
from pathlib import Path
from typing import Any, NamedTuple

from tensorctl.options.parsing import parse_integers, parse_literal
from tensorctl.output.fields import Caseless, Elements, Field, Indices, Unknown
from tensorctl.output.report import Fields, Report
from tensorctl.output.text import bare
from tensorctl_engine.core.dtypes import DTYPES, FLOAT32, DType
from tensorctl_engine.core.errors import UsageError, choose
from tensorctl_engine.core.place import Place
from tensorctl_engine.io.stores import is_url

_ORDERINGS = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAX_NAMED_ROWS = 3


class Expectation(NamedTuple):
    path: str
    relation: str
    wanted: str

    @classmethod
    def parse(cls, text: str) -> "Expectation":
        match = re.fullmatch(r"\s*([^=!<>\s]+)\s*(?:(==?|!=|<=?|>=?)(.*))?", text, re.DOTALL)
        if not match:
            raise UsageError(f"--expect takes FIELD=VALUE, as in shape=2,4; got '{text}'")
        relation = (match[2] or "=").replace("==", "=")
        return cls(match[1], relation, match[3].strip() if match[2] else "true")

    def __str__(self) -> str:
        return f"{self.path}{self.relation}{self.wanted}"

    def judge(self, report: Report) -> Fields:
        """The outcome on every row, as it appears under `expect` in the JSON."""
        field = Field.named(self.path, report.types, report.row_types)
        if report.before_expecting:
            report.before_expecting(field.path)
        rows = report.judged_rows if field.of_rows else [report.fields]
        if not rows:
            raise UsageError(f"--expect {self} has no answer: there are no rows")
        found = []
        for row in rows:
            value = field.value_in(row, report.fields)
            if isinstance(value, Unknown):
                raise UsageError(f"--expect {self} has no answer: {value.reason}")
            holder = row if field.of_rows else report.fields[str(field.keys[0])]
            if not self._holds(value, field.type, holder):
                name = str(report.row_name(row)) if len(rows) > 1 else None
                found.append({"row": name, "value": value})
        return {"expectation": str(self._replace(path=field.path)), "ok": not found, "found": found}

    def _holds(self, found: Any, kind: Any, holder: Any) -> bool:
        if self.wanted.lower() in ("null", "none") and self.relation not in _ORDERINGS:
            return (found is None) == (self.relation == "=")
        if kind is object:
            # safetensors keeps its numbers as text. `=` takes that as it is, for 1.10 is not 1.1.
            if self.relation in _ORDERINGS and isinstance(found, str):
                with suppress(ValueError):
                    found = float(found)
            elif self.relation == "!=" and isinstance(found, str):
                with suppress(ValueError, ArithmeticError):
                    return _each_differs(Decimal(found), Decimal(self.wanted))
            kind = type(found) if isinstance(found, int | float) else str
            if kind is float and self._spells_the_float32(found):
                return self.relation in ("=", "<=", ">=")
        # Read first, so that a misspelling is an error even where the field is null.
        wanted = self._read(self.wanted, kind)
        if found is None:
            return False
        found = _meaning(found, kind)
        if self.relation in _ORDERINGS:
            numbers = [] if kind is Indices else _flat(found)
            if not numbers or not all(type(each) in (int, float) for each in (*numbers, wanted)):
                raise UsageError(f"--expect {self} needs real numbers on both sides")
            return all(_ORDERINGS[self.relation](number, wanted) for number in numbers)
        if isinstance(kind, Elements) and isinstance(holder, dict):
            wanted = _as_stored(wanted, DTYPES.get(str(holder.get(kind.dtype_field))))
        if self.relation == "!=":
            return _each_differs(found, wanted)
        if isinstance(found, list) and not isinstance(wanted, list):
            wanted = [wanted]
        return _same(found, wanted)

    def _spells_the_float32(self, found: float) -> bool:
        """A file's own number may be a float32, which 0.1 means as much as it means a float64."""
        with suppress(ValueError):
            return bool(_as_stored(float(self.wanted), FLOAT32) == found)
        return False

    def _read(self, text: str, kind: Any) -> Any:
        """What `text` means as a value of this type. A word that is none of them is an error."""
        option = f"--expect {self.path}"
        if kind is Place or kind is DType:
            return str(kind.parse(text))
        if kind is Indices:
            return parse_integers(text or "[]", option)
        if kind is bool:
            return _TRUTH[choose(text, _TRUTH, f"value for {option}:")]
        if isinstance(kind, tuple | EnumType):
            return choose(text, map(str, kind), self.path.rpartition(".")[2])
        if kind is int or kind is float:
            number = parse_literal(text, option)
            if isinstance(number, list | bool):
                raise UsageError(f"{option} is a number; compare it, as in '{self.path}>0'")
            return number
        if isinstance(kind, Elements) or kind in ([int], [float], [[float]]):
            return parse_literal(text or "[]", option)
        if isinstance(kind, list | dict) and text in ("", "[]"):
            return []
        if kind == [str]:
            words = [word.strip() for word in text.split(",")]
            return words if len(words) > 1 else text
        if isinstance(kind, list | dict) or kind is dict:
            raise UsageError(f"{option} has fields of its own; name one, or compare it with null")
        return _meaning(text, kind)


def _meaning(value: Any, kind: Any) -> Any:
    """One form for all the ways to write a value of this type."""
    if kind is Indices:
        return tuple(value)
    if kind is Path:
        return value if is_url(str(value)) else os.path.abspath(value)
    if kind is Caseless:
        return " ".join(value.lower().split())
    if isinstance(kind, list):
        return [_meaning(item, kind[0]) for item in value]
    if kind in (int, float, bool) or isinstance(kind, Elements):
        return float(value) if isinstance(value, float) else value
    return str(value)


def _as_stored(wanted: Any, dtype: DType | None) -> Any:
    """What the dtype would hold of each number, so that 0.1 matches a float32 0.1."""
    if isinstance(wanted, list):
        return [_as_stored(item, dtype) for item in wanted]
    if dtype is None or not dtype.inexact:
        return wanted
    # Not at the top: NumPy must not load before main() has set its threads.
    from tensorctl_engine.ops.literals import array_from_data

    try:
        stored = complex(array_from_data(wanted, dtype).astype(complex))
    except UsageError:
        return wanted
    return stored or wanted


def _same(found: Any, wanted: Any) -> bool:
    if isinstance(found, list) or isinstance(wanted, list):
        both = isinstance(found, list) and isinstance(wanted, list)
        return both and len(found) == len(wanted) and all(map(_same, found, wanted))
    if isinstance(found, complex) or isinstance(wanted, complex):
        return _same(found.real, wanted.real) and _same(found.imag, wanted.imag)
    return bool(found == wanted or (found != found and wanted != wanted))


def _each_differs(found: Any, wanted: Any) -> bool:
    """Whether every element differs from the one value, or from its partner in a like list."""
    if not isinstance(found, list):
        return not (_same(found, wanted) or (found != found and wanted != wanted))
    if not isinstance(wanted, list):
        return all(_each_differs(item, wanted) for item in found)
    return len(found) != len(wanted) or (bool(found) and all(map(_each_differs, found, wanted)))


def _flat(values: Any) -> list[Any]:
    if isinstance(values, list):
        return [number for item in values for number in _flat(item)]
    return [values]


def failure_message(outcome: Fields) -> str:
    found = outcome["found"]
    shown = [
        (bare(each["value"]) or "[]") + (f" in {each['row']}" if each["row"] else "")
        for each in found[:_MAX_NAMED_ROWS]
    ]
    more = f", and {len(found) - len(shown):,} more" if len(found) > len(shown) else ""
    return f"expected {outcome['expectation']}, found {'; '.join(shown)}{more}"
