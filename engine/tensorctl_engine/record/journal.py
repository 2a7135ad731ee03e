"""Reading a process's journal: its tensors under their final names, and what was left out."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.recording import Recorded
from tensorctl_engine.record.agent.listeners.record import Choices
from tensorctl_engine.record.agent.nests import dotted

Event = dict[str, Any]
_dtype, _place = cache(DType.parse), cache(Place.parse)


class Spooled(NamedTuple):
    tensor: Recorded  # its `start` is within the part
    part: str


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        # A process that was killed may have left half a line.
        *lines, _ = path.read_bytes().split(b"\n")
        self._events: list[Event] = json.loads(b"[%s]" % b",".join(lines))
        origin = self._events[0] if self._events else {}
        self.pid: int = origin.get("pid", 0)
        self.framework: str = origin.get("framework", "")
        # The program's own process goes before those that it started.
        self.precedence = (origin.get("depth", 0), origin.get("began", 0))
        self._models = {event["model"]: event for event in self._having("model")}
        self._prefixes = _prefixes(self._models.values())
        self.tensors: list[Spooled] = []
        self._lost: dict[str, list[str]] = {}  # names, by reason
        self._awaited: dict[int, str] = {}
        self._name_tensors()

    @property
    def ran_modules(self) -> bool:
        return bool(self._models)

    def file(self, part: str) -> Path:
        return self._path.with_suffix(f".{part}")

    def _having(self, key: str) -> Iterator[Event]:
        return (event for event in self._events if key in event)

    def _name_tensors(self) -> None:
        uses: Counter[str] = Counter({"__metadata__": 1})  # safetensors keeps this name for itself
        unsaved: list[DType] = []
        for event in self._events:
            if "unsaved" in event:
                with suppress(UsageError):
                    unsaved.append(_dtype(event["unsaved"]))
            if "tensor" not in event:
                continue
            if "gradient_of" in event:
                name = self._awaited.pop(event["gradient_of"]) + ".grad"
            else:
                name = dotted(self._prefixes[event["of"]], event["tensor"])
            name = _unused(name, uses)
            if event.get("awaits"):
                self._awaited[event["number"]] = name
            try:
                self.tensors.append(self._spooled(name, event, unsaved))
                unsaved = []
            except UsageError as error:
                self._lost.setdefault(str(error).partition(";")[0], []).append(name)

    def _spooled(self, name: str, event: Event, unsaved: list[DType]) -> Spooled:
        if "reason" in event:
            raise UsageError(event["reason"])
        dtype, shape, place = _dtype(event["dtype"]), tuple(event["shape"]), _place(event["place"])
        if dtype.stored_bits < 8:
            raise UsageError(f"{dtype} cannot be recorded")
        strides, start, nbytes = tuple(event["strides"]), event["start"], event["nbytes"]
        tensor = Recorded(name, dtype, shape, place, strides, start, nbytes, unsaved)
        return Spooled(tensor, event["part"])

    def omissions(self) -> list[str]:
        """What the program computed and the recording lacks. Each reader of the file is told."""
        notes = [event["note"] for event in self._having("note")]
        sealed: dict[str, dict[str, None]] = {}
        for event in self._having("sealed"):
            for name, how in event["sealed"].items():
                sealed.setdefault(how, {})[self._shown(event["of"], name)] = None
        notes += [
            f"{how}, so nothing inside is recorded: {_some(at)}" for how, at in sealed.items()
        ]
        return notes + [f"not recorded ({why}): {_some(at)}" for why, at in self._lost.items()]

    def remarks(self, choices: Choices) -> list[str]:
        """What else whoever made the recording should know."""
        ran = {(event.get("of"), event.get("module")) for event in self._having("tensor")}
        idle = {
            self._shown(event["of"], name): None
            for event in self._having("idle")
            for name in event["idle"]
            if (event["of"], name) not in ran
        }
        notes = [f"never called (unused, or fused into a parent): {_some(idle)}"] * bool(idle)
        if self._awaited:
            notes.append(f"no gradient came for: {_some(self._awaited.values())}")
        elif choices.gradients and not any(self._having("gradient_of")):
            notes.append("there are no gradients: no output requires one")
        names = {
            dotted(prefix, event[key])
            for event in (self._having("module") if choices.only else ())
            for key in ("module", "tensor")
            for prefix in ("", self._models[event["of"]]["label"])
        }
        unused = [glob for glob in choices.only if not Choices(only=[glob]).wants(*names)]
        return notes + [f"'{glob}' matches no module that was recorded" for glob in unused]

    def _shown(self, model: int, name: str) -> str:
        return dotted(self._prefixes[model], name) or self._models[model]["label"]


def _prefixes(models: Iterable[Event]) -> dict[int, str]:
    """The model with the most modules keeps its own names; the others get their class's first."""
    ranked = sorted(models, key=lambda model: model["model"])
    main = max(ranked, key=lambda model: model["size"], default=None)
    uses: Counter[str] = Counter()
    return {
        model["model"]: "" if model is main else _unused(model["label"], uses, "_")
        for model in ranked
    }


def _unused(name: str, uses: Counter[str], mark: str = "#") -> str:
    uses[name] += 1
    return name if uses[name] == 1 else _unused(f"{name}{mark}{uses[name]}", uses, mark)


def _some(names: Iterable[str]) -> str:
    return some(list(names), 3)
