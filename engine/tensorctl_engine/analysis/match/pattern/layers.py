"""One map of layers for all kinds of tensor.

A port may number its layers anew, regroup them into stages, or count through all their modules.
Its map keeps their order, keeps each layer together, and starts every kind at the same place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise, product

from tensorctl_engine.analysis.match.names import indexed, words_of
from tensorctl_engine.analysis.match.pattern.addresses import Layer
from tensorctl_engine.analysis.match.pattern.links import Link, Misfit, extents
from tensorctl_engine.analysis.match.pattern.votes import crossings, inversions, outvoted
from tensorctl_engine.analysis.match.vocabulary import comes_first, comes_last
from tensorctl_engine.core.side import Side

ACTUAL, EXPECTED = Side.ACTUAL, Side.EXPECTED
# Models differ in whether these end one stage or begin the next.
_BETWEEN_LAYERS = frozenset({"downsample", "downsampling", "upsample", "transition", "merging"})


def other_start(links: Sequence[Link]) -> Iterator[Misfit]:
    """The kinds that start at another number than those which come from the same layers."""
    kinds = indexed(_within_layers(links), lambda link: (link[ACTUAL].kind, link[EXPECTED].kind))
    alike_of = {alike[0]: alike for alike in kinds.values()}  # the first votes for its kind
    for depth in (0, -1):
        ours, theirs = (_spans(alike_of, side, depth) for side in Side)
        voters = [link for link in alike_of if len(ours[link]) > 1 and len(theirs[link]) > 1]
        starts = {link: ours[link].start for link in voters}
        by_length = {link: (theirs[link].start, len(alike_of[link])) for link in voters}
        # Counters of modules all start alike, however many modules there are.
        counters = {link: theirs[link].start for link in voters if link[ACTUAL].counts_modules}
        for scopes in (by_length, counters):
            for link, usual in outvoted(scopes, scopes.get, starts.get, _most_then_lowest):
                # Keras and Paddle number each class of layer on from the last model that was built.
                if abs(ours[link].start - ours[usual].start) < len(ours[link]):
                    yield from (Misfit.beside(each, usual) for each in alike_of[link])


def _most_then_lowest(start: int, voters: Sequence[Link]) -> tuple[int, int]:
    return len(voters), -start


def _spans(alike_of: Mapping[Link, list[Link]], side: Side, depth: int) -> dict[Link, range]:
    """The numbers of each kind on `side`, with those that make room for what comes before."""
    numbers = {
        first: {link[side].layers[depth].numbers[-1] for link in alike if link[side].layers}
        for first, alike in alike_of.items()
    }
    spans = {}
    for name, in_list in indexed(numbers, lambda link: link[side].layer.list_name).items():
        before = [link for link in in_list if _makes_room(link, side)]
        room, whole = ({n for link in each for n in numbers[link]} for each in (before, in_list))
        for link in in_list:
            # A kind that skips numbers shares a counter with others, and starts where that does.
            run = _as_run(numbers[link] | room) or _as_run(numbers[link]) or _as_run(whole)
            is_label = link[side].counts_modules and not name.endswith("_#")  # as `fc1` is
            start = run.start if run and not is_label else 0
            spans[link] = range(start, start + len(numbers[link]))
    return spans


def _makes_room(link: Link, side: Side) -> bool:
    """Whether the link's number may come before those of other kinds in its list on `side`."""
    source = link.ends[side.other]
    if not source.address.layers and comes_first(source.meanings):
        return True
    # The original's counter is right as it is. A port's may begin with a layer, or with `conv1`.
    may_begin = side is EXPECTED or source.address.layers or "1" in words_of(source.address.module)
    return link[side].counts_modules and bool(may_begin)


def _as_run(numbers: set[int]) -> range | None:
    is_run = numbers and max(numbers) - min(numbers) < len(numbers)
    return range(min(numbers), max(numbers) + 1) if is_run else None


