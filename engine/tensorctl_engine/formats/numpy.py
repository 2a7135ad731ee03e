"""NumPy's .npy, a header that is a Python literal and then an array, and .npz, a zip of those.

NumPy's own header readers refuse version 3 and the type code that it writes for float8_e5m2.
"""

from __future__ import annotations

import ast
import re
import warnings
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.core.layout import Layout, checked_shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor, Undecodable, joined
from tensorctl_engine.formats.pickle.numpy_arrays import StoredType, numpy_type, stored_type
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import (
    MAX_NPY_HEADER_BYTES,
    check_tensor_count,
    cut_off,
    damaged,
    is_count,
    spare_bytes,
)

if TYPE_CHECKING:
    from tensorctl_engine.io.archive import Archive

_MAGIC = b"\x93NUMPY"
_HEADER_STARTS = {_MAGIC + b"\1\0": 10, _MAGIC + b"\2\0": 12, _MAGIC + b"\3\0": 12}
_USUAL_HEADER_BYTES = 128
_SMALL_FILE_BYTES = 512


class _Header(NamedTuple):
    stored: StoredType | Undecodable
    layout: Layout
    nbytes: int | None  # None where a pickle follows


def read(source: ByteSource) -> Checkpoint:
    """np.save can be called again on an open file. Such arrays are numbered, as in a list."""
    array, end = _read_array(source, 0, source.name)
    arrays = [array]
    while end < source.size:
        if not _MAGIC.startswith(source.read(end, len(_MAGIC))):
            raise spare_bytes(source.name, source.size - end)
        array, end = _read_array(source, end, source.name)
        arrays.append(array)
        check_tensor_count(len(arrays), source.name)
    return array if len(arrays) == 1 else joined(a.under(str(n)) for n, a in enumerate(arrays))


def read_zip(archive: Archive) -> Checkpoint:
    file = archive.source.name
    arrays = []
    for member in archive.members:
        if member.endswith(".npy"):
            source = archive.open(member, sequential=True)
            array, end = _read_array(source, 0, file, member.removesuffix(".npy"))
            source.check_nothing_after(end)
        else:
            other = Undecodable("this member is not a .npy array")
            array = Checkpoint([SavedTensor(file, member, other)])
        arrays.append(array)
    return joined(arrays)


def _read_array(
    source: ByteSource, at: int, file: str, name: str | None = None
) -> tuple[Checkpoint, int]:
    """The array that starts at a byte of `source`, and where it ends."""
    text, start = _header_text(source, at)
    try:
        header = _parse(text)
    except LimitError as error:
        raise LimitError(f"{source.name}: {error}") from None
    if isinstance(header, str):
        raise damaged(source.name, header)
    stored, layout, nbytes = header
    if nbytes is None:
        objects, end = _read_objects(source, start, file)
        return objects if name is None else objects.under(name), end
    if (missing := start + nbytes - source.size) > 0:
        raise cut_off(source.name, missing, "from its array")
    if not nbytes:  # no later read would check it
        source.verify()
    if isinstance(stored, Undecodable):
        saved = SavedTensor(file, name, stored, header_source=source)
    else:
        storage = FileStorage(source, start, nbytes, swapped=stored.swapped)
        tensor = Tensor(storage, layout, stored.dtype)
        saved = SavedTensor(file, name, tensor, note=stored.note, header_source=source)
    return Checkpoint([saved]), start + nbytes


def _read_objects(source: ByteSource, start: int, file: str) -> tuple[Checkpoint, int]:
    from tensorctl_engine.formats.paddle import read_pickled
    from tensorctl_engine.formats.pickle.unpickler import Unpickler

    unpickler = Unpickler(source, start)
    return read_pickled(unpickler.load(), file), unpickler.stream.tell()


def _header_text(source: ByteSource, at: int) -> tuple[bytes, int]:
    """The header's text, and where the data starts."""

    def first(count: int) -> bytes:
        # `head` leaves a large member's checksum for when its values are read.
        is_large_start = not at and source.size > _SMALL_FILE_BYTES
        return source.head(count) if is_large_start else source.read(at, count)

    head = first(_USUAL_HEADER_BYTES)
    if len(head) < 12:
        raise cut_off(source.name, None, "inside its header")
    if not (start := _HEADER_STARTS.get(head[:8])):
        raise damaged(source.name, "it does not start as .npy of version 1, 2 or 3")
    end = start + int.from_bytes(head[8:start], "little")
    if at + end > source.size:
        if re.search(rb"\} *\n", head):
            raise damaged(source.name, "it misstates the length of its header")
        raise cut_off(source.name, None, "inside its header")
    if end > MAX_NPY_HEADER_BYTES:
        raise LimitError(f"the header of {source.name} is past the limit of 1 MiB")
    return (head if end <= len(head) else first(end))[start:end], at + end


@lru_cache(maxsize=1024)
def _parse(header: bytes) -> _Header | str:
    """The header, or what is wrong with it. The arrays of one archive mostly share a few."""
    text = re.sub(r"(?<=\d)L(?=[,)])", "", header.decode("latin-1"))  # Python 2 wrote 3L
    try:
        with warnings.catch_warnings(action="ignore"):
            fields = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        fields = None
    match fields:
        case {"descr": code, "fortran_order": bool(fortran), "shape": sizes} if len(fields) == 3:
            if not isinstance(sizes, tuple) or not all(map(is_count, sizes)):
                return "the shape of its array is not a tuple of sizes"
            shape = checked_shape(sizes)
            layout = Layout.dense(shape, range(len(shape))[::-1] if fortran else None)
            stored = stored_type(code, shape)
            if isinstance(stored, StoredType):
                return _Header(stored, layout, layout.size * stored.dtype.itemsize)
            if (other := numpy_type(code)) is None:
                return stored.reason
            nbytes = None if other.hasobject else layout.size * other.itemsize
            return _Header(stored, layout, nbytes)
    return "its .npy header cannot be parsed"
