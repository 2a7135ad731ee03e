"""Pairing the tensors of two checkpoints: by the rules where there are any, and then by name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from math import prod
from types import MappingProxyType
from typing import NamedTuple

from tensorctl_engine.analysis.rules.coverage import first_uncovered
from tensorctl_engine.analysis.rules.rule import Rule, Rules, slice_key, sliced_name
from tensorctl_engine.analysis.rules.views import rearranged, reshaped
from tensorctl_engine.core.errors import FileError, UsageError, option, suggestion
from tensorctl_engine.core.layout import Index, Layout, Shape, ravel, unravel
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import SavedTensor, Undecodable

# One side's tensors, under the names by which they pair. A nameless tensor is under "".
Named = Mapping[str, SavedTensor]


class Rename(NamedTuple):
    """Replaces the first `old` in a name. An empty `old` adds a prefix."""

    old: str
    new: str

    def apply(self, name: str) -> str:
        return name.replace(self.old, self.new, 1)

    def __str__(self) -> str:
        return f"{self.old}={self.new}"


class Pair(NamedTuple):
    name: str | None  # ACTUAL's after renaming, or else EXPECTED's
    actual: SavedTensor | None
    expected: SavedTensor | None
    rule: Rule | None = None  # with its numbers filled in
    # For a side alone that is only partly in other pairs: its first element that is in none.
    uncovered: Index | None = None
    whole_shape: Shape | None = None  # ACTUAL's, once `viewed` has sliced it
    operands: Named = MappingProxyType({})  # of the rule's operation

    @property
    def expected_name(self) -> str | None:
        return self.expected.name if self.expected else None

    @property
    def label(self) -> str | None:
        """The name, with the slice where ACTUAL is in several pairs."""
        return sliced_name(self.name or "", self.rule and self.rule.actual_slice) or None

    def viewed(self) -> Pair:
        """This pair with the tensors that are to be compared: each side as the rule gives it."""
        actual, expected, rule = self.actual, self.expected, self.rule
        for entry in filter(None, (actual, expected, *self.operands.values())):
            if isinstance(entry.content, Undecodable):
                raise FileError(
                    f"{entry.reference} cannot be decoded ({entry.content.reason}), so there is "
                    f"no verdict; leave it out with {option('skip')}"
                )
        if not (rule and actual and expected):
            return self
        try:
            ours = part_of(rule, Side.ACTUAL, actual, self.operands)
            theirs = seen_by(rule, expected, self.operands)
        except UsageError as error:
            raise UsageError(f"the rule for {rule.actual} and {rule.expected}: {error}") from None
        whole_shape = actual.tensor.shape if rule.actual_slice or rule.actual_shape else None
        return self._replace(actual=ours, expected=theirs, whole_shape=whole_shape)

    def position(self, index: Index) -> Index:
        """Where an element of what was compared lies in the whole of ACTUAL's tensor."""
        if self.whole_shape is None or self.rule is None:
            return index
        part = Layout.dense(_resolved(self.rule.actual_shape, self.whole_shape)).sliced(
            slice_key(self.rule.actual_slice)
        )
        return unravel(part.sliced(index).offset, self.whole_shape)


def seen_by(
    rule: Rule, expected: SavedTensor, operands: Named = MappingProxyType({})
) -> SavedTensor:
    """A tensor of EXPECTED, computed, sliced and rearranged as the rule says.

    `operands` holds at least the tensors that the rule's operation names.
    """
    part = part_of(rule, Side.EXPECTED, expected, operands)
    if rule.rearrange is None:
        return part
    return part._replace(content=rearranged(part.tensor, rule.rearrange, rule.sizes))


def part_of(rule: Rule, side: Side, entry: SavedTensor, operands: Named) -> SavedTensor:
    """`entry`, which is the rule's tensor on that side, computed, reshaped and sliced."""
    if rule.operation and rule.computed_side == side:
        from tensorctl_engine.analysis.rules.computed import computed

        tensors = {name: operands[name].tensor for name in rule.operands(side)}
        entry = entry._replace(content=computed(entry.tensor, rule.operation, tensors))
    if (shape := _shape_on(side, rule)) is not None:
        entry = entry._replace(content=reshaped(entry.tensor, _resolved(shape, entry.tensor.shape)))
    return sliced(entry, _slice_on(side, rule))


