"""Telling many names as one, with * in place of a layer's number."""

import re
from collections import defaultdict
from collections.abc import Mapping

from tensorctl.output.text import drawn_with

NUMBER_BETWEEN_DOTS = r"(?<![^./])(\d+)(?![^./])"
ANY_NUMBER = r"(\d+)"


def folded(names: Mapping[int, str], numbers: str = NUMBER_BETWEEN_DOTS) -> dict[str, list[int]]:
    """The keys of the names that differ only where `numbers` matches, under their common name."""
    groups = defaultdict(list)
    for at, name in names.items():
        pieces = re.split(numbers, name)
        groups[tuple(pieces[::2])].append((at, pieces))
    common: dict[str, list[int]] = {}
    for members in groups.values():
        columns = zip(*(pieces for _, pieces in members), strict=True)
        name = "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
        common.setdefault(name, []).extend(at for at, _ in members)
    return common


def with_count(name: str, count: int) -> str:
    times = drawn_with("\N{MULTIPLICATION SIGN}", "x")
    return f"{name} {times}{count:,}" if count > 1 else name