def other_order(links: Sequence[Link]) -> Iterator[Misfit]:
    """The links whose numbers do not rise as those of their kind do."""
    by_templates = indexed(_placed(links), lambda x: (x[ACTUAL].template, x[EXPECTED].template))
    for alike in by_templates.values():
        if odd := inversions(alike, lambda x: x[EXPECTED].numbers, lambda x: x[ACTUAL].numbers):
            # `fc2.0` comes before `fc1.1` if the 0 and the 1 are their layers.
            by_layer = inversions(alike, lambda x: x[EXPECTED].order, lambda x: x[ACTUAL].order)
            yield from min(odd, by_layer, key=len)


def other_layer(links: Sequence[Link]) -> Iterator[Misfit]:
    """The links that are parted from their layer, and the layers that are out of order."""
    within = _within_layers(_placed(links))
    if all(link[ACTUAL].layer.numbers == link[EXPECTED].layer.numbers for link in within):
        return
    # Stages may be cut anew, but not those that hold tensors of their own.
    innermost = {(link[ACTUAL].layer.list_name, link[EXPECTED].layer.list_name) for link in within}
    maps: dict[tuple[str, str], dict[Link, tuple[Layer, Layer]]] = defaultdict(dict)
    for link in within:
        for ours, theirs in product(link[ACTUAL].layers, link[EXPECTED].layers):
            maps[ours.list_name, theirs.list_name][link] = ours, theirs
    for lists, layers in maps.items():
        ours_of = {link: both[ACTUAL].numbers for link, both in layers.items()}.__getitem__
        theirs_of = {link: both[EXPECTED].numbers for link, both in layers.items()}.__getitem__
        parted = list(crossings(layers, ours_of, theirs_of)) if lists in innermost else []
        yield from parted or inversions(layers, theirs_of, ours_of)


def other_turn(links: Sequence[Link]) -> Iterator[Misfit]:
    """Where one side counts through several kinds of the other's, those it takes out of turn."""
    for side in Side:
        for series in indexed(_placed(links), lambda link: link[side].template).values():  # noqa: B023
            if series[0][side].numbers and len({link[side.other].kind for link in series}) > 1:
                series.sort(key=lambda link: link[side].order)
                for one, other in (*_in_layers(series, side.other), *_of_lists(series, side.other)):
                    yield from (Misfit.out_of_order(one, other), Misfit.out_of_order(other, one))


def _in_layers(series: Sequence[Link], side: Side) -> Iterator[tuple[Link, Link]]:
    """Two tensors of `side` that follow each other in `series`, while their like do not."""
    extent_of = extents(layer for link in series for layer in link[side].layers)
    by_kind: dict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
    latest: dict[Hashable, Layer] = {}
    steps: dict[tuple[str, str, int], None] = {}  # two kinds, and how many layers apart they are
    for position, link in enumerate(series):
        for layer in link[side].layers:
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
        in_turn = [(series[first], series[second]) for first, second in positions if first < second]
        if 2 * len(in_turn) <= len(positions):
            yield from in_turn


def _of_lists(series: Sequence[Link], side: Side) -> Iterator[tuple[Link, Link]]:
    """A head does not come first. Lists follow each other or alternate, but do not overlap."""
    in_lists = [link for link in series if link[side].layers and not link[side].counts_modules]
    if not series[0][side].layers and comes_last(series[0].ends[side].meanings):
        earlier = [*(link for link in series if comes_first(link.ends[side].meanings)), *in_lists]
        yield from ((series[0], link) for link in earlier[:1])
    runs = [list(run) for _, run in groupby(in_lists, lambda link: link[side].layers[0].list_name)]
    lists = [run[0][side].layers[0].list_name for run in runs]
    is_long = [len({link[side].layers[0].numbers for link in run}) > 1 for run in runs]
    for start, stop in pairwise(at for at in range(len(runs)) if is_long[at]):
        both, outside = {lists[start], lists[stop]}, {*lists[:start], *lists[stop + 1 :]}
        if len(both) == 2 and {*lists[start + 1 : stop]} == both and not both & outside:
            yield runs[start + 1][-1], runs[start + 2][0]


def _placed(links: Sequence[Link]) -> list[Link]:
    return [link for link in links if not link.shared]


def _within_layers(links: Sequence[Link]) -> list[Link]:
    return [link for link in links if _BETWEEN_LAYERS.isdisjoint(link.meanings)]
