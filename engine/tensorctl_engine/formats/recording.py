"""A recording: a safetensors file whose metadata keeps the order, place and strides of each tensor.

Under the key `tensorctl.recording` is the text of a JSON object:

    version  1
    tensors  in order of execution: `name`, `place`, `strides`, and `dtype` for complex128, which
             safetensors lacks and which is stored as float64 with a last axis of 2; `after`
             lists the dtypes first seen, since the tensor before, in outputs that were left out
    notes    what the recording leaves out
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from tensorctl_engine.core.dtypes import COMPLEX128, FLOAT64, DType
from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.place import Place
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.io.validation import MAX_JSON_BYTES, MAX_TENSORS, damaged, parse_json

KEY = "tensorctl.recording"
VERSION = 1


class Recorded(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    place: Place
    strides: tuple[int, ...]
    start: int  # in bytes from the end of the header
    nbytes: int
    after: Sequence[DType] = ()


def header_of(tensors: Sequence[Recorded], notes: Sequence[str]) -> bytes:
    """The JSON header of a recording of these tensors, which are in order of execution."""
    entries, facts = {}, []
    for name, dtype, shape, place, strides, start, nbytes, after in tensors:
        facts.append({"name": name, "place": str(place), "strides": strides})
        if after:
            facts[-1]["after"] = [each.name for each in after]
        if dtype == COMPLEX128:
            facts[-1]["dtype"], dtype, shape = dtype.name, FLOAT64, (*shape, 2)
        offsets = [start, start + nbytes]
        entries[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": offsets}
    text = _compact({"version": VERSION, "tensors": facts, "notes": notes})
    header = _compact({"__metadata__": {KEY: text}, **entries}).encode()
    if len(tensors) > MAX_TENSORS or len(header) > MAX_JSON_BYTES - 8:
        raise LimitError(
            f"{len(tensors):,} tensors are too many for one file; record fewer steps or modules"
        )
    return header


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def as_recorded(checkpoint: Checkpoint, file: str) -> Checkpoint:
    """The tensors of a safetensors file as they were in their program, if it is a recording."""
    metadata = dict(checkpoint.metadata)
    if (text := metadata.pop(KEY, None)) is None:
        return checkpoint
    body = parse_json(str(text).encode(errors="replace"), file, "its list of recorded tensors")
    if body.get("version") != VERSION:
        raise FileError(
            f"{file} is a recording of version {body.get('version')}, and this tensorctl reads "
            f"version {VERSION}; upgrade it"
        )
    # Another program may have added or dropped tensors, and kept the metadata.
    stored = {saved.name: saved for saved in checkpoint.tensors}
    try:
        listed = list(_in_order(stored, body["tensors"]))
        notes = [f"{file}: " + note for note in body["notes"]]
    except (KeyError, TypeError, ValueError):
        raise damaged(file, "its list of recorded tensors makes no sense") from None
    tensors = [*listed, *stored.values()]
    return checkpoint._replace(
        tensors=tensors, metadata=metadata, notes=[*checkpoint.notes, *notes]
    )


def _in_order(
    stored: dict[str | None, SavedTensor], listed: Iterable[dict[str, Any]]
) -> Iterator[SavedTensor]:
    """Each is taken out of `stored`."""
    coarsest = FLOAT64
    for facts in listed:
        saved = stored.pop(facts["name"], None)
        own = [saved.tensor.dtype] if saved else []
        for dtype in (*map(DType.parse, facts.get("after", ())), *own):
            if dtype.inexact and dtype.precision < coarsest.precision:
                coarsest = dtype
        if saved:
            yield _restored(saved, facts, coarsest)


_place = cache(Place.parse)


def _restored(saved: SavedTensor, facts: dict[str, Any], coarsest: DType) -> SavedTensor:
    content, strides = saved.tensor, tuple(facts["strides"])
    if "dtype" in facts and (content.dtype, content.shape[-1:]) == (FLOAT64, (2,)):
        content = content.view(Layout.dense(content.shape[:-1]), COMPLEX128)
    if not all(type(stride) is int for stride in strides):
        raise TypeError
    return saved._replace(
        content=content,
        saved_place=_place(facts["place"]),
        saved_strides=strides if len(strides) == len(content.shape) else None,
        coarsest_so_far=coarsest,
    )
