"""Tensor-parallel ranks hold their shares in order, and equal copies of what they repeat."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import starmap

from tensorctl_engine.analysis.match.found import are_identical, tensors_of, viewed_pair
from tensorctl_engine.analysis.match.names import (
    indexed,
    is_index,
    rank_of,
    slice_start,
    without_rank,
)
from tensorctl_engine.analysis.match.pattern.links import Link, Linker, Misfit
from tensorctl_engine.analysis.match.pattern.votes import inversions, outvoted
from tensorctl_engine.analysis.match.vocabulary import is_fused
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor


def unlike_other_ranks(
    links: Sequence[Link], linker: Linker, side: Side, passed: Collection[Rule]
) -> Iterator[Misfit]:
    """The links whose tensor of `side` does not fit in with its namesakes in the other ranks.

    `passed` has the rules whose values are right.
    """
    ranks = set(map(rank_of, linker.tensors[side])) - {()}
    holders = indexed(linker.tensors[side], without_rank)

    def rank(link: Link) -> tuple[int, ...]:
        return rank_of(link.rule.ends[side][0])

    def source(link: Link) -> tuple[int, ...]:
        name, key = link.rule.ends[side.other]
        return *link[side.other].numbers, *rank_of(name), slice_start(key)

    def treatment(link: Link) -> object:
        axis = (link.rule.ends[side.other][1] or "").count(",")
        return link[side.other].name_kind, axis, link.rule.rearrange

    ranked = (link for link in links if rank(link))
    for (name, _), alike in indexed(ranked, lambda x: (x[side].name, x.rule.ends[side][1])).items():
        odd = dict(outvoted(alike, lambda _: None, treatment))
        yield from starmap(Misfit.beside, odd.items())
        usual = [link for link in alike if link not in odd]
        for link in alike:
            if _splits_fused_whole(link, side):
                text = "one stretch of a fused tensor, and not a share of each of its parts"
                yield Misfit(link.rule, f"it is {link.rule.source}, {text}")
        # Numbers after the first are those of a pipeline's stages, which hold different tensors.
        for stage, in_stage in indexed(usual, lambda link: rank(link)[1:]).items():
            if len({link.rule.ends[side] for link in in_stage}) == len(in_stage):
                yield from inversions(in_stage, rank, source)
            lacking = {each for each in ranks if each[1:] == stage} - set(
                map(rank_of, holders[name])
            )
            if lacking and not in_stage[0].rule.ends[side.other][1]:
                yield Misfit(in_stage[0].rule, f"rank {min(lacking)[0]} has no copy of it")
        for copies in indexed(alike, lambda link: link.rule.ends[side.other]).values():
            first, *others = sorted(copies, key=lambda link: link.rule not in passed)
            for link in others:
                if not are_identical(_tensor(link, linker, side), _tensor(first, linker, side)):
                    yield Misfit(link.rule, f"it differs from its copy {first.rule.ends[side][0]}")


def _splits_fused_whole(link: Link, side: Side) -> bool:
    own, source = link.rule.ends[side][1], link.rule.ends[side.other][1]
    is_stretch = own is None and source is not None and not is_index(source)
    return is_stretch and all(is_fused(end.meanings) for end in link.ends)


def _tensor(link: Link, linker: Linker, side: Side) -> Tensor:
    return tensors_of(viewed_pair(link.rule, *linker.tensors))[side]
