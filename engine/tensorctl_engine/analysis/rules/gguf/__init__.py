"""What is known of GGUF's architectures. Only a job with a GGUF on one side loads the tables."""

from __future__ import annotations

from tensorctl_engine.analysis.diff.pairing import Named
from tensorctl_engine.analysis.rules.gguf.architectures import ARCHITECTURES
from tensorctl_engine.analysis.rules.rule import Rules
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint


def builtin_rules(actual: Checkpoint, expected: Checkpoint, ours: Named, theirs: Named) -> Rules:
    """Those for the one side that is a GGUF of a known architecture, or else no rules.

    `ours` and `theirs` are the tensors of `actual` and `expected`, under the names to pair.
    """
    side, architecture = _lone_gguf(actual, expected)
    if side is None or architecture not in ARCHITECTURES:
        return Rules(())
    from tensorctl_engine.analysis.rules.gguf.builtin import rules_of_architecture

    return rules_of_architecture(architecture, side, (actual, expected), (ours, theirs))


def unknown_architecture(
    actual: Checkpoint, expected: Checkpoint, ours: Named, theirs: Named
) -> str | None:
    """That of the one side that is a GGUF, if it is not known and most names do not pair."""
    side, architecture = _lone_gguf(actual, expected)
    shared, fewest = len(ours.keys() & theirs.keys()), min(len(ours), len(theirs))
    names_pair = 2 * shared > fewest or len(ours) == len(theirs) == 1
    return None if side is None or architecture in ARCHITECTURES or names_pair else architecture


def _lone_gguf(*sides: Checkpoint) -> tuple[Side | None, str]:
    """The side that is a GGUF where the other is not, and its architecture."""
    ggufs = [side for side in Side if any(each.format == "gguf" for each in sides[side].tensors)]
    if len(ggufs) != 1:
        return None, ""
    return ggufs[0], str(sides[ggufs[0]].metadata.get("general.architecture", "unnamed"))
