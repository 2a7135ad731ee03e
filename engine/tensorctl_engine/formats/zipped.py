"""The formats that are zip archives, told apart by their members' names."""

from __future__ import annotations

from tensorctl_engine.formats.saved import SavedTensor
from tensorctl_engine.io.archive import Archive
from tensorctl_engine.io.damage import UnknownFormatError
from tensorctl_engine.io.source import SourceFile


def read(source: SourceFile) -> list[SavedTensor]:
    archive = Archive(source)
    if not archive.members or any(name.endswith(".npy") for name in archive.members):
        from tensorctl_engine.formats.npz import read_npz

        return read_npz(archive)
    folders = [n.partition("/")[0] for n in archive.members if n.partition("/")[2] == "data.pkl"]
    if len(folders) == 1:
        from tensorctl_engine.formats.torch_zip import read_torch_zip

        return read_torch_zip(archive, folders[0])
    raise UnknownFormatError(
        f"{source.name} is a zip archive, but not one from numpy.savez or torch.save; unpack it"
    )
