"""Checking what a file states before it is believed: the limits, and the messages for damage."""

from __future__ import annotations

from collections import Counter
from typing import Any, TypeGuard

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.core.layout import Shape, checked_shape

MAX_TENSORS = 500_000
MAX_JSON_BYTES = 100_000_000  # the safetensors library's own limit; also for an index file
MAX_NPY_HEADER_BYTES = 1 << 20

MAX_PICKLE_STEPS = 10_000_000  # a tensor takes about 30
MAX_PICKLE_OBJECTS = 2_000_000  # dicts, lists and instances, each of which costs memory
MAX_NESTING = 200
MAX_NAME_LENGTH = 1024
# An object that is reached by many paths is listed under each, which can grow exponentially.
MAX_REVISITED_ENTRIES = 500_000

# A file may expand to this many bytes, by compression or by views that repeat their storage ...
FREE_EXPANSION_BYTES = 16 << 30
# ... and past that, to this multiple of what it stores.
MAX_EXPANSION_RATIO = 100


class UnknownFormatError(FileError):
    """A file that is not damaged as far as we can tell, but is in no format that we read."""


class UnsupportedFormatError(UnknownFormatError):
    """A file that we can tell is something else, and that may well be sound."""


def damaged(file: str, cause: str) -> FileError:
    return FileError(f"{file} is damaged: {cause}; download or save it again")


def cut_off(file: str, missing: int | None, where: str) -> FileError:
    """`missing` is in bytes, or None where the part that would tell is itself gone."""
    amount = "it ends" if missing is None else f"{_bytes(missing)} missing,"
    return FileError(f"{file} is cut off: {amount} {where}; download or save it again")


def spare_bytes(file: str, count: int) -> FileError:
    return FileError(
        f"{file} has spare bytes: {_bytes(count)} left after its last tensor; "
        "it was appended to or written over a longer file, so save it again"
    )


def _bytes(count: int) -> str:
    return "1 byte is" if count == 1 else f"{count:,} bytes are"


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 1 << 64


def stated_shape(value: object, file: str, owner: str) -> Shape:
    if not isinstance(value, list | tuple) or not all(map(is_count, value)):
        raise damaged(file, f"the shape of {owner} is not a list of sizes")
    try:
        return checked_shape(value)
    except LimitError as error:
        raise LimitError(f"{file}: {error}") from None


def check_tensor_count(count: int, file: str) -> None:
    if count > MAX_TENSORS:
        raise LimitError(f"{file} is past the limit of {MAX_TENSORS:,} tensors; split it")


def check_expansion(expanded: int, stored: int, file: str) -> None:
    if expanded > max(FREE_EXPANSION_BYTES, MAX_EXPANSION_RATIO * stored):
        raise LimitError(
            f"{file} expands from {stored:,} bytes to {expanded:,}, past the limit of "
            f"{FREE_EXPANSION_BYTES >> 30} GiB or {MAX_EXPANSION_RATIO} times its size"
        )


def parse_json(data: bytes | str, file: str, what: str) -> Any:
    """JSON in which no key is lost: `json` keeps only the last of two that are equal."""
    import json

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
