"""The types of a report's fields, and finding the field that --get or --expect names.

A type is one of:

- `bool`, `int`, `float`, `str`, `Path`, `Place`, `DType`, or `object` for any single value
- an enum, or a tuple of words
- `[type]` for a list, and `{key: type}` for an object; `dict` has the file's own keys
- one of the classes below

Any field may be null.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorctl.output.report import Fields, Rows, Types
from tensorctl_engine.core.errors import UsageError, suggestion


class Indices:
    """A shape, strides or an index: integers that are compared as a whole."""


class Caseless:
    """A name in which the letter case means nothing."""


@dataclass(frozen=True)
class Elements:
    """A tensor's number, or nested lists of them, stored as the dtype that this field gives."""

    dtype_field: str = "dtype"


@dataclass(frozen=True)
class Sometimes:
    """A field that is absent unless it was computed."""

    type: Any
    when: str


@dataclass(frozen=True)
class OnDemand:
    """In place of a costly value, which is left out unless --get or --expect names it."""

    compute: Callable[[], Any]


@dataclass(frozen=True)
class Unknown:
    """In place of a value that could not be found. It prints as null, and answers no --expect."""

    reason: str


class Field(NamedTuple):
    """A dotted path that is known to the report's types."""

    path: str
    keys: list[str | int]
    type: Any
    of_rows: bool  # or else of the whole report
    when: str | None

    @classmethod
    def named(cls, path: str, types: Types, row_types: Types) -> "Field":
        words = path.split(".")
        of_rows = words[0].lower() in row_types
        kind: Any = {**types, **row_types}
        keys: list[str | int] = []
        when = None
        for at, word in enumerate(words):
            if kind is dict:
                keys, kind = [*keys, ".".join(words[at:])], object
                break
            key, kind = _step(kind, word.lower(), path)
            keys.append(key)
            if isinstance(kind, Sometimes):
                kind, when = kind.type, kind.when
        return cls(".".join(map(str, keys)), keys, kind, of_rows, when)

    def value_in(self, row: Fields, whole: Fields) -> Any:
        value: Any = row if self.of_rows else whole
        for key in self.keys:
            if value is None or isinstance(value, Unknown):
                break
            if isinstance(key, int):
                present = isinstance(value, list | tuple | Rows) and key < len(value)
            else:
                present = key in value
            if not present:
                cause = f"was not computed: it is given {self.when}" if self.when else "is not here"
                raise UsageError(f"the field '{self.path}' {cause}")
            if isinstance(value[key], OnDemand):
                value[key] = value[key].compute()
            value = value[key]
        return value


def _step(kind: Any, word: str, path: str) -> tuple[str | int, Any]:
    """The key that `word` is within a value of this type, and the type of what it leads to."""
    if word.isdecimal():
        if isinstance(kind, list):
            return int(word), kind[0]
        if kind is Indices or isinstance(kind, Elements):
            return int(word), int if kind is Indices else kind
    known: Types = kind if isinstance(kind, Mapping) else {}
    if word not in known:
        hint = f"; {suggestion(word, known)}" if known else ""
        raise UsageError(f"the field '{path}' does not exist here{hint}")
    return word, known[word]
