"""Rules as a TOML file, and the rules that are built in."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tensorctl_engine.analysis.rules.rule import Rule, Rules, fields_of
from tensorctl_engine.core.errors import FileError, LimitError, UsageError, suggestion
from tensorctl_engine.core.slice_text import parse_slice

VERSION = 1
MAX_FILE_BYTES = 32 << 20
_BUILTIN = Path(__file__).with_name("builtin")
TEXT_KEYS = ("actual", "expected", "actual_slice", "expected_slice", "rearrange")
_FLAG_KEYS = ("if_unpaired", "with_bias")


def load_rules(path: str | Path, metadata: Mapping[str, object] | None = None) -> Rules:
    """With `metadata`, a size may be a list of its keys, of which the first present counts."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise LimitError(f"{path} is past the limit of 32 MiB for a file of rules")
        return _rules(tomllib.loads(data.decode("utf-8-sig")), metadata)
    except OSError as error:
        raise FileError(f"cannot read the rules in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text, as a TOML file of rules must be") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not valid TOML: {error}") from None


def builtin_rules(metadata: Mapping[str, object]) -> Rules | None:
    """For a GGUF with this metadata as ACTUAL, and Hugging Face's names in EXPECTED."""
    architecture = metadata.get("general.architecture")
    for path in _BUILTIN.glob("*.toml"):
        if path.stem == architecture:
            return load_rules(path, metadata)._replace(builtin=path.stem)
    return None


def rules_as_toml(rules: Rules) -> str:
    lines = [f"version = {VERSION}"]
    if rules.leave_out:
        lines.append(f"leave_out = [{', '.join(map(_quoted, rules.leave_out))}]")
    for rule in rules.rules:
        lines += ["", "[[rule]]"]
        texts = {key: getattr(rule, key) for key in TEXT_KEYS}
        lines += [f"{key} = {_quoted(text)}" for key, text in texts.items() if text is not None]
        if rule.sizes:
            lines.append(f"sizes = {{ {', '.join(f'{axis} = {n}' for axis, n in rule.sizes)} }}")
        lines += [f"{key} = true" for key in _FLAG_KEYS if getattr(rule, key)]
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return "".join(
        letter if letter.isprintable() else f"\\U{ord(letter):08X}"
        for letter in json.dumps(text, ensure_ascii=False)
    )


def _rules(document: dict[str, Any], metadata: Mapping[str, object] | None) -> Rules:
    version = document.get("version")
    if type(version) is not int:
        raise UsageError(f"its first line must be version = {VERSION}, with no quotes")
    if version != VERSION:
        raise UsageError(f"its version is {version!r}, and this tensorctl reads version {VERSION}")
    _refuse_unknown(document, ("version", "leave_out", "rule"))
    leave_out, tables = document.get("leave_out", []), document.get("rule", [])
    if not _is_list_of(leave_out, str):
        raise UsageError('leave_out must be a list of patterns, as in ["pooler.*"]')
    if not _is_list_of(tables, dict):
        raise UsageError("each rule must begin with [[rule]], in double brackets")
    rules = []
    for number, table in enumerate(tables, 1):
        try:
            rules.append(_rule(table, metadata))
        except UsageError as error:
            raise UsageError(f"rule {number}: {error}") from None
    return Rules(rules, leave_out)


def _rule(table: dict[str, Any], metadata: Mapping[str, object] | None) -> Rule:
    if "leave_out" in table:
        raise UsageError("leave_out must come before the first [[rule]]")
    _refuse_unknown(table, Rule._fields)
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
    lengths = tuple((axis, _length(axis, size, metadata)) for axis, size in sizes.items())
    # einops takes no other space than the plain one, and a pasted pattern may hold any.
    pattern = " ".join(table.get("rearrange", "").split()) or None
    rule = Rule(**{**table, "rearrange": pattern, "sizes": lengths})
    _check_fields(rule)
    if rule.with_bias:
        if rule.actual_slice or rule.expected_slice:
            raise UsageError("with_bias takes no slice; give the bias a rule of its own")
        _check_fields(rule.for_biases())
    return rule


def _length(axis: str, size: object, metadata: Mapping[str, object] | None) -> int:
    if metadata is not None and isinstance(size, list):
        key = next((key for key in size if key in metadata), size[-1])
        axis, size = f"{axis}, which is {key} in the GGUF's metadata,", metadata.get(key)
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


def _refuse_unknown(table: Mapping[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            raise UsageError(f"unknown key '{key}'; {suggestion(key, known)}")


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
