"""A folder as one checkpoint: a model's snapshot, or a series of dumps.

Where it holds several things, each name starts with its file's stem, and in a subfolder with that
folder's path. Whatever may hold weights is either read or listed as unread.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorctl_engine.core.errors import FileError, option
from tensorctl_engine.formats.checkpoint import Checkpoint, Unread, joined, some_lines
from tensorctl_engine.formats.opening import hugging_face
from tensorctl_engine.formats.opening.unread import folder_format, is_harmless, may_hold_weights
from tensorctl_engine.formats.raw import Raw
from tensorctl_engine.formats.registry import read_file, row_by_suffix
from tensorctl_engine.formats.shards import (
    INDEX_ENDING,
    NUMBERED_SHARD,
    Shards,
    indexed_shards,
    is_index,
    natural_order,
    numbered_shards,
    read_shards,
)
from tensorctl_engine.formats.side_files import SideFiles
from tensorctl_engine.io.sources import SourceFile
from tensorctl_engine.io.validation import (
    UnknownFormatError,
    UnsupportedFormatError,
    check_tensor_count,
)

_NEVER_RAW = re.compile(r"(?i)^\.|\.(json|txt|md|ya?ml|log|csv)$")
_TOOLS_FOLDERS = {
    *(".git", ".hg", ".svn", ".dvc", ".cache", ".locks", ".huggingface", ".ipynb_checkpoints"),
    *(".venv", ".tox", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".idea", ".vscode"),
    *("__pycache__", "__MACOSX"),
}


class _Listing(NamedTuple):
    """The names in one folder, in natural order, less those that belong to tools."""

    path: str
    files: list[str]
    folders: list[str]
    real_paths: tuple[str, ...]  # its own and those above it, to which a link may lead back

    @classmethod
    def of(cls, path: str, above: tuple[str, ...] = ()) -> _Listing:
        real = os.path.realpath(path)
        names = [] if real in above else sorted(sorted(os.listdir(path)), key=natural_order)
        listing = cls(path, [], [], (*above, real))
        left_out = _TOOLS_FOLDERS | {f"._{name}" for name in names}  # macOS's file attributes
        for name in names:
            if name not in left_out:
                is_folder = os.path.isdir(listing.join(name))
                (listing.folders if is_folder else listing.files).append(name)
        return listing

    def join(self, name: str) -> str:
        return os.path.join(self.path, name)

    def all_files(self) -> Iterator[str]:
        yield from map(self.join, self.files)
        for name in self.folders:
            if os.access(path := self.join(name), os.R_OK):
                yield from _Listing.of(path, self.real_paths).all_files()


def files_in_folder(folder: str) -> list[str]:
    return list(_Listing.of(folder).all_files())


def read_folder(folder: str, raw: Raw | None, skip: Sequence[str]) -> Checkpoint:
    """A file that a glob in `skip` names is left unread, even where it would be an error."""
    reader = _FolderReader(folder, raw, skip)
    reader.visit(folder, "", (), in_model=False)
    if reader.faults:
        advice = f"\n{option('skip')} can name a file to leave out" * reader.could_skip
        raise FileError(some_lines(reader.faults) + advice)
    whole = joined(reader.parts)
    unread = [u for u in reader.unread if os.path.normpath(u.file) not in reader.claimed]
    return whole._replace(
        unread=sorted([*whole.unread, *unread], key=lambda u: u.set_aside),
        side_files=SideFiles(reader.side_files),
    )


class _FolderReader:
    def __init__(self, root: str, raw: Raw | None, skip: Sequence[str]) -> None:
        self.parts: list[Checkpoint] = []
        self.unread: list[Unread] = []
        self.faults: list[str] = []
        self.could_skip = False
        self.side_files: dict[str, str] = {}
        # Files that belong to another, such as an index's shards.
        self.claimed: set[str] = set()
        self._root = root
        self._raw = raw
        self._skip = skip
        self._count = 0

    def visit(self, path: str, prefix: str, above: tuple[str, ...], *, in_model: bool) -> None:
        try:
            listing = _Listing.of(path, above)
        except OSError as error:
            self._leave(path, f"it cannot be listed: {error.strerror}")
            return
        names = [*listing.files, *listing.folders]
        left: dict[str, str] = {}
        if hugging_face.is_cache(path, names):
            snapshot, others = hugging_face.current_snapshot(path)
            for other in others:
                self._leave(other.file, other.reason, other.set_aside)
            self.visit(snapshot, prefix, listing.real_paths, in_model=True)
            names = [name for name in names if name not in hugging_face.CACHE_FOLDERS]
        elif (config := hugging_face.model_config(path, listing.files)) or in_model:
            left, in_model = hugging_face.other_exports(path, names, config or {}), True
        for name, model in left.items():
            self._leave(listing.join(name), f"another export of {model}", set_aside=True)
        wanted = set(names) - set(left)
        for name in filter(wanted.__contains__, listing.files):
            if not row_by_suffix(name) and os.path.isfile(listing.join(name)):
                self.side_files[prefix + name] = listing.join(name)
        before = len(self.unread)
        self._read_files([listing.join(name) for name in listing.files if name in wanted], prefix)
        for name in filter(wanted.__contains__, listing.folders):
            inner = listing.join(name)
            if name.startswith("."):
                self._leave_hidden(inner, listing.real_paths)
            else:
                self.visit(inner, f"{prefix}{name}/", listing.real_paths, in_model=in_model)
        if what := folder_format(listing.files):
            del self.unread[before:]
            self._leave(path, f"it is {what}, which tensorctl does not read")

    def _leave(self, path: str, reason: str, set_aside: bool = False) -> None:
        self.unread.append(Unread(path, reason, set_aside, os.path.relpath(path, self._root)))

    def _leave_hidden(self, folder: str, above: tuple[str, ...]) -> None:
        if os.access(folder, os.R_OK):
            for path in filter(may_hold_weights, _Listing.of(folder, above).all_files()):
                self._leave(path, "it is in a hidden folder, which is read only when it is named")

    def _is_skipped(self, path: str, suffix: str = "") -> bool:
        return any(
            Unread(path, "", name=os.path.relpath(path, self._root)).named_by(glob)
            for glob in self._skip
            if glob.endswith(suffix)
        )

    def _is_claimed(self, path: str) -> bool:
        return os.path.normpath(path) in self.claimed

    def _read_files(self, paths: list[str], prefix: str) -> None:
        """The files of one folder. Which of them belong to another is known once all are read."""
        results: dict[str, Checkpoint | FileError] = {}
        models = self._sharded_models(paths, results)
        for path in paths:
            if path not in results and (path in models or not self._is_claimed(path)):
                try:
                    found = read_shards(models[path]) if path in models else self._read(path)
                except FileError as error:
                    results[path] = error
                else:
                    results[path] = found
                    self.claimed.update(os.path.normpath(p) for p in found.companions if p != path)
                    self._count += len(found.tensors)
                    check_tensor_count(self._count, self._root)
        read = {}
        for path, result in results.items():
            if path in models or not self._is_claimed(path):
                if isinstance(result, Checkpoint):
                    read[path] = result
                elif not self._is_spare_index(path, models, results):
                    self._judge(path, result, is_model=path in models)
        self.parts += _named(read, prefix)

    def _sharded_models(
        self, paths: list[str], results: dict[str, Checkpoint | FileError]
    ) -> dict[str, Shards]:
        """The shards of each index, and of each numbered series under its first file's path."""
        models: dict[str, Shards] = {}
        for path in filter(is_index, paths):
            try:
                models[path] = indexed_shards(SourceFile(path))
            except FileError as error:
                models[path], results[path] = {}, error
            self.claimed.update(map(os.path.normpath, models[path]))
        listed = {_series(shard): index for index, shards in models.items() for shard in shards}
        indexes = {_unindexed(index): index for index, shards in models.items() if shards}
        series: dict[str, list[str]] = {}
        for path in paths:
            if _is_numbered(path) and not self._is_claimed(path):
                if index := listed.get(_series(path)):
                    results[path] = UnsupportedFormatError(
                        f"{path} is a shard that {index} leaves out"
                    )
                elif index := indexes.get(NUMBERED_SHARD.sub("", path)):
                    results[path] = Checkpoint([])
                    self._leave(path, f"it is not among the shards of {index}", set_aside=True)
                else:
                    series.setdefault(_series(path), []).append(path)
        for members in series.values():
            models[members[0]] = numbered_shards(members)
            self.claimed.update(map(os.path.normpath, members[1:]))
        return models

    def _read(self, path: str) -> Checkpoint:
        if not os.path.isfile(path):
            what = "no regular file" if os.path.exists(path) else "a broken link"
            raise UnknownFormatError(f"{path} is {what}; restore it")
        # A glob for tensors, such as *norm*, may match a sound file too, and must not hide it.
        if row_by_suffix(path) and self._is_skipped(path, os.path.splitext(path)[1]):
            self._leave(path, f"{option('skip')} names it")
            return Checkpoint([])
        never_raw = _NEVER_RAW.search(os.path.basename(path)) and not _must_read(path)
        return read_file(SourceFile(path), None if never_raw else self._raw)

    def _is_spare_index(
        self, path: str, models: dict[str, Shards], results: dict[str, Checkpoint | FileError]
    ) -> bool:
        """A download of one format often brings the other format's index too, without any shard."""
        if not models.get(path) or any(map(os.path.lexists, models[path])):
            return False
        for other, found in results.items():
            if isinstance(found, Checkpoint) and found.tensors and _model(other) == _model(path):
                self._leave(path, f"another export of {os.path.basename(other)}", set_aside=True)
                return True
        return False

    def _judge(self, path: str, error: FileError, *, is_model: bool) -> None:
        """A file that gave an error is a fault, or is unread, or is nothing to do with weights."""
        unknown = isinstance(error, UnknownFormatError)
        if is_model:
            is_fault = True
        elif isinstance(error, UnsupportedFormatError) or (unknown and is_harmless(path)):
            is_fault = False
        elif row := row_by_suffix(path):
            is_fault = row.must_read
        else:
            is_fault = not unknown
        if is_fault and not self._is_skipped(path):
            self.faults.append(str(error))
            self.could_skip |= not is_model
        elif is_fault or may_hold_weights(path) or (row_by_suffix(path) and not unknown):
            self._leave(path, re.sub(f"^{re.escape(path)} ", "it ", str(error)))


