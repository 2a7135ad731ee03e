"""JSON in which no key is lost: `json` keeps only the last of two that are equal."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from tensorctl_engine.io.damage import damaged


def parse_json(data: bytes, file: str, what: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise damaged(file, f"{what} names '{repeated}' twice")
        return fields

    try:
        return json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"{what} is not valid JSON ({error})") from None
