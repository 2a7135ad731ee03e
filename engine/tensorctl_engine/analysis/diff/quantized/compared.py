"""A decoded patch beside its originals, as each test takes it.

Call the tests with NumPy's warnings off. Each is written so that NaN fails it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.encodings.encoding import Patch

# In a wrong tensor every value is in doubt, and a whole test makes many temporary arrays.
_TESTED_AT_ONCE = 1 << 15


class Compared(NamedTuple):
    patch: Patch
    original: Array  # float32, in the shape of the patch's values
    error: Array  # the values less the originals
    # Flags for the values that have an original to be tested against, unless all have.
    # The others have an error of 0.
    known: Array | None = None


def flagged(flags: Array, at_once: int = _TESTED_AT_ONCE) -> Iterator[Array]:
    """The flat positions of the flags that are set, a bounded number at a time."""
    flat, count = flags.reshape(-1), np.count_nonzero(flags)
    step = flat.size if count <= at_once else at_once
    for start in range(0, flat.size if count else 0, step):
        if (some := np.flatnonzero(flat[start : start + step])).size:
            yield some + start
