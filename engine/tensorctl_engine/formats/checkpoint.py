"""What every reader returns: lazy tensors, what lies beside them, and what was left unread."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import combinations
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorctl_engine.core.errors import FileError, option
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.place import CPU, Place
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.io.sources import ByteSource

if TYPE_CHECKING:
    from tensorctl_engine.formats.encodings.encoding import Encoding
    from tensorctl_engine.formats.run_facts import RunFacts
    from tensorctl_engine.formats.settings.graph import Graph


class Undecodable(NamedTuple):
    """What is known of an entry whose values cannot be read."""

    reason: str
    dtype: str | None = None
    shape: Shape | None = None

    @classmethod
    def of_dtype(cls, name: str | None, shape: Shape) -> Undecodable:
        return cls(f"the dtype {name} is not supported", name, shape)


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
    # How it is stored, where that is not one element after another.
    encoding: Encoding | None = None
    # The bits that an element takes in its file, where its dtype has more.
    narrow_bits: int | None = None
    # The strides that it had in its program, where a recording noted them.
    saved_strides: tuple[int, ...] | None = None
    format: str | None = None  # the module that read it, such as "gguf"
    # Where its dtype and shape share a checksum with its values, as in a member of an .npz.
    header_source: ByteSource | None = None

    def verify_header(self) -> None:
        """For a verdict that rests on the header alone. It is free once the values are read."""
        if self.header_source:
            self.header_source.verify()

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


def text_or_blob(source: ByteSource) -> str | Blob:
    if source.size > 4096:
        return Blob.of(source.chunks())
    return source.read(0, source.size).decode(errors="backslashreplace")


MetadataValue = str | int | float | bool | Blob | None


class Unread(NamedTuple):
    """A file or folder that may hold weights, and that was not read."""

    file: str
    reason: str
    # Whether it is another export or version of what was read, and so does not hold up a gate.
    set_aside: bool = False
    name: str | None = None  # its path inside the folder that was read

    def named_by(self, glob: str) -> bool:
        """Whether `glob` is its path, or matches its name or that of a folder that it lies in."""
        parts = (self.name or os.path.basename(self.file)).split(os.sep)
        names = ["/".join(parts[a:b]) for a, b in combinations(range(len(parts) + 1), 2)]
        glob = os.path.normpath(glob)
        is_path = os.path.abspath(glob) == os.path.abspath(self.file)
        return is_path or any(name == glob or fnmatchcase(name, glob) for name in names)


class Checkpoint(NamedTuple):
    """All that a file or folder holds."""

    tensors: Sequence[SavedTensor]
    metadata: Mapping[str, MetadataValue] = MappingProxyType({})
    notes: Sequence[str] = ()
    unread: Sequence[Unread] = ()
    # The paths of other files that belong to the one that was read, such as its external data.
    companions: Sequence[str] = ()
    # A folder's files that hold no tensors, such as config.json, by their paths within it.
    side_files: Mapping[str, ByteSource] = MappingProxyType({})
    # The same for the folder of a file that was named alone. They say how to read that file,
    # but are no part of it.
    beside: Mapping[str, ByteSource] = MappingProxyType({})
    # The members of an archive that hold the model's code, such as TorchScript's.
    code: Mapping[str, ByteSource] = MappingProxyType({})
    # Each ONNX model's graph, by what its tensors' names start with: "" for a file named alone.
    graphs: Mapping[str, Graph] = MappingProxyType({})
    # Each GGUF's keys in full, in the same way. Long lists are read when they are asked for.
    gguf_keys: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    # The numbers, booleans and lists of them that a checkpoint holds beside its tensors.
    numbers: Mapping[str, Array] = MappingProxyType({})
    recording: RunFacts | None = None  # what a recording knows of its run

    def under(self, stem: str, folder: str = "") -> Checkpoint:
        """With each name after `folder` and, where it is not empty, `stem` and a dot."""
        dot = "." * bool(stem)

        def named(name: str | None) -> str:
            return folder + (stem + dot + name if name else stem)

        prefix = folder + stem + dot
        return self._replace(
            tensors=[saved._replace(name=named(saved.name)) for saved in self.tensors],
            metadata={named(name): value for name, value in self.metadata.items()},
            numbers={named(name): value for name, value in self.numbers.items()},
            code={named(name): source for name, source in self.code.items()},
            graphs={prefix + start: graph for start, graph in self.graphs.items()},
            gguf_keys={prefix + start: keys for start, keys in self.gguf_keys.items()},
        )

    def require_all_read(self, skip: Sequence[str] = ()) -> None:
        """Refuse a gate while weights are unread, but for the files that a glob in `skip` names."""
        left = [u for u in self.unread if not u.set_aside and not any(map(u.named_by, skip))]
        if left:
            raise FileError(
                f"there is no verdict while weights may be unread; "
                f"make each readable, or name it with {option('skip')}:{listed(left)}"
            )


def listed(unread: Sequence[Unread]) -> str:
    """One line for each, to end a message."""
    return "\n" + some_lines([f"{one.file}: {one.reason}" for one in dict.fromkeys(unread)])


def some_lines(lines: Sequence[str], most: int = 20) -> str:
    return "\n".join(lines[:most]) + f"\nand {len(lines) - most:,} more" * (len(lines) > most)


def joined(parts: Iterable[Checkpoint]) -> Checkpoint:
    """Several as one. Where two give different values under one name, the later is numbered."""
    every = list(parts)
    metadata: dict[str, MetadataValue] = {}
    numbers: dict[str, Array] = {}
    for count, part in enumerate(every, 1):
        for name, value in part.metadata.items():
            # In a list, NaN equals itself.
            is_free = metadata.get(name, value) in [value]
            metadata[name if is_free else f"{name}#{count}"] = value
        for name, values in part.numbers.items():
            is_free = numbers.get(name, values).tobytes() == values.tobytes()
            numbers[name if is_free else f"{name}#{count}"] = values
    return Checkpoint(
        tensors=[saved for part in every for saved in part.tensors],
        metadata=metadata,
        numbers=numbers,
        notes=[note for part in every for note in part.notes],
        unread=[unread for part in every for unread in part.unread],
        companions=[path for part in every for path in part.companions],
        code={name: source for part in every for name, source in part.code.items()},
        graphs={start: graph for part in every for start, graph in part.graphs.items()},
        # The first part of a split GGUF holds the keys.
        gguf_keys={start: keys for part in every[::-1] for start, keys in part.gguf_keys.items()},
    )
