"""--expect: conditions on a report's fields, compared by meaning."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorctl.output.fields import look_up
from tensorctl.output.report import Fields, Report
from tensorctl.output.text import bare
from tensorctl.parsing import parse_integers, parse_literal
from tensorctl_engine.core.dtypes import DTYPES, DType
from tensorctl_engine.core.errors import UsageError, choose
from tensorctl_engine.core.place import Place

_ORDERINGS = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}
_PLACE_FIELDS = {"place", "from", "to", "a", "b"}
_INTEGER_LIST_FIELDS = {"shape", "strides", "first_nonfinite", "first_at", "max_abs_at"}
_ELEMENT_FIELDS = {"values", "min", "max"}
# A misspelled word is an error, because with != it would always pass.
_VOCABULARIES = {
    "verdict": (
        *("ok", "wrong", "refused", "identical", "close", "rounded"),
        *("different", "shape", "dtype", "missing", "extra"),
    ),
    "kind": (
        *("nonfinite", "transposed", "strides-ignored", "reshaped", "byte-swapped"),
        *("cast", "scaled", "shifted", "confined"),
    ),
    "status": ("pass", "fail", "crash", "warn", "unsupported", "skipped"),
}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAX_NAMED_ROWS = 3


class Expectation(NamedTuple):
    path: str
    relation: str
    wanted: str

    @classmethod
    def parse(cls, text: str) -> Expectation:
        match = re.fullmatch(r"\s*([\w.]+)\s*(?:(==?|!=|<=?|>=?)(.*))?", text, re.DOTALL)
        if not match:
            raise UsageError(f"--expect takes FIELD=VALUE, as in shape=2,4; got '{text}'")
        relation = (match[2] or "=").replace("==", "=")
        return cls(match[1].lower(), relation, match[3].strip() if match[2] else "true")

    def __str__(self) -> str:
        return f"{self.path}{self.relation}{self.wanted}"

    @property
    def _field(self) -> str:
        """The last key of the path that is no index."""
        return re.sub(r"(\.\d+)+$", "", self.path).rpartition(".")[2]

    def judge(self, report: Report) -> Fields:
        """The outcome on every row, as it appears under `expect` in the JSON."""
        rows = report.rows if report.all_rows is None else report.all_rows
        if report.unanswerable or not rows:
            reason = report.unanswerable or "there are no rows"
            raise UsageError(f"--expect {self} has no answer: {reason}")
        found = []
        for row in rows:
            value, holder = look_up(self.path, row, report.fields)
            if not self._holds(value, holder):
                found.append({"row": _row_name(row) if len(rows) > 1 else None, "value": value})
        return {"expectation": str(self), "ok": not found, "found": found}

    def _holds(self, found: Any, holder: Fields) -> bool:
        if self.wanted.lower() in ("null", "none") and self.relation not in _ORDERINGS:
            return (found is None) == (self.relation == "=")
        if found is None:
            return False
        found, wanted = self._comparable(found, holder)
        if self.relation not in _ORDERINGS:
            return _same(found, wanted) == (self.relation == "=")
        numbers = _flat(found) if self._field == "values" else [found]
        if not numbers or not all(type(each) in (int, float) for each in (*numbers, wanted)):
            raise UsageError(f"--expect {self} needs real numbers on both sides")
        return all(_ORDERINGS[self.relation](number, wanted) for number in numbers)

    def _comparable(self, found: Any, holder: Fields) -> tuple[Any, Any]:
        key = self._field
        option = f"--expect {self.path}"
        if key in _PLACE_FIELDS:
            return str(found), str(Place.parse(self.wanted))
        if key == "dtype":
            return str(found), str(DType.parse(self.wanted))
        if key in _VOCABULARIES:
            return found, choose(self.wanted, _VOCABULARIES[key], key)
        if key in _INTEGER_LIST_FIELDS and not isinstance(found, int):
            return list(found), list(parse_integers(self.wanted or "[]", option))
        if isinstance(found, bool):
            return found, _TRUTH[choose(self.wanted, _TRUTH, f"value for {option}:")]
        if key in _ELEMENT_FIELDS:
            wanted = parse_literal(self.wanted, option)
            if self.relation in _ORDERINGS:
                return found, wanted
            if isinstance(found, list) and not isinstance(wanted, list):
                wanted = [wanted]
            return found, _as_stored(wanted, DTYPES.get(str(holder.get("dtype"))))
        if isinstance(found, int | float | complex):
            return float(found) if isinstance(found, float) else found, self._number(option)
        return bare(found), "" if isinstance(found, list) and self.wanted == "[]" else self.wanted

    def _number(self, option: str) -> Any:
        number = parse_literal(self.wanted, option)
        if isinstance(number, list | bool):
            raise UsageError(f"{option} is a number; compare it, as in '{self.path}>0'")
        return number


def _as_stored(wanted: Any, dtype: DType | None) -> Any:
    """What the dtype would hold of each number, so that 0.1 matches a float32 0.1."""
    if isinstance(wanted, list):
        return [_as_stored(item, dtype) for item in wanted]
    if dtype is None or not dtype.inexact:
        return wanted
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


def _flat(values: Any) -> list[Any]:
    if isinstance(values, list):
        return [number for item in values for number in _flat(item)]
    return [values]


def _row_name(row: Fields) -> str:
    if "to_layout" in row:
        return f"{row['from']} {row['layout']} to {row['to']} {row['to_layout']}"
    if "total_bytes" in row:
        return str(row["place"])
    return str(row.get("id") or row.get("name") or row.get("file"))


def failure_message(outcome: Fields) -> str:
    found: Sequence[Fields] = outcome["found"]
    shown = [
        (bare(each["value"]) or "[]") + (f" in {each['row']}" if each["row"] else "")
        for each in found[:_MAX_NAMED_ROWS]
    ]
    more = f", and {len(found) - len(shown):,} more" if len(found) > len(shown) else ""
    return f"expected {outcome['expectation']}, found {'; '.join(shown)}{more}"
