"""safetensors: an 8-byte length, a JSON header, then the tensors' bytes with no gaps."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor, Undecodable
from tensorctl_engine.formats.recording import as_recorded
from tensorctl_engine.formats.shards import natural_order
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import SourceFile
from tensorctl_engine.io.validation import (
    MAX_JSON_BYTES,
    check_tensor_count,
    cut_off,
    damaged,
    is_count,
    parse_json,
    spare_bytes,
    stated_shape,
)

_BY_CODE = {dtype.safetensors: dtype for dtype in DTYPES.values()}


class _Entry(NamedTuple):
    begin: int  # in bytes from the end of the header
    end: int
    name: str
    code: str
    shape: Shape


def read(source: SourceFile) -> Checkpoint:
    file = source.name
    length = int.from_bytes(source.read(0, 8), "little")
    if length > MAX_JSON_BYTES:
        raise LimitError(f"the header of {file} claims {length:,} bytes, past the limit of 100 MB")
    if (start := 8 + length) > source.size:
        raise cut_off(file, None, "inside its header")
    header = parse_json(source.read(8, length), file, "its header")
    metadata = header.pop("__metadata__", None) or {}
    check_tensor_count(len(header), file)
    entries = [_entry(file, name, fields) for name, fields in header.items()]
    entries.sort(key=lambda entry: entry[:2])
    tensors = [SavedTensor(file, entry.name, _content(source, start, entry)) for entry in entries]
    _check_coverage(file, entries, source.size - start)
    # The library sorts by dtype and spelling as it saves, so the file's order tells nothing.
    tensors.sort(key=lambda saved: natural_order(str(saved.name)))
    return as_recorded(Checkpoint(tensors, metadata), file)


def _entry(file: str, name: str, fields: Any) -> _Entry:
    try:
        code, sizes, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise damaged(file, f"'{name}' lacks a dtype, a shape or its two offsets") from None
    if not (isinstance(code, str) and is_count(begin) and is_count(end) and begin <= end):
        raise damaged(file, f"the dtype or the offsets of '{name}' make no sense")
    return _Entry(begin, end, name, code, stated_shape(sizes, file, f"'{name}'"))


def _content(source: SourceFile, start: int, entry: _Entry) -> Tensor | Undecodable:
    if not (dtype := _BY_CODE.get(entry.code)):
        return Undecodable(f"the dtype {entry.code} is not supported", entry.code, entry.shape)
    layout = Layout.dense(entry.shape)
    nbytes = layout.size * dtype.itemsize
    if (given := entry.end - entry.begin) != nbytes:
        cause = f"'{entry.name}' needs {nbytes:,} bytes, but its offsets give it {given:,}"
        raise damaged(source.name, cause)
    storage = FileStorage(source, start + entry.begin, nbytes, swapped=sys.byteorder == "big")
    return Tensor(storage, layout, dtype)


def _check_coverage(file: str, entries: list[_Entry], available: int) -> None:
    covered = 0
    for entry in entries:
        if entry.begin != covered:
            fault = "overlap another tensor's" if entry.begin < covered else "leave a gap"
            if entry.begin > max(covered, available):
                fault = "lie outside the file"
            raise damaged(file, f"the offsets of '{entry.name}' {fault}")
        covered = entry.end
    if covered > available:
        first = next(entry.name for entry in entries if entry.end > available)
        raise cut_off(file, covered - available, f"from '{first}' on")
    if covered < available:
        raise spare_bytes(file, available - covered)
