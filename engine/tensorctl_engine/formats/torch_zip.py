"""What torch.save writes since PyTorch 1.6: a zip archive of a pickle and its storages."""

from __future__ import annotations

import sys
from functools import cache

from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.pickle.objects import DICT, Call
from tensorctl_engine.formats.pickle.torch_tensors import StorageBytes, StorageRecord, TorchDecoder
from tensorctl_engine.formats.pickle.unpickler import load_only_pickle
from tensorctl_engine.formats.pickle.walk import find_tensors
from tensorctl_engine.io.archive import Archive
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import damaged


def read_zip(archive: Archive) -> Checkpoint:
    folder = next(n for n in archive.members if n.endswith("/data.pkl")).partition("/")[0]
    tensors = _read_pickle(archive, folder, "data")
    if f"{folder}/constants.pkl" in archive.members:  # where frozen TorchScript has its weights
        tensors += _read_pickle(archive, folder, "constants")
    return Checkpoint(tensors)


def _read_pickle(archive: Archive, folder: str, stem: str) -> list[SavedTensor]:
    file = archive.source.name
    swapped = _byte_order(archive, folder) != sys.byteorder

    @cache
    def open_storage(key: str) -> ByteSource:
        if (member := f"{folder}/{stem}/{key}") not in archive.members:
            raise damaged(file, f"its storage '{member}' is missing")
        # As in torch.load: a checkpoint that was mapped and changed in place has stale checksums.
        return archive.open(member, verify=False)

    def locate(record: StorageRecord) -> StorageBytes:
        source = open_storage(record.key)
        if source.size != record.nbytes:
            raise damaged(source.name, f"it has {source.size:,} bytes, not {record.nbytes:,}")
        return StorageBytes(source, 0, swapped)

    member = f"{folder}/{stem}.pkl"
    # PyTorch can be told to skip checksums, and then writes 0.
    root = load_only_pickle(archive.open(member, verify=archive.members[member].CRC != 0))
    if stem != "data":
        inner, root = root, Call(DICT)
        root[stem] = inner
    return find_tensors(root, file, TorchDecoder(file, locate))


def _byte_order(archive: Archive, folder: str) -> str:
    if (member := f"{folder}/byteorder") not in archive.members:
        return "little"
    if (order := archive.open(member).head(16)) not in (b"little", b"big"):
        raise damaged(archive.source.name, "its byte order is neither little nor big")
    return order.decode()
