"""Making a recording of the tensors that a finding kept."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.core.place import Place
from tensorctl_engine.formats.recording import Recorded, header_of
from tensorctl_engine.io.atomic import atomic_write
from tensorctl_engine.record.watch.outcome import Body

_CHUNK_BYTES = 1 << 20


def check_output(path: str) -> None:
    """Refuse, before a long run, a `path` at which no recording could be put."""
    if not path.lower().endswith(".safetensors"):
        raise UsageError(f"a recording is a safetensors file; end {path} in .safetensors")
    if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise FileError(f"cannot write {path}; name a file in a folder that exists")


def write_recording(path: str, listed: Sequence[Body], data: Path) -> bool:
    """`data` holds the `listed` tensors end to end. Returns whether there were any to write."""
    kept, offset = {}, 0
    for facts in listed:
        with suppress(UsageError):  # a dtype or a place that a recording cannot hold
            kept[facts["name"]] = Recorded(
                name=facts["name"],
                dtype=DType.parse(facts["dtype"]),
                shape=tuple(facts["shape"]),
                place=Place.parse(facts["place"]),
                strides=tuple(facts["strides"]),
                start=offset,
                nbytes=facts["nbytes"],
            )
        offset += facts["nbytes"]
    if not kept:
        return False
    # With the widest elements first, every tensor is aligned.
    stored = sorted(kept.values(), key=lambda tensor: -tensor.dtype.itemsize)
    end = 0
    for tensor in stored:
        kept[tensor.name], end = tensor._replace(start=end), end + tensor.nbytes
    header = header_of(list(kept.values()), [])
    header += b" " * (-len(header) % 8)
    with data.open("rb") as source, atomic_write(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in stored:
            source.seek(tensor.start)
            for done in range(0, tensor.nbytes, _CHUNK_BYTES):
                file.write(source.read(min(_CHUNK_BYTES, tensor.nbytes - done)))
    return True
