"""NumPy arrays inside a pickle. Their bytes stay in the file."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor, Undecodable
from tensorctl_engine.formats.numpy import StoredType, stored_type
from tensorctl_engine.formats.pickle.objects import Call, Global, Payload
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import StreamedSource
from tensorctl_engine.io.validation import damaged, stated_shape


class PickledArray(NamedTuple):
    """An array's fields, as unchecked as the pickle gave them."""

    shape: Any
    dtype: Any
    parts: Sequence[Any]  # its bytes, end to end
    fortran: bool = False
    axes: Any = None  # a permutation that is applied last


def as_array(node: object) -> PickledArray | None:
    state = node.state if isinstance(node, Call) else node  # JAX keeps the state in an argument
    match state:
        case (1, shape, Call("numpy.dtype") as dtype, int() as fortran, data):
            return PickledArray(shape, dtype, [data], bool(fortran))
    match node:
        case Call("numpy._core.numeric._frombuffer", (data, dtype, shape, order, *_) as args):
            return PickledArray(shape, dtype, [data], order == "F", *args[4:5])
        case Call("numpy._core.multiarray._reconstruct" | "numpy.ma.core._mareconstruct"):
            return PickledArray((), None, [])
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


def _stored_type(dtype: object, shape: tuple[int, ...]) -> StoredType | Undecodable:
    match dtype:
        case Call("numpy.dtype", (kind, *_), state=(_, str(order), *_)):
            if isinstance(kind, str):
                return stored_type(order + kind, shape)
            if isinstance(kind, Global):
                name = kind.name.removeprefix("ml_dtypes.")
                if name in DTYPES and (order == ">") == (sys.byteorder == "big"):
                    return StoredType(DTYPES[name], False, None)
                return Undecodable(f"the dtype {name} is not supported", name, shape)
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
    source = StreamedSource(file, nbytes, partial(_joined, pieces, file), sequential=True)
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


def _joined(pieces: Sequence[bytes | str | Payload], file: str) -> Iterator[bytes]:
    try:
        for piece in pieces:
            if not isinstance(piece, Payload):
                yield piece.encode("latin-1") if isinstance(piece, str) else piece
            elif piece.is_text:
                for text in codecs.iterdecode(piece.chunks(), "utf-8"):
                    yield text.encode("latin-1")
            else:
                yield from piece.chunks()
    except UnicodeError:
        raise damaged(file, "an array's text does not spell bytes") from None
