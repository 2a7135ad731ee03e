"""safetensors: an 8-byte length, a JSON header, then the tensors' bytes with no gaps."""

from __future__ import annotations

import json
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.recording import as_recorded
from tensorctl_engine.formats.shards import natural_order
from tensorctl_engine.io.file_storage import little_endian_tensor
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import (
    MAX_JSON_BYTES,
    UnsupportedFormatError,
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


def read(source: ByteSource) -> Checkpoint:
    file = source.name
    header, start = _header(source)
    metadata = header.pop("__metadata__", None)
    if metadata is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise _refused(file, "its __metadata__ holds something other than strings")
    check_tensor_count(len(header), file)
    entries = [_entry(file, name, fields) for name, fields in header.items()]
    entries.sort(key=lambda entry: entry[:2])
    tensors = [SavedTensor(file, entry.name, _tensor(source, start, entry)) for entry in entries]
    _check_coverage(file, entries, source.size - start)
    # The library sorts by dtype and spelling as it saves, so the file's order tells nothing.
    tensors.sort(key=lambda saved: natural_order(str(saved.name)))
    return as_recorded(Checkpoint(tensors, metadata), file)


def _header(source: ByteSource) -> tuple[dict[str, Any], int]:
    """Its fields, and where the data starts. Python's JSON allows more than the library's does."""
    file = source.name
    length = int.from_bytes(source.read(0, 8), "little")
    if length > MAX_JSON_BYTES:
        raise LimitError(f"the header of {file} claims {length:,} bytes, past the limit of 100 MB")
    data = source.read(8, length)
    if len(data) < length:
        with suppress(ValueError, RecursionError):
            text = data.decode("latin-1").lstrip()
            if text[json.JSONDecoder().raw_decode(text)[1] :].strip(" "):  # its tensors follow
                raise damaged(file, "it misstates the length of its header")
        raise cut_off(file, None, "inside its header")
    if data.rstrip(b"\0 ")[-1:] == b"}" and data.rstrip(b" ").endswith(b"\0"):
        raise _refused(file, "its header is padded with NUL bytes, where only spaces are allowed")
    try:
        header = parse_json(text := data.decode(), file, "its header")
        if "\\ud" in text.lower() or "NaN" in text or "Infinity" in text:
            json.dumps(header, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise damaged(file, "its header is not valid JSON in UTF-8") from None
    return header, 8 + length


def _refused(file: str, cause: str) -> FileError:
    return FileError(f"{file} is not valid safetensors: {cause}; mend the program that wrote it")


def _entry(file: str, name: str, fields: Any) -> _Entry:
    try:
        code, sizes, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise damaged(file, f"'{name}' lacks a dtype, a shape or its two offsets") from None
    if not (isinstance(code, str) and is_count(begin) and is_count(end) and begin <= end):
        raise damaged(file, f"the dtype or the offsets of '{name}' make no sense")
    return _Entry(begin, end, name, code, stated_shape(sizes, file, f"'{name}'"))


def _tensor(source: ByteSource, start: int, entry: _Entry) -> Tensor:
    if not (dtype := _BY_CODE.get(entry.code)):
        raise UnsupportedFormatError(
            f"{source.name} gives '{entry.name}' the dtype {entry.code[:40]}, "
            "which is none of those that safetensors has; save it as one of those"
        )
    nbytes, odd_bits = divmod(prod(entry.shape) * dtype.stored_bits, 8)
    if odd_bits:
        raise _refused(source.name, f"the elements of '{entry.name}' end inside a byte")
    if (given := entry.end - entry.begin) != nbytes:
        cause = f"'{entry.name}' needs {nbytes:,} bytes, but its offsets give it {given:,}"
        raise damaged(source.name, cause)
    return little_endian_tensor(source, start + entry.begin, entry.shape, dtype, dtype.stored_bits)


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
