"""Finding the rules that pair two checkpoints, and judging the pairs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.diff.checkpoints import (
    Diff,
    DiffOptions,
    builtin_rules_between,
    checked_options,
    diff,
)
from tensorctl_engine.analysis.diff.pairing import Named, applied, by_name
from tensorctl_engine.analysis.match.finder import find_pairs
from tensorctl_engine.analysis.match.folding import folded, with_biases
from tensorctl_engine.analysis.match.pattern import departures
from tensorctl_engine.analysis.match.transposes import Transposes
from tensorctl_engine.analysis.rules.rule import Rule, Rules, escaped
from tensorctl_engine.analysis.selection import matches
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
    transposes = Transposes(certain, ours, theirs)
    odd = dict(transposes.departures()) | odd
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
    notes = [*result.notes, *transposes.doubts(odd)]
    names = [*ours, *theirs]
    skipped = [glob for glob in options.skip if any(matches(name, glob) for name in names)]
    written = Rules(with_biases(rules), skipped)
    return Match(result._replace(notes=notes, suggest_match=False), exceptions, written)


def _predicted(
    rules: Sequence[Rule], pairs: Sequence[Rule], actual: Named, expected: Named
) -> list[Rule]:
    """The pairs that the pattern gives to tensors whose values were found nowhere."""
    ends = [end for rule in pairs for end in enumerate(rule.ends)]
    taken = {*ends, *((side, (name, None)) for side, (name, _) in ends)}
    instances = (each for rule in rules for each in rule.instances(actual, expected))
    joined = (each for each in instances if each.joins(actual, expected))
    return [each for each in joined if taken.isdisjoint(enumerate(each.ends))]
