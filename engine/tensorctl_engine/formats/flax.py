"""What flax.serialization writes: MessagePack, with each array in an extension.

It is parsed here because the msgpack library holds a whole array in memory even to skip it.
"""

from __future__ import annotations

import struct
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.checkpoint import (
    Blob,
    Checkpoint,
    MetadataValue,
    SavedTensor,
    Undecodable,
    text_or_blob,
)
from tensorctl_engine.formats.settings.numbers import as_numbers
from tensorctl_engine.io.file_storage import little_endian_tensor
from tensorctl_engine.io.sources import ByteRange, ByteSource, open_stream
from tensorctl_engine.io.tiles import TiledStorage
from tensorctl_engine.io.validation import (
    MAX_NAME_LENGTH,
    MAX_NESTING,
    MAX_PICKLE_OBJECTS,
    check_tensor_count,
    cut_off,
    damaged,
    stated_shape,
)

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# For each first byte, the kind of value, and how the number or the length that follows is packed.
_FOLLOWED = {
    code: (kind, struct.Struct(f">{letter}"))
    for first, kind, letters in [
        (0xC4, "bytes", "BHI"),
        (0xC7, "extension", "BHI"),
        (0xCA, "number", "fdBHIQbhiq"),
        (0xD9, "text", "BHI"),
        (0xDC, "list", "HI"),
        (0xDE, "map", "HI"),
    ]
    for code, letter in enumerate(letters, first)
}
# The first bytes that hold the number or the length themselves.
_IMMEDIATE = {
    **{number % 256: ("number", number) for number in range(-32, 128)},
    **{0x80 + length: ("map", length) for length in range(16)},
    **{0x90 + length: ("list", length) for length in range(16)},
    **{0xA0 + length: ("text", length) for length in range(32)},
    **{0xD4 + power: ("extension", 2**power) for power in range(5)},
}
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
# The key of a dict that stands for an array of over 1 GiB, which is saved as flat pieces.
_CHUNKED = "__msgpack_chunked_array__"


def read(source: ByteSource) -> Checkpoint:
    file, parser = source.name, _Parser(source)
    tensors: list[SavedTensor] = []
    metadata: dict[str, MetadataValue] = {}
    numbers: dict[str, Array] = {}

    def visit(value: Any, name: str | None) -> None:
        if len(name or "") > MAX_NAME_LENGTH:
            raise LimitError(f"{file} has a name past the limit of {MAX_NAME_LENGTH:,} characters")
        if isinstance(value, dict | list):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                visit(inner, str(key) if name is None else f"{name}.{key}")
        elif isinstance(value, Tensor | Undecodable):
            tensors.append(SavedTensor(file, name, value))
            check_tensor_count(len(tensors), file)
        else:
            metadata[name or ""] = Blob.of(value.chunks()) if type(value) is ByteRange else value
            if (number := as_numbers(value)) is not None:
                numbers[name or ""] = number

    root = parser.value()
    source.check_nothing_after(parser.stream.tell())
    visit(root, None)
    return Checkpoint(tensors, metadata, numbers=numbers)


