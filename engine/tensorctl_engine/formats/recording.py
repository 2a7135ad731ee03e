"""A recording: a safetensors file whose metadata keeps the order of its tensors, and their facts.

docs/reference/recordings.md describes the JSON under the key `tensorctl.recording`. Version 1 has
no roles, steps or facts of the run, which are then worked out from the names and the notes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from tensorctl_engine.core.dtypes import COMPLEX128, FLOAT64, DType
from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.place import Place
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.run_facts import Quantizer, Role, RunFacts, TensorFacts
from tensorctl_engine.io.validation import MAX_JSON_BYTES, MAX_TENSORS, damaged, parse_json

KEY = "tensorctl.recording"
VERSION = 2

Json = dict[str, Any]

# The fields that are stored as they are, unless they have their default.
_TENSOR_FIELDS = {
    "step": int,
    "made_by": str,
    "module": str,
    "node": str,
    "file": str,
    "line": int,
    "argument": str,
    "of_main_model": bool,
    "weight_rounding": float,
    "input_levels": int,
}
_RUN_FIELDS = {
    "framework": str,
    "failure": str,
    "first_step": int,
    "calls_left_out": int,
    "narrowed": bool,
    "rank": int,
}
_NO_FACTS = RunFacts({})


class Recorded(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    place: Place
    strides: tuple[int, ...]
    start: int  # in bytes from the end of the header
    nbytes: int
    after: Sequence[DType] = ()  # first seen, since the tensor before, in outputs that are left out
    facts: TensorFacts = TensorFacts()


def header_of(
    tensors: Sequence[Recorded], notes: Sequence[str], run: RunFacts = _NO_FACTS
) -> bytes:
    """The JSON header of a recording of `tensors`, which are in order of execution.

    `notes` say what it leaves out. The tensors of `run` are not used.
    """
    entries = {}
    for tensor in tensors:
        dtype, shape = tensor.dtype, tensor.shape
        if dtype == COMPLEX128:  # which safetensors lacks
            dtype, shape = FLOAT64, (*shape, 2)
        offsets = [tensor.start, tensor.start + tensor.nbytes]
        entries[tensor.name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": offsets}
    body = {
        "version": VERSION,
        **_unlike_default(run, _RUN_FIELDS),
        "made_with": dict(run.made_with),
        "notes": notes,
        "tensors": list(map(_listed, tensors)),
    }
    header = _compact({"__metadata__": {KEY: _compact(body)}, **entries}).encode()
    if len(tensors) > MAX_TENSORS or len(header) > MAX_JSON_BYTES - 8:
        raise LimitError(
            f"{len(tensors):,} tensors are too many for one file; record fewer steps or modules"
        )
    return header


def _listed(tensor: Recorded) -> Json:
    facts = tensor.facts
    optional = {
        "role": facts.role != Role.LAYER and facts.role,
        "sources": facts.sources,
        "quantizer": facts.quantizer and facts.quantizer._asdict(),
        "after": [each.name for each in tensor.after],
        "dtype": tensor.dtype == COMPLEX128 and tensor.dtype.name,
    }
    return {
        "name": tensor.name,
        "place": str(tensor.place),
        "strides": tensor.strides,
        **{key: value for key, value in optional.items() if value},
        **_unlike_default(facts, _TENSOR_FIELDS),
    }


def _unlike_default(record: TensorFacts | RunFacts, keys: Iterable[str]) -> Json:
    values = {key: getattr(record, key) for key in keys}
    return {key: value for key, value in values.items() if value != record._field_defaults[key]}


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def is_recording(path: str) -> bool:
    """Whether the local file at `path` is a recording, of any version."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= MAX_JSON_BYTES else b""
    try:
        return KEY in parse_json(header, path, "its header")["__metadata__"]
    except (FileError, KeyError, TypeError):
        return False


