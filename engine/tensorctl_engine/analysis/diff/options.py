"""What is asked of a comparison of two checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.diff.pairing import (
    Pair,
    Rename,
)
from tensorctl_engine.analysis.diff.verdict import Criteria
from tensorctl_engine.analysis.rules.rule import Rules
from tensorctl_engine.analysis.selection import matches
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.formats.checkpoint import Checkpoint


class DiffOptions(NamedTuple):
    tolerance: Tolerance | None = None  # for floats
    named_tolerances: Sequence[tuple[str, Tolerance]] = ()  # by glob; the last match wins
    exact: bool = False
    cast: bool = False
    renames: Sequence[Rename] = ()
    only: Sequence[str] = ()
    skip: Sequence[str] = ()  # tensors, settings, unread files and metadata
    allow_missing: bool = False
    allow_extra: bool = False
    max_rel_l2: float | None = None
    rules: Rules | None = None
    metadata: bool = False  # whether metadata that differs is a failure
    dequantize: bool = False  # whether the sides were opened so
    lora: Checkpoint | None = None  # an adapter that ACTUAL should have merged into EXPECTED
    distances: bool = True  # whether pairs that pass need them; a verdict alone is faster

    def criteria(self, pair: Pair) -> Criteria:
        inexact = any(side.tensor.dtype.inexact for side in (pair.actual, pair.expected) if side)
        tolerance = self.tolerance_for(*names_of(pair), floats=inexact)
        return Criteria(tolerance, self.exact, self.cast, self.max_rel_l2)

    def tolerance_for(self, *names: str | None, floats: bool = True) -> Tolerance | None:
        """The one that was given for something with these names, if any."""
        for glob, tolerance in reversed(self.named_tolerances):
            if any(matches(name, glob) for name in names):
                return tolerance
        return self.tolerance if floats else None


def named_by(pair: Pair, globs: Sequence[str]) -> bool:
    return any(matches(name, glob) for glob in globs for name in names_of(pair))


def names_of(pair: Pair) -> tuple[str | None, ...]:
    return (pair.name, pair.rule.expected) if pair.rule else (pair.name,)