def _named(read: dict[str, Checkpoint], prefix: str) -> Iterator[Checkpoint]:
    held = [path for path, found in read.items() if found.tensors]
    models = Counter(map(_model, held))
    first: dict[str, str] = {}
    for path, found in read.items():
        stem = _stem(path)
        if found.tensors and models[model := _model(path)] > 1:
            if not _must_read(_unindexed(path)):
                stem = os.path.basename(path)
            elif first.setdefault(model, path) != path:
                raise FileError(
                    f"{first[model]} and {path} both hold '{model}'; name the one to read"
                )
        is_alone = held == [path] and found.tensors[0].name is not None
        yield found.under("" if is_alone else stem, prefix)


def _must_read(path: str) -> bool:
    return bool((row := row_by_suffix(path)) and row.must_read)


def _is_numbered(path: str) -> bool:
    return bool(NUMBERED_SHARD.search(os.path.basename(path)) and row_by_suffix(path))


def _series(path: str) -> str:
    """What the shards `-N-of-M` of one model have in common."""
    folder, name = os.path.split(os.path.normpath(path))
    return os.path.join(folder, NUMBERED_SHARD.sub(r"/\2", name, count=1))


def _unindexed(path: str) -> str:
    """For an index, the file that it stands for: a.bin.index.fp16.json gives a.fp16.bin."""
    return INDEX_ENDING.sub(r"\2\1", path)


def _stem(path: str) -> str:
    name = NUMBERED_SHARD.sub("", _unindexed(os.path.basename(path)), count=1)
    if name.endswith(".pdopt"):  # Paddle saves model.pdopt beside model.pdparams
        return name
    row = row_by_suffix(name)
    suffixes = [s for s in row.suffixes.split() if name.lower().endswith(s)] if row else [""]
    return name[: len(name) - len(suffixes[0])]


def _model(path: str) -> str:
    return _stem(path).removeprefix("pytorch_")
