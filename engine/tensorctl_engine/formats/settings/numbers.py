"""The numbers and booleans that a checkpoint holds beside its tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorctl_engine.core.workspace import Array

# Ends the name of the metadata that gives a pickled module's class.
CLASS_LABEL = "__class__"


def as_numbers(value: object) -> Array | None:
    """A number, a boolean, or a flat list of nothing else, as an array. None for all else."""
    items = value if isinstance(value, list | tuple) else [value]
    kinds = set(map(type, items))
    if np.ndarray in kinds and any(getattr(item, "ndim", 0) for item in items):
        return None
    if all(
        kind in (bool, int, float, np.ndarray) or issubclass(kind, np.generic) for kind in kinds
    ):
        return np.array(value)
    return None


def plain_number(number: Any) -> Any:
    """Python's number for NumPy's. A float32 gives the shortest decimal that rounds to it."""
    return float(str(number)) if isinstance(number, np.floating) else number.item()