class _Parser:
    def __init__(self, source: ByteSource) -> None:
        self.stream = open_stream(source)
        self._source = source
        self._path: list[object] = []
        self._objects = 0

    def value(self) -> Any:
        self._objects += 1
        if self._objects > MAX_PICKLE_OBJECTS or len(self._path) > MAX_NESTING:
            limits = f"{MAX_PICKLE_OBJECTS:,} objects or {MAX_NESTING} levels"
            raise LimitError(f"{self._source.name} is past the limit of {limits}")
        code = self._read(1)[0]
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _IMMEDIATE:
            kind, number = _IMMEDIATE[code]
        elif code in _FOLLOWED:
            kind, packing = _FOLLOWED[code]
            (number,) = packing.unpack(self._read(packing.size))
        else:
            raise self._damaged("it is not MessagePack")
        match kind:
            case "map":
                return self._map(number)
            case "list":
                return [self._inner(position) for position in range(number)]
            case "text" if number <= MAX_NAME_LENGTH:
                return self._read(number).decode(errors="backslashreplace")
            case "text":
                return text_or_blob(self._skip(number))
            case "bytes":
                return self._skip(number)
            case "extension":
                return self._extension(number)
        return number

    def _inner(self, key: object) -> Any:
        self._path.append(key)
        value = self.value()
        self._path.pop()
        return value

    def _map(self, length: int) -> Any:
        items: dict[str | int, Any] = {}
        for _ in range(length):
            key = self._inner("")
            if type(key) is ByteRange and key.size <= MAX_NAME_LENGTH:
                key = key.read(0, key.size).decode(errors="backslashreplace")
            if not isinstance(key, str | int) or key in items:
                raise self._damaged("a key is repeated, or is no name")
            items[key] = self._inner(key)
        if {"nd", "type", "data"} <= items.keys():
            return Undecodable("msgpack-numpy wrote it; save it with flax.serialization")
        return self._joined(items) if _CHUNKED in items else items

    def _extension(self, length: int) -> Any:
        kind = self._read(1)[0]
        start = self._skip(length).start
        if kind not in (_ARRAY, _COMPLEX, _SCALAR):
            return Undecodable(f"it is MessagePack's extension {kind}, which Flax does not write")
        self.stream.seek(start)
        parts = self._inner("")
        if self.stream.tell() != start + length:
            raise self._damaged("an array does not have the length that it states")
        match parts:
            case [float(real), float(imaginary)] if kind == _COMPLEX:
                return str(complex(real, imaginary))
            case [sizes, str(name), ByteRange() as data] if kind != _COMPLEX:
                array = self._array(sizes, name, data)
                if kind == _SCALAR and isinstance(array, Tensor) and not array.shape:
                    return str(array.tolist()) if array.dtype.kind == "complex" else array.tolist()
                return array
        raise self._damaged("an array lacks its shape, its dtype or its bytes")

    def _array(self, sizes: object, name: str, data: ByteRange) -> Tensor | Undecodable:
        shape = stated_shape(sizes, self._source.name, self._name)
        if not (dtype := DTYPES.get(name)):
            return Undecodable.of_dtype(name, shape)
        if (nbytes := prod(shape) * dtype.itemsize) != data.size:
            raise self._damaged(f"an array needs {nbytes:,} bytes, but has {data.size:,}")
        return little_endian_tensor(self._source, data.start, shape, dtype)

    def _joined(self, recipe: dict[str | int, Any]) -> Tensor | Undecodable:
        try:
            sizes, parts = (
                [numbered[str(at)] for at in range(len(numbered))]
                for numbered in (recipe["shape"], recipe["chunks"])
            )
        except (LookupError, TypeError):
            raise self._damaged("a chunked array lacks its shape or a chunk") from None
        shape = stated_shape(sizes, self._source.name, self._name)
        if parts and isinstance(parts[0], Undecodable):
            return parts[0]._replace(shape=shape)
        flat = [part for part in parts if isinstance(part, Tensor) and len(part.shape) == 1]
        edges = [0, *accumulate(part.size for part in flat)]
        if flat != parts or len({part.dtype for part in flat}) != 1 or edges[-1] != prod(shape):
            raise self._damaged("the chunks of an array do not add up to it")
        boxes = [(slice(*ends),) for ends in pairwise(edges)]
        storage = TiledStorage((edges[-1],), flat[0].dtype, boxes, flat.__getitem__)
        return Tensor(storage, Layout.dense(shape), flat[0].dtype)

    def _read(self, count: int) -> bytes:
        if len(data := self.stream.read(count)) < count:
            raise cut_off(self._source.name, None, f"in {self._name}")
        return data

    def _skip(self, count: int) -> ByteRange:
        start = self.stream.tell()
        if (missing := start + count - self._source.size) > 0:
            raise cut_off(self._source.name, missing, f"or more, from {self._name} on")
        self.stream.seek(start + count)
        return ByteRange(self._source, start, count)

    def _damaged(self, cause: str) -> Exception:
        return damaged(self._source.name, f"in {self._name}, {cause}")

    @property
    def _name(self) -> str:
        name = ".".join(str(key) for key in self._path if key != "")
        return f"'{name}'" if name else "its outermost value"
