"""What llama.cpp's encoder may do in each block type of GGUF.

The limits on noise lie about a third above the worst that it gave on the matrices of real models
and on heavy-tailed noise. tools/calibration/ggml.py measures them again.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorctl_engine.analysis.diff.quantized.limits import (
    FLOAT16_UNDERFLOW,
    ColumnLimits,
    Limits,
    Noise,
    Rounding,
)
from tensorctl_engine.formats.encodings.encoding import Encoder, Encoding
from tensorctl_engine.formats.encodings.scaled import E8M0

# A scale is stored as float16, and so may the model have been on its way to llama-quantize.
_SLACK = 2.0**-10
# NVFP4 is made by other tools, from a model in bfloat16.
_NVFP4_SLACK = 2.0**-7
# A searched scale may leave the largest original past the last level, but not by this factor.
_SEARCH_CLIPS = 1.5
# In the types that keep signs.
_MOST_COLUMN_GAIN = 2.2
_LEAST_ROW_GAIN = 0.7


class _Type(NamedTuple):
    # The largest value in units of the block's float16 scale, which says what its underflow costs.
    reach: float
    noise: Noise
    weighted: Noise | None = None  # with an importance matrix, which lets it give up on a block
    overshoot: float | None = None
    sign_changes: int | None = None
    median_slope: tuple[float, float] | None = None
    least_column_gain: float = 0.42  # no level is 0, so a zeroed column gives 0.15 to 0.35


TYPES = {
    "Q8_0": _Type(reach=127, noise=Noise(tensor=0.016, row=0.02, block=0.026), overshoot=0),
    "Q5_0": _Type(
        reach=16,
        noise=Noise(tensor=0.09, row=0.14, block=0.18),
        weighted=Noise(tensor=0.09, row=0.29, block=0.85, slope=(0.985, 1.01), lean=-1),
        overshoot=1,
    ),
    "Q5_1": _Type(
        reach=32,
        noise=Noise(tensor=0.08, row=0.12, block=0.19),
        weighted=Noise(tensor=0.08, row=0.19, block=0.85, slope=(0.988, 1.009), lean=-1),
        overshoot=0,
    ),
    "Q4_0": _Type(
        reach=8,
        noise=Noise(tensor=0.17, row=0.24, block=0.36),
        weighted=Noise(tensor=0.17, row=0.38, block=0.85, slope=(0.978, 1.017), lean=-1),
        overshoot=1,
    ),
    "Q4_1": _Type(
        reach=16,
        noise=Noise(tensor=0.16, row=0.23, block=0.38),
        weighted=Noise(tensor=0.16, row=0.36, block=0.85, slope=(0.985, 1.014), lean=-1),
        overshoot=0,
    ),
    "Q6_K": _Type(
        reach=128 * 32,
        noise=Noise(tensor=0.036, row=0.05, block=0.08),
        weighted=Noise(tensor=0.05, row=0.15, block=0.8),
    ),
    "Q5_K": _Type(
        reach=63 * 32,
        noise=Noise(tensor=0.065, row=0.09, block=0.14),
        weighted=Noise(tensor=0.08, row=0.16, block=0.8),
    ),
    "Q4_K": _Type(
        reach=63 * 16,
        noise=Noise(tensor=0.125, row=0.17, block=0.24),
        weighted=Noise(tensor=0.14, row=0.33, block=0.8),
    ),
    "Q3_K": _Type(
        reach=32 * 4,
        noise=Noise(tensor=0.25, row=0.33, block=0.45),
        weighted=Noise(tensor=0.27, row=0.79, block=0.97),
    ),
    "Q2_K": _Type(reach=15 * 4, noise=Noise(tensor=0.5, row=0.7, block=0.97)),
    "IQ4_NL": _Type(
        reach=127,
        noise=Noise(tensor=0.14, row=0.19, block=0.3),
        weighted=Noise(tensor=0.15, row=0.36, block=0.99),
    ),
    "IQ4_XS": _Type(
        reach=32 * 127,
        noise=Noise(tensor=0.14, row=0.19, block=0.26),
        weighted=Noise(tensor=0.15, row=0.36, block=0.85),
    ),
    "MXFP4": _Type(reach=0, noise=Noise(tensor=0.19, row=0.3, block=0.4), overshoot=2),
    # Its scale is a float8, which underflows 2^15 times sooner.
    "NVFP4": _Type(reach=6 << 15, noise=Noise(tensor=0.18, row=0.25, block=0.4), overshoot=0.4),
    "TQ2_0": _Type(reach=1, noise=Noise(tensor=0.95, row=0.98, block=0.995), overshoot=0),
    "TQ1_0": _Type(reach=1, noise=Noise(tensor=0.95, row=0.98, block=0.995), overshoot=0),
    "IQ3_S": _Type(
        reach=31 * 15,
        noise=Noise(tensor=0.46, row=0.62, block=0.7, slope=(1.013, 1.038), lean=0.16),
        weighted=Noise(tensor=0.46, row=0.62, block=0.9, slope=(0.9, 1.035), lean=0.16),
        median_slope=(0.97, 1.05),
        sign_changes=0,
    ),
    # It stores seven signs of each eight, and the last makes the number of negative ones even.
    "IQ3_XXS": _Type(
        reach=8 * 62,
        noise=Noise(tensor=0.54, row=0.72, block=0.8, slope=(0.975, 1.009), lean=0.4),
        weighted=Noise(tensor=0.54, row=0.72, block=1.2, slope=(0.72, 1.005), lean=0.4),
        median_slope=(0.945, 1.035),
        sign_changes=1,
    ),
    "IQ2_S": _Type(
        reach=4 * 43,
        noise=Noise(tensor=0.85, row=0.95, block=1.5, slope=(0.99, 1.04), lean=0.18),
        weighted=Noise(tensor=0.85, row=0.95, block=1.5, slope=(0.72, 1.04), lean=0.18),
        median_slope=(0.87, 1.06),
        sign_changes=0,
    ),
    "IQ2_XS": _Type(
        reach=4 * 43,
        noise=Noise(tensor=0.6, row=0.95, block=1.5, slope=(0.64, 1.02), lean=0.18),
        median_slope=(0.87, 1.04),
        sign_changes=1,
    ),
    "IQ2_XXS": _Type(
        reach=4 * 43,
        noise=Noise(tensor=0.75, row=1.5, block=2.2, slope=(0.6, 1.0), lean=0.18),
        median_slope=(0.84, 1.03),
        least_column_gain=0.66,  # its codebook is so small that a zeroed column gives up to 0.6
        sign_changes=1,
    ),
    "IQ1_M": _Type(reach=17, noise=Noise(tensor=0.75, row=0.9, block=2, slope=(0.6, 1.14))),
    "IQ1_S": _Type(reach=17, noise=Noise(tensor=0.8, row=1.1, block=2, slope=(0.6, 1.02))),
}


def ggml_limits(encoding: Encoding) -> Limits:
    kind, levels = TYPES[encoding.name], encoding.levels
    noise = kind.noise
    if encoding.encoder == Encoder.GGML_IMPORTANCE:
        noise = kind.weighted or noise
    floor = kind.reach * FLOAT16_UNDERFLOW * (encoding.overall_scale or 1)
    if noise.slope or kind.overshoot is None:
        floor *= _SEARCH_CLIPS
    limits = Limits(noise=noise, floor=floor)
    if kind.median_slope:
        return limits._replace(
            sign_changes=kind.sign_changes,
            columns=ColumnLimits((kind.least_column_gain, _MOST_COLUMN_GAIN), kind.median_slope),
            least_row_gain=_LEAST_ROW_GAIN,
        )
    if levels is None:
        return limits
    if noise.slope:  # it rounds under one scale, and then stores another that fits better
        return limits._replace(keeps_order=True)
    slack = _SLACK if encoding.overall_scale is None else _NVFP4_SLACK
    rounding = Rounding(levels, kind.overshoot, slack, binary_scales=encoding.scale_dtype == E8M0)
    return limits._replace(rounding=rounding)
