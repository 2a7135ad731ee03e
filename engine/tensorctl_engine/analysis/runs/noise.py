"""Telling an error that rounding explains from one that it does not.

Rounding errors grow along a run, so no one tolerance tells them from a fault. A fault is a jump:
an error several times anything before it. `tools/calibration/runs.py` tries the limits here.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import NamedTuple

from tensorctl_engine.analysis.runs.kinds import DivergenceKind
from tensorctl_engine.analysis.runs.links import Link
from tensorctl_engine.formats.run_facts import Role

# The mean error is steadier than rel_l2, which one outlying activation can rule. So it may be
# judged more sharply, and rel_l2 is kept for a fault in a few elements.
MEAN_JUMP = 4
L2_JUMP = 8
# Over the tensor just before, and over the same module in the last few layers.
LOCAL_JUMP = 5
# In units of rounding: what a few layers reach, and what a whole network does.
NEAR_NOISE = 4
FAR_NOISE = 24
# In units of a quantiser's own error: what the layer after it may make of that.
QUANTIZER_NOISE = 4
# Fewer elements than this can be near zero by chance, which inflates a relative error.
FEW_ELEMENTS = 16
# A rel_l2 that is no noise, however slowly it was reached.
DRIFT = 0.25
# Quantisers raise that to so many times the sum of their own errors, but no further than the last.
QUANTIZER_DRIFT = 2
MOST_DRIFT = 0.7

_SUMMING_ERROR = 2.0**-23  # of each term, where their errors all lean one way
_ACTIVATION = re.compile(r"(?i)gelu|silu|relu|swish|sigmoid")
_MOST_SHRINKAGE = 8
_LAYERS_KEPT = 3
_RECENT_KEPT = 32


class Error(NamedTuple):
    """Both are relative to the size of the values."""

    l2: float = 0.0
    mean: float = 0.0

    def or_larger(self, other: Error) -> Error:
        return Error(max(self.l2, other.l2), max(self.mean, other.mean))


class Quantizing(NamedTuple):
    """The rounding of all the quantisers that have run."""

    largest: Error = Error()
    total: float = 0.0  # rel_l2, summed as independent errors are

    def plus(self, error: Error) -> Quantizing:
        return Quantizing(self.largest.or_larger(error), math.hypot(self.total, error.l2))


class Noise:
    """The errors of the runs so far."""

    def __init__(self) -> None:
        self._largest = Error()
        self._largest_forward = 0.0  # rel_l2
        self._rounding = 0.0  # of the coarsest dtype
        self._quantizing = Quantizing()
        self._errors_seen = 0
        self._latest: Link | None = None
        self._latest_gradient: Link | None = None  # of a module's output
        self._recent: deque[float] = deque(maxlen=_RECENT_KEPT)
        self._by_kind: dict[Hashable, deque[float]] = defaultdict(
            lambda: deque(maxlen=_LAYERS_KEPT)
        )

    def allow(self, quantizing: Quantizing) -> None:
        """From now on, expect the error of these quantisers of either run."""
        largest = self._quantizing.largest.or_larger(quantizing.largest)
        self._quantizing = Quantizing(largest, max(self._quantizing.total, quantizing.total))

    def departure(self, link: Link) -> DivergenceKind | None:
        """How this link leaves the noise, if it does."""
        tally = link.tally
        if tally is None:
            return DivergenceKind.SHAPE
        if tally.clashes:
            return DivergenceKind.NONFINITE
        if tally.rel_l2 is None:
            return None
        if not link.inexact:
            # Noise may tip a few choices, such as the experts of a token.
            tipped = tally.mismatches <= L2_JUMP * self._largest.l2 * tally.norms.pairs
            return None if tipped else DivergenceKind.INTEGERS
        leeway = max(1.0, math.sqrt(FEW_ELEMENTS / tally.norms.pairs))
        error = Error(*(each / leeway for each in _error_of(link)))
        if self._jumps(error, self._floor(link), self._by_kind[link.guide.of.kind]):
            return DivergenceKind.JUMP
        drift = max(DRIFT, min(QUANTIZER_DRIFT * self._quantizing.total, MOST_DRIFT))
        return DivergenceKind.DRIFT if error.l2 > drift and not _is_gradient(link) else None

    def is_all_rounding(self, link: Link) -> bool:
        """Whether it is the gradient of a bias that has no effect, as before a batch norm.

        That sums the gradient of its module's output to 0, and so its error is that of the terms.
        """
        terms, tally = self._latest_gradient, link.tally
        is_of_a_bias = link.guide.of.is_of_a_parameter and len(link.guide.values.shape) == 1
        if not (is_of_a_bias and terms and terms.tally and tally and tally.norms.pairs):
            return False
        if tally.clashes or (tally.rel_l2 or 0) < DRIFT:
            return False
        count = max(1.0, terms.tally.norms.pairs / tally.norms.pairs)
        each = max(FAR_NOISE * max(self._rounding, _rounding_of(link)), terms.rel_l2 or 0)
        share = each * math.sqrt(count) + _SUMMING_ERROR * count
        return tally.norms.mean_distance <= share * terms.tally.norms.mean_magnitude

    def absorb(self, link: Link) -> None:
        """Take the error of a link that has not departed as part of the noise."""
        if not (link.inexact and link.tally and link.tally.norms.pairs):
            return
        self._rounding, self._latest = max(self._rounding, _rounding_of(link)), link
        if _is_gradient(link) and not link.guide.of.is_of_a_parameter:
            self._latest_gradient = link
        if link.tally.norms.pairs >= FEW_ELEMENTS:
            error = _error_of(link)
            self._largest = self._largest.or_larger(error)
            if not _is_gradient(link):
                self._largest_forward = max(self._largest_forward, error.l2)
            self._errors_seen += error.l2 > 0
            self._recent.append(error.mean)
            self._by_kind[link.guide.of.kind].append(error.mean)

    def _floor(self, link: Link) -> Error:
        """The error that the dtypes and the quantisers explain."""
        bits = _own_bits(link)
        rounding = max(self._rounding, _rounding_of(link))
        far = max(FAR_NOISE * rounding, 2.0 ** (1 - bits))
        if _is_gradient(link):
            # An input that noise moves across a ReLU's corner changes its gradient entirely.
            far = near = max(far, min(0.5, 30 * math.sqrt(self._largest_forward)))
        else:
            # With no errors yet to go by, any number of layers may lie before this tensor.
            near = NEAR_NOISE * rounding if self._errors_seen > 2 and bits >= 8 else far
        if bits > 16:  # where even a wide margin hides no fault
            far, near = (each * self._shrinkage(link) for each in (far, near))
        quantizing = Error(*(QUANTIZER_NOISE * each for each in self._quantizing.largest))
        return Error(l2=far, mean=near).or_larger(quantizing)

    def _shrinkage(self, link: Link) -> float:
        """An activation that is mostly off keeps its input's error, on far smaller values."""
        before, own = self._latest and self._latest.tally, link.tally
        if not (before and own and _ACTIVATION.search(link.guide.of.facts.made_by or "")):
            return 1.0
        ratio = before.norms.mean_magnitude / (own.norms.mean_magnitude or math.inf)
        return min(max(1.0, ratio), _MOST_SHRINKAGE)

    def _jumps(self, error: Error, floor: Error, peers: deque[float]) -> bool:
        if error.l2 > max(L2_JUMP * self._largest.l2, floor.l2):
            return True
        if error.mean > max(MEAN_JUMP * self._largest.mean, floor.mean):
            return True
        # Late in a noisy run a fault may stand out only among its like.
        local = bool(peers) and error.mean > LOCAL_JUMP * max(self._recent[-1], *peers)
        return local and error.mean > max(1.5 * max(self._recent), floor.mean)


def _error_of(link: Link) -> Error:
    assert link.tally
    l2, norms = link.tally.rel_l2 or 0.0, link.tally.norms
    return Error(l2, norms.mean_distance / norms.mean_magnitude if norms.mean_magnitude else l2)


def _is_gradient(link: Link) -> bool:
    return link.guide.of.role == Role.GRADIENT


def _own_bits(link: Link) -> int:
    dtypes = link.guide.values.dtype, link.partner.values.dtype
    return min(dtype.precision for dtype in dtypes if dtype.inexact)


def _rounding_of(link: Link) -> float:
    """The relative error of one layer, in the coarsest float that either run has used."""
    # Under autocast, float32 outputs carry the noise of tensors that may not be followed.
    earlier = [each.facts.coarsest_so_far for each in link.tensors]
    bits = min([_own_bits(link), *(dtype.precision for dtype in earlier if dtype)])
    # Half floats are summed in float32, but wider ones lose bits in their own long sums. An
    # 8-bit float is only stored, and its effect on what follows is measured.
    return 2.0 ** -(bits - 3 if bits > 16 else max(bits, 8))
