"""NumPy's .npz: a zip archive of .npy files, stored or deflated."""

from __future__ import annotations

from tensorctl_engine.formats.npy import read_array
from tensorctl_engine.formats.saved import SavedTensor, Undecodable
from tensorctl_engine.io.archive import Archive


def read_npz(archive: Archive) -> list[SavedTensor]:
    file = archive.source.name
    return [
        read_array(archive.open(member, sequential=True), file, member.removesuffix(".npy"))
        if member.endswith(".npy")
        else SavedTensor(file, member, Undecodable("this member is not a .npy array"))
        for member in archive.members
    ]
