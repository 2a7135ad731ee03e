"""NumPy's basic indexing, as people type it."""

from __future__ import annotations

import ast
import re
from typing import Any

from tensorctl_engine.core.errors import UsageError


def parse_slice(text: str, what: str) -> tuple[Any, ...]:
    """`5, :8` or `[5, :8]`, as the key that Python would make of it. Nothing is evaluated."""
    inner = re.sub(r"^\[(.*)\]$", r"\1", text.strip().replace("\N{MINUS SIGN}", "-"))
    try:
        match ast.parse(f"_[{inner}]", mode="eval").body:
            case ast.Subscript(ast.Name(), key):
                return tuple(map(_index, key.elts if isinstance(key, ast.Tuple) else [key]))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError):
        pass
    raise UsageError(f"{what} takes NumPy's basic indexing, as in '5, :8, ::-1'; got '{text}'")


def _index(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Slice):
        return slice(_index(node.lower), _index(node.upper), _index(node.step))
    return None if node is None else ast.literal_eval(node)
