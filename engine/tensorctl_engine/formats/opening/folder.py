"""A folder as one checkpoint: a model's snapshot, or a series of dumps.

It is listed (`listing.py`), then classified (`classify.py`), and then read here. Whatever is not
known to be harmless is read, or is listed as unread, or is an error.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from tensorctl_engine.core.errors import FileError, option
from tensorctl_engine.formats.checkpoint import Checkpoint, joined, some_lines
from tensorctl_engine.formats.opening.classify import Group, Item, Plan, classify, unread_in
from tensorctl_engine.formats.opening.file_names import model_name, named_by_file
from tensorctl_engine.formats.opening.harmless import has_harmless_name
from tensorctl_engine.formats.opening.listing import Listing
from tensorctl_engine.formats.raw import Raw
from tensorctl_engine.formats.registry import read_file, row_by_suffix
from tensorctl_engine.formats.shards import natural_order, read_shards
from tensorctl_engine.formats.side_files import SideFiles
from tensorctl_engine.io.stores import Kind, kind_of, open_file, store_of
from tensorctl_engine.io.validation import (
    UnknownFormatError,
    UnsupportedFormatError,
    check_tensor_count,
)

Outcome = Checkpoint | FileError


def read_folder(folder: str, raw: Raw | None, skip: Sequence[str]) -> Checkpoint:
    """`raw` says how to read files of no format.

    A file that a glob in `skip` names is left unread, even where it would be an error.
    """
    plan = classify(Listing.of(folder), raw=raw is not None, skip=skip)
    outcomes, companions = _read_items(folder, plan, raw)
    parts: list[Checkpoint] = []
    unread = [one for one in plan.unread if one.file not in companions]
    faults = list(plan.faults)
    could_skip = False
    for group in plan.groups:
        items = [item for item in group.items if item.shards or item.path not in companions]
        read = {i.path: found for i in items if isinstance(found := outcomes[i.path], Checkpoint)}
        parts += named_by_file(read, group.prefix)
        for item in items:
            outcome = outcomes[item.path]
            if isinstance(outcome, Checkpoint):
                if reason := _why_partial(outcome):
                    unread.append(unread_in(folder, item.path, reason))
            elif model := _model_beside_spare_index(item, read):
                reason = f"another export of {model}"
                unread.append(unread_in(folder, item.path, reason, set_aside=True))
            elif not _is_explained(item, outcome, group):
                left = unread_in(folder, item.path, str(outcome))
                if _is_fault(item, outcome) and not any(map(left.named_by, skip)):
                    faults.append(str(outcome))
                    could_skip |= not item.shards
                else:
                    unread.append(left)
    if faults:
        advice = f"\n{option('skip')} can name a file to leave out" if could_skip else ""
        raise FileError(some_lines(faults) + advice)
    whole = joined(parts)
    unread += whole.unread
    unread.sort(key=lambda one: (one.set_aside, natural_order(one.file)))
    return whole._replace(unread=unread, side_files=SideFiles(folder, plan.side_files))


def _read_items(folder: str, plan: Plan, raw: Raw | None) -> tuple[dict[str, Outcome], set[str]]:
    """What came of each item by its path, and the paths that were read as part of another."""
    items = {item.path: item for group in plan.groups for item in group.items}
    outcomes: dict[str, Outcome] = {}
    companions: set[str] = set()
    count = 0

    def read(path: str) -> tuple[str, Outcome]:
        try:
            return path, _read_item(items[path], raw)
        except FileError as error:
            return path, error

    wanted = (path for path, item in items.items() if item.shards or path not in companions)
    for path, outcome in store_of(folder).each(read, wanted):
        # Read side by side, two parts of one whole may each name the other. The first counts.
        if items[path].shards or path not in companions:
            outcomes[path] = outcome
            if isinstance(outcome, Checkpoint):
                companions.update(other for other in outcome.companions if other != path)
                count += len(outcome.tensors)
                check_tensor_count(count, folder)
    return outcomes, companions


def _read_item(item: Item, raw: Raw | None) -> Checkpoint:
    if item.shards is not None:
        return read_shards(item.shards)
    if item.kind is not Kind.FILE:
        what = "no regular file" if item.kind is Kind.SPECIAL else "a broken link"
        raise UnknownFormatError(f"{item.path} is {what}; restore it")
    return read_file(open_file(item.path), raw if item.may_be_raw else None)


def _why_partial(found: Checkpoint) -> str | None:
    """Only the first part of a split GGUF leads to the others."""
    number, count = found.metadata.get("split.no"), found.metadata.get("split.count")
    if isinstance(number, int) and isinstance(count, int) and 0 < number < count:
        return f"it is part {number + 1} of {count} of a GGUF, and no first part leads to it"
    return None


def _model_beside_spare_index(item: Item, read: Mapping[str, Checkpoint]) -> str | None:
    """A download of one format often brings the other format's index too, without any shard."""
    if not item.shards or any(kind_of(shard) is not Kind.MISSING for shard in item.shards):
        return None
    for path, found in read.items():
        if found.tensors and model_name(path) == model_name(item.path):
            return os.path.basename(path)
    return None


def _is_explained(item: Item, error: FileError, group: Group) -> bool:
    """Whether a file of no format that we read needs no mention, as a zipped document does not."""
    if item.shards or not isinstance(error, UnknownFormatError):
        return False
    return has_harmless_name(item.path) or (group.in_unread_folder and not _is_fault(item, error))


def _is_fault(item: Item, error: FileError) -> bool:
    """Whether the file should have been readable. If not, it is only unread."""
    if item.shards:
        return True
    if isinstance(error, UnsupportedFormatError):
        return False
    if row := row_by_suffix(item.path):
        return row.must_read
    return not isinstance(error, UnknownFormatError)
