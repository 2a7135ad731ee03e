"""Checks on the numbers that a file states, made before anything is computed from them."""

from __future__ import annotations

from typing import TypeGuard

from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.core.layout import Shape, checked_shape
from tensorctl_engine.io.damage import damaged
from tensorctl_engine.io.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION_RATIO, MAX_TENSORS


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
