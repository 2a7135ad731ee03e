"""Rules as a TOML file."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tensorctl_engine.analysis.rules.operation_keys import operation_as_value, operation_from
from tensorctl_engine.analysis.rules.operations import OPERATIONS
from tensorctl_engine.analysis.rules.rule import Rule, Rules, fields_of
from tensorctl_engine.core.errors import FileError, LimitError, UsageError, suggestion
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.slice_text import parse_slice
from tensorctl_engine.io.stores import open_location

VERSION = 2
MAX_FILE_BYTES = 32 << 20
TEXT_KEYS = ("actual", "expected", "actual_slice", "expected_slice", "rearrange")
_FLAG_KEYS = ("if_unpaired", "with_bias", "padded")
_SHAPE_KEYS = ("actual_shape", "expected_shape")
_KEYS_OF_VERSION_1 = (*TEXT_KEYS, "sizes", "if_unpaired", "with_bias")
_KEYS = (*_KEYS_OF_VERSION_1, "padded", *_SHAPE_KEYS, *OPERATIONS, "computed_side")


def load_rules(path: str | Path) -> Rules:
    """The rules in the file at `path`, which is checked in full."""
    source = open_location(os.fspath(path))
    path = source.name
    if source.size > MAX_FILE_BYTES:
        raise LimitError(f"{path} is past the limit of 32 MiB for a file of rules")
    data = source.read(0, source.size)
    try:
        return _rules(tomllib.loads(data.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text, as a TOML file of rules must be") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not valid TOML: {error}") from None


def rules_as_toml(rules: Rules) -> str:
    """The text of a file, in the oldest version that can hold these rules."""
    tables = [rule_as_table(rule) for rule in rules.rules]
    is_version_1 = all(key in _KEYS_OF_VERSION_1 for table in tables for key in table)
    lines = [f"version = {1 if is_version_1 else VERSION}"]
    if rules.leave_out:
        lines.append(f"leave_out = {_toml(list(rules.leave_out))}")
    for table in tables:
        lines += ["", "[[rule]]", *(f"{key} = {_toml(value)}" for key, value in table.items())]
    return "\n".join(lines) + "\n"


def rule_as_table(rule: Rule) -> dict[str, Any]:
    """The keys that a file has for this rule, with their values."""
    table = {key: getattr(rule, key) for key in TEXT_KEYS if getattr(rule, key) is not None}
    if rule.sizes:
        table["sizes"] = dict(rule.sizes)
    table |= {key: list(shape) for key in _SHAPE_KEYS if (shape := getattr(rule, key)) is not None}
    if rule.operation:
        table[rule.operation.key] = operation_as_value(rule.operation)
        if rule.computed_side == Side.ACTUAL:
            table["computed_side"] = "actual"
    return table | {key: True for key in _FLAG_KEYS if getattr(rule, key)}


def _toml(value: object) -> str:
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_toml(item)}' for key, item in value.items())} }}"
    return json.dumps(value)


def _quoted(text: str) -> str:
    return "".join(
        letter if letter.isprintable() else f"\\U{ord(letter):08X}"
        for letter in json.dumps(text, ensure_ascii=False)
    )


def _rules(document: dict[str, Any]) -> Rules:
    version = document.get("version")
    if type(version) is not int:
        raise UsageError(f"its first line must be version = 1 or {VERSION}, with no quotes")
    if not 1 <= version <= VERSION:
        raise UsageError(f"its version is {version}, and this tensorctl reads up to {VERSION}")
    _refuse_unknown(document, ("version", "leave_out", "rule"))
    leave_out, tables = document.get("leave_out", []), document.get("rule", [])
    if not _is_list_of(leave_out, str):
        raise UsageError('leave_out must be a list of patterns, as in ["pooler.*"]')
    if not _is_list_of(tables, dict):
        raise UsageError("each rule must begin with [[rule]], in double brackets")
    rules = []
    for number, table in enumerate(tables, 1):
        try:
            rules.append(_rule(table))
        except UsageError as error:
            raise UsageError(f"rule {number}: {error}") from None
    return Rules(rules, leave_out)


def _rule(table: dict[str, Any]) -> Rule:
    if "leave_out" in table:
        raise UsageError("leave_out must come before the first [[rule]]")
    _refuse_unknown(table, _KEYS)
    for key in TEXT_KEYS:
        if key not in table and key in ("actual", "expected"):
            raise UsageError(f'it needs {key} = "NAME"')
        if not isinstance(table.get(key, ""), str):
            raise UsageError(f"{key} must be text in quotes")
    for key in _FLAG_KEYS:
        if not isinstance(table.get(key, False), bool):
            raise UsageError(f"{key} must be true or false")
    sizes = table.get("sizes", {})
    if not isinstance(sizes, dict) or (sizes and "rearrange" not in table):
        raise UsageError("sizes gives the lengths of axes in rearrange, as in { head = 12 }")
    if table.get("rearrange", "->").count("->") != 1:
        raise UsageError('rearrange takes einops\' notation, as in "a b -> b a"')
    lengths = tuple((axis, _length(axis, size)) for axis, size in sizes.items())
    # einops takes no other space than the plain one, and a pasted pattern may hold any.
    pattern = " ".join(table.get("rearrange", "").split()) or None
    as_written = {key: table[key] for key in (*TEXT_KEYS, *_FLAG_KEYS) if key in table}
    rule = Rule(**as_written)._replace(
        rearrange=pattern,
        sizes=lengths,
        operation=operation_from(table),
        computed_side=_computed_side(table),
        actual_shape=_shape(table, "actual_shape"),
        expected_shape=_shape(table, "expected_shape"),
    )
    _check_fields(rule)
    if rule.with_bias:
        if rule.actual_slice or rule.expected_slice:
            raise UsageError("with_bias takes no slice; give the bias a rule of its own")
        _check_fields(rule.for_biases())
    return rule


def _computed_side(table: dict[str, Any]) -> Side:
    word = table.get("computed_side", "expected")
    if word not in ("actual", "expected"):
        raise UsageError('computed_side must be "actual" or "expected"')
    return Side[word.upper()]


def _shape(table: dict[str, Any], key: str) -> tuple[int, ...] | None:
    if (lengths := table.get(key)) is None:
        return None
    is_whole = isinstance(lengths, list) and all(type(length) is int for length in lengths)
    if not is_whole or [length for length in lengths if length < 1] not in ([], [-1]):
        raise UsageError(f"{key} must be a list of lengths with at most one -1, as in [12, -1]")
    return tuple(lengths)


def _length(axis: str, size: object) -> int:
    if type(size) is not int or size < 1:
        raise UsageError(f"the size of {axis} must be a whole number above 0, not {size!r}")
    return size


def _check_fields(rule: Rule) -> None:
    """One name must give every number, and the other side must use each in its name or slice."""
    named = max(fields_of(rule.actual), fields_of(rule.expected), key=len)
    for side, (name, key) in zip(("actual", "expected"), rule.ends, strict=True):
        if unshared := named ^ (fields_of(name) | fields_of(key or "")):
            raise UsageError(f"{{{min(unshared)}}} must be on both sides, and in one of the names")
        if key is not None:
            parse_slice(re.sub(r"\{\w+\}", "0", key), f"{side}_slice")
    for operand in rule.operands(rule.computed_side):
        if unknown := fields_of(operand) - named:
            raise UsageError(f"{{{min(unknown)}}} in {operand} is in neither of the rule's names")


def _refuse_unknown(table: Mapping[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            raise UsageError(f"unknown key '{key}'; {suggestion(key, known)}")


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
