"""From a tensor as the model states it to a lazy one, in the file or in its external data."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from tensorctl_engine.core.dtypes import DTYPES, DType
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.formats.checkpoint import (
    SavedTensor,
    Undecodable,
)
from tensorctl_engine.formats.companions import open_companions
from tensorctl_engine.formats.onnx.fields import (
    EntryField,
    SparseField,
    TensorField,
)
from tensorctl_engine.io.file_storage import little_endian_tensor
from tensorctl_engine.io.protobuf import Message, decode_varints
from tensorctl_engine.io.sources import ByteRange, ByteSource, StreamedSource
from tensorctl_engine.io.validation import (
    damaged,
    stated_shape,
)
from tensorctl_engine.runtime.progress import task

# By their codes, from 0 on.
_TYPES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)
_NARROW_INTEGERS = {
    f"{kind}{bits}": (f"{kind}8", bits) for kind in ("int", "uint") for bits in (2, 4)
}
# Where the values are if they are not raw bytes. Every other type is in INT32_DATA.
_FLOAT_FIELDS = {"float32": TensorField.FLOAT_DATA, "float64": TensorField.DOUBLE_DATA}
_INTEGER_FIELDS = {
    "int64": TensorField.INT64_DATA,
    "uint32": TensorField.UINT64_DATA,
    "uint64": TensorField.UINT64_DATA,
}


class Stated(NamedTuple):
    """A tensor as the model states it."""

    scope: str  # the subgraph or function that it is in
    name: str
    type: str
    shape: Shape
    # Its bytes, or the keys of its external data, or why it is not decoded.
    data: ByteSource | dict[str, str] | str
    varints: bool = False
    texts: tuple[str, ...] | None = None  # the elements of a tensor of strings


def stated_dense(file: str, tensor: Message, scope: str, name: str) -> Stated:
    shape = stated_shape(tensor.integers(TensorField.DIMS), file, f"'{name}'")
    stated = Stated(scope, name, _type_name(tensor), shape, "")
    if stated.type == "undefined":
        raise damaged(file, f"'{name}' has no dtype")
    if stated.type == "string":
        stated = stated._replace(texts=tuple(tensor.texts(TensorField.STRING_DATA)))
    if not (dtype := _stored_as(stated.type)[0]):
        return stated._replace(data=f"the dtype {stated.type} is not supported")
    if TensorField.SEGMENT in tensor:
        return stated._replace(data="it is one segment of a larger tensor")
    if tensor.integer(TensorField.DATA_LOCATION):
        entries = tensor.messages(TensorField.EXTERNAL_DATA)
        return stated._replace(
            data={e.text(EntryField.KEY): e.text(EntryField.VALUE) for e in entries}
        )
    if TensorField.RAW_DATA in tensor:
        return stated._replace(data=tensor.data(TensorField.RAW_DATA))
    if field := _FLOAT_FIELDS.get(dtype.real.name):
        return stated._replace(data=tensor.packed(field))
    field = _INTEGER_FIELDS.get(dtype.name, TensorField.INT32_DATA)
    return stated._replace(data=tensor.packed(field), varints=True)


def stated_sparse(file: str, stated: Message, scope: str, name: str) -> Stated:
    shape = stated_shape(stated.integers(SparseField.DIMS), file, f"'{name}'")
    type_name = _type_name(stated.message(SparseField.VALUES))
    return Stated(scope, name, type_name, shape, "it is sparse; export it dense")


def _type_name(tensor: Message) -> str:
    return type_of_code(tensor.integer(TensorField.DATA_TYPE))


def type_of_code(code: int) -> str:
    return _TYPES[code] if code in range(len(_TYPES)) else f"number {code}"


def _stored_as(type_name: str) -> tuple[DType | None, int]:
    """The dtype that holds this type's values, and the bits that each takes in a file."""
    name, bits = _NARROW_INTEGERS.get(type_name, (type_name, 0))
    dtype = DTYPES.get(name)
    return dtype, bits or (dtype.stored_bits if dtype else 0)


def saved_tensor(file: str, name: str, stated: Stated, external: ExternalData) -> SavedTensor:
    data, (dtype, bits) = stated.data, _stored_as(stated.type)
    if isinstance(data, str) or not dtype:
        return SavedTensor(file, name, Undecodable(str(data), stated.type, stated.shape))
    if stated.varints and bits == 6:  # these have a number each, where narrower types share one
        bits = 8
    nbytes, key = -(-prod(stated.shape) * bits // 8), None
    if isinstance(data, dict):
        data, key = external.locate(name, data, nbytes)
    elif stated.varints:
        data = _from_varints(data, name, nbytes, dtype.itemsize)
    if data.size != nbytes:
        raise damaged(file, f"'{name}' needs {nbytes:,} bytes, but has {data.size:,}")
    tensor = little_endian_tensor(data, 0, stated.shape, dtype, bits)
    saved = SavedTensor(file, name, tensor, storage_key=key)
    if stated.type == dtype.name:
        return saved
    return saved._replace(note=f"{stated.type} is read as {dtype}", narrow_bits=bits)


def _from_varints(data: ByteSource, name: str, nbytes: int, width: int) -> ByteSource:
    def decode() -> Iterator[bytes]:
        return (values.astype(f"<u{width}").tobytes() for values in decode_varints(data))

    if not (count := nbytes // width) <= data.size <= 10 * count:
        raise damaged(data.name, f"'{name}' does not have the {count:,} numbers that it needs")
    return StreamedSource(f"{data.name}::{name}", nbytes, decode, sequential=True)


class ExternalData:
    def __init__(self, file: str, entries: list[dict[str, str]]) -> None:
        if not all(entry.get("location") for entry in entries):
            raise damaged(file, "a tensor has external data, but names no file")
        self.files = open_companions(file, (entry["location"] for entry in entries))
        self._file = file
        checksums = {(e["location"], e["checksum"].lower()) for e in entries if e.get("checksum")}
        for location, checksum in checksums:
            source, digest = self.files[location], hashlib.sha1(usedforsecurity=False)
            with task("checking", source.size) as advance:
                for chunk in source.chunks():
                    digest.update(chunk)
                    advance(len(chunk))
            if digest.hexdigest() != checksum:
                raise damaged(source.name, f"its bytes do not match the checksum in {file}")

    def locate(self, name: str, entry: dict[str, str], nbytes: int) -> tuple[ByteSource, object]:
        """The tensor's bytes, and a key that is the same for tensors that share them."""
        source = self.files[entry["location"]]
        numbers = entry.get("offset", "0"), entry.get("length", str(nbytes))
        if not all(number.isdecimal() and len(number) < 20 for number in numbers):
            raise damaged(self._file, f"the offset or the length of '{name}' makes no sense")
        start, length = map(int, numbers)
        if length == nbytes:
            source.check_reaches(start + length, f"'{name}'")
        return ByteRange(source, start, length), (source, start) if length else None
