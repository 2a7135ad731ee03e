"""A program's own nest of tensors, such as a state_dict, as a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.checkpoint import Checkpoint, MetadataValue, SavedTensor, Undecodable
from tensorctl_engine.formats.encodings.dequantize import dequantize
from tensorctl_engine.ops.foreign import values_of
from tensorctl_engine.record.agent.nests import leaves


def checkpoint_of(
    nest: Any, label: str, *, like_a_file: bool, dequantized: bool = False
) -> Checkpoint:
    """`nest` as the side that messages call `label`, in which text is metadata.

    Python's numbers lie beside the tensors `like_a_file`, and otherwise are tensors themselves.
    `dequantized` joins codes and scales into weights.
    """
    numbers_are_tensors = not like_a_file or _is_numbers(nest)
    numbers = {} if numbers_are_tensors else _numbers_in(nest)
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
    if like_a_file and isinstance(nest, Mapping):  # a number that became None is lost
        metadata |= {str(key): None for key in nest if nest[key] is None}
    if not tensors:
        raise UsageError(f"{label} holds no tensors")
    checkpoint = Checkpoint(tensors, metadata, numbers=numbers)
    return dequantize(checkpoint) if dequantized else checkpoint


def _numbers_in(nest: Any) -> dict[str, Array]:
    """As a pickle of the nest would give them. NumPy's scalars are among the tensors."""

    def is_plain(value: Any) -> bool:
        items = value if isinstance(value, list | tuple) else [value]
        return all(type(item) in (bool, int, float) for item in items)

    found = leaves(nest, is_leaf=is_plain)
    return {name: np.array(leaf) for name, leaf in found if is_plain(leaf)}


def _is_numbers(value: Any) -> bool:
    return _shape_of_numbers(value) is not None


def _shape_of_numbers(value: Any) -> tuple[int, ...] | None:
    """None unless this is a number, or lists of nothing else that are not ragged."""
    if not isinstance(value, list):
        return () if type(value) in (bool, int, float, complex) else None
    shapes = set(map(_shape_of_numbers, value))
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(value), *inner)
