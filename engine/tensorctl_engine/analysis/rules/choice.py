"""Which rules a comparison goes by, and what its report says of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorctl_engine.analysis.diff.pairing import Named, Pair
from tensorctl_engine.analysis.rules.gguf import builtin_rules, unknown_architecture
from tensorctl_engine.analysis.rules.rule import Rules
from tensorctl_engine.core.errors import UsageError, option
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint


def rules_for(
    actual: Checkpoint, expected: Checkpoint, ours: Named, theirs: Named, given: Rules | None
) -> Rules:
    """The `given` rules, or else the built-in ones, which may be none.

    `ours` and `theirs` are the tensors of `actual` and `expected`, under the names to pair.
    """
    if given is not None:
        return given
    if architecture := unknown_architecture(actual, expected, ours, theirs):
        raise UsageError(
            f"there is no verdict, since the conventions of the GGUF architecture {architecture} "
            "are not known; write rules with tensorctl match -o FILE, check them against what "
            f"llama.cpp expects, and give them with {option('rules')}"
        )
    return builtin_rules(actual, expected, ours, theirs)


def rule_notes(rules: Rules, pairs: Sequence[Pair], left_out: Sequence[Pair]) -> Iterator[str]:
    """For the `pairs` that were compared under `rules`, and those that the rules `left_out`."""
    if rules.builtin:
        yield f"paired by the built-in rules for {rules.builtin} GGUFs"
    yield from rules.notes
    for pair in pairs:
        if pair.rule and pair.rule.if_unpaired:
            yield f"{pair.name} and {pair.expected_name} were compared as tied weights"
        if pair.rule and pair.rule.padded:
            part = pair.rule.source if pair.rule.expected_slice else pair.rule.label
            yield f"only {part} was compared, since the rest of it is padding"
    if left_out:
        names = some([pair.label or "" for pair in left_out], 3)
        yield f"not compared, since the rules leave them out: {names}"
