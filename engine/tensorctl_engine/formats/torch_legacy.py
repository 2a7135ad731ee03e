"""PyTorch's older format: five pickles, then each storage as an 8-byte count and its data."""

from __future__ import annotations

import sys

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.pickle.torch_tensors import (
    StorageRecord,
    TorchDecoder,
    storage_record,
)
from tensorctl_engine.formats.pickle.unpickler import Unpickler
from tensorctl_engine.formats.pickle.walk import read_objects
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import cut_off, damaged

_PROTOCOL = 1001
_COUNT_BYTES = 8
_SWAPPED = sys.byteorder == "big"  # this format is little-endian, whichever machine wrote it


def read(source: ByteSource) -> Checkpoint:
    file = source.name
    unpickler = Unpickler(source)
    _magic, protocol, _system, root, keys = (unpickler.load() for _ in range(5))
    if protocol != _PROTOCOL:
        raise damaged(file, f"its protocol is not {_PROTOCOL}")
    records = [storage_record(reference, file) for reference in unpickler.references]
    by_key = {record.key: record for record in records}
    listed = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not listed or sorted(keys) != sorted(by_key):
        raise damaged(file, "its list of storages does not match its tensors")

    starts, end = {}, unpickler.stream.tell()
    for key in keys:
        record = by_key[key]
        count = source.read(end, _COUNT_BYTES)
        stated = int.from_bytes(count, "little") * record.dtype.itemsize
        if len(count) == _COUNT_BYTES and stated != record.nbytes:
            raise damaged(file, f"a storage has {stated:,} bytes, not {record.nbytes:,}")
        starts[key] = end + _COUNT_BYTES
        end = starts[key] + record.nbytes

    def locate(record: StorageRecord) -> FileStorage:
        if record.nbytes != by_key[record.key].nbytes:
            raise damaged(file, "it gives one storage two sizes")
        return FileStorage(source, starts[record.key], record.nbytes, swapped=_SWAPPED)

    checkpoint = read_objects(root, file, TorchDecoder(file, locate))
    if end > source.size:
        raise cut_off(file, end - source.size, f"from {_first_lost(checkpoint, source.size)} on")
    source.check_nothing_after(end)
    return checkpoint


def _first_lost(checkpoint: Checkpoint, size: int) -> str:
    lost = [
        (storage.start, saved.name)
        for saved in checkpoint.tensors
        if saved.name is not None
        and isinstance(saved.content, Tensor)
        and isinstance(storage := saved.content.storage, FileStorage)
        and storage.start + storage.nbytes > size
    ]
    return f"'{min(lost)[1]}'" if lost else "its last storage"
