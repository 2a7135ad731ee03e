"""How a rule's operation is written in a file."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from typing import Any

from tensorctl_engine.analysis.rules.operations import OPERATIONS, Operation
from tensorctl_engine.core.errors import UsageError, suggestion

# By the annotation of an operation's field: the types that TOML gives for it, and their name.
_ACCEPTED: dict[str, tuple[tuple[type, ...], str]] = {
    "float": ((int, float), "a finite number"),
    "int": ((int,), "a whole number"),
    "bool": ((bool,), "true or false"),
    "str": ((str,), "a tensor's name in quotes"),
}


def operation_as_value(operation: Any) -> object:
    """What stands after the operation's key: `true`, its constant, or a table of its fields."""
    given = {name: value for name, value in asdict(operation).items() if value is not None}
    return given.get("constant", given or True)


def operation_from(table: Mapping[str, Any]) -> Operation | None:
    """The operation that the table of one rule asks for, if any."""
    keys = [key for key in table if key in OPERATIONS]
    if len(keys) > 1:
        raise UsageError(f"a rule takes one operation, and this has {keys[0]} and {keys[1]}")
    if not keys:
        return None
    [key] = keys
    operation: Any = OPERATIONS[key]
    known, given = {field.name: field for field in fields(operation)}, table[key]
    if not known:
        if given is not True:
            raise UsageError(f"{key} must be true, or be left out")
        given = {}
    elif "constant" in known:
        given = {"constant": _checked(given, "float", key)}
    elif not isinstance(given, dict):
        raise UsageError(f"{key} must be a table in braces, of {', '.join(known)}")
    for name in given:
        if name not in known:
            raise UsageError(f"unknown key '{name}' in {key}; {suggestion(name, known)}")
    for name, field in known.items():
        if name not in given and field.default is MISSING:
            raise UsageError(f"{key} needs {name}")
    made: Operation = operation(
        **{name: _checked(given[name], known[name].type, f"{name} in {key}") for name in given}
    )
    return made


def _checked(value: Any, annotation: object, label: str) -> object:
    types, description = _ACCEPTED[str(annotation).removesuffix(" | None")]
    is_number = float in types and type(value) in types
    if type(value) not in types or value == "" or (is_number and not _is_finite(value)):
        raise UsageError(f"{label} must be {description}")
    return float(value) if is_number else value


def _is_finite(number: float) -> bool:
    return abs(number) <= sys.float_info.max
