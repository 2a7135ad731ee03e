"""The ways in which two runs can part."""

from enum import StrEnum


class DivergenceKind(StrEnum):
    JUMP = "jump"
    DRIFT = "drift"
    NONFINITE = "nonfinite"
    SHAPE = "shape"
    INTEGERS = "integers"
    TOLERANCE = "tolerance"
    QUANTIZER = "quantizer"
    ENDED = "ended"