def _shape_on(side: Side, rule: Rule) -> Shape | None:
    return (rule.actual_shape, rule.expected_shape)[side]


def _slice_on(side: Side, rule: Rule) -> str | None:
    return (rule.actual_slice, rule.expected_slice)[side]


def _resolved(asked: Shape | None, stored: Shape) -> Shape:
    """The shape that a rule asks for, with its -1 worked out."""
    if asked is None:
        return stored
    rest = prod(stored) // abs(prod(asked))
    shape = tuple(rest if length == -1 else length for length in asked)
    if prod(shape) != prod(stored):
        raise UsageError(f"the shape {list(stored)} cannot be reshaped to {list(asked)}")
    return shape


def sliced(entry: SavedTensor, text: str | None) -> SavedTensor:
    """The part of `entry` that `text` takes, in NumPy's basic indexing. None takes it all."""
    if text is None:
        return entry
    part = entry.tensor[slice_key(text)]
    if entry.tensor.size and not part.size:
        raise UsageError(f"[{text}] takes nothing from the shape {list(entry.tensor.shape)}")
    return entry._replace(content=part)


def by_name(entries: Sequence[SavedTensor], renames: Sequence[Rename] = ()) -> Named:
    """One side's tensors under the names that they have after each of `renames` in turn."""
    names = [entry.name for entry in entries]
    for rename in renames:
        if not any(name is not None and rename.old in name for name in names):
            raise UsageError(f"{option('rename')} '{rename}' matches no name in ACTUAL")
        names = [name and rename.apply(name) for name in names]
    named: dict[str, SavedTensor] = {}
    for name, entry in zip(names, entries, strict=True):
        if (first := named.setdefault(name or "", entry)) is not entry:
            raise UsageError(
                f"{first.reference} and {entry.reference} would both be named '{name}'; "
                f"use a {option('rename')} that keeps them apart"
            )
    return named


def applied(rules: Rules, actual: Collection[str], expected: Collection[str]) -> list[Rule]:
    """Each rule with its numbers filled in, for every tensor that it names on either side."""
    found: list[Rule] = []
    for number, rule in enumerate(rules.rules, 1):
        instances = list(rule.instances(actual, expected))
        if not rules.builtin and not any(each.joins(actual, expected) for each in instances):
            cause = _why_unmatched(rule, instances, actual, expected)
            raise UsageError(f"rule {number} matches no pair of tensors: {cause}")
        found += instances
        if rule.with_bias:
            found += rule.for_biases().instances(actual, expected)
    joined = [rule for rule in found if rule.joins(actual, expected) and not rule.if_unpaired]
    ours, theirs = {rule.actual for rule in joined}, {rule.expected for rule in joined}
    return [
        rule
        for rule in dict.fromkeys(found)
        if not (rule.if_unpaired and rule.actual in ours and rule.expected in theirs)
    ]


def _why_unmatched(
    rule: Rule, instances: Sequence[Rule], actual: Collection[str], expected: Collection[str]
) -> str:
    if any(each.joins(actual, expected) for each in rule.reversed().instances(actual, expected)):
        return "it would with ACTUAL and EXPECTED the other way round"
    rule = instances[0] if instances else rule
    if rule.actual in actual:
        return f"EXPECTED has no '{rule.expected}'; {suggestion(rule.expected, expected)}"
    return f"ACTUAL has no '{rule.actual}'; {suggestion(rule.actual, actual)}"


