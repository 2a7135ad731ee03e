"""Phrases that many messages share."""

from collections.abc import Sequence


def some(names: Sequence[object], most: int) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
