"""The lazy tensor that every format yields."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.place import CPU, Place
from tensorctl_engine.core.tensor import Tensor


class Undecodable(NamedTuple):
    """What is known of an entry whose values cannot be read."""

    reason: str
    dtype: str | None = None
    shape: Shape | None = None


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

    @property
    def reference(self) -> str:
        return self.file if self.name is None else f"{self.file}::{self.name}"

    @property
    def tensor(self) -> Tensor:
        if isinstance(self.content, Undecodable):
            raise FileError(f"{self.reference} cannot be decoded: {self.content.reason}")
        return self.content
