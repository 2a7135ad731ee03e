"""What every reader returns: lazy tensors, what lies beside them, and what was left unread."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import NamedTuple, Protocol

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.place import CPU, Place
from tensorctl_engine.core.tensor import Tensor


class Undecodable(NamedTuple):
    """What is known of an entry whose values cannot be read."""

    reason: str
    dtype: str | None = None
    shape: Shape | None = None


class Encoding(Protocol):
    """How a tensor is stored, where that is not one element after another."""

    @property
    def name(self) -> str: ...

    @property
    def stored_bytes(self) -> int: ...


class SavedTensor(NamedTuple):
    """One entry of a file. No value is read until the tensor's blocks are."""

    file: str
    name: str | None
    content: Tensor | Undecodable
    saved_place: Place = CPU
    # Equal for entries of one file that are views of one storage; None where nothing is shared.
    storage_key: Hashable | None = None
    # Something that the reader had to assume, and that the user should be told.
    note: str | None = None
    # The names of all the views of its storage, its own included, where there are several.
    storage_views: Sequence[str | None] = ()
    encoding: Encoding | None = None
    # The strides that it had in its program, where a recording noted them.
    saved_strides: tuple[int, ...] | None = None

    @property
    def reference(self) -> str:
        return self.file if self.name is None else f"{self.file}::{self.name}"

    @property
    def tensor(self) -> Tensor:
        if isinstance(self.content, Undecodable):
            raise FileError(f"{self.reference} cannot be decoded: {self.content.reason}")
        return self.content


class Blob(NamedTuple):
    """Bytes, long text or a long list, which is known by its size in bytes and its hash."""

    size: int
    sha256: str

    @classmethod
    def of(cls, chunks: Iterable[bytes]) -> Blob:
        import hashlib  # it loads OpenSSL, which most files do not need

        size, digest = 0, hashlib.sha256()
        for chunk in chunks:
            size += len(chunk)
            digest.update(chunk)
        return cls(size, digest.hexdigest())

    def __str__(self) -> str:
        return f"{self.size:,} bytes, sha256 {self.sha256[:16]}"


MetadataValue = str | int | float | bool | Blob | None


class Unread(NamedTuple):
    """A file or folder that may hold weights, and that was not read."""

    file: str
    reason: str
    # Whether it is another export or version of what was read, and so does not hold up a gate.
    set_aside: bool = False

    def named_by(self, glob: str) -> bool:
        """Whether `glob` matches its path, or the end of its path from any folder on."""
        parts, glob = os.path.normpath(self.file).split(os.sep), os.path.normpath(glob)
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return any(tail == glob or fnmatchcase(tail, glob) for tail in tails)


class UnreadWeightsError(FileError):
    """A verdict was asked for while something that may hold weights is unread."""


class Checkpoint(NamedTuple):
    """All that a file or folder holds."""

    tensors: Sequence[SavedTensor]
    metadata: Mapping[str, MetadataValue] = MappingProxyType({})
    notes: Sequence[str] = ()
    unread: Sequence[Unread] = ()
    # The paths of other files that belong to the one that was read, such as its external data.
    companions: Sequence[str] = ()

    def require_all_read(self, skip: Sequence[str] = ()) -> None:
        """Refuse a gate while weights are unread, but for the files that a glob in `skip` names."""
        left = [u for u in self.unread if not u.set_aside and not any(map(u.named_by, skip))]
        if left:
            listed = "; ".join(f"{unread.file} ({unread.reason})" for unread in left[:20])
            more = f"; and {len(left) - 20:,} more" * (len(left) > 20)
            raise UnreadWeightsError(
                f"there is no verdict while weights may be unread: {listed}{more}; "
                "make each readable, or skip it by name"
            )
