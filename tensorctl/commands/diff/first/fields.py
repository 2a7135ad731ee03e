"""The fields that `--first` adds to those of `diff`."""

from tensorctl.commands.diff.divergence_types import DIVERGENCE_TYPES
from tensorctl.output.report import Fields
from tensorctl_engine.analysis.runs.links import Link
from tensorctl_engine.analysis.runs.result import Divergence, RunsDiff
from tensorctl_engine.analysis.runs.sides import RunTensor
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.run_facts import Role

RUN_TYPES = {
    "divergence": DIVERGENCE_TYPES,
    "followed": int,
    "setup": [{"name": str, "actual": str, "expected": str}],
}


def link_fields(link: Link | None) -> Fields:
    """For a row. A rule's own slices are there already."""
    found: Fields = {"reordered": bool(link and link.way and link.way.moves)}
    for side in Side:
        if link and (text := link.part(side).slice_text):
            found[f"{side.name.lower()}_slice"] = text
    return found


def run_fields(result: RunsDiff) -> Fields:
    return {
        "divergence": result.divergence and _divergence_fields(result, result.divergence),
        "followed": len(result.followed),
        "setup": [each._asdict() for each in result.setup],
    }


def _divergence_fields(result: RunsDiff, found: Divergence) -> Fields:
    tensors = [each for each in found.tensors if each]
    actual, expected = found.tensors
    named = found.quantizer.codes if found.quantizer else tensors[0]
    before, operation = result.before, operation_of(found)
    first_step = result.runs[Side.ACTUAL if actual else Side.EXPECTED].facts.first_step
    return {
        "name": found.link.pair.name if found.link else named.name,
        "kind": found.kind,
        "rel_l2": found.link and found.link.rel_l2,
        "before": before and before.rel_l2,
        "before_name": before and before.pair.name,
        "expected_name": expected and expected.name,
        "before_expected_name": before and before.pair.expected_name,
        "step": first_step + tensors[0].facts.step,
        "side": None if found.side is None else found.side.name.lower(),
        "input_agrees": found.input_agrees,
        "module": _module_of(tensors),
        "operation": operation and operation.facts.made_by,
        "file": operation and operation.facts.file,
        "line": operation and operation.facts.line,
        "nodes": [each.facts.node or each.name for each in found.nodes],
    }


def operation_of(found: Divergence) -> RunTensor | None:
    """A side that is the result of an operation, or else of a node."""
    tensors = [each for each in found.tensors if each]
    operations = [each for each in tensors if each.role == Role.OPERATION]
    nodes = [each for each in tensors if each.facts.node is not None]
    return next(iter(operations + nodes), None)


def _module_of(tensors: list[RunTensor]) -> str | None:
    """As a framework names it, where only one side is a graph."""
    modules = sorted(tensors, key=lambda each: each.facts.node is not None)
    return next((each.facts.module for each in modules if each.facts.module), None)
