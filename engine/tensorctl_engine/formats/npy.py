"""NumPy's .npy: a header that is a Python literal, then one array.

NumPy's own header readers refuse version 3 and the type code that it writes for float8_e5m2.
"""

from __future__ import annotations

import ast
import re
import warnings
from functools import lru_cache

from tensorctl_engine.errors import FileError, LimitError
from tensorctl_engine.formats.damage import cut_off, damaged, spare_bytes
from tensorctl_engine.formats.fields import stated_shape
from tensorctl_engine.formats.file_storage import FileStorage
from tensorctl_engine.formats.limits import MAX_NPY_HEADER_BYTES
from tensorctl_engine.formats.numpy_types import stored_type
from tensorctl_engine.formats.saved import SavedTensor, Undecodable
from tensorctl_engine.formats.source import SourceFile
from tensorctl_engine.layout import Layout
from tensorctl_engine.tensor import Tensor

_HEADER_STARTS = {b"\1\0": 10, b"\2\0": 12, b"\3\0": 12}


def read(source: SourceFile) -> list[SavedTensor]:
    file = source.name
    prefix = source.read(0, 12)
    if len(prefix) < 12:
        raise cut_off(file, None, "inside its header")
    if not (header_start := _HEADER_STARTS.get(prefix[6:8])):
        raise FileError(f"{file} is .npy version {prefix[6]}.{prefix[7]}; versions 1 to 3 are read")
    length = int.from_bytes(prefix[8:header_start], "little")
    if header_start + length > source.size:
        raise cut_off(file, None, "inside its header")
    if length > MAX_NPY_HEADER_BYTES:
        raise LimitError(f"the header of {file} is past the limit of 64 KiB")
    if not (header := _parse(source.read(header_start, length))):
        raise damaged(file, "its .npy header cannot be parsed")
    code, fortran_order, sizes = header
    shape = stated_shape(sizes, file, "its array")
    stored = stored_type(code, shape)
    if isinstance(stored, Undecodable):
        return [SavedTensor(file, None, stored)]
    layout = Layout.dense(shape, range(len(shape))[::-1] if fortran_order else None)
    start, nbytes = header_start + length, layout.size * stored.dtype.itemsize
    if (spare := source.size - start - nbytes) < 0:
        raise cut_off(file, -spare, "from its array")
    if spare:
        raise spare_bytes(file, spare)
    storage = FileStorage(source, start, nbytes, swapped=stored.swapped)
    return [SavedTensor(file, None, Tensor(storage, layout, stored.dtype), note=stored.note)]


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