def pair_up(actual: Named, expected: Named, rules: Sequence[Rule] = ()) -> list[Pair]:
    """In ACTUAL's order, followed by what only EXPECTED has. `rules` are as `applied` gives them.

    A tensor that a rule names never pairs by name, or it could pass without its rearrangement.
    """
    if not rules and len(actual) == len(expected) == 1:
        [(name, ours)], [theirs] = actual.items(), expected.values()
        return [Pair(name or theirs.name, ours, theirs)]
    for lone, several in ((actual, expected), (expected, actual)):
        if not rules and list(lone) == [""] and several:
            raise UsageError(
                f"{lone[''].file} holds one nameless tensor and the other side {len(several)}; "
                f"choose one of those, as in {next(iter(several.values())).reference}"
            )
    of_actual: dict[str, list[Rule]] = defaultdict(list)
    of_expected: dict[str, list[Rule]] = defaultdict(list)
    for rule in rules:
        joined = [rule] if rule.joins(actual, expected) else []
        of_actual[rule.actual] += joined
        of_expected[rule.expected] += joined
    namesakes = (actual.keys() & expected.keys()) - of_actual.keys() - of_expected.keys()
    joining = [rule for own in of_actual.values() for rule in own]
    consumed = {side: _consumed(joining, side) for side in Side}
    pairs = []
    for name, entry in actual.items():
        label = entry.name and name
        if name in namesakes:
            pairs.append(Pair(label, entry, expected[name]))
            continue
        for rule in of_actual[name]:
            operands = _operands(rule, (actual, expected)[rule.computed_side])
            pairs.append(Pair(label, entry, expected[rule.expected], rule, operands=operands))
        if name not in consumed[Side.ACTUAL]:
            pairs += _left_over(Pair(label, entry, None), Side.ACTUAL, of_actual[name])
    for name, entry in expected.items():
        if name not in namesakes and name not in consumed[Side.EXPECTED]:
            pairs += _left_over(Pair(entry.name, None, entry), Side.EXPECTED, of_expected[name])
    return pairs


def _operands(rule: Rule, tensors: Named) -> Named:
    for name in (names := rule.operands(rule.computed_side)):
        if name not in tensors:
            raise UsageError(
                f"the rule for {rule.actual} needs '{name}', which {rule.computed_side.name} "
                f"lacks; {suggestion(name, tensors)}"
            )
    return {name: tensors[name] for name in names}


def _consumed(rules: Iterable[Rule], side: Side) -> set[str]:
    """The tensors of that side which go into others, and so need no partner of their own."""
    operands = {name for rule in rules for name in rule.operands(side)}
    # PyTorch's batch norms count their steps, which no output depends on.
    norms = [name.removesuffix("running_var") for name in operands if name.endswith("running_var")]
    return operands | {f"{norm}num_batches_tracked" for norm in norms}


def _left_over(alone: Pair, side: Side, rules: Sequence[Rule]) -> Iterator[Pair]:
    """`alone`, which has only that side, unless `rules` take all of its tensor."""
    entry = alone.actual or alone.expected
    assert entry is not None
    if not rules:
        yield alone
        return
    takes_all = any(rule.padded or _slice_on(side, rule) is None for rule in rules)
    if takes_all or isinstance(entry.content, Undecodable):
        return
    stored, asked = entry.tensor.shape, _shape_on(side, rules[0])
    try:
        if any(_shape_on(side, rule) != asked for rule in rules):
            raise UsageError("the rules that slice one tensor must give it one shape")
        shape = _resolved(asked, stored)
        uncovered = first_uncovered(shape, tuple(_slice_on(side, rule) for rule in rules))
    except UsageError as error:
        raise UsageError(f"a rule's slice does not fit {entry.reference}: {error}") from None
    if uncovered is not None:
        yield alone._replace(uncovered=unravel(ravel(uncovered, shape), stored))


def suggested_rename(pairs: Sequence[Pair]) -> Rename | None:
    """A change of prefix that would pair most of the names that are left over, and part none."""
    extra = [pair.name for pair in pairs if pair.name and pair.expected is None]
    missing = {pair.name for pair in pairs if pair.name and pair.actual is None}
    paired = [pair.name for pair in pairs if pair.name and pair.actual and pair.expected]
    candidates: set[Rename] = set()
    for name in extra[:: max(1, len(extra) // 3)][:4]:
        changes = filter(None, (_prefix_change(name, other) for other in missing))
        candidates.update(_shortest_first(changes)[:4])

    def mended(rename: Rename) -> int:
        if any(rename.apply(name) != name for name in paired):
            return 0
        return sum(rename.apply(name) in missing for name in extra)

    best = max(_shortest_first(candidates), key=mended, default=None)
    return best if best and 2 * mended(best) > min(len(extra), len(missing)) else None


def _shortest_first(renames: Iterable[Rename]) -> list[Rename]:
    return sorted(renames, key=lambda rename: (len(str(rename)), rename))


def _prefix_change(name: str, other: str) -> Rename | None:
    ours, theirs = name.split("."), other.split(".")
    if ours[-1] != theirs[-1]:
        return None
    while ours and theirs and ours[-1] == theirs[-1]:
        ours.pop()
        theirs.pop()
    return Rename(*("".join(f"{part}." for part in parts) for parts in (ours, theirs)))
