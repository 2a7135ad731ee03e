"""The first tensor of a run at which two runs part by more than rounding explains.

Rounding errors grow along a run, so no one tolerance tells them from a fault. A fault is a jump:
an error several times anything before it. The factors here were set on transformers and
convolutional networks in float32, float16 and bfloat16, where noise alone passed none of them.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.masks import unmasked
from tensorctl_engine.analysis.diff.pairing import Pair
from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria, Verdict
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.formats.checkpoint import Checkpoint

# The mean error is steadier than rel_l2, which one outlying activation can rule. So it may be
# judged more sharply, and rel_l2 is kept for a fault in a few elements.
_MEAN_JUMP, _L2_JUMP = 4, 8
# Over the tensor just before, and over the same module in the last few layers.
_LOCAL_JUMP, _LAYERS_KEPT, _RECENT_KEPT = 5, 3, 32
# In units of rounding: what a few layers reach, and what a whole network does.
_NEAR_NOISE, _FAR_NOISE = 4, 24
# Fewer elements than this can be near zero by chance, which inflates a relative error.
_FEW_ELEMENTS = 16
# A rel_l2 that is no noise, however slowly it was reached.
_DRIFT = 0.25


class DivergenceKind(StrEnum):
    JUMP = "jump"
    DRIFT = "drift"
    NONFINITE = "nonfinite"
    SHAPE = "shape"
    INTEGERS = "integers"


class Step(NamedTuple):
    pair: Pair
    tally: Tally | None  # None where the shapes differ

    @property
    def rel_l2(self) -> float | None:
        return self.tally.rel_l2 if self.tally else None

    @property
    def inexact(self) -> bool:
        return any(side.tensor.dtype.inexact for side in self.pair[1:3] if side)


class Divergence(NamedTuple):
    at: int  # among the steps
    kind: DivergenceKind


class Course(NamedTuple):
    """The tensors that both sides have, in order of execution."""

    steps: list[Step]
    divergence: Divergence | None
    unpaired: int
    recorded: bool  # whether a recording gave the order, or else ACTUAL's own was taken

    @property
    def before(self) -> Step | None:
        """The last float tensor before the divergence."""
        return next((s for s in self._back() if s.inexact and s.rel_l2 is not None), None)

    @property
    def tipped(self) -> Step | None:
        """The last integer tensor before the divergence in which noise changed some choices."""
        integers = (step for step in self._back() if not step.inexact)
        return next((step for step in integers if step.tally and step.tally.mismatches), None)

    def _back(self) -> list[Step]:
        return self.steps[: self.divergence.at][::-1] if self.divergence else []


def course_of(
    pairs: Sequence[Pair], comparisons: Sequence[Comparison], expected: Checkpoint
) -> Course:
    """For `diff`'s rows, which are in ACTUAL's order."""
    both = [(pair, pair.actual, pair.expected) for pair in pairs if pair.actual and pair.expected]
    if not both:
        raise UsageError(
            "no name is on both sides, so there is no run to follow; pair them by rules"
        )
    found = [
        each for pair, each in zip(pairs, comparisons, strict=True) if pair.actual and pair.expected
    ]
    # Two dtypes may fail their verdict, and still have a distance.
    uncast = {
        at: (ours.tensor, theirs.tensor, Criteria(cast=True))
        for at, (_, ours, theirs) in enumerate(both)
        if found[at].verdict == Verdict.DTYPE
    }
    cast = dict(zip(uncast, compare_pairs(list(uncast.values()), explain=False), strict=True))
    steps = [
        Step(pair, unmasked(cast.get(at, found[at]).tally, ours.tensor, theirs.tensor))
        for at, (pair, ours, theirs) in enumerate(both)
    ]
    ordered = [
        all(ours.saved_strides is not None for _, ours, _ in both),
        all(theirs.saved_strides is not None for _, _, theirs in both),
    ]
    if ordered == [False, True]:
        order = {saved.name: at for at, saved in enumerate(expected.tensors)}
        steps.sort(key=lambda step: order[step.pair.expected_name])
    return Course(steps, _divergence(steps), len(pairs) - len(both), any(ordered))


def _divergence(steps: Sequence[Step]) -> Divergence | None:
    noise, drift = _Noise(), None
    for at, step in enumerate(steps):
        if kind := noise.departure(step):
            return Divergence(at, kind)
        if drift is None and noise.largest_forward > _DRIFT:
            drift = Divergence(at, DivergenceKind.DRIFT)
    return drift


class _Noise:
    """The errors of the run so far."""

    def __init__(self) -> None:
        self._largest_l2 = self._largest_mean = self.largest_forward = 0.0
        self._rounding = 0.0  # of the coarsest dtype so far
        self._inexact_steps = 0
        self._recent: deque[float] = deque(maxlen=_RECENT_KEPT)
        self._by_role: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_LAYERS_KEPT))

    def departure(self, step: Step) -> DivergenceKind | None:
        """How the next step leaves the noise. If it does not, it becomes part of it."""
        tally, l2 = step.tally, step.rel_l2
        if tally is None:
            return DivergenceKind.SHAPE
        if tally.clashes:
            return DivergenceKind.NONFINITE
        if l2 is None:
            return None
        norms = tally.norms
        if not step.inexact:
            # Noise may tip a few choices, such as the experts of a token.
            tipped = tally.mismatches <= _L2_JUMP * self._largest_l2 * norms.pairs
            return None if tipped else DivergenceKind.INTEGERS
        mean = norms.mean_distance / norms.mean_magnitude if norms.mean_magnitude else l2
        name = step.pair.name or ""
        peers = self._by_role[
            re.sub(r"\d+", "", name.partition("#")[0]) + ".grad" * _is_gradient(name)
        ]
        leeway = max(1.0, math.sqrt(_FEW_ELEMENTS / norms.pairs))
        if self._jumps(l2 / leeway, mean / leeway, peers, *self._floors(step, name)):
            return DivergenceKind.JUMP
        if leeway == 1:
            self._largest_l2 = max(self._largest_l2, l2)
            self._largest_mean = max(self._largest_mean, mean)
            self.largest_forward = max(self.largest_forward, 0 if _is_gradient(name) else l2)
            self._inexact_steps += l2 > 0
            self._recent.append(mean)
            peers.append(mean)
        return None

    def _floors(self, step: Step, name: str) -> tuple[float, float]:
        """What the dtypes explain, of the mean error and of rel_l2."""
        sides = [side for side in step.pair[1:3] if side]
        bits = min(side.tensor.dtype.precision for side in sides if side.tensor.dtype.inexact)
        # Under autocast, float32 outputs carry the noise of tensors that may not be followed.
        fewest = min([bits, *(s.coarsest_so_far.precision for s in sides if s.coarsest_so_far)])
        # Half floats are summed in float32, but wider ones lose bits in their own long sums. An
        # 8-bit float is only stored, and its effect on what follows is measured.
        self._rounding = max(
            self._rounding, 2.0 ** -(fewest - 3 if fewest > 16 else max(fewest, 8))
        )
        far = max(_FAR_NOISE * self._rounding, 2.0 ** (1 - bits))
        if _is_gradient(name):
            # An input that noise moves across a ReLU's corner changes its gradient entirely.
            far = near = max(far, min(0.5, 30 * math.sqrt(self.largest_forward)))
        else:
            # With no errors yet to go by, any number of layers may lie before this tensor.
            near = _NEAR_NOISE * self._rounding if self._inexact_steps > 2 and bits >= 8 else far
        return near, far

    def _jumps(self, l2: float, mean: float, peers: deque[float], near: float, far: float) -> bool:
        if l2 > max(_L2_JUMP * self._largest_l2, far):
            return True
        if mean > max(_MEAN_JUMP * self._largest_mean, near):
            return True
        # Late in a noisy run a fault may stand out only among its like.
        local = bool(peers) and mean > _LOCAL_JUMP * max(self._recent[-1], *peers)
        return local and mean > max(1.5 * max(self._recent), near)


def _is_gradient(name: str) -> bool:
    return name.endswith(".grad")
