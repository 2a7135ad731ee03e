"""The limits of each encoder. Those of GGUF are measured, and the others follow from arithmetic."""

from __future__ import annotations

from tensorctl_engine.analysis.diff.quantized.ggml_limits import ggml_limits
from tensorctl_engine.analysis.diff.quantized.limits import (
    BFLOAT16_ROUNDING,
    FLOAT16_UNDERFLOW,
    Limits,
    Rounding,
)
from tensorctl_engine.core.dtypes import BFLOAT16, FLOAT16, DType
from tensorctl_engine.formats.encodings.encoding import Encoder, Encoding
from tensorctl_engine.formats.encodings.levels import FloatLevels
from tensorctl_engine.formats.encodings.scaled import E4M3, E8M0

_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
# Most encoders keep scales above about this, whatever the values.
_SMALLEST_SCALE = 2.0**-22
# A few roundings of float32.
_LEAST_SLACK = 2.0**-20
# How many times an encoder rounds to the dtype of its scales, on the way from a value to its
# level. Most divide in that dtype, and add the zero point in it.
_ROUNDINGS = {Encoder.MLX: 1.01, Encoder.TORCHAO: 3}
# Under an overall scale that suits it, NVFP4 loses about 0.1.
_MOST_LOST_UNDER_AN_OVERALL_SCALE = 0.25


def limits_of(encoding: Encoding, original: DType) -> Limits:
    """`original` is the dtype of the tensor that it is held against."""
    if encoding.encoder == Encoder.CALIBRATED:
        return Limits()
    if encoding.encoder in (Encoder.GGML, Encoder.GGML_IMPORTANCE):
        limits = ggml_limits(encoding)
    else:
        limits = _scaled_limits(encoding, original)
    if encoding.overall_scale is not None:
        limits = limits._replace(most_lost=_MOST_LOST_UNDER_AN_OVERALL_SCALE)
    if not (rounding := limits.rounding):
        return limits
    slack = rounding.slack + BFLOAT16_ROUNDING
    if original == BFLOAT16:  # it was not rounded again on its way to an encoder of that dtype
        slack = max(rounding.slack, BFLOAT16_ROUNDING)
    return limits._replace(rounding=rounding._replace(slack=slack))


def _scaled_limits(encoding: Encoding, original: DType) -> Limits:
    levels, scales, encoder = encoding.levels, encoding.scale_dtype, encoding.encoder
    assert levels is not None
    if isinstance(levels, FloatLevels):
        overshoot, least_peak = _reach_of_floats(levels, encoding)
    else:
        overshoot, least_peak = _reach_of_integers(encoding)
    slack = _ROUNDINGS.get(encoder, 2) * 2.0**-scales.precision
    scale_step = scales.smallest_step * abs(encoding.overall_scale or 1)
    floor = 0.0
    if scales == E8M0:
        slack = 0.0
    elif scales == E4M3:  # codes are rounded under the stored scale, from a model in bfloat16
        slack, floor = 2.0**-7, levels.high * scale_step / 2
    elif encoder == Encoder.BITSANDBYTES and levels.evenly_spaced:  # it takes them as float16
        slack, floor = 2.0**-FLOAT16.precision, FLOAT16_UNDERFLOW
    negligible, smallest_scale = levels.span * scale_step / 2, _SMALLEST_SCALE
    if original == FLOAT16 and isinstance(levels, FloatLevels):
        # The scale of values that are subnormal may underflow before it is stored in any dtype.
        negligible = floor = max(negligible, floor, _SMALLEST_NORMAL_FLOAT16)
    if scales == FLOAT16 and encoder == Encoder.TORCHAO:
        smallest_scale = _SMALLEST_NORMAL_FLOAT16
    rounding = Rounding(
        levels,
        overshoot,
        max(slack, _LEAST_SLACK),
        least_peak,
        negligible=negligible,
        smallest_scale=smallest_scale,
        scale_error=FLOAT16_UNDERFLOW if FLOAT16 in (scales, original) else 0.0,
        binary_scales=scales == E8M0,
    )
    return Limits(rounding, floor=floor)


def _reach_of_integers(encoding: Encoding) -> tuple[float, float]:
    """The overshoot and the least peak. The peak leaves room for a scale that was rounded up."""
    levels = encoding.levels
    assert levels is not None
    half = levels.span / 2
    match encoding.encoder:
        case Encoder.BITSANDBYTES:  # the scale is the largest magnitude itself
            return 0, 0.9 * half
        case Encoder.GIVEN_SCALE:
            return 1, 0
        case Encoder.RANGE_OR_HALF:
            return 1, 0.35 * (half - 0.5)
        case Encoder.SEARCH:  # down to 3/4 of the range
            return 1 + (half + 0.5) / 3, 0.7 * (half - 0.5)
    return 1, 0.7 * (half - 0.5)


def _reach_of_floats(levels: FloatLevels, encoding: Encoding) -> tuple[float, float]:
    overshoot = levels.high / 100
    if encoding.scale_dtype == E4M3:  # a subnormal scale of 1.5 steps may be stored as 1
        overshoot = levels.high / 2
    elif encoding.scale_dtype == E8M0 and encoding.encoder == Encoder.MLX:
        overshoot = levels.high * (2**0.5 - 1)  # it takes the nearest power of two
    elif encoding.scale_dtype == E8M0 or encoding.encoder == Encoder.SEARCH:
        overshoot = levels.high / 3  # the MX standard rounds its scale down, which clips a quarter
    # A scale that is too large does floats no harm, until the largest value is nearly subnormal.
    return overshoot, min(16 * levels.smallest_normal, 0.45 * levels.high)
