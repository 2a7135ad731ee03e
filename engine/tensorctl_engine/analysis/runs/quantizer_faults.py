"""Naming a quantiser whose scale does not suit its values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.runs.kinds import DivergenceKind
from tensorctl_engine.analysis.runs.links import Link, measure
from tensorctl_engine.analysis.runs.names import Names
from tensorctl_engine.analysis.runs.nearest import nearest
from tensorctl_engine.analysis.runs.pairing import UNRELATED, StepLinks
from tensorctl_engine.analysis.runs.quantizers import QuantizerError, error_of
from tensorctl_engine.analysis.runs.result import Divergence
from tensorctl_engine.core.side import Side


def quantizer_fault(
    errors: Sequence[Sequence[QuantizerError]],
    steps: Sequence[StepLinks],
    followed: Sequence[Link],
    divergence: Divergence | None,
    names: Names,
    options: DiffOptions,
) -> Divergence | None:
    """The first of each side's `errors` that is unsound, unless the runs had parted before it."""
    considered = followed
    if divergence and divergence.kind != DivergenceKind.DRIFT:  # which names no cause
        considered = followed[: divergence.at + 1]
    for side in Side:
        for error in _suspects(errors[side], side, considered):
            if not (names.skips(error.codes) or _other_run_agrees(error, side, steps, options)):
                return _divergence(error, side, considered)
    return None


def _divergence(error: QuantizerError, side: Side, links: Sequence[Link]) -> Divergence:
    """The other side's tensor is the last that has a counterpart before the quantiser."""
    positions = [link.tensors[side].position for link in links]
    earlier = [at for at, position in enumerate(positions) if position <= error.codes.position]
    last = max(earlier, key=lambda at: (positions[at], at))
    layer = links[last].tensors[side.other]
    tensors = (error.codes, layer) if side == Side.ACTUAL else (layer, error.codes)
    at = last if positions[last] == error.codes.position else last + 1
    return Divergence(DivergenceKind.QUANTIZER, at, tensors, side=side, quantizer=error)


def _suspects(
    errors: Sequence[QuantizerError], side: Side, links: Sequence[Link]
) -> Iterator[QuantizerError]:
    positions = [link.tensors[side].position for link in links]
    first, last = min(positions, default=0), max(positions, default=-1)
    partners = {link.tensors[side]: link.tensors[side.other] for link in links}
    for error in errors:
        if first <= error.codes.position <= last:
            partner = partners.get(error.codes)
            if partner and not error.measured:  # only the other run has the real values
                error = error_of(error.codes, partner.values)
            if error.unsound:
                yield error


def _other_run_agrees(
    error: QuantizerError, side: Side, steps: Sequence[StepLinks], options: DiffOptions
) -> bool:
    """It may have the same quantiser, or a ReLU6 whose work this one does."""
    for step in steps:
        if error.codes in step.steps.tensors[side]:
            theirs = [each for each in step.steps.tensors[side.other] if each.inexact]
            parts = step.parts(side, [error.codes])
            for match in nearest(parts, step.parts(side.other, theirs)).values():
                link = Link(match.sought, match.found, side, False, match.way)
                measure([link], options)
                own = min(max(error.clipping, error.rounding.l2), UNRELATED)
                apart = link.rel_l2 or 0
                if error.too_coarse or apart > UNRELATED:
                    return apart < own / 2
                # The noise of earlier layers may keep them apart, so go by the range alone.
                return error_of(error.codes, match.found.values).clipping < own / 4
    return False
