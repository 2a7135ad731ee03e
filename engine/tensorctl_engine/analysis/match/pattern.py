"""The pairs that depart from what their like in the other layers do."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.pairing import Named, seen_by
from tensorctl_engine.analysis.diff.verdict import Criteria
from tensorctl_engine.analysis.match.names import (
    COUNTER,
    DIGITS,
    counted_from_0,
    in_any_layer,
    indexed,
    is_index,
    layer_of,
    replaced,
    words_of,
)
from tensorctl_engine.analysis.match.numbering import Numbering, out_of_turn
from tensorctl_engine.analysis.match.strays import layers_of, modules_of, strays
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.backends.host.judge import ACTUAL, EXPECTED
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import Shape

_MOST_WORD_PAIRS = 64  # for one pair of names


class Departure(NamedTuple):
    text: str
    intended: Rule | None = None  # the rule that the pattern gives it, where only that differs


class _Member(NamedTuple):
    rule: Rule
    layer: int  # the number in EXPECTED's name by which it differs from its like
    form: str  # ACTUAL's name and slice, without their numbers
    numbers: tuple[int, ...]  # those numbers


def departures(
    rules: Sequence[Rule], actual: Named, expected: Named, prescribed: Sequence[Rule]
) -> dict[Rule, Departure]:
    """`prescribed` has the pairs of built-in rules, which show even what every layer has wrong."""
    found = dict(_other_than_namesake(rules, expected))
    found.update(_against_prescribed(rules, expected, prescribed))
    ours, theirs = counted_from_0(actual), counted_from_0(expected)
    real = {r._replace(actual=ours[r.actual], expected=theirs[r.expected]): r for r in rules}
    settled = {rule: found[own] for rule, own in real.items() if own in found}
    counted = {new: expected[name] for name, new in theirs.items()}
    renamed = [pair for side in (ours, theirs) for pair in side.items() if pair[0] != pair[1]]
    for rule, (text, intended) in _against_likes([*real], ours.values(), counted, settled).items():
        for name, new in renamed:
            text = text.replace(new, name)
        own = real[rule]
        found[own] = Departure(text, intended and Rule(own.actual, own.expected, *intended[2:]))
    return found


def _against_likes(
    rules: Sequence[Rule], actual: Iterable[str], expected: Named, found: dict[Rule, Departure]
) -> dict[Rule, Departure]:
    """Adds to the departures that have been `found` already."""
    likes_in_actual = Counter(in_any_layer(name) for name in actual)
    of_form = Counter(DIGITS.sub("#", rule.label) for rule in rules)
    how_often = Counter((expected[rule.expected].tensor.shape, rule.rearrange) for rule in rules)
    numbering = Numbering(rules)
    for members, across_layers in _likes(rules, expected):
        forms = indexed(members, lambda member: member.form)
        odd = list(_odd_names(members, forms, likes_in_actual, of_form)) if across_layers else []
        for alike in forms.values():
            staged = min(numbering.stage_numbers.get(member.rule, 0) for member in alike)
            odd += _odd_numbers([m._replace(numbers=m.numbers[staged:]) for m in alike])
            if across_layers or len(alike) > 2:
                odd += _odd_transforms([m.rule for m in alike], expected, how_often)
        for rule, departure in odd:
            found.setdefault(rule, departure)
    for rule, text in numbering.departures():
        found.setdefault(rule, Departure(text))
    found = dict([*_crossed(rules), *_copies(rules, expected)]) | found
    for word, places in (("layer", layers_of), ("module", modules_of)):
        for rule, other in strays([rule for rule in rules if rule not in found], expected, places):
            text = f"it is {rule.source}, whereas {other.source} of that {word} is {other.label}"
            found.setdefault(rule, Departure(text))
    for side in (ACTUAL, EXPECTED):
        for rule, text in out_of_turn([rule for rule in rules if rule not in found], side):
            found.setdefault(rule, Departure(text))
    return found


def _other_than_namesake(
    rules: Sequence[Rule], expected: Named
) -> Iterator[tuple[Rule, Departure]]:
    with_namesake = {rule.actual for rule in rules if rule.actual == rule.expected}
    for rule in rules:
        if rule.actual in expected and rule.actual not in with_namesake:
            yield rule, Departure(f"it is {rule.source}, and not the tensor of its own name")


def _crossed(rules: Sequence[Rule]) -> Iterator[tuple[Rule, Departure]]:
    """Two pairs whose names are alike but for two words, which have changed places."""
    seen: dict[tuple[object, ...], Rule] = {}
    for rule in rules:
        ours, theirs = words_of(rule.actual), words_of(rule.expected)
        own = (
            sorted(filter(str.isalpha, {*a} - {*b})) for a, b in ((ours, theirs), (theirs, ours))
        )
        for our, their in islice(product(*own), _MOST_WORD_PAIRS):
            rest = _without(ours, our), _without(theirs, their)
            seen[rest, our, their] = rule
            if other := seen.get((rest, their, our)):
                for one, two in ((rule, other), (other, rule)):
                    yield one, Departure(f"it is {one.source}, and {two.actual} is {two.source}")


def _without(words: Sequence[str], word: str) -> str:
    return " ".join("*" if each == word else each for each in words)


def _copies(rules: Sequence[Rule], expected: Named) -> Iterator[tuple[Rule, Departure]]:
    """A second use of one layer's tensor, while that of its own layer is in no pair."""
    uses = Counter(rule.source for rule in rules)
    paired = {rule.expected for rule in rules}
    unpaired = {(in_any_layer(n), layer_of(n)): n for n in expected if n not in paired}
    for rule in rules:
        own = unpaired.get((in_any_layer(rule.expected), layer_of(rule.actual)))
        if own and uses[rule.source] > 1:
            yield rule, Departure(f"it is another copy of {rule.source}, and not {own}")