def as_recorded(checkpoint: Checkpoint, file: str) -> Checkpoint:
    """The tensors of the safetensors `file` as they were in their program, if it is a recording."""
    metadata = dict(checkpoint.metadata)
    if (text := metadata.pop(KEY, None)) is None:
        return checkpoint
    body = parse_json(str(text).encode(errors="replace"), file, "its list of recorded tensors")
    if body.get("version") not in (1, VERSION):
        raise FileError(
            f"{file} is a recording of version {body.get('version')}, and this tensorctl reads "
            f"versions up to {VERSION}; upgrade it"
        )
    # Another program may have added or dropped tensors, and kept the metadata.
    stored = {saved.name: saved for saved in checkpoint.tensors}
    try:
        notes = [f"{file}: " + note for note in body["notes"]]
        run = _run_facts(_upgraded(body) if body["version"] == 1 else body, stored)
        listed = {
            each["name"]: _restored(stored.pop(each["name"]), each)
            for each in body["tensors"]
            if each["name"] in stored
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise damaged(file, "its list of recorded tensors makes no sense") from None
    hidden = [name for name in listed if run.tensors[name].role == Role.LAYER_INPUT]
    run = run._replace(layer_inputs={name: listed.pop(name).tensor for name in hidden})
    return checkpoint._replace(
        tensors=[*listed.values(), *stored.values()],
        metadata=metadata,
        notes=[*checkpoint.notes, *notes],
        recording=run,
    )


def _upgraded(body: Json) -> Json:
    """Version 1, with what its names and notes imply."""
    tensors, step, inputs_seen = [], 0, set[str]()
    for each in body["tensors"]:
        name, role = re.sub(r"#\d+", "", each["name"]), Role.LAYER
        if name.endswith(".grad"):
            role = Role.GRADIENT
        elif name.partition(".")[0] in (Role.INPUT, Role.OUTPUT):
            role = Role(name.partition(".")[0])
        if role == Role.INPUT:
            if name in inputs_seen:
                step, inputs_seen = step + 1, set()
            inputs_seen.add(name)
        tensors.append({**each, "role": role, "step": step})
    upgraded = {"tensors": tensors, "narrowed": not inputs_seen}
    raised = [note for note in body["notes"] if re.fullmatch(r"\S+ raised \w+", note)]
    ended = any(each["role"] == Role.OUTPUT and each["step"] == step for each in tensors)
    return upgraded | ({"failure": f"stopped when {raised[-1]}"} if raised and not ended else {})


def _run_facts(body: Json, stored: Mapping[str | None, SavedTensor]) -> RunFacts:
    tensors, coarsest = {}, FLOAT64
    for each in body["tensors"]:
        saved = stored.get(each["name"])
        own = [saved.tensor.dtype] if saved else []
        for dtype in (*map(DType.parse, each.get("after", ())), *own):
            if dtype.inexact and dtype.precision < coarsest.precision:
                coarsest = dtype
        quantizer = each.get("quantizer") if own and not own[0].inexact else None
        tensors[each["name"]] = TensorFacts(
            role=Role(each.get("role", Role.LAYER)),
            sources=list(map(str, each.get("sources", ()))),
            quantizer=quantizer
            and Quantizer(float(quantizer["scale"]), int(quantizer["zero_point"])),
            coarsest_so_far=coarsest,
            **_typed(each, _TENSOR_FIELDS),
        )
    made_with = {name: str(value) for name, value in body.get("made_with", {}).items()}
    return RunFacts(tensors, made_with=made_with, **_typed(body, _RUN_FIELDS))


def _typed(stored: Json, types: Mapping[str, type]) -> Json:
    found = {key: stored[key] for key in types if key in stored}
    if any(type(value) is not types[key] for key, value in found.items()):
        raise TypeError
    return found


_place = cache(Place.parse)


def _restored(saved: SavedTensor, listed: Json) -> SavedTensor:
    content, strides = saved.tensor, tuple(listed["strides"])
    if "dtype" in listed and (content.dtype, content.shape[-1:]) == (FLOAT64, (2,)):
        content = content.view(Layout.dense(content.shape[:-1]), COMPLEX128)
    if not all(type(stride) is int for stride in strides):
        raise TypeError
    return saved._replace(
        content=content,
        saved_place=_place(listed["place"]),
        saved_strides=strides if len(strides) == len(content.shape) else None,
    )
