"""Comparing two collections of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.compare import Comparison, compare, is_finite
from tensorctl_engine.analysis.pairing import Pair, Rename, mending_rename, pair_up
from tensorctl_engine.analysis.schedule import run_jobs
from tensorctl_engine.analysis.selection import matches, require_match, selected
from tensorctl_engine.analysis.tolerance import Tolerance
from tensorctl_engine.errors import FileError, UsageError
from tensorctl_engine.formats.saved import SavedTensor, Undecodable
from tensorctl_engine.tensor import Tensor, share_array

# Smaller tensors are read once and kept, since each later pass would cost more than the values.
_KEPT_BYTES = 1 << 18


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
    for glob, _ in rules.named_tolerances:
        require_match(compared, glob, "--tol")
    jobs = [[_decoded(entry) for entry in (pair.actual, pair.expected) if entry] for pair in pairs]
    comparisons = run_jobs(lambda at: _compare_pair(pairs[at], rules), jobs, "comparing")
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


def _compare_pair(pair: Pair, rules: DiffRules) -> Comparison:
    if pair.actual is None:
        return Comparison("missing", None)
    if pair.expected is None:
        return Comparison("extra", is_finite(pair.actual.tensor))
    actual, expected = (
        _kept(pair.actual.tensor, "kept actual"),
        _kept(pair.expected.tensor, "kept expected"),
    )
    tolerance = rules.float_tolerance if actual.dtype.inexact or expected.dtype.inexact else None
    for glob, named in rules.named_tolerances:
        if matches(pair.name, glob):
            tolerance = named
    return compare(actual, expected, tolerance, exact=rules.exact, cast=rules.cast)


def _kept(tensor: Tensor, slot: str) -> Tensor:
    # A view stays in its file, where `why` can look at the storage around it.
    if tensor.nbytes > _KEPT_BYTES or not tensor.contiguous:
        return tensor
    return share_array(tensor.read(slot=slot))
