"""One map of layers for all kinds of tensor.

A port may number its layers anew, regroup them into stages, or count through all their modules.
Its map keeps their order, keeps each layer together, and starts every list at the same place.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise, product

from tensorctl_engine.analysis.match.names import indexed
from tensorctl_engine.analysis.match.pattern.addresses import Layer
from tensorctl_engine.analysis.match.pattern.links import Link, Misfit, extents
from tensorctl_engine.analysis.match.pattern.votes import crossings, inversions, weight
from tensorctl_engine.analysis.match.vocabulary import comes_first, comes_last
from tensorctl_engine.core.side import Side

ACTUAL, EXPECTED = Side.ACTUAL, Side.EXPECTED
# Models differ in whether these end one stage or begin the next.
_BETWEEN_LAYERS = frozenset({"downsample", "downsampling", "upsample", "transition", "merging"})

_Occupants = dict[str, dict[str, set[int]]]  # by the list, and then by the list that they are from


def kind_out_of_order(links: Sequence[Link]) -> Iterator[Misfit]:
    """The links whose numbers do not rise as those of their kind do."""
    by_templates = indexed(
        _placed(links), lambda link: (link[ACTUAL].template, link[EXPECTED].template)
    )
    for alike in by_templates.values():
        as_written = inversions(alike, lambda x: x[EXPECTED].numbers, lambda x: x[ACTUAL].numbers)
        if as_written:
            # `fc2.0` comes before `fc1.1` if the 0 and the 1 are their layers.
            by_layer = inversions(
                alike,
                lambda link: link[EXPECTED].layer_numbers_first,
                lambda link: link[ACTUAL].layer_numbers_first,
            )
            yield from min(as_written, by_layer, key=len)


def other_layer(links: Sequence[Link]) -> Iterator[Misfit]:
    """The links that are parted from their layer, and the layers that are out of order."""
    within = [link for link in _placed(links) if _BETWEEN_LAYERS.isdisjoint(link.meanings)]
    # Stages may be cut anew, but not those that hold tensors of their own.
    innermost = {(link[ACTUAL].layer.list_name, link[EXPECTED].layer.list_name) for link in within}
    maps: dict[tuple[str, str], dict[Link, tuple[Layer, Layer]]] = defaultdict(dict)
    for link in within:
        for ours, theirs in product(link[ACTUAL].layers, link[EXPECTED].layers):
            maps[ours.list_name, theirs.list_name][link] = ours, theirs
    for lists, layers in maps.items():
        if all(ours.numbers == theirs.numbers for ours, theirs in layers.values()):
            continue
        ours_of = {link: both[ACTUAL].numbers for link, both in layers.items()}.__getitem__
        theirs_of = {link: both[EXPECTED].numbers for link, both in layers.items()}.__getitem__
        parted = list(crossings(layers, ours_of, theirs_of)) if lists in innermost else []
        yield from parted or inversions(layers, theirs_of, ours_of)


def other_offset(links: Sequence[Link]) -> Iterator[Misfit]:
    """The links that are renumbered unlike the rest, where a port renumbers by a constant."""
    in_lists = [link for link in _placed(links) if link[ACTUAL].layers and link[EXPECTED].layers]
    if all(link[ACTUAL].layer.numbers == link[EXPECTED].layer.numbers for link in in_lists):
        return
    maps = indexed(
        in_lists,
        lambda link: (link[ACTUAL].layer.list_name, link[EXPECTED].layer.list_name),
    )
    occupants = [_occupants(links, side) for side in Side]
    offsets: dict[Link, int] = {}
    over_same_layers: dict[frozenset[int], list[Link]] = defaultdict(list)
    for own in maps.values():
        ours, theirs = (_closed_up(own, side, occupants[side]) for side in Side)
        steps = {(ours[link], theirs[link]) for link in own}
        layers = frozenset(theirs.values())
        [(_, votes)] = Counter(our - their for our, their in steps).most_common(1)
        is_one_to_one = len(steps) == len(layers) == len(set(ours.values()))
        is_of_layers = not all(own[0][side].counts_modules for side in Side)
        # A count through stages is thrown off by any layer that is left out.
        is_staged = any(len(own[0][side].layers) > 1 for side in Side)
        has_offset = votes == len(steps) if is_staged else 2 * votes > len(steps)
        if is_one_to_one and is_of_layers and has_offset and len(steps) > 1:
            offsets |= {link: ours[link] - theirs[link] for link in own}
            over_same_layers[layers] += own
    for layers, alike in over_same_layers.items():
        by_offset = indexed(alike, offsets.__getitem__)
        usual = max(by_offset, key=lambda offset: (offset == 0, weight(by_offset[offset])))
        example = by_offset[usual][0]
        for link in alike:
            # Keras and Paddle number each class of layer on from the last model that was built.
            counts_on = abs(offsets[link] - usual) >= len(layers) and (
                link[ACTUAL].layer.list_name != example[ACTUAL].layer.list_name
                or link[EXPECTED].layer.list_name != example[EXPECTED].layer.list_name
            )
            if offsets[link] != usual and not counts_on:
                yield Misfit.beside(link, example)
            elif offsets[link] and _differ_only_in_prefix(link):
                yield Misfit(link.rule, f"it is {link.rule.source}, and not that of its own layer")


def other_extent(links: Sequence[Link]) -> Iterator[Misfit]:
    """The kinds and the counters that start at another number than the rest of their side."""
    within = [link for link in links if _BETWEEN_LAYERS.isdisjoint(link.meanings)]
    for side in Side:
        numbered = [link for link in within if link[side].layers]
        yield from _shifted_kinds(numbered, side)
        yield from _late_counters(numbered, side)


def _late_counters(links: Sequence[Link], side: Side) -> Iterator[Misfit]:
    """`norm_1` is not the first of its class beside `dense_0`, unless it counts on from a model."""
    counted = (
        x for x in links if x[side].counts_modules and x[side].layer.list_name.endswith("_#")
    )
    counters = indexed(counted, lambda link: link[side].layer.list_name).values()
    firsts = [min(own, key=lambda link: link[side].layer.numbers) for own in counters]
    from_0 = next((link for link in firsts if link[side].layer.numbers == (0,)), None)
    for own, first in zip(counters, firsts, strict=True):
        [start], count = first[side].layer.numbers, len({x[side].layer.numbers for x in own})
        if from_0 and 0 < start < count and first[side.other].layer.numbers != (start,):
            yield from (Misfit.beside(link, from_0) for link in own)


def _shifted_kinds(links: Sequence[Link], side: Side) -> Iterator[Misfit]:
    by_run: dict[str, dict[range, list[Link]]] = defaultdict(lambda: defaultdict(list))
    for alike in indexed(links, lambda link: link[side].layers[0].kind).values():
        numbers = {link[side].layers[0].numbers[0] for link in alike}
        run = range(min(numbers), max(numbers) + 1)
        if len(numbers) == len(run):
            by_run[alike[0][side].layers[0].list_name][run] += alike
    for runs in by_run.values():
        usual = max(runs, key=lambda run: weight(runs[run]))
        for run, alike in runs.items():
            if len(run) == len(usual) and 0 < abs(run.start - usual.start) < len(run):
                for link in alike:
                    if link[side].layer.numbers != link[side.other].layer.numbers:
                        yield Misfit.beside(link, runs[usual][0])


def other_sequence(links: Sequence[Link]) -> Iterator[Misfit]:
    """Where one side counts through the other's tensors, those that it takes out of turn."""
    for side in Side:
        for series in _series(links, side):
            yield from _unlike_other_layers(series, side)
            yield from _lists_that_overlap(series, side)
            yield from _end_before_beginning(series, side)


