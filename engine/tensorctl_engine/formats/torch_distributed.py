"""torch.distributed.checkpoint: a pickle that places each chunk in its tensor and in a .distcp.

A chunk's bytes are a whole file as torch.save writes it, and so are those of any other item.
"""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.layout import Box, Layout, Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Blob, Checkpoint, SavedTensor, Undecodable, joined
from tensorctl_engine.formats.companions import open_companions
from tensorctl_engine.formats.pickle.objects import Call, Global
from tensorctl_engine.formats.pickle.unpickler import load_only_pickle
from tensorctl_engine.formats.shards import natural_order
from tensorctl_engine.formats.torch_zip import read_zip
from tensorctl_engine.io.archive import Archive
from tensorctl_engine.io.sources import ByteRange, ByteSource
from tensorctl_engine.io.stores import store_of
from tensorctl_engine.io.tiles import TiledStorage, cover_exactly
from tensorctl_engine.io.validation import (
    UnsupportedFormatError,
    check_expansion,
    check_tensor_count,
    cut_off,
    damaged,
    is_count,
    stated_shape,
)

# With use_collectives=False, each rank describes its own chunks.
_RANK_METADATA = re.compile(r"__\d+\.metadata")


class _Chunk(NamedTuple):
    name: str
    dtype: str | None  # None for an item that is no tensor
    shape: Shape  # of the whole tensor
    corner: Shape
    sizes: Shape
    file: str
    start: int
    length: int
    transformed: bool

    @property
    def box(self) -> Box:
        return tuple(slice(at, at + n) for at, n in zip(self.corner, self.sizes, strict=True))


def read(source: ByteSource) -> Checkpoint:
    file = source.name
    ranks = _rank_metadata(file)
    chunks = [chunk for index in ranks or [source] for chunk in _chunks(index)]
    data = open_companions(file, (chunk.file for chunk in chunks))
    if any(part.head(10)[4:] == b'\0\0\0\0{"' for part in data.values()):
        raise UnsupportedFormatError(
            f"{file} keeps its chunks as safetensors, which is not read; save it in the usual way"
        )
    _check_ranges(chunks, data, file)

    def bytes_of(chunk: _Chunk) -> ByteSource:
        whole = data[chunk.file]
        return ByteRange(whole, chunk.start, chunk.length, f"{whole.name} (at '{chunk.name}')")

    named = _by_name(chunks)
    check_tensor_count(len(named), file)
    whole = joined(
        _item(parts, list(map(bytes_of, parts)), file).under(name) for name, parts in named.items()
    )
    companions = [other.name for other in (*ranks, *data.values()) if other.name != file]
    return whole._replace(companions=companions)


def _item(chunks: list[_Chunk], sources: list[ByteSource], file: str) -> Checkpoint:
    first = chunks[0]
    if any(chunk.transformed for chunk in chunks):
        reason = "it was saved through an extension, such as zstd; save it without"
        content = Undecodable(reason, first.dtype, first.shape if first.dtype else None)
        return Checkpoint([SavedTensor(file, None, content)])
    if first.dtype:
        return Checkpoint([SavedTensor(file, None, _tensor(chunks, sources, file))])
    if sources[0].head(2) != b"PK":  # a planner of the user's own may write any bytes
        return Checkpoint([], {"": Blob.of(sources[0].chunks())})
    item = read_zip(Archive(sources[0]))
    return item._replace(tensors=[saved._replace(file=file) for saved in item.tensors])


def _rank_metadata(file: str) -> list[ByteSource]:
    folder, name = os.path.split(file)
    if not _RANK_METADATA.fullmatch(name):
        return []
    ranks = {other.partition(".")[0] for other in store_of(file).entries(folder)}
    # A rank's data is in __RANK_N.distcp.
    numbers = {match[1] for rank in ranks if (match := re.fullmatch(r"(__\d+)(_\d+)?", rank))}
    names = [f"{number}.metadata" for number in sorted(numbers, key=natural_order)]
    return list(open_companions(file, names).values())


