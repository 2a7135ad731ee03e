"""GGUF: typed metadata, a table of tensors, then their bytes, each padded to the alignment."""

from __future__ import annotations

import json
import os
import struct
import sys
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.core.layout import MAX_RANK, Layout, Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import (
    Blob,
    Checkpoint,
    MetadataValue,
    SavedTensor,
    Undecodable,
)
from tensorctl_engine.formats.companions import path_beside
from tensorctl_engine.formats.encodings.ggml import BLOCK_TYPES, GgmlBlocks, with_scale_tensors
from tensorctl_engine.formats.encodings.storage import decoded_tensor
from tensorctl_engine.formats.settings.numbers import plain_number
from tensorctl_engine.formats.shards import (
    MAX_FAULTS_LISTED,
    NUMBERED_SHARD,
    open_shard,
    raise_faults,
    renumbered,
)
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import CHUNK_BYTES, ByteRange, ByteSource
from tensorctl_engine.io.validation import (
    MAX_NAME_LENGTH,
    UnsupportedFormatError,
    check_tensor_count,
    cut_off,
    damaged,
    spare_bytes,
    stated_shape,
)

MAX_HEADER_BYTES = 100_000_000  # the largest vocabularies take 15 MB
MAX_KEYS = 100_000
# A value that is stored in more bytes than this is a blob.
_LONGEST_SHOWN = 1024

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?"}
_NUMBERS |= {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {dtype.safetensors: dtype for dtype in DTYPES.values()}  # F32, BF16, I8: the same names
_TYPE_NAMES = {member.value: member.name for member in GGMLQuantizationType}
_SIZES = {member.name: sizes for member, sizes in GGML_QUANT_SIZES.items()}


class _Entry(NamedTuple):
    offset: int  # in bytes from the end of the header's padding
    name: str
    shape: Shape
    kind: str  # the name of its type, or else the number


def read(source: ByteSource) -> Checkpoint:
    """The first part of a split file stands for the whole, as it does for llama.cpp."""
    whole = _read_parts(source)
    return whole._replace(tensors=with_scale_tensors(whole.tensors))


def _read_parts(source: ByteSource) -> Checkpoint:
    first = _read_part(source, {})
    number, count = first.metadata.get("split.no", 0), first.metadata.get("split.count", 1)
    if type(number) is not int or type(count) is not int or not 0 <= number < max(count, 1):
        raise damaged(source.name, "its split.no or split.count makes no sense")
    if count <= 1:
        return first
    if number:
        note = f"{source.name} is part {number + 1} of {count}; name the first part for all of them"
        return first._replace(notes=[note])
    if not (shard := NUMBERED_SHARD.search(os.path.basename(source.name))):
        raise FileError(
            f"{source.name} is part 1 of {count}, and the others are found by its name; "
            f"name it like model-00001-of-{count:05}.gguf"
        )
    tensors, paths, faults = list(first.tensors), [], []
    for number in range(1, count):
        try:
            later = open_shard(path_beside(source.name, renumbered(shard, number + 1)))
            part = _read_part(later, first.metadata)
            if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (number, count):
                cause = f"it is not part {number + 1} of {count}, as its name says"
                raise damaged(later.name, cause)
        except FileError as error:
            faults.append(str(error))
            if len(faults) > MAX_FAULTS_LISTED:
                break
            continue
        paths.append(later.name)
        tensors += part.tensors
        check_tensor_count(len(tensors), source.name)
    raise_faults(faults)
    if (stated := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise damaged(source.name, f"its parts hold {len(tensors):,} tensors, not {stated}")
    return first._replace(tensors=tensors, companions=paths)


def _read_part(source: ByteSource, model: Mapping[str, MetadataValue]) -> Checkpoint:
    """`model` is the first part's metadata, which the later parts do not repeat."""
    file, header = source.name, _Header(source)
    tensor_count, key_count = header.unpack("QQ")
    check_tensor_count(tensor_count, file)
    if key_count > MAX_KEYS:
        raise LimitError(f"{file} is past the limit of {MAX_KEYS:,} metadata keys")
    metadata: dict[str, MetadataValue] = {}
    positions: dict[str, int] = {}
    for _ in range(key_count):
        if (key := header.name()) in metadata:
            raise damaged(file, f"its metadata names '{key}' twice")
        positions[key] = header.position
        metadata[key] = header.value(key)
    entries = [header.entry() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(file, "its general.alignment is not a power of two")
    start = header.position + -header.position % alignment
    if entries:
        _check_coverage(file, entries, alignment, source.size - start)
    weighted = any(key.startswith("quantize.imatrix.") for key in (*model, *metadata))
    tensors = [_saved(source, start, entry, header.byte_order, weighted) for entry in entries]
    return Checkpoint(tensors, metadata, gguf_keys={"": _Keys(header, positions, metadata)})


def _stored_bytes(file: str, entry: _Entry) -> int | None:
    if entry.kind not in _SIZES:
        return None
    block_size, type_size = _SIZES[entry.kind]
    if (entry.shape or (1,))[-1] % block_size:
        raise damaged(file, f"the rows of '{entry.name}' are not whole blocks of {entry.kind}")
    return prod(entry.shape) // block_size * type_size


def _check_coverage(file: str, entries: list[_Entry], alignment: int, available: int) -> None:
    sized = [(entry, _stored_bytes(file, entry)) for entry in entries]
    end, known = 0, True
    lost = []
    for entry, nbytes in sorted(sized, key=lambda pair: (pair[0].offset, pair[1] != 0)):
        padded = end + -end % alignment
        if entry.offset < padded or (known and entry.offset > padded):
            fault = "overlaps another tensor" if entry.offset < padded else "leaves a gap"
            raise damaged(file, f"the offset of '{entry.name}' {fault}")
        end, known = entry.offset + (nbytes or 0), nbytes is not None
        if end > available:
            lost.append(entry.name)
    if lost:
        raise cut_off(file, end - available, f"from '{lost[0]}' on")
    if known and available > (padded := end + -end % alignment):
        raise spare_bytes(file, available - padded)


def _saved(
    source: ByteSource, start: int, entry: _Entry, byte_order: str, weighted: bool
) -> SavedTensor:
    file, name, shape, kind = source.name, entry.name, entry.shape, entry.kind
    swapped = byte_order != sys.byteorder
    nbytes = _stored_bytes(file, entry) or 0
    storage = FileStorage(source, start + entry.offset, nbytes, swapped=swapped)
    if dtype := _PLAIN.get(kind):
        return SavedTensor(file, name, Tensor(storage, Layout.dense(shape), dtype))
    if kind not in BLOCK_TYPES or swapped:
        what = f"{byte_order}-endian {kind}" if kind in BLOCK_TYPES else kind
        reason = f"the GGUF type {what} is not supported"
        return SavedTensor(file, name, Undecodable(reason, kind, shape))
    encoding = GgmlBlocks(kind, storage, shape, weighted)
    return SavedTensor(file, name, decoded_tensor(encoding), encoding=encoding)


class _Keys(Mapping[str, Any]):
    """Each key's whole value, read when it is asked for. An array is a list."""

    def __init__(
        self, header: _Header, positions: Mapping[str, int], shown: Mapping[str, MetadataValue]
    ) -> None:
        self._header = header
        self._positions = positions
        self._shown = shown

    def __getitem__(self, key: str) -> Any:
        if isinstance(shown := self._shown[key], int | float):
            return shown
        return self._header.whole_value(self._positions[key])

    def __contains__(self, key: object) -> bool:
        return key in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


class _Header:
    """Reads the header from start to end, holding one chunk of it at a time."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._chunk, self._chunk_start = b"", 0
        self.position = 0
        magic, version = self._take(4), self._take(4)
        if magic != b"GGUF":
            raise damaged(source.name, "it does not start as a GGUF file does")
        self.byte_order = "little" if version[0] else "big"
        self._prefix = "<" if version[0] else ">"
        if (number := struct.unpack(self._prefix + "I", version)[0]) not in (2, 3):
            raise FileError(
                f"{source.name} is GGUF version {number}, and tensorctl reads 2 and 3; "
                "convert the model again"
            )

    def _skip(self, count: int) -> None:
        self.position += count
        if self.position > self._source.size:
            raise cut_off(self._source.name, None, "inside its header")
        if self.position > MAX_HEADER_BYTES:
            raise LimitError(f"the header of {self._source.name} is past the limit of 100 MB")

    def _take(self, count: int) -> bytes:
        start = self.position
        self._skip(count)
        if start < self._chunk_start or self.position > self._chunk_start + len(self._chunk):
            self._chunk, self._chunk_start = self._source.read(start, CHUNK_BYTES), start
        return self._chunk[start - self._chunk_start : self.position - self._chunk_start]

    def unpack(self, codes: str) -> tuple[Any, ...]:
        codes = self._prefix + codes
        return struct.unpack(codes, self._take(struct.calcsize(codes)))

    def name(self) -> str:
        (length,) = self.unpack("Q")
        if length > MAX_NAME_LENGTH:
            raise damaged(self._source.name, f"a name in its header claims {length:,} bytes")
        return self._take(length).decode(errors="backslashreplace")

    def entry(self) -> _Entry:
        file, name = self._source.name, self.name()
        (rank,) = self.unpack("I")
        if rank > MAX_RANK:
            raise LimitError(f"{file}: '{name}' has rank {rank}, past the limit of {MAX_RANK}")
        *sizes, type_code, offset = self.unpack(f"{rank}QIQ")
        kind = _TYPE_NAMES.get(type_code) or str(type_code)
        return _Entry(offset, name, stated_shape(sizes[::-1], file, f"'{name}'"), kind)

    def value(self, key: str) -> MetadataValue:
        """A short array is given as JSON."""
        (kind,) = self.unpack("I")
        if kind in _NUMBERS:
            number: int | float = self._item(kind)
            return number
        item_kind, count = self.unpack("IQ") if kind == _ARRAY else (kind, 1)
        start = self.position
        if item_kind in _NUMBERS:
            self._skip(count * struct.calcsize(self._prefix + _NUMBERS[item_kind]))
        elif item_kind == _STRING:
            self._skip_strings(count)
        elif item_kind == _ARRAY:
            raise UnsupportedFormatError(
                f"{self._source.name} has an array of arrays in '{key}', which neither tensorctl "
                "nor llama.cpp reads; write it flat"
            )
        else:
            raise damaged(self._source.name, f"'{key}' is of unknown type {item_kind}")
        if self.position - start > _LONGEST_SHOWN:
            start += 8 * (kind == _STRING)  # the text itself, without its length
            return Blob.of(ByteRange(self._source, start, self.position - start).chunks())
        self.position = start
        items = [self._item(item_kind) for _ in range(count)]
        return json.dumps(items, ensure_ascii=False) if kind == _ARRAY else str(items[0])

    def whole_value(self, position: int) -> Any:
        """The text or array at `position`, which `value` has already found to be sound."""
        self.position = position
        (kind,) = self.unpack("I")
        if kind == _STRING:
            return self._strings(1)[0]
        item_kind, count = self.unpack("IQ")
        if item_kind == _STRING:
            return self._strings(count)
        dtype = np.dtype(self._prefix + _NUMBERS[item_kind])
        data = self._source.read(self.position, count * dtype.itemsize)
        return np.frombuffer(data, dtype).tolist()

    def _strings(self, count: int) -> list[str]:
        start = self.position
        self._skip_strings(count)
        data = self._source.read(start, self.position - start)
        length_at = struct.Struct(self._prefix + "Q").unpack_from
        strings, stop = [], 0
        for _ in range(count):
            start = stop + 8
            stop = start + length_at(data, stop)[0]
            strings.append(data[start:stop].decode("utf-8", "surrogateescape"))
        return strings

    def _item(self, kind: int) -> Any:
        if kind == _STRING:
            return self.name()
        (number,) = self.unpack(_NUMBERS[kind])
        return plain_number(np.float32(number)) if _NUMBERS[kind] == "f" else number

    def _skip_strings(self, count: int) -> None:
        """Most of a header is its vocabulary, so the inner loop does the least that it can."""
        length_at = struct.Struct(self._prefix + "Q").unpack_from
        while count:
            self._skip(self.unpack("Q")[0])
            count -= 1
            chunk, at = self._chunk, self.position - self._chunk_start
            last = len(chunk) - 8
            while count and at <= last:
                at += length_at(chunk, at)[0] + 8
                count -= 1
            self._skip(self._chunk_start + at - self.position)
