"""Writing the rules of many pairs as a few, with `{n}` for the numbers that they share."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, product

from tensorctl_engine.analysis.diff.pairing import Named, Pair
from tensorctl_engine.analysis.match.names import DIGITS, is_index, layer_number, replaced
from tensorctl_engine.analysis.rules.rule import Rule, escaped
from tensorctl_engine.core.errors import TensorctlError

_FIELDS = "nmk"
_WEIGHT_NAMES = ("weight", "kernel", "scale")
_MOST_TEMPLATES = 64  # for one pair

_Numbers = tuple[tuple[str, bool], ...]  # each field's value, and whether it counts the layers


def folded(rules: Sequence[Rule], actual: Named, expected: Named) -> list[Rule]:
    """Rules that make these pairs, and no others but between tensors that are in none of them.

    Tensors of one name and one layout pair with no rule, unless a rule names either.
    """
    needed = [rule for rule in rules if rule != Rule(rule.actual, rule.actual)]
    named = {name for rule in needed for name in (rule.actual, rule.expected)}
    needed = [rule for rule in rules if rule.actual in named or rule.expected in named]
    covers: dict[Rule, dict[Rule, _Numbers]] = defaultdict(dict)
    for rule in needed:
        for template, numbers in _templates(rule):
            covers[template][rule] = numbers
    ours, theirs = {rule.actual for rule in rules}, {rule.expected for rule in rules}
    sliced = {name for rule in rules for name in _sliced_names(rule)}

    def is_harmless(instance: Rule) -> bool:
        taken = {instance.actual} & ours | {instance.expected} & theirs
        return taken <= sliced & _sliced_names(instance) and _fits(instance, actual, expected)

    written: dict[Rule, Rule] = {}
    for template, members in sorted(covers.items(), key=lambda item: -len(item[1])):
        if len(members) < 2 or not written.keys().isdisjoint(members):
            continue
        # Other than the layer's, a number with two values, as in ln_1 and ln_2, is spelled out.
        columns = [set(column) for column in zip(*members.values(), strict=True)]
        if all(len(column) > (1 if min(column)[1] else 2) for column in columns):
            others = (each for each in template.instances(actual, expected) if each not in members)
            if all(map(is_harmless, others)):
                written.update(dict.fromkeys(members, template))
    return list(dict.fromkeys(written.get(rule) or escaped(rule) for rule in needed))


def with_biases(rules: Sequence[Rule]) -> list[Rule]:
    """The rule for a weight takes in that for its bias, where the bias is only renamed."""
    biases = set(rules) & {rule.for_biases() for rule in rules}
    weights: dict[Rule, Rule] = {}
    for rule in sorted(rules, key=lambda rule: not rule.actual.endswith(_WEIGHT_NAMES)):
        if rule not in biases and not _sliced_names(rule) and rule.for_biases() in biases:
            weights.setdefault(rule.for_biases(), rule)
    return [
        rule._replace(with_bias=weights.get(rule.for_biases()) == rule)
        for rule in rules
        if rule not in weights
    ]


def _sliced_names(rule: Rule) -> set[str]:
    return {name for name, key in rule.ends if key}


def _fits(rule: Rule, actual: Named, expected: Named) -> bool:
    try:
        Pair(rule.actual, actual.get(rule.actual), expected.get(rule.expected), rule).viewed()
    except TensorctlError:
        return False
    return True


def _templates(rule: Rule) -> Iterator[tuple[Rule, _Numbers]]:
    """The rule with some numbers that both sides have made into fields, and those numbers."""
    rule = escaped(rule)
    ours, theirs = _numbers(rule, "actual"), _numbers(rule, "expected")
    in_name = layer_number(rule.expected)
    layer = next((n for _, n in theirs if not in_name or n.start() == in_name.start()), None)
    choices = [
        [None, *((our, their) for our in ours if our[1][0] == their[1][0])] for their in theirs
    ]
    for choice in islice(product(*choices), 1, _MOST_TEMPLATES):
        links = [link for link in choice if link]
        if len(links) <= len(_FIELDS) and len({our for our, _ in links}) == len(links):
            texts = rule._asdict()
            places = [
                (*end, field) for link, field in zip(links, _FIELDS, strict=False) for end in link
            ]
            for key, number, field in sorted(places, key=lambda place: -place[1].start()):
                texts[key] = replaced(texts[key], number, f"{{{field}}}")
            yield Rule(**texts), tuple((number[0], number is layer) for _, (_, number) in links)


def _numbers(rule: Rule, side: str) -> list[tuple[str, re.Match[str]]]:
    """Each number of one side, with the key of the rule that it is in."""
    keys = [side, *[f"{side}_slice"] * is_index(getattr(rule, f"{side}_slice"))]
    return [(key, number) for key in keys for number in DIGITS.finditer(getattr(rule, key))]
