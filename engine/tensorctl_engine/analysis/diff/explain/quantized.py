"""What is wrong with a quantised tensor, and where: in some of its values, or as a whole."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.explain.evidence import SIDES
from tensorctl_engine.analysis.diff.verdict import Why, WhyKind
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.errors import option
from tensorctl_engine.core.layout import Index
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.encodings.encoding import Encoding, Patch
from tensorctl_engine.formats.encodings.promises import BFLOAT16_ROUNDING, noise_limit

# With fewer values, the errors of rounding may all lean one way by chance.
_FEWEST_FOR_A_FACTOR = 256
# An error that lies in fewer values than this is that of some outliers, each judged already.
_FEWEST_FOR_A_WHOLE = 16


class Faults(NamedTuple):
    """The rectangle of the encoding's matrix that holds every fault, and sums over the faults."""

    top: int
    left: int
    bottom: int
    right: int
    decoded: float  # these two are sums of squares
    original: float
    product: float

    @classmethod
    def of(cls, patch: Patch, original: Array, flags: Array) -> Faults:
        rows = np.flatnonzero(flags.any(axis=1)) + patch.rows.start
        columns = np.flatnonzero(flags.any(axis=0)) + patch.columns.start
        mine, theirs = (side[flags] for side in (patch.values, original))
        corners = rows[0], columns[0], rows[-1] + 1, columns[-1] + 1
        return cls(*map(int, corners), *map(float, (mine @ mine, theirs @ theirs, mine @ theirs)))

    def merged(self, other: Faults) -> Faults:
        sums = (mine + theirs for mine, theirs in zip(self[4:], other[4:], strict=True))
        return Faults(*map(min, self[:2], other[:2]), *map(max, self[2:4], other[2:4]), *sums)


def blame_faults(encoding: Encoding, faults: Faults | None, found: Tally, side: int) -> Why | None:
    """What the mismatches have in common. `side` is the quantised one."""
    if found.clashes == found.mismatches or faults is None:
        return None
    if encoding.calibrated:
        return unbounded(f"{encoding.name} is calibrated, so no step bounds its error")
    height, width = faults.bottom - faults.top, faults.right - faults.left
    if 2 * height * width <= encoding.rows * encoding.columns:
        where = f"{_place(encoding, *faults[:4])} of {SIDES[side]}"
        factor = faults.product / faults.original if faults.original else 0
        # The place is widened to whole groups, in which the other values may be right.
        span = max(width, encoding.group[1] * (encoding.group[1] < encoding.columns))
        few = 2 * found.mismatches < height * span
        subject = f"{found.mismatches:,} of its values are" if few else "it is"
        subject = "one value is" if few and found.mismatches == 1 else subject
        if not faults.decoded:
            where += f", where {subject} zero"
        elif found.mismatches > 2 and factor * faults.product > 0.9 * faults.decoded:
            where += f", where {subject} {factor:.2g} times the original" * (abs(factor - 1) > 0.2)
        return Why(WhyKind.CONFINED, f"{encoding.name} explains all but {where}")
    slope, noisiness = _fit(found, side)
    # Rounding by itself moves the slope by less than the squared sine.
    leaning = abs(slope - 1) > max(noisiness, 0.005)
    if leaning and noisiness < encoding.usual_noise**2 and not found.clashes:
        return _scaled(encoding, slope, noisiness, side)
    detail = f"{found.mismatches:,} values are further off than {encoding.name} explains"
    if not encoding.noise and noisiness < 0.1:
        detail += f"; if it was calibrated, as by GPTQ or AWQ, give {option('max_rel_l2')}"
    return Why(WhyKind.ENCODING, detail)


