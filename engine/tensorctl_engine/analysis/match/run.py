"""Finding the rules that pair two checkpoints, and judging the pairs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.diff.pairing import Named, applied, by_name
from tensorctl_engine.analysis.diff.run import (
    Diff,
    DiffOptions,
    builtin_rules_between,
    checked_options,
    diff,
)
from tensorctl_engine.analysis.match.finder import find_pairs
from tensorctl_engine.analysis.match.folding import folded
from tensorctl_engine.analysis.match.pattern import departures
from tensorctl_engine.analysis.rules.rule import Rule, Rules, escaped
from tensorctl_engine.analysis.selection import matches
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint


class Match(NamedTuple):
    diff: Diff  # of the pairs as they were found
    exceptions: list[str | None]  # for each of its rows
    rules: Rules  # the pattern, under which an exception fails

    @property
    def passed(self) -> bool:
        return self.diff.passed and not any(self.exceptions)


def match(actual: Checkpoint, expected: Checkpoint, options: DiffOptions | None = None) -> Match:
    options = checked_options(actual, expected, options or DiffOptions())._replace(cast=True)
    ours, theirs = by_name(actual.tensors, options.renames), by_name(expected.tensors)
    found = find_pairs(ours, theirs, options)
    position = {name: at for at, name in enumerate(ours)}
    pairs = sorted(found.rules, key=lambda rule: position[rule.actual])
    builtin = applied(builtin_rules_between(actual, expected, ours, theirs), ours, theirs)
    certain = [rule for rule in pairs if rule not in found.ambiguous]
    odd = departures(certain, ours, theirs, [rule for rule in builtin if rule.joins(ours, theirs)])
    intended = [odd[rule].intended if rule in odd else rule for rule in pairs]
    rules = folded([rule for rule in intended if rule], ours, theirs)

    pairs += _predicted(rules, pairs, ours, theirs)
    exact_rules = Rules([escaped(rule) for rule in pairs])
    result = diff(actual, expected, options._replace(rules=exact_rules), found.passed)
    texts = {
        rule: f"ambiguous, since {x} has the same values" for rule, x in found.ambiguous.items()
    }
    texts |= {rule: departure.text for rule, departure in odd.items()}
    exceptions = [texts.get(row.pair.rule) if row.pair.rule else None for row in result.rows]
    notes = [
        *result.notes,
        *_doubts([rule for rule in found.rules if rule not in odd], ours, theirs),
    ]
    names = [*ours, *theirs]
    skipped = [glob for glob in options.skip if any(matches(name, glob) for name in names)]
    return Match(
        result._replace(notes=notes, suggest_match=False), exceptions, Rules(rules, skipped)
    )


def _predicted(
    rules: Sequence[Rule], pairs: Sequence[Rule], actual: Named, expected: Named
) -> list[Rule]:
    """The pairs that the pattern gives to tensors whose values were found nowhere."""
    ours = {(rule.actual, key) for rule in pairs for key in (rule.actual_slice, None)}
    theirs = {(rule.expected, key) for rule in pairs for key in (rule.expected_slice, None)}
    return [
        each
        for rule in rules
        for each in rule.instances(actual, expected)
        if each.joins(actual, expected)
        and (each.actual, each.actual_slice) not in ours
        and (each.expected, each.expected_slice) not in theirs
    ]


def _doubts(pairs: Sequence[Rule], actual: Named, expected: Named) -> Iterator[str]:
    """Of mistakes that no shape would show, and that every layer may share."""
    unturned, poured, turned = [], [], 0
    for rule in pairs:
        ours, theirs = actual[rule.actual].tensor.shape, expected[rule.expected].tensor.shape
        if len(theirs) != 2 or 1 in theirs:
            continue
        turned += rule.rearrange == "a b -> b a"
        if ours == theirs == theirs[::-1] and not rule.rearrange:
            unturned.append(rule.actual)
        elif ours == theirs[::-1] and rule.rearrange in (
            "(a b) c -> a (b c)",
            "a (b c) -> (a b) c",
        ):
            poured.append(rule.actual)
    if unturned and turned > len(unturned):
        yield f"most matrices are transposed, but not the square {some(unturned, 1)}"
    if poured:
        yield f"reshaped to the shape of a transpose, but not transposed: {some(poured, 1)}"
