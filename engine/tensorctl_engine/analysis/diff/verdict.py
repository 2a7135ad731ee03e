"""What is asked of a pair of tensors, and the answer."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.tolerance import Tolerance


class Criteria(NamedTuple):
    tolerance: Tolerance | None = None  # None for the dtype's default
    exact: bool = False
    cast: bool = False
    max_rel_l2: float | None = None


class _Word(StrEnum):
    def __repr__(self) -> str:
        return repr(self.value)


class Verdict(_Word):
    IDENTICAL = "identical"
    CLOSE = "close"
    ROUNDED = "rounded"
    QUANTIZED = "quantized"
    DIFFERENT = "different"
    SHAPE = "shape"
    DTYPE = "dtype"
    MISSING = "missing"
    EXTRA = "extra"

    @property
    def passes(self) -> bool:
        return self in (Verdict.IDENTICAL, Verdict.CLOSE, Verdict.ROUNDED, Verdict.QUANTIZED)


class WhyKind(_Word):
    NONFINITE = "nonfinite"
    TRANSPOSED = "transposed"
    RESHAPED = "reshaped"
    STRIDES_IGNORED = "strides-ignored"
    BYTE_SWAPPED = "byte-swapped"
    CAST = "cast"
    UNDERFLOW = "underflow"
    SCALED = "scaled"
    SHIFTED = "shifted"
    PERMUTED = "permuted"
    PART = "part"
    CONFINED = "confined"
    SWAPPED = "swapped"
    TIED = "tied"
    ENCODING = "encoding"
    LORA = "lora"


class Why(NamedTuple):
    kind: WhyKind
    detail: str
    # The slice of ACTUAL from whose start the detail counts positions, if not from the tensor's.
    within_slice: str | None = None


class Comparison(NamedTuple):
    verdict: Verdict
    finite: bool | None  # whether ACTUAL is
    # These two are None where the elements were not paired.
    judge: Judge | None = None
    tally: Tally | None = None
    why: Why | None = None
    # False where the bits proved a pass, so that the tally has its counts and no distances.
    measured: bool = True
    # Why nothing vouches for a pair in which no fault was found, and the way forward.
    doubt: str | None = None

    @property
    def passed(self) -> bool:
        return self.verdict.passes

    def __repr__(self) -> str:
        shown = {"verdict": self.verdict}
        if found := self.tally:
            names = ("mismatches", "first_at", "max_abs", "max_rel", "rel_l2")
            shown |= {name: getattr(found, name) for name in names}
        fields = [f"{name}={value!r}" for name, value in shown.items() if value is not None]
        return f"Comparison({', '.join(fields)}{f', why={self.why}' if self.why else ''})"
