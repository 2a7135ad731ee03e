"""A program's own nest of tensors, such as a state_dict, as a checkpoint."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.formats.checkpoint import Checkpoint, MetadataValue, SavedTensor, Undecodable
from tensorctl_engine.formats.encodings.dequantize import dequantize
from tensorctl_engine.ops.foreign import values_of
from tensorctl_engine.record.agent.nests import leaves


def checkpoint_of(
    nest: Any, label: str, *, like_a_file: bool, dequantized: bool = False
) -> Checkpoint:
    """Text is metadata. So are Python's numbers `like_a_file`; otherwise they are tensors."""
    numbers_are_tensors = not like_a_file or _is_numbers(nest)
    tensors, metadata = [], dict[str, MetadataValue]()
    for name, leaf in leaves(nest, is_leaf=_is_numbers if numbers_are_tensors else None):
        if isinstance(leaf, str) or (type(leaf) in (bool, int, float) and not numbers_are_tensors):
            if metadata.setdefault(name, leaf) is not leaf:
                raise UsageError(f"two things in {label} are named '{name}'; rename one")
            continue
        try:
            tensor = values_of(np.array(leaf) if _is_numbers(leaf) else leaf)
        except (UsageError, ValueError) as error:
            reason = str(error).partition(";")[0]
            if leaf is nest:
                fix = "give a path, a tensor, or a nest of tensors such as a state_dict()"
                raise UsageError(f"{label} cannot be compared ({reason}); {fix}") from error
            tensors.append(SavedTensor(label, name or None, Undecodable(reason)))
        else:
            tensors.append(SavedTensor(label, name or None, tensor, tensor.place))
    if not tensors:
        raise UsageError(f"{label} holds no tensors")
    checkpoint = Checkpoint(tensors, metadata)
    return dequantize(checkpoint) if dequantized else checkpoint


def _is_numbers(value: Any) -> bool:
    return _shape_of_numbers(value) is not None


def _shape_of_numbers(value: Any) -> tuple[int, ...] | None:
    """None unless this is a number, or lists of nothing else that are not ragged."""
    if not isinstance(value, list):
        return () if type(value) in (bool, int, float, complex) else None
    shapes = set(map(_shape_of_numbers, value))
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(value), *inner)