def _series(links: Sequence[Link], side: Side) -> Iterator[list[Link]]:
    """The links of each template that stands for several on the other side, in its own order."""
    for series in indexed(_placed(links), lambda link: link[side].template).values():
        if series[0][side].numbers and len({link[side.other].kind for link in series}) > 1:
            yield sorted(series, key=lambda link: link[side].layer_numbers_first)


def _placed(links: Sequence[Link]) -> list[Link]:
    return [link for link in links if not link.shared]


def _occupants(links: Sequence[Link], side: Side) -> _Occupants:
    """The numbers that each list gives to another's layers, or to what comes before the layers."""
    taken: _Occupants = defaultdict(lambda: defaultdict(set))
    for link in links:
        source = link.ends[side.other]
        if link[side].layers and (source.address.layers or comes_first(source.meanings)):
            layer = link[side].layers[0]
            taken[layer.list_name][source.address.layer.list_name].add(layer.numbers[0])
    return taken


def _closed_up(links: Sequence[Link], side: Side, occupants: _Occupants) -> dict[Link, int]:
    """Each link's number in its list, had the list not made room for tensors from elsewhere.

    Layers within stages are counted through from 0.
    """
    if len(links[0][side].layers) > 1:
        places = sorted({link[side].layer.numbers for link in links})
        return {link: bisect_left(places, link[side].layer.numbers) for link in links}
    own = {link[side].layer.numbers[0] for link in links}
    by_source = occupants[links[0][side].layer.list_name].values()
    others = sorted({n for numbers in by_source if own.isdisjoint(numbers) for n in numbers})
    closed = {number: number - bisect_left(others, number) for number in own}
    return {link: closed[link[side].layer.numbers[0]] for link in links}


