"""Writing one tensor's values, in C order, as .npy or safetensors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np

from tensorctl_engine.backends.host.numerics import for_widening
from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.io.atomic import atomic_write
from tensorctl_engine.ops.creation import new_tensor
from tensorctl_engine.runtime import parallel, progress

_CHUNK_BYTES = 8 << 20


def format_for(path: str, dtype: DType | None = None) -> str:
    """The suffix of the format that `path` gets, once it is known to have a name for `dtype`."""
    can_name = {
        ".npy": dtype is None or not dtype.from_ml_dtypes,
        ".safetensors": dtype is None or dtype.safetensors is not None,
    }
    suffix = os.path.splitext(path)[1].lower()
    fitting = [known for known, fits in can_name.items() if fits]
    if path == "-":
        return fitting[0]
    if suffix not in can_name:
        raise UsageError(f"cannot tell the format of {path}; end it in .npy or .safetensors")
    if not can_name[suffix]:
        raise UsageError(f"{suffix} has no name for {dtype}; write a {fitting[0]} file")
    return suffix


def save(tensor: Tensor, path: str | os.PathLike[str], name: str | None = None) -> None:
    """Write a .npy or .safetensors file, whole or not at all. Only safetensors keeps `name`."""
    with saving(tensor, path, name):
        pass


@contextmanager
def saving(tensor: Tensor, path: str | os.PathLike[str], name: str | None = None) -> Iterator[None]:
    """`save`, but the file gets its name only once the block ends without an error."""
    suffix = format_for(os.fspath(path), tensor.dtype)
    with atomic_write(path) as stream:
        if tensor.nbytes > _CHUNK_BYTES and hasattr(os, "posix_fallocate"):
            # Writing into reserved blocks is a third faster. A full disk shows in the write too.
            with suppress(OSError):
                os.posix_fallocate(stream.fileno(), 0, _stored_bytes(tensor))
        write(tensor, stream, suffix, name)
        stream.flush()
        yield


def write(tensor: Tensor, stream: BinaryIO, suffix: str, name: str | None = None) -> None:
    if suffix == ".npy":
        header = {"descr": tensor.dtype.numpy.str, "fortran_order": False, "shape": tensor.shape}
        np.lib.format.write_array_header_1_0(stream, header)
    else:
        stream.write(_safetensors_header(tensor, name))
    write_values(tensor, stream, tensor.dtype.stored_bits)


def write_values(tensor: Tensor, stream: BinaryIO, bits: int = 8) -> None:
    """With `bits` under 8, elements are packed from the lowest bit up."""

    def dense_chunk(box: Box) -> Array:
        part = for_widening(tensor.window(box))
        if not (part.contiguous and part.place.on_host and part.storage.address is not None):
            part = new_tensor(part, layout="dense")
        return part.read().reshape(-1).view(np.uint8)

    chunks = memory_boxes(
        Layout.dense(tensor.shape), _CHUNK_BYTES // (tensor.dtype.itemsize if bits >= 8 else 8)
    )
    spare = np.empty(0, np.uint8)
    with progress.task("writing", tensor.nbytes) as advance:
        for chunk in parallel.imap(dense_chunk, chunks, max_threads=2):
            if bits < 8:
                digits = np.unpackbits(chunk[:, None], axis=1, count=bits, bitorder="little")
                digits = np.concatenate([spare, digits.reshape(-1)])
                digits, spare = np.split(digits, [digits.size // 8 * 8])
                stream.write(np.packbits(digits, bitorder="little").data)
            else:
                stream.write(chunk.data)
            advance(chunk.size)


def _stored_bytes(tensor: Tensor) -> int:
    nbytes, odd_bits = divmod(tensor.size * tensor.dtype.stored_bits, 8)
    if odd_bits:
        raise UsageError(
            f"safetensors cannot hold {tensor.size:,} elements of {tensor.dtype}, "
            "as they end inside a byte; write them as a wider dtype"
        )
    return nbytes


def _safetensors_header(tensor: Tensor, name: str | None) -> bytes:
    import json

    entry = {
        "dtype": tensor.dtype.safetensors,
        "shape": tensor.shape,
        "data_offsets": [0, _stored_bytes(tensor)],
    }
    # The format keeps this one name for itself.
    text = json.dumps({"tensor" if name in (None, "__metadata__") else name: entry}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
