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
from tensorctl_engine.formats.run_facts import Quantizer, Role, RunFacts, TensorFacts
from tensorctl_engine.record.agent.listeners.record.choices import Choices, matched
from tensorctl_engine.record.agent.nests import dotted

Event = dict[str, Any]
_dtype, _place = cache(DType.parse), cache(Place.parse)
_FACTS_AS_LOGGED = (
    "made_by",
    "node",
    "file",
    "line",
    "argument",
    "weight_rounding",
    "input_levels",
)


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
        self._names: dict[int, str] = {}  # by number
        self._name_tensors()

    @property
    def ran_modules(self) -> bool:
        return bool(self._models)

    @property
    def ended_before_its_steps(self) -> bool:
        return any(self._having("too_early")) and not self._models

    def file(self, part: str) -> Path:
        return self._path.with_suffix(f".{part}")

    def _having(self, key: str) -> Iterator[Event]:
        return (event for event in self._events if key in event)

    def _last(self, key: str) -> Any:
        return next((event[key] for event in reversed(self._events) if key in event), None)

    def _is_main(self, model: int) -> bool:
        return self._prefixes.get(model) == ""

    def _with_steps(self) -> Iterator[tuple[int, Event]]:
        """A step lasts until the main model is called again in the same way."""
        step, called = 0, set[str]()
        for event in self._events:
            if "began" in event and "model" in event and self._is_main(event["model"]):
                if event["began"] in called:
                    step, called = step + 1, set()
                called.add(event["began"])
            yield event.get("step", step), event

    def _name_tensors(self) -> None:
        uses: Counter[str] = Counter({"__metadata__": 1})  # safetensors keeps this name for itself
        unsaved: list[DType] = []
        for step, event in self._with_steps():
            if "unsaved" in event:
                with suppress(UsageError):
                    unsaved.append(_dtype(event["unsaved"]))
            if "tensor" not in event:
                continue
            name = dotted(self._prefixes[event["of"]], event["tensor"])
            if "gradient_of" in event:
                name = self._awaited.pop(event["gradient_of"]) + ".grad"
            name = _unused(name, uses)
            if event.get("awaits"):
                self._awaited[event["number"]] = name
            try:
                self.tensors.append(self._spooled(name, step, event, unsaved))
                self._names[event["number"]], unsaved = name, []
            except UsageError as error:
                if event.get("role") != Role.LAYER_INPUT:
                    self._lost.setdefault(str(error).partition(";")[0], []).append(name)

    def _spooled(self, name: str, step: int, event: Event, unsaved: list[DType]) -> Spooled:
        if "reason" in event:
            raise UsageError(event["reason"])
        dtype = _dtype(event["dtype"])
        if dtype.stored_bits < 8:
            raise UsageError(f"{dtype} cannot be recorded")
        tensor = Recorded(
            name=name,
            dtype=dtype,
            shape=tuple(event["shape"]),
            place=_place(event["place"]),
            strides=tuple(event["strides"]),
            start=event["start"],
            nbytes=event["nbytes"],
            after=unsaved,
            facts=self._facts(step, event),
        )
        return Spooled(tensor, event["part"])

    def _facts(self, step: int, event: Event) -> TensorFacts:
        role = Role(event.get("role", Role.LAYER))
        has_module = role not in (Role.INPUT, Role.OUTPUT, Role.LOSS) and "gradient_of" not in event
        return TensorFacts(
            role=role,
            step=step,
            sources=[self._names[each] for each in event.get("sources", ()) if each in self._names],
            module=(has_module and dotted(self._prefixes[event["of"]], event["module"])) or None,
            of_main_model=self._is_main(event["of"]),
            quantizer=Quantizer(*event["quantizer"]) if "quantizer" in event else None,
            **{key: event[key] for key in _FACTS_AS_LOGGED if key in event},
        )

    def run_facts(self, choices: Choices, failure: str | None) -> RunFacts:
        """`failure` is how the program as a whole failed, if it did."""
        setups = [event["made_with"] for event in self._having("made_with")]
        return RunFacts(
            tensors={},
            framework=self.framework,
            failure=failure or self._last("failure"),
            first_step=choices.first_step,
            calls_left_out=self._calls_left_out(),
            narrowed=bool(choices.only or choices.skip),
            rank=self._last("rank"),
            made_with={name: value for setup in setups for name, value in setup.items()},
        )

    def _calls_left_out(self) -> int:
        return sum(count for model, count in self._last("left_out") or () if self._is_main(model))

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
        notes += [f"not recorded ({why}): {_some(at)}" for why, at in self._lost.items()]
        if count := self._calls_left_out():
            calls = "1 later call is" if count == 1 else f"{count:,} later calls are"
            notes.append(f"{calls} not saved, as only the chosen steps are")
        late = [each.name for each, _ in self.tensors if each.facts.role == Role.LATE_NAN]
        if late:
            notes.append(f"a later call gave a NaN or an infinity, which is saved as {_some(late)}")
        return notes

    def remarks(self, choices: Choices) -> list[str]:
        """What else whoever made the recording should know."""
        ran = {(event["of"], event["module"]) for event in self._having("tensor")}
        idle = {
            self._shown(event["of"], name): None
            for event in self._having("idle")
            for name in event["idle"]
            if (event["of"], name) not in ran
        }
        notes = [f"never called (unused, or fused into a parent): {_some(idle)}"] if idle else []
        roles = {each.facts.role for each, _ in self.tensors}
        if self._awaited:
            notes.append(f"no gradient came for: {_some(self._awaited.values())}")
        elif choices.gradients and Role.GRADIENT not in roles:
            notes.append("there are no gradients: no output of PyTorch or Paddle requires one")
        if choices.ops and Role.OPERATION not in roles:
            notes.append(f"no operation of PyTorch or Paddle ran inside {_some(choices.ops)}")
        names = [
            dotted(prefix, event[key])
            for event in (self._having("tensor") if choices.only else ())
            for key in ("module", "tensor")
            for prefix in ("", self._models[event["of"]]["label"])
        ]
        unused = [glob for glob in choices.only if not matched([glob], names)]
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
