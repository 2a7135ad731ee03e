"""Pairing tensors that overlap in part, so that both ends of a pair are slices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, product

from tensorctl_engine.analysis.match.derivations import Cut, sliced_derivations
from tensorctl_engine.analysis.match.found import Found, Part
from tensorctl_engine.analysis.match.names import (
    DIGITS,
    in_any_layer,
    indexed,
    is_index,
    last_axis,
    layer_of,
)
from tensorctl_engine.analysis.match.search import search
from tensorctl_engine.analysis.rules.rule import Rule, slice_key, sliced_name
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor

# The sizes of the sections of a tensor: one that is not fused; gate and up; q, k and v.
_SECTIONS = [(1,), (1, 1), *((queries, 1, 1) for queries in range(1, 65))]


def find_fused_shards(found: Found, side: Side, ranks: int) -> None:
    """Pair the tensors of `side` in which each of its `ranks` has fused its shares of several."""
    _find_pieces(found, side, partial(_shares, ranks=ranks))


def find_fused_layers(found: Found, side: Side) -> None:
    """Pair the tensors of `side` that fuse, layer by layer, what the other side has in stacks."""
    kinds = Counter(DIGITS.sub("#", name) for name in found.uncovered[side])
    layer_counts = set(kinds.values()) - {1}

    def layers(shape: Shape) -> Iterator[list[Cut]]:
        if len(shape) > 1 and shape[0] in layer_counts:
            yield [Cut(0, range(layer, layer + 1)) for layer in range(shape[0])]

    _find_pieces(found, side, layers)


def _find_pieces(
    found: Found, side: Side, cuttings: Callable[[Shape], Iterable[list[Cut]]]
) -> None:
    """Cut each kind of tensor of the other side in each way, until all its pieces are found."""
    sources = found.unpaired(side.other)
    fused = dict(found.uncovered[side])
    in_layer = indexed(fused, layer_of)
    by_size = sorted(sources, key=lambda name: -sources[name].size)  # weights before their biases
    for names in indexed(by_size, lambda x: (in_any_layer(x), sources[x].shape)).values():
        names = [name for name in names if found.is_unpaired(Part(side.other, name))]
        if not names:
            continue
        nearby = in_layer[layer_of(names[0])] if layer_of(names[0]) else []
        scouts = {name: fused[name] for name in nearby} or fused
        for cuts in cuttings(sources[names[0]].shape):
            scouted = _rules(found, side, names[:1], cuts, scouts)
            if len({rule.ends[side.other] for rule in scouted}) == len(cuts):
                _take_with_biases(found, _rules(found, side, names, cuts, fused))
                break


def _shares(shape: Shape, ranks: int) -> Iterator[list[Cut]]:
    for sections, axis in product(_SECTIONS, range(len(shape))):
        # Where there are fewer heads of k and v than ranks, several ranks hold each.
        counts = [n for n in range(ranks, 0, -1) if ranks % n == 0] if sections == (1,) else [ranks]
        for count in counts:
            unit, rest = divmod(shape[axis], sum(sections) * count)
            if not rest and unit > 1 and count > 1:
                lengths = [unit * section for section in sections for _ in range(count)]
                stops = zip(lengths, accumulate(lengths), strict=True)
                yield [Cut(axis, range(stop - length, stop)) for length, stop in stops]


def _rules(
    found: Found, side: Side, names: Sequence[str], cuts: Sequence[Cut], fused: Mapping[str, Tensor]
) -> list[Rule]:
    """The pairs that pass, between these cuts of the named tensors and slices of `fused`."""
    ends = {sliced_name(name, str(cut)): (name, str(cut)) for name, cut in product(names, cuts)}
    tensors = found.sides[side.other]
    shares = {label: tensors[name].tensor[slice_key(key)] for label, (name, key) in ends.items()}
    rules: list[Rule] = []
    for rotary in (False, True):
        derive = partial(sliced_derivations, edges=(), rotary=rotary)
        for label, candidates in search(shares, fused, derive, {}, sliced=True).items():
            if candidates.striking:
                name, key = ends[label]
                own = [
                    Part(side.other, name).rule(whole, derivations[0])
                    for whole, derivations in candidates.derivations.items()
                ]
                rules += [_with_slice(rule, side.other, key) for rule in own]
                del shares[label]
    found.verify(rules)
    return [rule for rule in rules if rule in found.passed]


def _with_slice(rule: Rule, side: Side, key: str) -> Rule:
    if side is Side.ACTUAL:
        return rule._replace(actual_slice=key)
    return rule._replace(expected_slice=key)


def _take_with_biases(found: Found, weights: Sequence[Rule]) -> None:
    """A bias is cut as its weight is, which its values cannot show if they are all zeros."""
    biases = [
        rule.for_biases()._replace(
            actual_slice=last_axis(rule.actual_slice), expected_slice=last_axis(rule.expected_slice)
        )
        for rule in weights
        if all(_bias_runs_along(found, rule, side) for side in Side)
    ]
    found.verify(biases)
    all_pass = all(rule in found.passed for rule in biases)
    for rule in [*weights, *biases] if all_pass else weights:
        found.take(rule)


def _bias_runs_along(found: Found, weight: Rule, side: Side) -> bool:
    (name, key), (bias, _) = weight.ends[side], weight.for_biases().ends[side]
    length = found.sides[side][name].tensor.shape[(key or "").count(",")]
    vector = found.uncovered[side].get(bias)
    return bias != name and not is_index(key) and vector is not None and vector.shape == (length,)
