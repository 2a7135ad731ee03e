"""The parts of a tensor's name: its numbers, its words and its module."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")

DIGITS = re.compile(r"[0-9]+")
# A number that counts layers most often stands apart, as in `layers.3` or `h_3` but not `fc1`.
_COUNTER = re.compile(r"(?<![A-Za-z0-9])[0-9]+(?![A-Za-z0-9])")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|#")
_RANK = re.compile(r"(?<![^/.])(?:consolidated\.|mp_rank_)([0-9]+(?:_[0-9]+)*)(?:\.pth)?[./]")


def indexed(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items that have each key. Any other key gives an empty list."""
    index = defaultdict(list)
    for item in items:
        index[key(item)].append(item)
    return index


def last_axis(key: str | None) -> str:
    """What the slice `key` takes of its last axis, which a weight and its bias have in common."""
    return (key or "").rpartition(" ")[2]


def is_index(key: str | None) -> bool:
    """Whether a slice that `match` wrote takes one index, as of a stack of layers."""
    return key is not None and ":" not in last_axis(key)


def slice_start(key: str | None) -> int:
    """The first index that a slice which `match` wrote takes."""
    return int(last_axis(key).partition(":")[0] or 0)


def module_of(name: str) -> str:
    """All of the name before its last dot or slash."""
    return name[: max(name.rfind("."), name.rfind("/"), 0)]


@lru_cache(1 << 14)
def rank_of(name: str) -> tuple[int, ...]:
    """The numbers of the tensor-parallel rank that holds the tensor, or none."""
    found = _RANK.search(name)
    return tuple(map(int, found[1].split("_"))) if found else ()


def without_rank(name: str) -> str:
    """The name that the tensor has within its rank."""
    return _RANK.sub("", name, count=1)


def layer_number(name: str) -> re.Match[str] | None:
    """The number in the name that is likeliest to count its layers."""
    rank = _RANK.search(name)
    start = rank.end() if rank else 0
    return _COUNTER.search(name, start) or DIGITS.search(name, start)


def replaced(name: str, number: re.Match[str], text: str = "#") -> str:
    """`name` with `text` in place of a `number` that was found in it."""
    return name[: number.start()] + text + name[number.end() :]


def layer_of(name: str) -> str | None:
    number = layer_number(name)
    return number and number[0]


def in_any_layer(name: str) -> str:
    """The name with `#` for the number of its layer."""
    return replaced(name, number) if (number := layer_number(name)) else name


@lru_cache(1 << 14)
def words_of(name: str) -> tuple[str, ...]:
    """Its words in lower case, its numbers, and each `#` that stands for a number."""
    return tuple(word.lower() for word in _WORD.findall(name))
