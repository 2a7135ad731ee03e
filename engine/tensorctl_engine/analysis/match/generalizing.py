"""Writing the rules of many pairs as a few, with `{n}` for the numbers that they share."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

from tensorctl_engine.analysis.diff.pairing import Named
from tensorctl_engine.analysis.match.found import viewed_pair
from tensorctl_engine.analysis.match.names import DIGITS, is_index, layer_number, replaced
from tensorctl_engine.analysis.rules.rule import Rule, escaped
from tensorctl_engine.core.errors import TensorctlError
from tensorctl_engine.core.side import Side

_FIELDS = "nmk"
_WEIGHT_NAMES = ("weight", "kernel", "scale")
_MOST_TEMPLATES = 64  # for one pair


class _Number(NamedTuple):
    """A number in a rule."""

    key: str  # the field of the rule that it is in
    found: re.Match[str]


class _Value(NamedTuple):
    """What a `{n}` stands for in one pair."""

    digits: str
    counts_layers: bool


def generalized(rules: Sequence[Rule], actual: Named, expected: Named) -> list[Rule]:
    """Rules that make the pairs of `rules`, and no others but between tensors that are in none.

    `actual` and `expected` hold all the tensors. Those of one name and one layout pair with no
    rule, unless a rule names either.
    """
    needed = [rule for rule in rules if rule != Rule(rule.actual, rule.actual)]
    named = {name for rule in needed for name in (rule.actual, rule.expected)}
    needed = [rule for rule in rules if rule.actual in named or rule.expected in named]
    covers: dict[Rule, dict[Rule, tuple[_Value, ...]]] = defaultdict(dict)
    for rule in needed:
        for template, values in _templates(rule):
            covers[template][rule] = values
    ours = {name for rule in rules for name in (rule.actual, *rule.operands(Side.ACTUAL))}
    theirs = {name for rule in rules for name in (rule.expected, *rule.operands(Side.EXPECTED))}
    sliced = {name for rule in rules for name in _sliced_names(rule)}

    def is_harmless(instance: Rule) -> bool:
        taken = ({instance.actual} & ours) | ({instance.expected} & theirs)
        return taken <= sliced & _sliced_names(instance) and _fits(instance, actual, expected)

    written: dict[Rule, Rule] = {}
    for template, members in sorted(covers.items(), key=lambda item: -len(item[1])):
        if len(members) < 2 or not written.keys().isdisjoint(members):
            continue
        if all(_is_worth_a_field(set(column)) for column in zip(*members.values(), strict=True)):
            others = (each for each in template.instances(actual, expected) if each not in members)
            if all(map(is_harmless, others)):
                written.update(dict.fromkeys(members, template))
    return list(dict.fromkeys(written.get(rule) or escaped(rule) for rule in needed))


def _is_worth_a_field(values: set[_Value]) -> bool:
    """Other than the layer's, a number with two values, as in ln_1 and ln_2, is spelled out."""
    return len(values) > (1 if min(values).counts_layers else 2)


def with_biases(rules: Sequence[Rule]) -> list[Rule]:
    """`rules`, where that for a weight takes in that for its bias if the bias is only renamed."""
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
    if not rule.joins(actual, expected):
        return True
    # A norm that was folded into a bias alone would count as paired.
    if rule.operands(rule.computed_side):
        return False
    try:
        viewed_pair(rule, actual, expected)
    except TensorctlError:
        return False
    return True


def _templates(rule: Rule) -> Iterator[tuple[Rule, tuple[_Value, ...]]]:
    """The rule with some numbers that both sides have made into fields, and those numbers."""
    rule = escaped(rule)
    ours, theirs = _numbers(rule, "actual"), _numbers(rule, "expected")
    in_name = layer_number(rule.expected)
    layer = next((n for n in theirs if not in_name or n.found.start() == in_name.start()), None)
    choices = [
        [None, *((our, their) for our in ours if our.found[0] == their.found[0])]
        for their in theirs
    ]
    for choice in islice(product(*choices), 1, _MOST_TEMPLATES):
        shared = [numbers for numbers in choice if numbers]
        if len(shared) <= len(_FIELDS) and len({our for our, _ in shared}) == len(shared):
            fields = {
                number: f"{{{field}}}"
                for numbers, field in zip(shared, _FIELDS, strict=False)
                for number in numbers
            }
            values = tuple(_Value(their.found[0], their is layer) for _, their in shared)
            yield _with_fields(rule, fields), values


def _with_fields(rule: Rule, fields: dict[_Number, str]) -> Rule:
    last_first = sorted(fields, key=lambda number: -number.found.start())
    texts: dict[str, Any] = {}
    for number in last_first:
        text = texts.get(number.key, number.found.string)
        texts[number.key] = replaced(text, number.found, fields[number])

    def in_operand(name: str) -> str:
        """An operand gets the fields of the modules that it shares with its tensor."""
        for number in last_first:
            module = number.found.string[: number.found.end() + 1]
            if number.key == rule.computed_side.name.lower() and name.startswith(module):
                name = replaced(name, number.found, fields[number])
        return name

    return rule._replace(operation=rule.operation and rule.operation.renamed(in_operand), **texts)


def _numbers(rule: Rule, side: str) -> list[_Number]:
    """Each number in one side's name, and its slice if that is an index."""
    keys = [side, f"{side}_slice"] if is_index(getattr(rule, f"{side}_slice")) else [side]
    return [_Number(key, found) for key in keys for found in DIGITS.finditer(getattr(rule, key))]
