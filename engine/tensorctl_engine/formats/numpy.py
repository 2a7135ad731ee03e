"""NumPy's .npy, a header that is a Python literal and then an array, and .npz, a zip of those.

NumPy's own header readers refuse version 3 and the type code that it writes for float8_e5m2.
"""

from __future__ import annotations

import ast
import re
import sys
import warnings
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tensorctl_engine.core.dtypes import BFLOAT16, DTYPES, DType
from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor, Undecodable
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import (
    MAX_NPY_HEADER_BYTES,
    cut_off,
    damaged,
    spare_bytes,
    stated_shape,
)

if TYPE_CHECKING:
    from tensorctl_engine.io.archive import Archive

_BY_CODE = {
    f"{dtype.kind[0]}{dtype.itemsize}": dtype
    for dtype in DTYPES.values()
    if not dtype.from_ml_dtypes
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
_FOREIGN_ORDER = ">" if sys.byteorder == "little" else "<"


class StoredType(NamedTuple):
    dtype: DType
    swapped: bool
    note: str | None


def stored_type(code: str, shape: Shape) -> StoredType | Undecodable:
    """What an array of this type code holds."""
    bare = code.lstrip("<>|=")
    swapped = code.startswith(_FOREIGN_ORDER)
    if dtype := _BY_CODE.get(bare):
        return StoredType(dtype, swapped, None)
    if dtype := _ASSUMED.get(bare):
        return StoredType(dtype, swapped, f"NumPy's unnamed type '{code}' is read as {dtype}")
    if bare == "V1":
        reason = "NumPy did not record which 8-bit type this is; save it as safetensors"
        return Undecodable(reason, code, shape)
    if kind := _NOT_NUMBERS.get(bare[:1]):
        return Undecodable(f"{kind} arrays are not tensors", kind, shape)
    return Undecodable(f"NumPy's type '{code}' is not supported", code, shape)


_HEADER_STARTS = {b"\x93NUMPY\1\0": 10, b"\x93NUMPY\2\0": 12, b"\x93NUMPY\3\0": 12}
_USUAL_HEADER_BYTES = 128
_SMALL_FILE_BYTES = 512


def read(source: ByteSource) -> Checkpoint:
    return Checkpoint([read_array(source, source.name, None)])


def read_array(source: ByteSource, file: str, name: str | None) -> SavedTensor:
    """The array in `source`, which is `file` itself or its member `name`."""
    header, start = _header(source)
    if not (fields := _parse(header)):
        raise damaged(source.name, "its .npy header cannot be parsed")
    code, fortran_order, sizes = fields
    shape = stated_shape(sizes, source.name, "its array")
    stored = stored_type(code, shape)
    if isinstance(stored, Undecodable):
        return SavedTensor(file, name, stored)
    layout = Layout.dense(shape, range(len(shape))[::-1] if fortran_order else None)
    nbytes = layout.size * stored.dtype.itemsize
    if (spare := source.size - start - nbytes) < 0:
        raise cut_off(source.name, -spare, "from its array")
    if spare:
        raise spare_bytes(source.name, spare)
    storage = FileStorage(source, start, nbytes, swapped=stored.swapped)
    return SavedTensor(file, name, Tensor(storage, layout, stored.dtype), note=stored.note)


def _header(source: ByteSource) -> tuple[bytes, int]:
    """The header's text, and where the data starts."""
    # Only `read` checks a member's CRC, and an empty array gets no later read.
    small = source.size <= _SMALL_FILE_BYTES
    head = source.read(0, source.size) if small else source.head(_USUAL_HEADER_BYTES)
    if len(head) < 12:
        raise cut_off(source.name, None, "inside its header")
    if not (start := _HEADER_STARTS.get(head[:8])):
        raise damaged(source.name, "it does not start as .npy of version 1, 2 or 3")
    end = start + int.from_bytes(head[8:start], "little")
    if end > source.size:
        raise cut_off(source.name, None, "inside its header")
    if end > MAX_NPY_HEADER_BYTES:
        raise LimitError(f"the header of {source.name} is past the limit of 1 MiB")
    return (head if end <= len(head) else source.head(end))[start:end], end


@lru_cache(maxsize=1024)
def _parse(header: bytes) -> tuple[str, bool, object] | None:
    """The type code, order and shape. The arrays of one archive mostly share a few headers."""
    text = re.sub(r"(?<=\d)L(?=[,)])", "", header.decode("latin-1"))  # Python 2 wrote 3L
    try:
        with warnings.catch_warnings(action="ignore"):
            fields = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None
    match fields:
        case {"descr": str(code), "fortran_order": bool(order), "shape": shape}:
            return code, order, shape
        case {"descr": list(), "fortran_order": bool(order), "shape": shape}:
            return "V", order, shape
    return None


def read_zip(archive: Archive) -> Checkpoint:
    file = archive.source.name
    return Checkpoint(
        [
            read_array(archive.open(member, sequential=True), file, member.removesuffix(".npy"))
            if member.endswith(".npy")
            else SavedTensor(file, member, Undecodable("this member is not a .npy array"))
            for member in archive.members
        ]
    )
