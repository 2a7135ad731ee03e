"""Finding the field that --get or --expect names."""

from __future__ import annotations

from typing import Any

from tensorctl.output.report import Fields, OnDemand
from tensorctl_engine.core.errors import UsageError, suggestion

# The objects that can be null, and the keys that they otherwise have.
_KEYS_OF_NULL = {"why": ("kind", "detail"), "map": ("rows_per_cell", "columns_per_cell", "shares")}


def look_up(path: str, row: Fields, whole: Fields) -> tuple[Any, Fields]:
    """A field of the row, or else of the whole report, and the object that holds it."""
    keys = path.split(".")
    value: Any = row if keys[0] in row else whole
    holder = value
    for depth, key in enumerate(keys):
        if value is None and (key.isdecimal() or key in _KEYS_OF_NULL.get(keys[depth - 1], ())):
            continue
        if isinstance(value, list | tuple) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
            continue
        if not isinstance(value, dict) or key not in value:
            known = (value if depth else {**row, **whole}) if isinstance(value, dict) else {}
            raise UsageError(_absent(path, key, known))
        holder = value
        if isinstance(holder[key], OnDemand):
            holder[key] = holder[key].compute()
        value = holder[key]
    return value, holder


def _absent(path: str, key: str, known: Fields) -> str:
    if key == "values" and "shape" in known:
        return (
            f"the field '{path}' was not computed: values are given for up to 1,000 elements, "
            "and by inspect only with --values"
        )
    if "file" in known and "finite" not in known:
        return f"the field '{path}' does not exist, or was not computed because of --no-stats"
    hint = f"; {suggestion(key, known)}" if known else ""
    return f"the field '{path}' does not exist here, or was not computed{hint}"
