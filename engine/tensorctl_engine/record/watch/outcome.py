"""What watching a program came to, from the files that its processes left."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorctl_engine.core.errors import TensorctlError
from tensorctl_engine.record.agent.listeners.watch import causes, files

Body = dict[str, Any]


class NotWatchedError(TensorctlError):
    """Nothing that could be harmed was seen, or the watching stopped early."""

    kind = "watch"


class Link(NamedTuple):
    """An operation, and the value that it made."""

    value: str | None  # NaN, inf or -inf
    phase: str
    operation: str
    module: str | None
    file: str | None
    line: int | None


class Growth(NamedTuple):
    module: str
    step: int  # at which it began
    usual: float  # the largest of a sample of its outputs, before that
    last: float


class Point(NamedTuple):
    step: int
    loss: float | None
    gradient_norm: float | None


class Finding(NamedTuple):
    step: int
    rank: int | None
    harm: str
    why: str
    chain: Sequence[Link]
    model_call: int | None = None  # how many calls of the model came before the latest one
    became_nan: Link | None = None
    first_to_grow: Growth | None = None
    history: Sequence[Point] = ()


class Harmless(NamedTuple):
    """Values that were not finite, and reached nothing that they could harm."""

    link: Link
    why: str
    times: int
    clamp: Link | None  # what made an overflow finite again
    is_intended: bool  # as the logarithm of 0 usually is


class Outcome(NamedTuple):
    framework: str
    steps: int
    operations: int
    ranks: int
    finding: Finding | None
    masks: int
    skipped_steps: int
    harmless: Sequence[Harmless]
    spoilt_weights: dict[str, str]  # the value in each parameter that held one from the start
    unseen: Sequence[str]
    status: int = 0
    recording: str | None = None


def bodies(folder: Path, suffix: str) -> dict[Path, Body]:
    return {path: json.loads(path.read_bytes()) for path in sorted(folder.glob(f"*{suffix}"))}


def earliest_finding(folder: Path) -> tuple[Path, Body] | None:
    """That of the process in which the harm began."""
    found = bodies(folder, files.FINDING) or bodies(folder, files.SYMPTOM)
    return min(found.items(), key=lambda item: (item[1]["step"], item[1]["time"]), default=None)


def finding_from(body: Body) -> Finding:
    return Finding(
        step=body["step"],
        rank=body["rank"],
        harm=body["harm"],
        why="; then ".join(body["whys"]),
        chain=[Link(**each) for each in body["chain"]],
        model_call=body["model_call"],
        became_nan=body["became_nan"] and Link(causes.NAN, **body["became_nan"]),
        first_to_grow=body["first_to_grow"] and Growth(**body["first_to_grow"]),
        history=[Point(**each) for each in body["history"]],
    )


def outcome_from(states: Sequence[Body], finding: Finding | None) -> Outcome:
    """Of the processes that checked anything. There is at least one."""
    births = [birth for state in states for birth in state["births"]]
    clamps = [clamp for state in states for clamp in state["clamped"]]
    return Outcome(
        framework=states[0]["framework"],
        steps=max(state["steps"] for state in states),
        operations=sum(state["operations"] for state in states),
        ranks=len({state["rank"] for state in states} - {None}) or 1,
        finding=finding,
        masks=sum(birth["count"] for birth in births if _is_mask(birth)),
        skipped_steps=max(state["skipped_steps"] for state in states),
        harmless=[] if finding else _harmless((b for b in births if not _is_mask(b)), clamps),
        spoilt_weights={k: v for state in states for k, v in state["spoilt_weights"].items()},
        unseen=list(dict.fromkeys(what for state in states for what in state["unseen"])),
    )


def _is_mask(birth: Body) -> bool:
    is_imported = birth["kind"] == causes.ARRIVAL and birth["value"] == causes.MINUS_INFINITY
    return bool(birth["kind"] == causes.MASK or is_imported)


def _link(value: str | None, body: Body) -> Link:
    return Link(value, *(body[key] for key in Link._fields[1:]))


def _harmless(births: Iterable[Body], clamps: Iterable[Body]) -> list[Harmless]:
    """Clamped overflows come first, and otherwise they are in the order in which they began."""
    clamp_of = {_link(None, each): _link(None, each["clamp"]) for each in clamps}
    counts: Counter[Link] = Counter()
    first: dict[Link, Body] = {}
    for birth in births:
        link = _link(birth["value"], birth)
        counts[link] += birth["count"]
        first.setdefault(link, birth)
    found = [
        Harmless(
            link=link,
            why=first[link]["why"],
            times=count,
            clamp=clamp_of.get(link._replace(value=None)),
            is_intended=first[link]["kind"] == causes.LOG_OF_ZERO,
        )
        for link, count in counts.items()
    ]
    return sorted(found, key=lambda each: each.clamp is None)
