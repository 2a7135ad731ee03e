"""From the library's list of datasets to lazy tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from tensorctl_engine.core.blocks import block_shape, boxes
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.storage import Storage
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.checkpoint import (
    Blob,
    Checkpoint,
    MetadataValue,
    SavedTensor,
    Undecodable,
    Unread,
    joined,
)
from tensorctl_engine.formats.hdf5 import helper
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import ByteSource, StreamedSource
from tensorctl_engine.io.tiles import TiledStorage
from tensorctl_engine.io.validation import check_expansion

if TYPE_CHECKING:
    from tensorctl_engine.io.archive import Archive

_BLOCK_BYTES = 1 << 22
_BLOCK_CHUNKS = 4096  # the library takes some KB for each chunk in a read


class Dataset(NamedTuple):
    path: bytes  # with no soft link in it
    address: int  # the same for every link to it
    dtype: DType
    shape: Shape
    swapped: bool
    # Where its values lie as a plain array, or None if only the library can give them.
    start: int | None
    chunk: Shape  # the least that is worth asking the library for


class Listing(NamedTuple):
    datasets: list[tuple[str, Dataset | Undecodable]]
    metadata: dict[str, MetadataValue]
    numbers: dict[str, Array]  # the attributes that are nothing else, in full
    # The name of each link to another file, and that file.
    external_links: list[tuple[str, str]]


def read(source: ByteSource) -> Checkpoint:
    return _read(source, source.name)


def read_zip(archive: Archive) -> Checkpoint:
    """Keras keeps the weights in one member or, if asked to shard them, in several."""
    sources = {member: archive.open(member) for member in archive.members}
    return joined(
        _read(source, archive.source.name)
        if member.endswith(".h5")
        else Checkpoint([], {member: Blob.of(source.chunks())})
        for member, source in sources.items()
    )


def _read(source: ByteSource, file: str) -> Checkpoint:
    listing: Listing = helper.call(source, "listing")
    found = [dataset for _, dataset in listing.datasets if isinstance(dataset, Dataset)]
    check_expansion(sum(prod(d.shape) * d.dtype.itemsize for d in found), source.size, file)
    tensors = []
    for name, dataset in listing.datasets:
        if isinstance(dataset, Undecodable):
            tensors.append(SavedTensor(file, name, dataset))
        else:
            storage = _storage(source, dataset, name)
            content = Tensor(storage, Layout.dense(dataset.shape), dataset.dtype)
            tensors.append(SavedTensor(file, name, content, storage_key=(source, dataset.address)))
    unread = [
        Unread(
            os.path.join(os.path.dirname(file), other),
            f"'{name}' in {file} links to it, and such links are not followed",
        )
        for name, other in listing.external_links
    ]
    return Checkpoint(tensors, listing.metadata, unread=unread, numbers=listing.numbers)


def _storage(source: ByteSource, dataset: Dataset, name: str) -> Storage:
    shape, dtype, chunk = dataset.shape, dataset.dtype, dataset.chunk
    nbytes = prod(shape) * dtype.itemsize
    if dataset.start is not None:
        source.check_reaches(dataset.start + nbytes, f"'{name}'")
        return FileStorage(source, dataset.start, nbytes, swapped=dataset.swapped)
    # Blocks of whole chunks, so that each chunk is unpacked once.
    grid = Layout.dense([-(-length // step) for length, step in zip(shape, chunk, strict=True)])
    fitting = _BLOCK_BYTES // (prod(chunk) * dtype.itemsize)
    counts = block_shape([grid], min(max(1, fitting), _BLOCK_CHUNKS))
    block = tuple(count * step for count, step in zip(counts, chunk, strict=True))
    blocks = list(boxes(shape, block))

    def unpack() -> Iterator[bytes]:
        return (helper.call(source, "values", dataset.path, box) for box in blocks)

    in_order = counts[1:] == grid.shape[1:] or not nbytes
    stream = StreamedSource(f"{source.name}::{name}", nbytes, unpack, sequential=in_order)
    cells = FileStorage(stream, 0, nbytes, swapped=dataset.swapped)
    if in_order:
        return cells
    layouts = [Layout.dense([cut.stop - cut.start for cut in box]) for box in blocks]
    starts = [0, *accumulate(layout.size for layout in layouts)]

    def open_tile(number: int) -> Tensor:
        return Tensor(cells, layouts[number]._replace(offset=starts[number]), dtype)

    return TiledStorage(shape, dtype, blocks, open_tile)
