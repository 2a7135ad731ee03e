"""What a file's name says: which model it belongs to, and what its tensors' names start with."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.registry import must_read, row_by_suffix
from tensorctl_engine.formats.shards import INDEX_ENDING, NUMBERED_SHARD


def named_by_file(read: Mapping[str, Checkpoint], prefix: str) -> Iterator[Checkpoint]:
    """What was `read` from one folder's paths, each name after `prefix` and its file's stem.

    A file that alone has tensors keeps their own names.
    """
    held = [path for path, found in read.items() if found.tensors]
    models = Counter(map(model_name, held))
    first: dict[str, str] = {}
    for path, found in read.items():
        stem = _stem(path)
        if found.tensors and models[model := model_name(path)] > 1:
            if not must_read(unindexed(path)):
                stem = os.path.basename(path)
            elif first.setdefault(model, path) != path:
                raise FileError(
                    f"{first[model]} and {path} both hold '{model}'; name the one to read"
                )
        is_alone = held == [path] and found.tensors[0].name is not None
        yield found.under("" if is_alone else stem, prefix)


def model_name(path: str) -> str:
    """The same for one model's files in any format."""
    return _stem(path).removeprefix("pytorch_")


def unindexed(path: str) -> str:
    """For an index, the file that it stands for: a.bin.index.fp16.json gives a.fp16.bin."""
    return INDEX_ENDING.sub(r"\2\1", path)


def series_of(path: str) -> str:
    """What the shards `-N-of-M` of one model have in common."""
    folder, name = os.path.split(path)
    return os.path.join(folder, NUMBERED_SHARD.sub(r"/\2", name, count=1))


def is_numbered(path: str) -> bool:
    return bool(NUMBERED_SHARD.search(os.path.basename(path)) and row_by_suffix(path))


def _stem(path: str) -> str:
    name = NUMBERED_SHARD.sub("", unindexed(os.path.basename(path)), count=1)
    if name.endswith(".pdopt"):  # Paddle saves model.pdopt beside model.pdparams
        return name
    row = row_by_suffix(name)
    suffixes = [s for s in row.suffixes.split() if name.lower().endswith(s)] if row else [""]
    return name[: len(name) - len(suffixes[0])]
