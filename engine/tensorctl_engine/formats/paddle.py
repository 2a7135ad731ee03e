"""Plain pickles of NumPy arrays, which is what Paddle's files are."""

from __future__ import annotations

import os
import re

from tensorctl_engine.core.dtypes import BFLOAT16
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.pickle.numpy_arrays import (
    PickledArray,
    as_array,
    decode_array,
    objects_in,
)
from tensorctl_engine.formats.pickle.objects import Call
from tensorctl_engine.formats.pickle.torch_tensors import TorchDecoder
from tensorctl_engine.formats.pickle.unpickler import load_only_pickle
from tensorctl_engine.formats.pickle.walk import Decoded, read_objects
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import damaged

_PADDLE_NAME = re.compile(r"(?i)\.pd(params|opt|tensor|states|ema)\b")
_NAME_TABLE = "StructuredToParameterName@@"
_SPLIT_ARRAYS = "UnpackBigParamInfor@@"


def read(source: ByteSource) -> Checkpoint:
    return read_pickled(load_only_pickle(source), source.name)


def read_pickled(root: object, file: str) -> Checkpoint:
    """Anyone's pickle arrives here. It is Paddle's only where its name or content says so."""
    from_paddle = bool(_PADDLE_NAME.search(os.path.basename(file)))
    other_tensor = TorchDecoder(file, lambda storage: None)
    if isinstance(root, Call):
        from_paddle |= not root.fields().keys().isdisjoint([_NAME_TABLE, _SPLIT_ARRAYS])
        _join_split_arrays(root, file)

    def decode(node: object) -> Decoded | None:
        array = _paddle_tensor(node) or (from_paddle and as_array(node))
        if array and not objects_in(node):
            return _with_paddle_dtype(decode_array(array, file)), []
        return other_tensor(node)

    return read_objects(root, file, decode)


def _paddle_tensor(node: object) -> PickledArray | None:
    match node:
        case PickledArray():
            return node
        case Call("builtins.tuple", ((str(), values),)):  # its name in the program, and its values
            return as_array(values)
        case Call("builtins.eval", ("data", Call(pairs=[("data", values)]))):
            return as_array(values)
    return None


def _with_paddle_dtype(saved: SavedTensor) -> SavedTensor:
    if isinstance(tensor := saved.content, Tensor) and tensor.dtype.name == "uint16":
        note = "uint16 is read as bfloat16, as Paddle does"
        return saved._replace(content=tensor.view(tensor.layout, BFLOAT16), note=note)
    return saved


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
