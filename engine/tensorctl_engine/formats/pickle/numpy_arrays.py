"""NumPy's type codes, and its arrays and scalars inside a pickle. Arrays stay in the file."""

from __future__ import annotations

import codecs
import sys
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.core.dtypes import BFLOAT16, DTYPES, DType
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor, Undecodable
from tensorctl_engine.formats.pickle.objects import Call, Global, Payload
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import StreamedSource
from tensorctl_engine.io.validation import damaged, stated_shape

_BY_KIND_AND_SIZE = {
    (dtype.kind[0], dtype.itemsize): dtype for dtype in DTYPES.values() if not dtype.from_ml_dtypes
}
# NumPy saves the types of ml_dtypes under these codes, without their names.
_ASSUMED = {"V2": BFLOAT16, "f1": DTYPES["float8_e5m2"]}
_NOT_NUMBERS = {
    "O": "object",
    "S": "string",
    "U": "string",
    "M": "datetime",
    "m": "timedelta",
    "V": "record",
}
_SCALAR = "numpy._core.multiarray.scalar"
_FOREIGN_ORDER = ">" if sys.byteorder == "little" else "<"


class StoredType(NamedTuple):
    dtype: DType
    swapped: bool
    note: str | None


def stored_type(code: Any, shape: Shape) -> StoredType | Undecodable:
    """What an array holds, whose type is spelt in any way that NumPy takes."""
    bare = code.lstrip("<>|=") if isinstance(code, str) else ""
    if dtype := _ASSUMED.get(bare):
        note = f"NumPy's unnamed type '{code}' is read as {dtype}"
        return StoredType(dtype, code.startswith(_FOREIGN_ORDER), note)
    if bare == "V1":
        reason = "NumPy did not record which 8-bit type this is; save it as safetensors"
        return Undecodable(reason, code, shape)
    if code == bare and bare in DTYPES:
        return StoredType(DTYPES[bare], False, None)
    if (found := numpy_type(code)) is None:
        return Undecodable(f"NumPy knows no type '{str(code)[:40]}'", None, shape)
    if found.base.itemsize == found.itemsize:
        found = found.base
    if dtype := _BY_KIND_AND_SIZE.get((found.kind, found.itemsize)):
        return StoredType(dtype, not found.isnative, None)
    if kind := _NOT_NUMBERS.get(found.kind):
        return Undecodable(f"{kind} arrays are not tensors", kind, shape)
    return Undecodable(f"NumPy's type '{code}' is not supported", str(code), shape)


def numpy_type(code: Any) -> np.dtype[Any] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return np.lib.format.descr_to_dtype(code)
    except (TypeError, ValueError, LookupError, SyntaxError, OverflowError, RecursionError):
        return None


class PickledArray(NamedTuple):
    """An array's fields, as unchecked as the pickle gave them."""

    shape: Any
    dtype: Any
    parts: Sequence[Any]  # its bytes, end to end
    fortran: bool = False
    axes: Any = None  # a permutation that is applied last


def as_array(node: object) -> PickledArray | None:
    state = node.state if isinstance(node, Call) else node  # dill keeps the state in an argument
    match node:
        case Call("jax._src.array._reconstruct_array", (_, _, state, *_)):
            pass
    match state:
        case (1, shape, Call("numpy.dtype") as dtype, int() as fortran, data):
            return PickledArray(shape, dtype, [data], bool(fortran))
    match node:
        case Call("numpy._core.numeric._frombuffer", (data, dtype, shape, order, *_) as args):
            return PickledArray(shape, dtype, [data], order == "F", *args[4:5])
        case Call("numpy._core.multiarray._reconstruct" | "numpy.ma.core._mareconstruct"):
            return PickledArray((), None, [])
    return None


def objects_in(node: object) -> Any:
    """What an object array holds, if that is dicts, or has arrays: np.save wraps a dict in one."""
    match as_array(node):
        case PickledArray(shape, Call(_, ("O8" | "O4", *_)), [[_, *_] as objects]):
            all_objects = all(isinstance(one, Call) and one.name != _SCALAR for one in objects)
            if all_objects or any(map(as_array, objects)):
                return objects[0] if shape == () and len(objects) == 1 else objects
    return None


