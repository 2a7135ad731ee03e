"""Paddle's files, which are plain pickles of NumPy arrays."""

from __future__ import annotations

from functools import partial
from typing import Any

from tensorctl_engine.formats.damage import damaged
from tensorctl_engine.formats.pickle_walk import Decoded, find_tensors
from tensorctl_engine.formats.pickled import Call
from tensorctl_engine.formats.pickled_numpy import PickledArray, as_array, decode_array
from tensorctl_engine.formats.pickled_torch import TorchDecoder
from tensorctl_engine.formats.saved import SavedTensor
from tensorctl_engine.formats.source import SourceFile
from tensorctl_engine.formats.unpickler import load_only_pickle

_SPLIT_ARRAYS = "UnpackBigParamInfor@@"


def read(source: SourceFile) -> list[SavedTensor]:
    root = load_only_pickle(source)
    if isinstance(root, Call):
        _join_split_arrays(root, source.name)
    # Anyone's pickle arrives here, and PyTorch tensors in it must at least be listed.
    others = TorchDecoder(source.name, lambda storage: None)
    return find_tensors(root, source.name, partial(_decode, source.name, others))


def _decode(file: str, others: TorchDecoder, node: Any) -> Decoded | None:
    inner = node
    match node:
        case PickledArray():
            return decode_array(node, file, paddle=True), []
        case Call("builtins.tuple", ((str(), inner),)):  # a tensor's own name, and its values
            pass
        case Call("builtins.eval", ("data", Call(pairs=[("data", inner)]))):
            pass
    if array := as_array(inner):
        return decode_array(array, file, paddle=True), []
    return others(node)


def _join_split_arrays(root: Call, file: str) -> None:
    """Under protocols 2 and 3, an array of over 1 GiB is saved as flat slices and a recipe."""
    fields = root.fields()
    if not isinstance(recipes := fields.get(_SPLIT_ARRAYS), Call):
        return
    used = {_SPLIT_ARRAYS}
    for name, recipe in recipes.fields().items():
        match recipe.fields() if isinstance(recipe, Call) else None:
            case {"OriginShape": shape, "slices": [_, *_] as keys}:
                slices = []
                for key in keys:
                    is_new = isinstance(key, str) and key not in used
                    if not (array := is_new and as_array(fields.get(key))):
                        raise damaged(file, f"a slice of '{name}' is missing")
                    used.add(key)
                    slices.append(array)
                parts = [part for array in slices for part in array.parts]
                root[name] = PickledArray(shape, slices[0].dtype, parts)
            case _:
                raise damaged(file, f"it does not say how to join the slices of '{name}'")
    root.pairs = [(k, v) for k, v in root.pairs if not (isinstance(k, str) and k in used)]