def _differ_only_in_prefix(link: Link) -> bool:
    short, long = sorted((link[ACTUAL].kind, link[EXPECTED].kind), key=len)
    return f".{long}".endswith(f".{short}")


def _unlike_other_layers(series: Sequence[Link], side: Side) -> Iterator[Misfit]:
    """Two tensors that follow each other in `series`, while their like go the other way."""
    extent_of = extents(layer for link in series for layer in link[side.other].layers)
    by_kind: dict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
    latest: dict[Hashable, Layer] = {}
    steps: dict[tuple[str, str, int], None] = {}  # two kinds, and how many layers apart they are
    for position, link in enumerate(series):
        for layer in link[side.other].layers:
            by_kind[layer.kind][layer.numbers] = position
            run = extent_of[layer.list_name], layer.numbers[:-1]
            if previous := latest.get(run):
                steps[previous.kind, layer.kind, layer.numbers[-1] - previous.numbers[-1]] = None
            latest[run] = layer
    for early, late, gap in steps:
        positions = [
            (position, by_kind[late][further])
            for (*outer, number), position in by_kind[early].items()
            if (further := (*outer, number + gap)) in by_kind[late]
        ]
        so_ordered = [(first, second) for first, second in positions if first < second]
        if 2 * len(so_ordered) <= len(positions):
            for first, second in so_ordered:
                yield from _out_of_turn(series[first], series[second], "unlike the other layers")


def _lists_that_overlap(series: Sequence[Link], side: Side) -> Iterator[Misfit]:
    """Two lists may follow each other or alternate, but not follow with their ends overlapping."""
    in_lists = [x for x in series if x[side.other].layers and not x[side.other].counts_modules]
    runs = [list(run) for _, run in groupby(in_lists, lambda x: x[side.other].layers[0].list_name)]
    lists = [run[0][side.other].layers[0].list_name for run in runs]
    is_long = [len({link[side.other].layers[0].numbers for link in run}) > 1 for run in runs]
    long_runs = [at for at in range(len(runs)) if is_long[at]]
    for start, stop in pairwise(long_runs):
        first, second = lists[start], lists[stop]
        between = lists[start + 1 : stop]
        outside = lists[:start] + lists[stop + 1 :]
        if first != second and {*between} == {first, second} and not {first, second} & {*outside}:
            yield from _out_of_turn(runs[start + 1][-1], runs[start + 2][0], "unlike the rest")


def _end_before_beginning(series: Sequence[Link], side: Side) -> Iterator[Misfit]:
    """A head or a final norm that is counted before everything else."""
    first, *rest = series
    source = first.ends[side.other]
    if not source.address.layers and comes_last(source.meanings):
        earlier = (
            link
            for link in rest
            if comes_first(link.ends[side.other].meanings)
            or (link[side.other].layers and not link[side.other].counts_modules)
        )
        if link := next(earlier, None):
            yield from _out_of_turn(first, link, "which is used earlier")


def _out_of_turn(early: Link, late: Link, remark: str) -> Iterator[Misfit]:
    for link, word, other in ((early, "before", late), (late, "after", early)):
        text = f"it is {link.rule.source}, numbered {word} {other.rule.label} = {other.rule.source}"
        yield Misfit(link.rule, f"{text}, {remark}")