def scalar_value(node: object, file: str) -> Any:
    """The NumPy scalar that this stands for, or None for anything else."""
    match node:
        case Call(name, (dtype, data)) if name == _SCALAR and not isinstance(data, Payload):
            stored = _stored_type(dtype, ())
            if isinstance(stored, StoredType):
                piece = b"".join(bytes_in([data], file))
                if len(piece) == stored.dtype.itemsize:
                    values = np.frombuffer(piece, stored.dtype.numpy)
                    return (values.byteswap() if stored.swapped else values)[0]
    return None


def decode_array(array: PickledArray, file: str) -> SavedTensor:
    shape = stated_shape(array.shape, file, "an array")
    stored = _stored_type(array.dtype, shape)
    if isinstance(stored, Undecodable):
        return SavedTensor(file, None, stored)
    layout = Layout.dense(shape, range(len(shape))[::-1] if array.fortran else None)
    if (axes := array.axes) is not None:
        if stated_shape(axes, file, "an array's axes") and sorted(axes) != [*range(len(shape))]:
            raise damaged(file, "the axes of an array are no permutation")
        layout = layout.permuted(axes or range(len(shape)))
    storage = _storage(array.parts, layout.size * stored.dtype.itemsize, stored.swapped, file)
    content = Tensor(storage, layout, stored.dtype)
    return SavedTensor(file, None, content, storage_key=storage, note=stored.note)


def _stored_type(dtype: object, shape: Shape) -> StoredType | Undecodable:
    match dtype:
        case Call("numpy.dtype", state=(_, _, _, tuple(), *_)):  # it has named fields
            return Undecodable("record arrays are not tensors", "record", shape)
        case Call("numpy.dtype", (kind, *_), state=(_, str(order), *_)):
            if isinstance(kind, str):
                return stored_type(order + kind, shape)
            if isinstance(kind, Global):
                name = kind.name.removeprefix("ml_dtypes.")
                if name in DTYPES and (order == ">") == (sys.byteorder == "big"):
                    return StoredType(DTYPES[name], False, None)
                return Undecodable.of_dtype(name, shape)
    return Undecodable("it is a masked array, or another unusual kind; save a plain one")


def _storage(parts: Sequence[Any], nbytes: int, swapped: bool, file: str) -> FileStorage:
    pieces = [_unwrapped(part, file) for part in parts]
    # Text spends one or two bytes on each byte, so its length is known only once it is read.
    least = most = 0
    for piece in pieces:
        size = piece.size if isinstance(piece, Payload) else len(piece)
        least += size // 2 if isinstance(piece, Payload) and piece.is_text else size
        most += size
    if not least <= nbytes <= most:
        raise damaged(file, f"an array needs {nbytes:,} bytes, but has {most:,}")
    match pieces:
        case [Payload(is_text=False) as payload]:
            return FileStorage(payload.source, payload.start, nbytes, swapped=swapped)
    source = StreamedSource(file, nbytes, partial(bytes_in, pieces, file), sequential=True)
    return FileStorage(source, 0, nbytes, swapped=swapped)


def _unwrapped(part: object, file: str) -> bytes | str | Payload:
    """Protocol 2 has no bytes, and writes them as a call that encodes text."""
    match part:
        case Call("_codecs.encode", (text, "latin1")):
            part = text
        case Call("builtins.bytes", ()):
            part = b""
    if not isinstance(part, bytes | str | Payload):
        raise damaged(file, "an array has no bytes")
    return part


def bytes_in(parts: Sequence[Any], file: str) -> Iterator[bytes]:
    try:
        for piece in (_unwrapped(part, file) for part in parts):
            if not isinstance(piece, Payload):
                yield piece.encode("latin-1") if isinstance(piece, str) else piece
            elif piece.is_text:
                for text in codecs.iterdecode(piece.chunks(), "utf-8"):
                    yield text.encode("latin-1")
            else:
                yield from piece.chunks()
    except UnicodeError:
        raise damaged(file, "an array's text does not spell bytes") from None
