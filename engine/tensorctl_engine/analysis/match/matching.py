"""Finding the rules that pair two checkpoints, and judging the pairs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.diff.checkpoints import Diff, diff_sides
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.pairing import Named, applied, by_name
from tensorctl_engine.analysis.diff.sides import prepared
from tensorctl_engine.analysis.diff.verdict import Comparison
from tensorctl_engine.analysis.match.finder import find_pairs
from tensorctl_engine.analysis.match.found import Found
from tensorctl_engine.analysis.match.generalizing import generalized, with_biases
from tensorctl_engine.analysis.match.pattern.fit import misfits
from tensorctl_engine.analysis.match.pattern.links import transform_of
from tensorctl_engine.analysis.match.weight_uses import WeightUses, weight_uses
from tensorctl_engine.analysis.rules.gguf import builtin_rules, unknown_architecture
from tensorctl_engine.analysis.rules.rule import Rule, Rules, escaped
from tensorctl_engine.analysis.selection import matches
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint


class Match(NamedTuple):
    diff: Diff  # of the pairs as they were found
    exceptions: list[str | None]  # for each of its rows
    rules: Rules  # the pattern, under which a misfit fails
    # That of a GGUF whose conventions are not known, so that nothing can vouch for the rules.
    unknown_architecture: str | None

    @property
    def passed(self) -> bool:
        return self.diff.passed and not any(self.exceptions) and not self.unknown_architecture


class _Pairing(NamedTuple):
    """Each rule here makes one pair."""

    pairs: list[Rule]  # as the values have them
    intended: list[Rule]  # as they should be
    exceptions: dict[Rule, str]
    passed: Mapping[Rule, Comparison]


def match(actual: Checkpoint, expected: Checkpoint, options: DiffOptions | None = None) -> Match:
    """Find which tensor of `actual` is which of `expected`, and judge each pair by `options`."""
    sides = prepared(actual, expected, (options or DiffOptions())._replace(cast=True))
    actual, expected, options = sides.actual, sides.expected, sides.options
    ours, theirs = by_name(actual.tensors, options.renames), by_name(expected.tensors)
    uses = weight_uses(actual, ours), weight_uses(expected, theirs)
    builtin = builtin_rules(actual, expected, ours, theirs)
    if builtin.builtin:
        pairing = _by_architecture(builtin, ours, theirs, uses, options)
    else:
        pairing = _by_pattern(ours, theirs, uses, options)
    position = {name: at for at, name in enumerate(ours)}
    rules = generalized(sorted(pairing.intended, key=lambda r: position[r.actual]), ours, theirs)

    pairs = [*pairing.pairs, *_predicted(rules, pairing.pairs, ours, theirs)]
    names = [*ours, *theirs]
    left_out = [glob for glob in builtin.leave_out if any(matches(name, glob) for name in names)]
    exact_rules = builtin._replace(rules=[escaped(rule) for rule in pairs], leave_out=left_out)
    result = diff_sides(sides._replace(options=options._replace(rules=exact_rules)), pairing.passed)
    exceptions = [row.pair.rule and pairing.exceptions.get(row.pair.rule) for row in result.rows]
    skipped = [glob for glob in options.skip if any(matches(name, glob) for name in names)]
    written = Rules(with_biases(rules), [*left_out, *skipped])
    unknown = unknown_architecture(actual, expected, ours, theirs)
    # Values pair the tensors here, so no change of names would help.
    result = result._replace(suggest_match=False, suggested_rename=None)
    return Match(result, exceptions, written, unknown)


def _by_pattern(
    actual: Named, expected: Named, uses: Sequence[WeightUses], options: DiffOptions
) -> _Pairing:
    found = Found(actual, expected, options)
    find_pairs(found, uses)
    odd = misfits(found, uses)
    exceptions = {
        **{
            rule: f"ambiguous, since {x} has the same values" for rule, x in found.ambiguous.items()
        },
        **found.doubts,
        **{rule: misfit.text for rule, misfit in odd.items()},
    }
    intended = [odd[rule].intended if rule in odd else rule for rule in found.rules]
    return _Pairing(found.rules, list(filter(None, intended)), exceptions, found.passed)


def _by_architecture(
    builtin: Rules, actual: Named, expected: Named, uses: Sequence[WeightUses], options: DiffOptions
) -> _Pairing:
    """The built-in rules are the pattern. A search only tells what became of those that fail."""
    prescribed = [r for r in applied(builtin, actual, expected) if r.joins(actual, expected)]
    judged = Found(actual, expected, options)
    judged.verify(prescribed)
    right = [rule for rule in prescribed if rule in judged.passed]
    wrong = {rule.ends[Side.ACTUAL]: rule for rule in prescribed if rule not in judged.passed}

    def unsettled(side: Side, tensors: Named) -> Named:
        settled = {r.ends[side][0] for r in right} - {r.ends[side][0] for r in wrong.values()}
        return {
            name: entry
            for name, entry in tensors.items()
            if name not in settled and not any(matches(name, glob) for glob in builtin.leave_out)
        }

    found = Found(unsettled(Side.ACTUAL, actual), unsettled(Side.EXPECTED, expected), options)
    find_pairs(found, uses)
    taken = {rule.ends[Side.ACTUAL] for rule in right}
    exceptions = {}
    for rule in found.rules:
        is_by_name = rule == Rule(rule.actual, rule.actual) and rule.ends[0] not in wrong
        if rule in found.passed and rule.ends[Side.ACTUAL] not in taken and not is_by_name:
            exceptions[rule] = _against(rule, wrong.get(rule.ends[Side.ACTUAL]))
    explained = {rule.ends[Side.ACTUAL] for rule in exceptions}
    kept = [r for r in prescribed if r in judged.passed or r.ends[Side.ACTUAL] not in explained]
    named = {(side, rule.ends[side][0]) for rule in prescribed for side in Side}
    further = [r for r in exceptions if named.isdisjoint((x, r.ends[x][0]) for x in Side)]
    passed = {**judged.passed, **found.passed}
    return _Pairing([*kept, *exceptions], [*prescribed, *further], exceptions, passed)


def _against(found: Rule, prescribed: Rule | None) -> str:
    if prescribed is None:
        return f"it is {found.source}, a pair that the built-in rules do not have"
    if found.source != prescribed.source:
        return f"it is {found.source}, and by the built-in rules {prescribed.source}"
    return f"it is {transform_of(found)}, and by the built-in rules {transform_of(prescribed)}"


def _predicted(
    rules: Sequence[Rule], pairs: Sequence[Rule], actual: Named, expected: Named
) -> list[Rule]:
    """The pairs that the pattern gives to tensors whose values were found nowhere."""
    whole = [rule for rule in pairs if not (rule.actual_slice or rule.expected_slice)]
    if len({rule.actual for rule in whole}) == len(actual):
        return []
    ends = [end for rule in pairs for end in enumerate(rule.ends)]
    taken = {*ends, *((side, (name, None)) for side, (name, _) in ends)}
    instances = (each for rule in rules for each in rule.instances(actual, expected))
    joined = (each for each in instances if each.joins(actual, expected))
    return [each for each in joined if taken.isdisjoint(enumerate(each.ends))]
