"""Whether results are those of the reference, but for rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Optional

import numpy as np

from .inputs import WIDEST, Array, Input, Trial, Values

Results = Sequence[Optional[Values]]


class Precision(NamedTuple):
    epsilon: float
    share: float  # of the largest element, by which any element may be off
    largest: float
    smallest: float  # of its normal numbers


SINGLE = Precision(epsilon=2**-23, share=1e-4, largest=3.38e38, smallest=2**-126)
DOUBLE = Precision(epsilon=2**-52, share=1e-9, largest=1e307, smallest=2**-1022)
PRECISIONS = {
    "bfloat16": SINGLE._replace(epsilon=2**-7, share=3e-2),
    "float16": Precision(epsilon=2**-10, share=4e-3, largest=65504, smallest=2**-14),
    "float32": SINGLE,
    "complex64": SINGLE,
    "float64": DOUBLE,
    "complex128": DOUBLE,
}
# What a GPU may multiply float32 in.
TF32 = SINGLE._replace(epsilon=2**-10, share=4e-3)
# An element may be off by so many of its own steps, and by so many times what rounding moves it.
OWN_STEPS, MOVES = 4, 16
PAIRS_OF_NUDGES = 3
# A mask's fill would excuse any error in the rest.
MASKED_BELOW = -9000
# Fewer elements that a write left as they were may be chance.
FEWEST_SKIPPED = 8
BLOCK = 1 << 16


class Miss(NamedTuple):
    result: int
    got: str
    expected: str
    excess: float = np.inf  # the error, in units of what is allowed
    at: tuple[int, ...] | None = None  # None where it is not about one element
    allowed: float = 0
    overflows: bool = False
    is_gross: bool = False  # it is a large part of a result that rounding hardly moves


def least_precise(dtypes: Sequence[str]) -> Precision:
    return max((PRECISIONS.get(dtype, DOUBLE) for dtype in dtypes), default=DOUBLE)


class Reference:
    """The results of a trial, to hold others against.

    `run` makes a trial. `before` has, for each result that is a written input, what that held.
    """

    def __init__(
        self,
        run: Callable[[Trial], Results],
        trial: Trial,
        precision: Precision,
        before: dict[int, Array],
        has_ties: bool,
    ) -> None:
        self.trial, self.results = trial, run(trial)
        self._run, self._precision, self._before, self._has_ties = run, precision, before, has_ties
        self._moved: list[Array] | None = None

    def miss(self, found: Results) -> Miss | None:
        """The worst element of all the results. One that is None is not judged."""

        def gravity(miss: Miss) -> tuple[bool, float]:
            return miss.is_gross and not miss.overflows, miss.excess

        return max(self._misses(found), key=gravity, default=None)

    def _misses(self, found: Results) -> Iterator[Miss]:
        for index, (got, expected) in enumerate(zip(found, self.results)):
            if got is None or expected is None:
                continue
            if got.array.shape != expected.array.shape:
                shapes = (f"shape {list(each.array.shape)}" for each in (got, expected))
                yield Miss(index, next(shapes), next(shapes))
                continue
            for judge in (self._worst, self._skipped):
                # No fixed limit suits every call, so what looks wrong gets a second look.
                if judge(index, got, None) and (miss := judge(index, got, self.moved(index))):
                    yield miss

    def _skipped(self, index: int, got: Values, moved: Array | None) -> Miss | None:
        """A write that leaves as they were most of the elements that it should change.

        An optimizer's step in half precision is far smaller than what `_worst` has to allow.
        """
        reference, before = self.results[index], self._before.get(index)
        own = PRECISIONS.get(got.dtype)
        if not (reference and own) or before is None or before.shape != got.array.shape:
            return None
        due, skipped, worst = 0, 0, (0.0, 0)
        for start, (a, b, old, move) in _blocks(got.array, reference.array, before, moved):
            step = np.maximum(own.epsilon * abs(b), 0 if move is None else move)
            change = abs(b - old)
            is_due = change > 2 * step + own.smallest
            lost = np.where(is_due & (a == old), change, 0)
            due += int(np.count_nonzero(is_due))
            skipped += int(np.count_nonzero(lost))
            worst = max(worst, (float(lost.max()), start + int(lost.argmax())))
        if skipped < max(FEWEST_SKIPPED, due / 2):
            return None
        return self._miss_at(index, got, worst[1])._replace(allowed=worst[0] / 2, is_gross=True)

    def _miss_at(self, index: int, got: Values, position: int) -> Miss:
        reference = self.results[index]
        assert reference
        at = tuple(map(int, np.unravel_index(position, got.array.shape)))
        value, right = got.array[at], reference.array[at]
        texts = (f"{each!s} at {list(at)}" for each in (value, right.astype(value.dtype)))
        return Miss(index, next(texts), next(texts), at=at, overflows=not np.isfinite(value))

    def _worst(self, index: int, got: Values, moved: Array | None) -> Miss | None:
        reference = self.results[index]
        assert reference
        expected, own = reference.array, PRECISIONS.get(got.dtype)
        floor = self._floor(index, expected, own) if own else 0
        if own and moved is not None:
            floor += self._residue(expected, moved)
        worst, size, largest_error = None, 0.0, 0.0
        for start, (a, b, move) in _blocks(got.array, expected, moved):
            if own is None:
                allowed = np.zeros(a.shape) if move is None else np.where(move > 0, np.inf, 0)
                error = (a != b).astype(float)
            else:
                a, b = _within(a, own.largest), _within(b, own.largest)
                allowed = floor + OWN_STEPS * self._precision.epsilon * abs(b)
                allowed = allowed if move is None else allowed + MOVES * move
                error = abs(a - b)
                if np.isnan(error).any():  # nothing is right where the reference has no answer
                    has_no_answer = np.isnan(b) | (np.isnan(a) & (abs(b) >= own.largest))
                    error = np.where(has_no_answer, 0, np.where(np.isnan(a), np.inf, error))
            wrong = error > allowed
            if moved is not None:
                size = max(size, abs(b).max(initial=0, where=np.isfinite(b)))
            if wrong.any():
                largest_error = max(largest_error, error[wrong].max())
                excess = np.where(wrong, error / allowed, 0)
                at = int(np.argmax(excess))
                if worst is None or excess[at] > worst[0]:
                    worst = float(excess[at]), start + at, float(allowed[at])
        if worst is None:
            return None
        is_gross = moved is not None and bool(32 * moved.max() < size < 3 * largest_error)
        miss = self._miss_at(index, got, worst[1])
        return miss._replace(excess=worst[0], allowed=worst[2], is_gross=is_gross)

    def _floor(self, index: int, expected: Array, own: Precision) -> float:
        """What every element is allowed. A small update of a large tensor is judged at its size."""
        before = self._before.get(index)
        before = before if before is not None and before.shape == expected.shape else None
        size = change = 0.0
        for _, (values, old) in _blocks(expected, before):
            counts = (abs(values) < own.largest) & (values.real > MASKED_BELOW)
            size = max(size, abs(values).max(initial=0, where=counts))
            if old is not None:  # it may have held anything, if it was never written
                moves = np.nan_to_num(abs(values - old), nan=np.inf)
                change = max(change, moves.max(initial=0, where=counts))
        scale = size if before is None else min(size, change)
        return float(self._precision.share * scale + own.smallest)

    def _residue(self, expected: Array, moved: Array) -> float:
        """What rounding may leave of a result that is zero in exact arithmetic, for any inputs."""
        size = abs(expected).max(initial=0)
        arrays = (each.array for each in self.trial.inputs if each.dtype in WIDEST)
        terms = max(
            (np.linalg.norm(x[x.real > MASKED_BELOW].astype(complex)) for x in arrays), default=0
        )
        epsilon = self._precision.epsilon
        if not (size <= 4 * moved.max(initial=0) and size <= epsilon * terms < np.inf):
            return 0
        # Exact zeros may be meant, as by `zero_`, so a half's steps would excuse too much.
        return float(MOVES * terms * (epsilon if size else min(epsilon, SINGLE.epsilon)))

    def moved(self, index: int) -> Array:
        """How far one rounding of the inputs moves each element: cancellation, steps and ties."""
        if self._moved is None:
            self._moved = [each and np.zeros(each.array.shape) for each in self.results]
            for seed in range(PAIRS_OF_NUDGES):
                for sign in (1, -1):
                    self._add_moves(self._nudged(np.random.default_rng(seed), sign))
        return self._moved[index]

    def _add_moves(self, trial: Trial) -> None:
        try:
            others = self._run(trial)
        except Exception:  # a probability of 1, for one, has left its domain
            return
        for moved, result, other in zip(self._moved or (), self.results, others):
            if result and other and other.array.shape == result.array.shape:
                a, b = other.array, result.array
                distance = abs(a - b) if a.dtype.kind in "fc" else a != b
                distance = np.where(a == b, 0, np.nan_to_num(distance, nan=np.inf))
                np.maximum(moved, distance, out=moved)

    def _nudged(self, rng: np.random.Generator, sign: int) -> Trial:
        def nudge(tensor: Input) -> Input:
            array, shares = tensor.array, sign * rng.uniform(-1, 1, tensor.array.shape)
            if self._has_ties and tensor is self.trial.inputs[0]:
                if tensor.dtype not in WIDEST:
                    return tensor._replace(array=np.asarray(array + shares / 4), dtype="float64")
                # No factor would part equal zeros or infinities.
                array = np.clip(array, -1e37, 1e37, dtype=float) + shares * 1e-37
            if tensor.dtype not in WIDEST:
                return tensor
            return tensor._replace(array=np.asarray(array * (1 + self._precision.epsilon * shares)))

        return self.trial.each(nudge)


def _within(array: Array, largest: float) -> Array:
    """Widened, and clipped to the range of a dtype, so that an overflow is no difference."""
    if array.dtype.kind == "c":
        return array.astype(complex)
    return np.clip(array, -largest, largest, dtype=float)


def _blocks(*arrays: Array | None) -> Iterator[tuple[int, list[Array]]]:
    """Side by side, each with its start. Temporaries of a whole tensor would not fit in memory."""
    flat = [None if each is None else each.reshape(-1) for each in arrays]
    for start in range(0, np.size(flat[0]), BLOCK):  # type: ignore[arg-type]
        yield start, [None if each is None else each[start : start + BLOCK] for each in flat]