def _against_prescribed(
    rules: Sequence[Rule], expected: Named, prescribed: Sequence[Rule]
) -> Iterator[tuple[Rule, Departure]]:
    by_partners = {(rule.actual, rule.expected): rule for rule in prescribed}
    by_actual = {rule.actual: rule for rule in reversed(prescribed)}
    for rule in rules:
        if right := by_partners.get((rule.actual, rule.expected)):
            right = rule._replace(rearrange=right.rearrange, sizes=right.sizes)
            if would_differ(rule, right, expected, same_shape=True):
                text = f"it is {_transform(rule)}, and by the built-in rules {_transform(right)}"
                yield rule, Departure(text, right)
        elif right := by_actual.get(rule.actual):
            yield rule, Departure(f"it is {rule.source}, and by the built-in rules {right.source}")


def _likes(rules: Sequence[Rule], expected: Named) -> Iterator[tuple[list[_Member], bool]]:
    """Pairs whose EXPECTED tensors have one rank, and names that differ in one number alone.

    With each group comes whether that is the layer's number: the first that varies.
    """
    numbers_of = {}  # each with the name that is left without it
    for rule in rules:
        name = rule.source
        end = len(name if is_index(rule.expected_slice) else rule.expected)
        numbers_of[rule] = [(n, replaced(name, n)) for n in DIGITS.finditer(name, 0, end)]
    counts = Counter(like for numbers in numbers_of.values() for _, like in numbers)
    groups: dict[tuple[str, int], list[_Member]] = defaultdict(list)
    within_layer = set()
    for rule, numbers in numbers_of.items():
        form, own = DIGITS.sub("#", rule.label), tuple(map(int, DIGITS.findall(rule.label)))
        rank = len(expected[rule.expected].tensor.shape)
        varying = [(number, like) for number, like in numbers if counts[like] > 1]
        for nth, (number, like) in enumerate(varying):
            if nth == 0 or COUNTER.match(number.string, number.start()):
                groups[like, rank].append(_Member(rule, int(number[0]), form, own))
            if nth:
                within_layer.add(like)
    return ((members, like not in within_layer) for (like, _), members in groups.items())


