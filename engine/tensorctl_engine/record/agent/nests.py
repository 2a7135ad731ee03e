"""The things inside nested tuples, lists, dicts and dataclasses, with dotted names."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def leaves(nest: Any, name: str = "", inside: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf but None, named by `name` and the keys that lead to it."""
    children: Iterable[tuple[Any, Any]]
    if isinstance(nest, Mapping):
        children = nest.items()
    elif isinstance(nest, (tuple, list)):
        children = enumerate(nest)
    elif dataclasses.is_dataclass(type(nest)) and not hasattr(nest, "__dlpack__"):
        children = (
            (each.name, getattr(nest, each.name, None)) for each in dataclasses.fields(nest)
        )
    else:
        if nest is not None:
            yield name, nest
        return
    if id(nest) not in inside:
        for key, child in children:
            yield from leaves(child, dotted(name, str(key)), (*inside, id(nest)))


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))