def _chunks(index: ByteSource) -> Iterator[_Chunk]:
    file = index.name

    def sizes(value: object) -> Shape:
        return stated_shape(value.args[0] if isinstance(value, Call) else value, file, "a chunk")

    try:
        root = _attributes(load_only_pickle(index))
        ranges = {}
        for key, value in root["storage_data"].pairs:
            key, value = _attributes(key), _attributes(value)
            path, start, length = value["relative_path"], value["offset"], value["length"]
            if not (type(key["fqn"]) is type(path) is str and is_count(start) and is_count(length)):
                raise TypeError
            corner = () if key.get("offset") is None else sizes(key["offset"])
            ranges[key["fqn"], corner] = path, start, length, "transform_descriptors" in value
        for name, item in root["state_dict_metadata"].pairs:
            if not isinstance(name, str):
                raise TypeError
            if item.name.endswith(".BytesStorageMetadata"):
                yield _Chunk(name, None, (), (), (), *ranges.pop((name, ())))
                continue
            tensor = _attributes(item)
            dtype, shape = _dtype_name(tensor["properties"]), sizes(tensor["size"])
            boxes = [
                (sizes(c["offsets"]), sizes(c["sizes"])) for c in map(_attributes, tensor["chunks"])
            ]
            if not boxes or any(len(part) != len(shape) for box in boxes for part in box):
                raise ValueError
            # Ranks that have nothing of a tensor may state empty chunks, with one corner for all.
            for corner, lengths in [box for box in boxes if prod(box[1])] or boxes[:1]:
                yield _Chunk(name, dtype, shape, corner, lengths, *ranges.pop((name, corner)))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise damaged(file, "it does not say where each chunk of each tensor lies") from None


def _attributes(instance: Call) -> dict[str, Any]:
    fields: dict[str, Any] = instance.state.fields()
    return {key: value for key, value in fields.items() if value is not None}


def _dtype_name(properties: Call) -> str:
    match properties.state:
        case (Global() as dtype, *_):
            return dtype.name.removeprefix("torch.")
    raise ValueError


def _check_ranges(chunks: list[_Chunk], data: dict[str, ByteSource], file: str) -> None:
    ends: dict[str, int] = defaultdict(int)
    first_lost: dict[str, str] = {}
    for chunk in sorted(chunks, key=lambda chunk: chunk.start):
        if chunk.start < ends[chunk.file]:
            raise damaged(file, f"the bytes of '{chunk.name}' overlap another tensor's")
        ends[chunk.file] = chunk.start + chunk.length
        if ends[chunk.file] > data[chunk.file].size:
            first_lost.setdefault(chunk.file, chunk.name)
    if first_lost:
        (short, name), *others = first_lost.items()
        also = f", and so is {', '.join(other for other, _ in others[:20])}" * bool(others)
        raise cut_off(data[short].name, ends[short] - data[short].size, f"from '{name}' on{also}")
    elements = sum(prod(chunk.sizes) for chunk in chunks)
    check_expansion(elements, sum(source.size for source in data.values()), file)


def _by_name(chunks: list[_Chunk]) -> dict[str, list[_Chunk]]:
    """What several ranks saved without consulting may differ, so the second copy is NAME#2."""
    copies: Counter[tuple[str, Shape]] = Counter()
    named = defaultdict(list)
    filled = {chunk.name for chunk in chunks if prod(chunk.sizes)}
    for chunk in chunks:
        if prod(chunk.sizes) or chunk.name not in filled:
            copies[chunk.name, chunk.corner] += 1
            copy = copies[chunk.name, chunk.corner]
            named[chunk.name if copy == 1 else f"{chunk.name}#{copy}"].append(chunk)
    return named


def _tensor(chunks: list[_Chunk], sources: list[ByteSource], file: str) -> Tensor | Undecodable:
    name, dtype_name, shape = chunks[0].name, chunks[0].dtype, chunks[0].shape
    boxes = [chunk.box for chunk in chunks]
    agree = all((chunk.dtype, chunk.shape) == (dtype_name, shape) for chunk in chunks)
    if not agree or not cover_exactly(boxes, shape):
        raise damaged(file, f"the chunks of '{name}' overlap, or leave part of it out")
    if not (dtype := DTYPES.get(dtype_name or "")):
        return Undecodable.of_dtype(dtype_name, shape)

    def open_chunk(number: int) -> Tensor:
        found = [saved.tensor for saved in read_zip(Archive(sources[number])).tensors[:1]]
        if [(tensor.dtype, tensor.shape) for tensor in found] != [(dtype, chunks[number].sizes)]:
            raise damaged(sources[number].name, f"it is not the chunk that {file} describes")
        return found[0]

    storage = TiledStorage(shape, dtype, boxes, open_chunk, sources)
    return Tensor(storage, Layout.dense(shape), dtype)
