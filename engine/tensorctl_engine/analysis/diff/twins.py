"""The causes that lie in another tensor: one that is swapped, and a missing one that is tied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.pairing import Pair
from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria, Verdict, Why, WhyKind
from tensorctl_engine.analysis.rules.rule import sliced_name
from tensorctl_engine.analysis.sampling import (
    gather_each,
    nearest_rows,
    sample_positions,
    spread,
)
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.checkpoint import SavedTensor

# Of fewer elements, two tensors of small integers are often equal by chance.
_FEWEST_INTEGERS = 16
_SAMPLED_AT_ONCE = 1024
# Among more tensors of one shape than this, a twin is sought only in those with a similar sum.
_REACH = 512
_SCATTERED_UP_TO = 1 << 16
_RUN = 16


def twin_causes(
    pairs: Sequence[Pair], comparisons: Sequence[Comparison], criteria: Sequence[Criteria]
) -> dict[int, Why]:
    """By the position of each pair that has such a cause. Each holds on every element."""
    expected = {at: pair.expected for at, pair in enumerate(pairs) if pair.expected}
    there = {at: entry for at, entry in expected.items() if pairs[at].actual}
    unexplained = [at for at, found in enumerate(comparisons) if _is_unexplained(found, pairs[at])]
    failing = {
        at: pair.actual.tensor
        for at in unexplained
        if (pair := pairs[at]).actual
        and comparisons[at].verdict in (Verdict.DIFFERENT, Verdict.SHAPE)
    }
    missing = {at: expected[at].tensor for at in unexplained if not pairs[at].actual}
    causes = {}
    for at, twin in _twins(failing, expected, criteria):
        causes[at] = Why(
            WhyKind.SWAPPED, f"ACTUAL equals EXPECTED's {_expected_label(pairs[twin])}"
        )
    for at, twin in _twins(missing, there, [Criteria(exact=True)] * len(pairs)):
        key, other = expected[at].storage_key, there[twin]
        shared = key is not None and (expected[at].file, key) == (other.file, other.storage_key)
        causes[at] = Why(
            WhyKind.TIED,
            f"in EXPECTED it {'is tied to' if shared else 'has the same values as'} "
            f"{_expected_label(pairs[twin])}, which ACTUAL has",
        )
    return causes


def _is_unexplained(found: Comparison, pair: Pair) -> bool:
    if found.passed or found.why is None:
        return not found.passed
    # One slice of a quantised tensor may be wrong throughout, and yet confined in the whole.
    if found.why.kind == WhyKind.CONFINED and found.tally and pair.actual:
        return 2 * found.tally.mismatches > pair.actual.tensor.size
    return found.why.kind == WhyKind.ENCODING


def _expected_label(pair: Pair) -> str:
    return sliced_name(pair.expected_name or "", pair.rule and pair.rule.expected_slice)


def _twins(
    sought: dict[int, Tensor], among: dict[int, SavedTensor], criteria: Sequence[Criteria]
) -> Iterator[tuple[int, int]]:
    by_shape: dict[Shape, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for at, tensor in sought.items():
        if tensor.size >= (2 if tensor.dtype.inexact else _FEWEST_INTEGERS):
            by_shape[tensor.shape][0].append(at)
    for at, entry in among.items():
        if entry.tensor.shape in by_shape:
            by_shape[entry.tensor.shape][1].append(at)
    guesses = []
    for ours, theirs in by_shape.values():
        if not theirs or (len(theirs) == 1 and ours == theirs):
            continue
        samples = _samples([sought[at] for at in ours])
        others = _samples([among[at].tensor for at in theirs])
        nearest_of_each = nearest_rows(samples, others, _REACH)
        for at, sample, nearest in zip(ours, samples, nearest_of_each, strict=True):
            if at != theirs[nearest] and _is_like(sample, others[nearest]):
                guesses.append((at, theirs[nearest]))
    jobs = [(sought[at], among[twin].tensor, criteria[at]) for at, twin in guesses]
    judged = compare_pairs(jobs, explain=False, distances=False)
    return (guess for guess, found in zip(guesses, judged, strict=True) if found.passed)


def _samples(tensors: Sequence[Tensor]) -> Array:
    """A row for each of some tensors of one shape: the sum of its sample, and then the sample."""
    size = tensors[0].size
    positions = sample_positions(size)
    if size > _SCATTERED_UP_TO:
        # A few short runs, since each place in a remote file costs a request.
        starts = np.minimum(positions[_RUN // 2 :: _RUN], size - _RUN)
        positions = (starts[:, np.newaxis] + np.arange(_RUN)).reshape(-1)
    rows = np.empty((len(tensors), 1 + len(positions)))
    for start in range(0, len(tensors), _SAMPLED_AT_ONCE):
        part = slice(start, start + _SAMPLED_AT_ONCE)
        rows[part, 1:] = gather_each(tensors[part], positions)
    # Unlike one element of a narrow dtype, a sum is seldom the same in two tensors.
    rows[:, 0] = rows[:, 1:].sum(axis=1) / np.sqrt(len(positions))
    return rows


def _is_like(sample: Array, other: Array) -> bool:
    """A constant tensor is like too many others, and has a spread of 0."""
    return bool(np.square(sample[1:] - other[1:]).sum() < spread(sample[1:]) / 4)
