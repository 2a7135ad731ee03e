"""Reading the long members of a JSON file a batch at a time.

Parsed whole, a tokenizer.json takes ten times its size in memory.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

_BATCH_BYTES = 1 << 16
_MOST_TRIES = 8
_CLOSERS = {"[": "]", "{": "}"}
_DECODER = json.JSONDecoder()


def parse_with_takers(data: bytes, owner: str, takers: Mapping[str, Callable[[Any], None]]) -> Any:
    """The JSON in `data`, in whose member `owner` the members that `takers` names are left empty.

    Each taker is called instead with its list or object, in one or more parts.
    """
    found = re.search(rb'"%s"\s*:\s*\{' % owner.encode(), data)
    long_member = re.compile(rb'"(%s)"\s*:\s*([\[{])' % "|".join(takers).encode())
    kept, copied, at = [], 0, found.end() if found else len(data)
    while member := long_member.search(data, at):
        kept.append(data[copied : member.end()])
        copied = at = _hand_over(data, member.end(), member[2].decode(), takers[member[1].decode()])
    fields = json.loads(b"".join([*kept, data[copied:]]))
    for name, take in takers.items():  # such as in a file that is not UTF-8
        if left := fields[owner].get(name):
            take(left)
    return fields


def _hand_over(data: bytes, start: int, opener: str, take: Callable[[Any], None]) -> int:
    """Give `take` the items from `start` on, and say where their closing bracket is."""
    while True:
        stop = start + _BATCH_BYTES
        for tries_left in reversed(range(_MOST_TRIES)):
            # A comma ends a batch if all before it parses, and not where it lies within an item.
            comma = data.find(b",", stop) if tries_left else -1
            stop = len(data) if comma < 0 else comma
            text = opener + data[start:stop].decode()
            try:
                batch, end = _DECODER.raw_decode(text + _CLOSERS[opener])
                break
            except ValueError:
                if comma < 0:
                    raise
                stop += 1
        take(batch)
        if end <= len(text) or stop == len(data):
            return start + len(text[1 : end - 1].encode())
        start = stop + 1
