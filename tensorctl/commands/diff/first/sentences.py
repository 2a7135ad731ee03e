"""What `diff --first` says of two runs."""

from collections import Counter
from collections.abc import Iterator

from tensorctl.commands.diff.first.drawing import error_of
from tensorctl.commands.diff.first.fields import operation_of
from tensorctl.output.report import Line
from tensorctl.output.text import bracketed, counted, number
from tensorctl_engine.analysis.runs.kinds import DivergenceKind
from tensorctl_engine.analysis.runs.links import Link
from tensorctl_engine.analysis.runs.noise import DRIFT
from tensorctl_engine.analysis.runs.quantizers import QuantizerError
from tensorctl_engine.analysis.runs.result import Divergence, RunsDiff
from tensorctl_engine.analysis.runs.sides import RunTensor
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.run_facts import Role

_MOST_NODES = 12


def answer_lines(result: RunsDiff) -> Iterator[Line]:
    """Whether the runs part, and where."""
    found = result.divergence
    if found is None:
        yield Line(
            f"no divergence in {counted(len(result.followed), 'tensor')}{_peak(result)}", "good"
        )
        return
    actual, expected = found.tensors
    if found.link:
        yield Line(f"the runs part at {_label(found.link)}", "bad")
        if found.link.pair.expected_name not in (None, found.link.pair.name):
            yield Line(f"  which is {found.link.pair.expected_name} in EXPECTED")
    elif found.quantizer and found.side is not None:
        yield Line(f"the runs part at {found.quantizer.codes.name}", "bad")
        if layer := found.tensors[found.side.other]:
            yield Line(f"  which follows {layer.name} in {found.side.other.name}")
    elif alone := actual or expected:
        yield Line(f"the runs part at {alone.name}", "bad")
    yield from (Line(f"  {text}") for text in _explanation(result, found))


def _explanation(result: RunsDiff, found: Divergence) -> Iterator[str]:
    if operation := operation_of(found):
        yield _operation(operation)
    if found.link:
        yield f"{_symptom(found.link)}; it is tensor {found.at + 1:,} of {len(result.followed):,}"
    elif found.quantizer:
        yield _quantizer(found.quantizer)
    elif found.side is not None:
        yield _ending(result, found.kind, found.side)
    if before := result.before:
        yield f"just before, rel_l2 is {number(before.rel_l2, 3)} at {_both_names(before)}"
    if found.input_agrees is not None and found.link and found.kind != DivergenceKind.DRIFT:
        yield _input(found.link.guide.of.role, agrees=found.input_agrees)
    if len(found.nodes) == 1 and found.nodes[0] not in found.tensors:
        yield f"the fault is in {_operation(found.nodes[0])}"
    elif len(found.nodes) > 1:
        kinds = some([each.facts.made_by for each in found.nodes], _MOST_NODES)
        yield f"the fault is among the {len(found.nodes):,} nodes that lead to it: {kinds}"
    if (tipped := result.tipped) and tipped.tally:
        yield f"earlier, {_label(tipped)} differs in {counted(tipped.tally.mismatches, 'element')}"
        yield "noise can tip such a choice, so this may be no fault; compare in float32"


def _input(role: Role, *, agrees: bool) -> str:
    if not agrees:
        return "its input was already wrong, so the fault is in the code that ran before it"
    if role == Role.OUTPUT:
        return "the last module was still right, so the fault is in what follows it"
    return "its input was still right, so the fault is inside it"


def _operation(tensor: RunTensor) -> str:
    facts = tensor.facts
    if facts.node is not None:
        node = f"the {facts.made_by} node {facts.node}".rstrip()
        return node + (f", in {facts.module}" if facts.module else "")
    line = f", {facts.file}:{facts.line}" if facts.file else ""
    return f"{facts.made_by}{line}"


def _label(link: Link) -> str:
    text = link.part(Side.ACTUAL).slice_text
    return (link.pair.label or "(tensor)") + (f"[{text}]" if text else "")


def _both_names(link: Link) -> str:
    other = link.pair.expected_name
    return _label(link) if other == link.pair.name else f"{_label(link)} ({other} in EXPECTED)"


def _peak(result: RunsDiff) -> str:
    worst = max(result.followed, key=error_of)
    error = error_of(worst)
    return f": rel_l2 reaches {number(error, 3)}, at {_label(worst)}" if error else ""


