"""The things inside nested tuples, lists, dicts and dataclasses, with dotted names."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


def leaves(
    nest: Any,
    name: str = "",
    is_leaf: Callable[[Any], bool] | None = None,
    inside: tuple[int, ...] = (),
) -> Iterator[tuple[str, Any]]:
    """Each leaf but None, named by `name` and the keys that lead to it."""
    if nest is None or id(nest) in inside:
        return
    children = None if is_leaf and is_leaf(nest) else _children(nest)
    if children is None:
        yield name, nest
    for key, child in children or ():
        yield from leaves(child, dotted(name, str(key)), is_leaf, (*inside, id(nest)))


def _children(nest: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(nest, Mapping):
        return nest.items()
    if isinstance(nest, (tuple, list)):
        return enumerate(nest)
    if dataclasses.is_dataclass(type(nest)):
        return [(each.name, getattr(nest, each.name, None)) for each in dataclasses.fields(nest)]
    return None


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Those that can be given by position. A function written in C may not tell."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
