"""Looking past attention and logit masks, whose fill would drown an error or pass for one."""

from __future__ import annotations

import numpy as np

from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.numerics import in_float64, round_to, widen
from tensorctl_engine.backends.host.tally import tally
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.dtypes import FLOAT64, DType
from tensorctl_engine.core.side import ACTUAL, EXPECTED, Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import MASKED_BELOW
from tensorctl_engine.core.workspace import Array, Workspace

# A tensor is searched for a mask only if its root mean square is this large.
_LEAST_MASKED_RMS = 500


def unmasked(found: Tally | None, actual: Tensor, expected: Tensor) -> Tally | None:
    """`found` again, with its norms taken over what is not masked on both sides."""
    dtypes = actual.dtype, expected.dtype
    floats = all(dtype.kind == "float" and dtype.itemsize > 1 for dtype in dtypes)
    if not (found and floats and found.max_abs) or found.clashes:
        return found
    if max(found.norms.actual, found.norms.expected) < _LEAST_MASKED_RMS:
        return found
    fine, coarse = sorted(Side, key=lambda side: -dtypes[side].precision)

    def masks_as_nan(ours: Array, theirs: Array, workspace: Workspace) -> tuple[Array, Array]:
        values = (
            in_float64(widen(ours, dtypes[ACTUAL], workspace)),
            in_float64(widen(theirs, dtypes[EXPECTED], workspace)),
        )
        masked = values[fine] < MASKED_BELOW
        masked &= round_to(values[fine], dtypes[coarse], workspace) == values[coarse]
        if dtypes[ACTUAL] != dtypes[EXPECTED]:
            masked |= _is_lowest(values[ACTUAL], dtypes[ACTUAL]) & _is_lowest(
                values[EXPECTED], dtypes[EXPECTED]
            )
        values[ACTUAL][masked] = values[EXPECTED][masked] = np.nan
        return values

    again = tally(actual, expected, Judge((FLOAT64, FLOAT64)), masks_as_nan)
    return found._replace(norms=again.norms, max_abs=again.max_abs)


def _is_lowest(values: Array, dtype: DType) -> Array:
    """At the foot of its dtype's range, where a score may have been added to it."""
    return values < -dtype.largest / 2