def blame_whole(encoding: Encoding, found: Tally, side: int) -> Why | None:
    """What shows in no row, but in all of them together."""
    norms, noise = found.norms, encoding.noise
    length = (norms.actual, norms.expected)[1 - side]
    if norms.distance <= BFLOAT16_ROUNDING * length + encoding.floor:
        return None  # the other side may be this very tensor, as its library decodes it
    squares = norms.pairs * norms.distance * norms.distance
    if encoding.rounding and squares < _FEWEST_FOR_A_WHOLE * found.max_abs * found.max_abs:
        return None
    slope, noisiness = _fit(found, side)
    if 10 * noisiness < (slope - 1) ** 2 and norms.pairs >= _FEWEST_FOR_A_FACTOR:
        if _is_one_rounding(encoding, found, length, slope):
            return None
        return _scaled(encoding, slope, noisiness, side)
    if not noise:
        return None
    if noise.slope and length:
        doubt = 4 * (noisiness / norms.pairs) ** 0.5 + (encoding.floor / length) ** 2
        if not noise.slope[0] - doubt <= slope - noise.lean * noisiness <= noise.slope[1] + doubt:
            return _scaled(encoding, slope, noisiness, side)
    limit = noise_limit(noise.tensor, noise, encoding.alignment / norms.pairs)
    if norms.distance <= limit * length + encoding.floor:
        return None
    lost = norms.distance / length if length else math.inf
    return Why(WhyKind.ENCODING, f"it has lost {lost:.2g}, and {encoding.name} at most {limit:.2g}")


def _is_one_rounding(encoding: Encoding, found: Tally, length: float, slope: float) -> bool:
    """Whether the factor is that of one magnitude, rounded under the power of two that suits it.

    The values of a constant or a ternary original all round alike. `length` is their RMS.
    """
    rounding, norms = encoding.rounding, found.norms
    one_size = norms.distance * norms.distance >= 0.999 * found.max_abs * norms.mean_distance
    if not (rounding and rounding.binary_scales and one_size):
        return False
    # A power of two must not be taken for a magnitude just under it, which would be clipped.
    magnitude, levels = 1.0001 * found.max_abs * length / norms.distance, rounding.levels
    top = math.frexp(levels.high)[1]
    original = math.ldexp(math.frexp(magnitude)[0], top)  # in units of the right scale
    reach = 1.001 * levels.half_gap(np.array([original], np.float32))
    level = slope * original
    nearest = abs(level - original) <= reach or math.isclose(level, levels.high, rel_tol=1e-3)
    return bool(nearest) and level >= 2 ** (top - 1)


def blame_scale(encoding: Encoding, group: Index, peak: float) -> Why:
    (down, across), (height, width) = group, encoding.group
    corners = down * height, across * width, (down + 1) * height, (across + 1) * width
    return Why(
        WhyKind.ENCODING,
        f"the scale of {_place(encoding, *corners)} is too large for its values, which reach "
        f"only level {peak:.3g} of {encoding.name}",
    )


def unbounded(cause: str) -> Why:
    return Why(WhyKind.ENCODING, f"{cause}; give {option('max_rel_l2')}")


def _fit(found: Tally, side: int) -> tuple[float, float]:
    """The least-squares factor from the originals to the values, and the squared sine."""
    lengths, cosine = (found.norms.actual, found.norms.expected), found.cosine or 0
    return cosine and cosine * lengths[side] / lengths[1 - side], 1 - cosine**2


def _scaled(encoding: Encoding, slope: float, noisiness: float, side: int) -> Why:
    verdict = f"which {encoding.name} does not explain"
    noise = encoding.noise
    # A slope of the encoder's own comes only with its noise.
    if noise and noise.slope and noisiness > (noise.tensor / 10) ** 2:
        low, high = (end + noise.lean * noisiness for end in noise.slope)
        verdict = f"where {encoding.name} gives {low:.3g} to {high:.3g}"
    detail = f"{SIDES[side]} is about {slope:.3g} times {SIDES[1 - side]}, {verdict}"
    return Why(WhyKind.SCALED, detail)


def _place(encoding: Encoding, top: int, left: int, bottom: int, right: int) -> str:
    """A rectangle in words, widened to the columns that share a scale."""
    width = encoding.group[1]
    if width >= encoding.columns >= 2 * (right - left):  # a few values under a whole row's scale
        width = 1
    bottom, right = min(bottom, encoding.rows), min(right + -right % width, encoding.columns)
    parts = []
    for word, first, last, count in (
        ("row", top, bottom - 1, encoding.rows),
        ("column", left - left % width, right - 1, encoding.columns),
    ):
        if last - first + 1 < count:
            parts.append(f"{word} {first}" if last == first else f"{word}s {first} to {last}")
    return ", ".join(parts) or "the tensor"
