"""The second step in opening a folder: what each file is. No tensor file is read yet."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorctl_engine.core.errors import FileError, option
from tensorctl_engine.formats.checkpoint import Unread
from tensorctl_engine.formats.opening import hugging_face
from tensorctl_engine.formats.opening.file_names import is_numbered, series_of, unindexed
from tensorctl_engine.formats.opening.harmless import has_harmless_name, is_harmless
from tensorctl_engine.formats.opening.listing import Listing
from tensorctl_engine.formats.registry import must_read, row_by_suffix
from tensorctl_engine.formats.shards import (
    NUMBERED_SHARD,
    Shards,
    indexed_shards,
    is_index,
    numbered_shards,
    renumbered,
)
from tensorctl_engine.io.stores import AccessError, Kind, open_file, store_of

_NEVER_RAW = re.compile(r"(?i)^\.|\.(json|txt|md|ya?ml|log|csv)$")
# One part of a model that was saved in tensor parallel.
_RANK = re.compile(r"(?:consolidated\.|mp_rank_)(\d+)(?:\.pth|_\w+|_model_states\.pt)?")
# Formats that are folders of many files and are not read, by a file that marks them.
_FOLDER_MARKERS = {
    "an Orbax checkpoint": {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"},
    "a Zarr store": {".zarray", ".zgroup", "zarr.json"},
    "a TensorFlow SavedModel": {"saved_model.pb"},
}


class Item(NamedTuple):
    """Something to read: a file, or shards under the path of their index or of the first."""

    path: str
    kind: Kind
    shards: Shards | None = None
    may_be_raw: bool = False


class Group(NamedTuple):
    """The items of one folder."""

    prefix: str  # what its tensors' names start with, such as "unet/"
    items: list[Item]
    in_unread_folder: bool  # so that its files need not be listed as unread one by one


@dataclass
class Plan:
    """Each file of a folder is an item, a shard of one, unread, or harmless."""

    groups: list[Group] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    side_files: dict[str, str] = field(default_factory=dict)  # paths, by their names in the model


class _Position(NamedTuple):
    """What a folder inherits from those above it."""

    prefix: str = ""
    in_model: bool = False
    in_hidden_folder: bool = False
    in_unread_folder: bool = False


def classify(root: Listing, *, raw: bool, skip: Sequence[str]) -> Plan:
    """With `raw`, a file of no format is a dump. `skip` has globs for files to leave unread."""
    classifier = _Classifier(root.path, raw, skip)
    classifier.add_folder(root, _Position())
    return classifier.plan


def unread_in(root: str, path: str, reason: str, *, set_aside: bool = False) -> Unread:
    """`path` as an unread file of the folder `root`. A `reason` that starts with it says "it"."""
    if reason.startswith(f"{path} "):
        reason = "it" + reason.removeprefix(path)
    return Unread(path, reason, set_aside, os.path.relpath(path, root))


class _Classifier:
    def __init__(self, root: str, raw: bool, skip: Sequence[str]) -> None:
        self.plan = Plan()
        self._root = root
        self._raw = raw
        self._skip = skip
        self._shards: set[str] = set()  # the paths that an index or a series stands for

    def add_folder(self, folder: Listing, position: _Position) -> None:
        if what := _folder_format(folder.files):
            if not position.in_unread_folder:
                self._leave(folder.path, f"it is {what}, which tensorctl does not read")
            position = position._replace(in_unread_folder=True)
        if position.in_hidden_folder:
            self._leave_hidden(folder)
        else:
            if hugging_face.is_cache(folder):
                self._add_snapshot(folder, position)
                folder = folder.without(hugging_face.CACHE_FOLDERS)
            elif (config := hugging_face.model_config(folder)) or position.in_model:
                folder = self._as_its_loader_sees(folder, config)
                position = position._replace(in_model=True)
            self._leave_absent_ranks(folder)
            self._add_files(folder, position)
        for name in folder.folders:
            self._add_subfolder(folder, name, position)

    def _add_subfolder(self, folder: Listing, name: str, position: _Position) -> None:
        try:
            inner = folder.inner(name)
        except AccessError as error:
            self._leave(folder.join(name), str(error))
            return
        is_hidden = position.in_hidden_folder or name.startswith(".")
        prefix = f"{position.prefix}{name}/"
        self.add_folder(inner, position._replace(prefix=prefix, in_hidden_folder=is_hidden))

    def _add_snapshot(self, cache: Listing, position: _Position) -> None:
        snapshot, others = hugging_face.current_snapshot(cache)
        for other in others:
            self._leave(other.file, other.reason, set_aside=other.set_aside)
        self.add_folder(Listing.of(snapshot, cache.real_paths), position._replace(in_model=True))

    def _as_its_loader_sees(
        self, folder: Listing, config: hugging_face.ModelConfig | None
    ) -> Listing:
        if config and (wanted := hugging_face.missing_weights(folder, config)):
            self._leave(
                folder.join(config.name),
                f"its loader would find no weights, as there is no {wanted} and no index of shards",
            )
        exports = hugging_face.other_exports(folder, config)
        for name, model in exports.items():
            self._leave(folder.join(name), f"another export of {model}", set_aside=True)
        return folder.without(set(exports))

    def _leave_absent_ranks(self, folder: Listing) -> None:
        """Ranks count from 0, so a gap shows. That the last ones are absent does not."""
        names = set(folder.names)
        for rank in filter(None, map(_RANK.fullmatch, folder.names)):
            if int(rank[1]) and (previous := renumbered(rank, int(rank[1]) - 1)) not in names:
                self._leave(folder.join(previous), f"it is missing, though {rank[0]} is there")

    def _leave_hidden(self, folder: Listing) -> None:
        for name, kind in folder.files.items():
            if not is_harmless(path := folder.join(name), kind):
                self._leave(path, "it is in a hidden folder, which is read only when it is named")

    def _add_files(self, folder: Listing, position: _Position) -> None:
        for name, kind in folder.files.items():
            if not row_by_suffix(name) and kind is not Kind.SPECIAL:
                self.plan.side_files[position.prefix + name] = folder.join(name)
        kinds = {folder.join(name): kind for name, kind in folder.files.items()}
        found = store_of(folder.path).each(lambda path: self._item(path, kinds[path]), kinds)
        items = self._with_shards_joined([item for item in found if item])
        items = [item for item in items if not self._leaves_on_request(item)]
        self.plan.groups.append(Group(position.prefix, items, position.in_unread_folder))

    def _item(self, path: str, kind: Kind) -> Item | None:
        """None for a harmless file. An index comes with no shards yet."""
        if not has_harmless_name(path) and is_index(path, kind):
            return Item(path, kind, shards={})
        if self._raw and (must_read(path) or not _NEVER_RAW.search(os.path.basename(path))):
            return Item(path, kind, may_be_raw=True)
        return None if is_harmless(path, kind) else Item(path, kind)

    def _with_shards_joined(self, items: list[Item]) -> list[Item]:
        """With one item for each index, and one for each numbered series that has none."""
        indexes = [item.path for item in items if item.shards is not None]
        models = {index: self._shards_of(index) for index in indexes}
        self._shards.update(shard for shards in models.values() for shard in shards)
        index_of_series = {series_of(s): index for index, shards in models.items() for s in shards}
        index_of_model = {unindexed(index): index for index, shards in models.items() if shards}
        series: dict[str, list[str]] = defaultdict(list)
        for path in (item.path for item in items):
            if is_numbered(path) and path not in self._shards:
                self._shards.add(path)
                if index := index_of_series.get(series_of(path)):
                    self._leave(path, f"it is a shard that {index} leaves out")
                elif index := index_of_model.get(NUMBERED_SHARD.sub("", path)):
                    self._leave(path, f"it is not among the shards of {index}", set_aside=True)
                else:
                    series[series_of(path)].append(path)
        models |= {members[0]: numbered_shards(members) for members in series.values()}
        return [
            item._replace(shards=models.get(item.path))
            for item in items
            if item.path in models or item.path not in self._shards
        ]

    def _shards_of(self, index: str) -> Shards:
        try:
            return indexed_shards(open_file(index))
        except FileError as error:
            unread = unread_in(self._root, index, str(error))
            if any(map(unread.named_by, self._skip)):
                self.plan.unread.append(unread)
            else:
                self.plan.faults.append(str(error))
            return {}

    def _leaves_on_request(self, item: Item) -> bool:
        """A glob for tensors, such as *norm*, may match a sound file too, and must not hide it."""
        if not self._skip or item.shards is not None or not row_by_suffix(item.path):
            return False
        unread = unread_in(self._root, item.path, f"{option('skip')} names it")
        suffix = os.path.splitext(item.path)[1]
        is_named = any(unread.named_by(glob) for glob in self._skip if glob.endswith(suffix))
        if is_named:
            self.plan.unread.append(unread)
        return is_named

    def _leave(self, path: str, reason: str, *, set_aside: bool = False) -> None:
        self.plan.unread.append(unread_in(self._root, path, reason, set_aside=set_aside))


def _folder_format(names: Collection[str]) -> str | None:
    return next((what for what, marks in _FOLDER_MARKERS.items() if marks & {*names}), None)
