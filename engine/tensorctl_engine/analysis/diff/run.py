"""Comparing two collections of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.diff.compare import Comparison, compare, is_finite
from tensorctl_engine.analysis.diff.compare_stack import compare_stack
from tensorctl_engine.analysis.diff.pairing import Pair, Rename, mending_rename, pair_up
from tensorctl_engine.analysis.diff.tolerance import Tolerance
from tensorctl_engine.analysis.selection import matches, require_match, selected
from tensorctl_engine.analysis.stacking import run_stacked
from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.saved import SavedTensor, Undecodable


class DiffRules(NamedTuple):
    float_tolerance: Tolerance | None = None
    named_tolerances: Sequence[tuple[str, Tolerance]] = ()  # by glob; the last match wins
    exact: bool = False
    cast: bool = False
    renames: Sequence[Rename] = ()
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    allow_missing: bool = False
    allow_extra: bool = False


class DiffRow(NamedTuple):
    pair: Pair
    comparison: Comparison
    passed: bool  # also where it is missing or extra, and that is allowed


class Diff(NamedTuple):
    rows: list[DiffRow]
    suggested_rename: Rename | None

    @property
    def passed(self) -> bool:
        return all(row.passed for row in self.rows)


def diff(
    actual: Sequence[SavedTensor], expected: Sequence[SavedTensor], rules: DiffRules | None = None
) -> Diff:
    rules = rules or DiffRules()
    if rules.exact and (rules.float_tolerance or rules.named_tolerances):
        raise UsageError("--exact allows no tolerance; give one or the other")
    every_pair = pair_up(actual, expected, rules.renames)
    names = selected([pair.name for pair in every_pair], rules.only, rules.skip)
    pairs = [pair for pair in every_pair if pair.name in names]
    compared = [pair.name for pair in pairs if pair.actual and pair.expected]
    rename = mending_rename(every_pair) if len(compared) < len(pairs) else None
    if not compared and (rules.allow_missing or rules.allow_extra or rules.renames or rules.only):
        hint = f"try --rename '{rename}'" if rename else "see the names with tensorctl inspect"
        raise UsageError(f"no name is on both sides, so there is nothing to compare; {hint}")
    excusing = len(compared) < len(pairs) and (rules.allow_missing or rules.allow_extra)
    if excusing and not any(
        _decoded(pair.actual).size for pair in pairs if pair.actual and pair.expected
    ):
        raise UsageError(
            "the tensors on both sides have no elements, so there is nothing to compare"
        )
    for glob, _ in rules.named_tolerances:
        require_match(compared, glob, "--tol")
    jobs = [[_decoded(entry) for entry in (pair.actual, pair.expected) if entry] for pair in pairs]
    tolerances = [_tolerance(pair.name, job, rules) for pair, job in zip(pairs, jobs, strict=True)]

    def compare_group(group: list[int]) -> list[Comparison]:
        tensors, tolerance = jobs[group[0]], tolerances[group[0]]
        if len(tensors) == 1:
            return [_unpaired(pairs[at]) for at in group]
        if len(group) == 1:
            return [compare(tensors[0], tensors[1], tolerance, exact=rules.exact, cast=rules.cast)]
        actual, expected = ([jobs[at][side] for at in group] for side in (0, 1))
        return compare_stack(actual, expected, tolerance, exact=rules.exact, cast=rules.cast)

    comparisons = run_stacked(compare_group, jobs, tolerances.__getitem__, "comparing")
    excused = {"missing": rules.allow_missing, "extra": rules.allow_extra}
    rows = [
        DiffRow(pair, comparison, excused.get(comparison.verdict, comparison.passed))
        for pair, comparison in zip(pairs, comparisons, strict=True)
    ]
    return Diff(rows, rename)


def _decoded(entry: SavedTensor) -> Tensor:
    if isinstance(entry.content, Undecodable):
        raise FileError(
            f"{entry.reference} cannot be decoded ({entry.content.reason}), so there is no "
            "verdict; leave it out with --skip"
        )
    return entry.content


def _unpaired(pair: Pair) -> Comparison:
    if pair.actual is None:
        return Comparison("missing", None)
    return Comparison("extra", is_finite(pair.actual.tensor))


def _tolerance(name: str | None, tensors: Sequence[Tensor], rules: DiffRules) -> Tolerance | None:
    for glob, tolerance in reversed(rules.named_tolerances):
        if matches(name, glob):
            return tolerance
    return rules.float_tolerance if tensors[0].dtype.inexact or tensors[-1].dtype.inexact else None
