"""What a merge that fails did with its adapter.

An adapter often moves a weight by less than one step of bfloat16, so least squares on the change
falls short even for a right merge. The scale is therefore fitted through the same roundings.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.computed_pair import Compare, ComputedPair
from tensorctl_engine.analysis.diff.verdict import Why, WhyKind
from tensorctl_engine.analysis.rules.operations import AddLowRank, Multiply
from tensorctl_engine.backends.host.numerics import printable_values, round_to
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.workspace import Array

_FITTED_ELEMENTS = 1 << 15
# Quantising adds noise, which takes more elements to see through.
_FITTED_QUANTIZED_ELEMENTS = 1 << 18
_FITTING_STEPS = 8
# What a quantisation adds to the error of a fit, however many elements it takes.
_QUANTIZED_BIAS = 0.01


class Fit(NamedTuple):
    scale: float  # as a multiple of the right one
    error: float  # its standard error
    misfit: float  # the root mean square of what the fit leaves

    def allows(self, scale: float) -> bool:
        return abs(scale - self.scale) <= 4 * self.error + 0.003 * max(abs(self.scale), 0.1)

    def round_scales(self) -> list[float]:
        """Those that it cannot be told from, the simplest first, and at last its own."""
        power_of_two = math.copysign(2 ** round(math.log2(abs(self.scale) or 1)), self.scale)
        rounded = [float(f"{self.scale:.{digits}g}") for digits in (1, 2, 3)]
        simple = filter(self.allows, (0, power_of_two, *rounded))
        return list(dict.fromkeys([*simple, self.scale]))


def scale_cause(scale: float, *, about: bool = False) -> Why:
    """For a merge at that multiple of the right scale."""
    if scale == 0:
        return Why(WhyKind.LORA, "not merged")
    detail = f"merged at {scale:.3g} times its scale"
    if about:
        detail += ", as far as its quantisation shows"
    return Why(WhyKind.LORA, f"merged twice, or {detail}" if about and scale == 2 else detail)


def merge_cause(pair: ComputedPair, product: AddLowRank, compare: Compare) -> Why | None:
    """For a pair that fails. None where the adapter seems merged, and the fault lies elsewhere."""
    sample = _Sample.of(pair, product)
    fit = sample.best_fit()
    if fit is None or fit.allows(1):
        return None
    for scale in fit.round_scales()[: 1 if pair.is_quantized else None]:
        scaled = pair.with_operation(replace(product, scale=product.scale * scale))
        if (pair.is_quantized or scaled.sample().passes(compare)) and scaled.passes(compare):
            if scale == 2 and not pair.is_quantized and sample.is_merged_twice():
                return Why(WhyKind.LORA, "merged twice, or merged at 2 times its scale")
            return scale_cause(scale, about=pair.is_quantized)
    if not pair.is_quantized and sample.is_merged_twice():
        return Why(WhyKind.LORA, "merged twice")
    is_square = len(set(pair.computation.source.shape)) == 1
    turned = replace(product, transposed=not product.transposed)
    if is_square and pair.with_operation(turned).passes(compare):
        return Why(WhyKind.LORA, "merged transposed, as under the other fan_in_fan_out")
    return Why(WhyKind.LORA, "it is not the base plus any multiple of this adapter's change")


def fitted_scale(pair: ComputedPair, product: AddLowRank) -> Fit | None:
    """The best fit on a sample. None where the adapter changes nothing there."""
    return _Sample.of(pair, product).best_fit()


class _Sample(NamedTuple):
    """Some elements of a pair, in float64."""

    stored: Array
    base: Array
    change: Array
    stored_dtype: DType
    working_dtypes: list[DType]
    least_error: float

    @classmethod
    def of(cls, whole: ComputedPair, product: AddLowRank) -> _Sample:
        pair = whole.sample(_FITTED_QUANTIZED_ELEMENTS if whole.is_quantized else _FITTED_ELEMENTS)
        # Magnified, the change keeps its digits when float32 adds it to the base.
        magnified = pair.with_operation(replace(product, scale=product.scale * 2**20))
        stored, base, far = (
            printable_values(tensor).astype(np.float64).ravel()
            for tensor in (
                pair.stored,
                pair.with_operation(Multiply(1)).computed,
                magnified.computed,
            )
        )
        finite = np.isfinite(stored) & np.isfinite(far)
        base = base[finite]
        change = (far[finite] - base) / 2**20
        return cls(
            stored[finite],
            base,
            change,
            pair.stored.dtype,
            whole.working_dtypes(),
            _QUANTIZED_BIAS if whole.is_quantized else 0.0,
        )

    def best_fit(self) -> Fit | None:
        if not self.change @ self.change:
            return None
        with np.errstate(all="ignore"):
            fits = [self._fit(working) for working in self.working_dtypes]
        finite = [fit for fit in fits if all(map(math.isfinite, fit))]
        return min(finite, key=lambda fit: fit.misfit, default=None)

    def is_merged_twice(self) -> bool:
        return any(map(self._is_merged_twice_in, self.working_dtypes))

    def _is_merged_twice_in(self, working: DType) -> bool:
        with np.errstate(all="ignore"):
            twice = self._merged(self._merged(self.base, 1, working), 1, working)
            left = np.abs(self.stored - _rounded(twice, self.stored_dtype))
        # A tool that rounds the change by itself tips some elements to the next step.
        is_near = left <= 0.1 * np.abs(self.change) + 2.0**-22 * np.abs(twice)
        moved = twice != self.base
        return bool(np.count_nonzero(is_near & moved) > 0.9 * np.count_nonzero(moved))

    def _fit(self, working: DType) -> Fit:
        energy = self.change @ self.change
        scale, left = 0.0, self.stored - _rounded(_rounded(self.base, working), self.stored_dtype)
        for _ in range(_FITTING_STEPS):
            scale += left @ self.change / energy
            merged = self._merged(self.base, scale, working)
            left = self.stored - _rounded(merged, self.stored_dtype)
        error = np.linalg.norm(left * self.change) / energy
        return Fit(
            float(scale), float(error) + self.least_error, float(np.sqrt(left @ left / left.size))
        )

    def _merged(self, base: Array, scale: float, working: DType) -> Array:
        return _rounded(_rounded(base, working) + scale * self.change, working)


def _rounded(values: Array, dtype: DType) -> Array:
    return round_to(values, dtype).astype(np.float64)