def _odd_names(
    members: Sequence[_Member],
    forms: dict[str, list[_Member]],
    likes_in_actual: Counter[str],
    of_form: Counter[str],
) -> Iterator[tuple[Rule, Departure]]:
    layers = len({member.layer for member in members})
    usual = max(forms.values(), key=len)
    for form, alike in forms.items():
        # A kind of tensor that has no other source is one of several that EXPECTED counts through.
        if len(alike) == of_form[form] > 1:
            continue
        for rule in (member.rule for member in alike) if 2 * len(alike) <= layers else ():
            # The layers of a plain sequence may well be given unrelated names.
            has_like = likes_in_actual[in_any_layer(rule.actual)] > 1
            if has_like or (layer_of(rule.actual) and 2 * len(usual) > layers):
                other = next(m.rule for m in (*usual, *members) if m not in alike)
                text = f"it is {rule.source}, whereas {other.source} became {other.actual}"
                yield rule, Departure(text)


def _odd_numbers(members: Sequence[_Member]) -> Iterator[tuple[Rule, Departure]]:
    """Each number in ACTUAL's names must be the layer's, or the same in all, or rise with it."""
    members = sorted(members, key=lambda member: (member.layer, member.numbers))
    layers = [member.layer for member in members]
    columns = list(zip(*(member.numbers for member in members), strict=True))
    for column in columns:
        usual = [Counter(column).most_common(1)[0][0]] * len(column)
        agreeing = [sum(map(int.__eq__, column, each)) for each in (layers, usual)]
        # In a tie this is the layer's number, unless another is.
        counts_layers = column == tuple(layers) or tuple(layers) not in columns
        wanted = layers if agreeing[0] + counts_layers > agreeing[1] else usual
        if 2 * max(agreeing) <= len(column) or len(set(layers)) == 1:
            wanted = sorted(column)
        for member, number, right in zip(members, column, wanted, strict=True):
            if number != right:
                text = f"it is {member.rule.source}, for which the other layers would have "
                yield member.rule, Departure(f"{text}{right} in place of {number}")


def _odd_transforms(
    rules: Sequence[Rule],
    expected: Named,
    how_often: Counter[tuple[Shape, str | None]],
) -> Iterator[tuple[Rule, Departure]]:
    counts = Counter((rule.rearrange, rule.sizes) for rule in rules)
    if len(counts) == 1:
        return

    def shape(rule: Rule) -> Shape:
        return expected[rule.expected].tensor.shape

    def support(rule: Rule) -> tuple[int, int, bool]:
        """In a tie, the rest of the model decides; a step is more easily left out than added."""
        in_model = how_often[shape(rule), rule.rearrange]
        return counts[rule.rearrange, rule.sizes], in_model, bool(rule.rearrange)

    usual = max(rules, key=support)
    for rule in rules:
        intended = rule._replace(rearrange=usual.rearrange, sizes=usual.sizes)
        same_shape = shape(rule) == shape(usual)
        comparable = same_shape or rule.rearrange != usual.rearrange
        if comparable and would_differ(rule, intended, expected, same_shape):
            text = f"it is {_transform(rule)}, whereas {usual.actual} is {_transform(usual)}"
            yield rule, Departure(text, intended)


def would_differ(found: Rule, intended: Rule, expected: Named, same_shape: bool) -> bool:
    """Whether the usual transform suits this tensor, and makes something else of it."""
    if found == intended:
        return False
    try:
        first, second = (seen_by(r, expected[r.expected]).tensor for r in (found, intended))
    except UsageError:
        return False
    if first.shape != second.shape:
        return same_shape
    return not compare_pairs([(first, second, Criteria(exact=True))], explain=False)[0].passed


def _transform(rule: Rule) -> str:
    return f"rearranged as {rule.rearrangement}" if rule.rearrange else "not rearranged"