def _symptom(link: Link) -> str:
    if link.tally is None:
        actual, expected = (bracketed(link.part(side).values.shape) for side in Side)
        return f"its shape is {actual}, expected {expected}"
    error = number(link.rel_l2, 3)
    match link.departure:
        case DivergenceKind.NONFINITE:
            return f"NaN or infinity differs in {counted(link.tally.clashes, 'element')}"
        case DivergenceKind.INTEGERS:
            return f"it differs in {counted(link.tally.mismatches, 'element')}"
        case DivergenceKind.DRIFT:
            return f"rel_l2 has grown to {error} with no jump, so the cause is earlier"
        case DivergenceKind.TOLERANCE:
            return f"it is the first to differ by more than you allow, with rel_l2 {error}"
    return f"rel_l2 jumps to {error}"


def _quantizer(error: QuantizerError) -> str:
    if not error.too_coarse:
        return (
            f"its scale clips {error.clipped_share:.1%} of the values: they reach "
            f"{number(error.reached, 3)}, and its range ends at {number(error.highest, 3)}; "
            f"that costs a rel_l2 of {number(error.clipping, 3)}"
        )
    return (
        f"its scale is too coarse: its range ends at {number(error.highest, 3)} and the values at "
        f"{number(error.reached, 3)}; rounding costs a rel_l2 of {number(error.rounding.l2, 3)}"
    )


def _ending(result: RunsDiff, kind: DivergenceKind, side: Side) -> str:
    if kind == DivergenceKind.NONFINITE:
        return f"only {side.name} gave a NaN or an infinity in that later step"
    if failure := result.runs[side].facts.failure:
        return f"{side.name}'s program {failure}"
    return f"{side.name} ended before it, after {counted(len(result.runs[side].steps()), 'step')}"


def scope_lines(result: RunsDiff) -> Iterator[Line]:
    """What was compared with what, and what was not."""
    first = result.overlaps[0]
    overlap = next((each for each in result.overlaps if each.sliced), first)
    for side, window in zip(Side, overlap.windows, strict=True):
        cuts = {"rows": window.rows, "positions": window.positions}
        taken = [
            f"{axis} {c.start}:{c.stop} of {c.length}"
            for axis, c in cuts.items()
            if c and not c.whole
        ]
        if taken:
            step = "" if overlap is first else f", in step {_number_of(overlap, result)}"
            yield Line(f"compared: {side.name}'s {' and '.join(taken)}{step}")
    if first.visible is not None:
        yield Line(
            f"left out: {counted(int((~first.visible).sum()), 'position')} that the mask hides"
        )
    if result.passed and (coarsest := result.coarsest_quantizer):
        last = error_of(result.followed[-1])
        yield Line(
            f"quantised: the run ends with a rel_l2 of {number(last, 3)}; its coarsest node gives "
            f"{coarsest.codes.name}, whose rounding costs {number(coarsest.rounding.l2, 3)}",
            "warn" if last > DRIFT else None,
        )
    for each in result.setup:
        yield Line(f"setup: {each.name} is {each.actual}, and {each.expected} in EXPECTED")
    if lone := Counter("ACTUAL" if row.pair.actual else "EXPECTED" for row in result.unfollowed):
        counts = " and ".join(
            f"{counted(count, 'tensor')} of {side}" for side, count in lone.items()
        )
        yield Line(f"not followed: {counts} (--all lists them)", "warn")
    if names := list(dict.fromkeys(each.name for each in result.outputs_not_compared)):
        yield Line(f"not compared, since only one run gives it: {some(names, 3)}", "warn")
    if result.passed and all(run.facts.calls_left_out for run in result.runs):
        yield Line("only the saved steps were compared; record with --steps for more", "warn")
    if nonfinite := next((link for link in result.followed if _shares_nonfinite(link)), None):
        yield Line(f"both runs have NaN or infinity in {_label(nonfinite)}", "warn")
    if not any(run.recorded for run in result.runs) and len(result.followed) > 1:
        guide = result.followed[0].guide_side.name
        yield Line(f"neither side is a recording, so the order is taken from {guide}", "warn")


def _number_of(overlap: object, result: RunsDiff) -> int:
    return next(at for at, each in enumerate(result.overlaps) if each is overlap)


def _shares_nonfinite(link: Link) -> bool:
    is_output = link.guide.of.role == Role.OUTPUT
    return bool(is_output and link.tally and link.tally.matched_nonfinite)
