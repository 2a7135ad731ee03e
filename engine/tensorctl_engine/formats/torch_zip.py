"""What torch.save writes since PyTorch 1.6: a zip archive of a pickle and its storages."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Blob, Checkpoint, SavedTensor
from tensorctl_engine.formats.pickle.objects import DICT, Call
from tensorctl_engine.formats.pickle.torch_tensors import StorageRecord, TorchDecoder
from tensorctl_engine.formats.pickle.unpickler import load_only_pickle
from tensorctl_engine.formats.pickle.walk import read_objects
from tensorctl_engine.io.archive import Archive
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import UnsupportedFormatError, damaged

# Members that describe the file, not the model. Any other, such as an extra file, is a blob.
_BOOKKEEPING = re.compile(r"\..*|byteorder|version|(data|constants)(/.*|\.pkl)|.*debug_pkl")


def read_zip(archive: Archive) -> Checkpoint:
    members = _members(archive)
    file = archive.source.name
    order = members["byteorder"].read(0, 16) if "byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise damaged(file, "its byte order is neither little nor big")

    def read_pickle(stem: str) -> Checkpoint:
        def locate(record: StorageRecord) -> FileStorage:
            if not (source := members.get(member := f"{stem}/{record.key}")):
                raise damaged(file, f"its storage '{_folder(archive)}{member}' is missing")
            if source.size != record.nbytes:
                raise damaged(source.name, f"it has {source.size:,} bytes, not {record.nbytes:,}")
            return FileStorage(source, 0, source.size, swapped=order.decode() != sys.byteorder)

        root = load_only_pickle(members[f"{stem}.pkl"])
        if stem != "data":
            inner, root = root, Call(DICT)
            root[stem] = inner
        return read_objects(root, file, TorchDecoder(file, locate))

    # Frozen TorchScript has its weights among its constants.
    parts = [read_pickle(stem) for stem in ("data", "constants") if f"{stem}.pkl" in members]
    tensors = [saved for part in parts for saved in part.tensors]
    metadata = {name: value for part in parts for name, value in part.metadata.items()}
    viewed = {source for saved in tensors for source in _sources_of(saved)}
    for name, member in members.items():
        if not _BOOKKEEPING.fullmatch(name):
            metadata[name] = Blob.of(member.chunks())
        if member not in viewed:  # no later read would check it
            member.verify()
    numbers = {name: values for part in parts for name, values in part.numbers.items()}
    return Checkpoint(tensors, metadata, numbers=numbers)


def _folder(archive: Archive) -> str:
    return next(iter(archive.members)).partition("/")[0] + "/"


def _members(archive: Archive) -> dict[str, ByteSource]:
    """By their names inside the archive's one folder."""
    folder = _folder(archive)
    if not all(name.startswith(folder) for name in archive.members):
        raise UnsupportedFormatError(
            f"{archive.source.name} is a zip archive of a PyTorch file and more; unpack it"
        )
    # PyTorch can be told to skip checksums, and then writes 0 for each.
    verify = any(info.CRC for info in archive.members.values())
    return {name[len(folder) :]: archive.open(name, verify=verify) for name in archive.members}


def _sources_of(saved: SavedTensor) -> Iterator[object]:
    """What reading its values would read."""
    holder: object = (
        saved.content.storage if isinstance(saved.content, Tensor) and saved.content.size else None
    )
    while holder := getattr(holder, "source", None):
        yield holder
