"""One transform for each kind of tensor, and one order of rows for all that make up q and k."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from tensorctl_engine.analysis.match.found import are_identical, tensors_of, viewed_pair
from tensorctl_engine.analysis.match.names import module_of
from tensorctl_engine.analysis.match.pattern.axes import is_rotary, pattern_axes
from tensorctl_engine.analysis.match.pattern.links import Link, Linker, Misfit, transform_of
from tensorctl_engine.analysis.match.pattern.votes import outvoted
from tensorctl_engine.analysis.rules.operations import Operation
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.analysis.sampling import gather_each, sample_positions
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor


class _Transform(NamedTuple):
    """The fields of a rule that say what it does to its tensor."""

    rearrange: str | None
    sizes: tuple[tuple[str, int], ...]
    operation: Operation | None
    computed_side: Side


def other_transform(links: Sequence[Link], linker: Linker) -> Iterator[Misfit]:
    """The links that are rearranged unlike the same tensor in most other layers."""
    # Whether a norm is folded depends on what follows the layer, which may vary.
    unfolded = (link for link in links if not link.rule.operands(link.rule.computed_side))
    for link, usual in outvoted(
        unfolded,
        # A side that only counts its tensors has one kind for many, and the other tells them apart.
        scope=lambda link: tuple((end.address.kind, end.shape) for end in link.ends),
        value_of=lambda link: _transform(link.rule),
        # In a tie, a step is more easily left out than added.
        merit=lambda transform, voters: (len(voters), sum(map(bool, transform))),
    ):
        intended = link.rule._replace(**_transform(usual.rule)._asdict())
        if not _give_the_same(link.rule, intended, linker):
            yield _unlike(link, usual)._replace(intended=intended)
    if any(map(is_rotary, links)):
        yield from _other_row_order(links, linker)


def _other_row_order(links: Sequence[Link], linker: Linker) -> Iterator[Misfit]:
    """Rotary embeddings reorder the rows of q and k alike, with their biases, and nothing else."""
    # LoRA's A has the inputs of its layer, and not its rows.
    with_rows = [link for link in links if not {"lora", "a"} <= link.meanings]
    for link in with_rows:
        if is_rotary(link) and "v" in link.meanings:
            text = f"it is {transform_of(link.rule)}, which only q and k should be"
            yield Misfit(link.rule, text)
    for link, usual in outvoted(with_rows, _rotated_together, _row_order):
        if is_rotary(link) or not _is_constant(link, linker):
            yield _unlike(link, usual)


def _transform(rule: Rule) -> _Transform:
    return _Transform(rule.rearrange, rule.sizes, rule.operation, rule.computed_side)


def _give_the_same(found: Rule, intended: Rule, linker: Linker) -> bool:
    """As two rearrangements of a constant tensor do."""
    return found.operation == intended.operation and are_identical(
        _expected_tensor(found, linker), _expected_tensor(intended, linker)
    )


def _expected_tensor(rule: Rule, linker: Linker) -> Tensor:
    return tensors_of(viewed_pair(rule, *linker.tensors))[Side.EXPECTED]


def _unlike(link: Link, example: Link) -> Misfit:
    other = f"{example.rule.label} is {transform_of(example.rule)}"
    return Misfit(link.rule, f"it is {transform_of(link.rule)}, whereas {other}")


def _rotated_together(link: Link) -> Hashable:
    """The attention that a q or a k belongs to, or for any other tensor, its module."""
    for side, end in zip(Side, link.ends, strict=True):
        if end.meanings & {"q", "k"} and "v" not in end.meanings:
            module = end.address.module.partition("[")[0].rstrip("./_")
            # In `q_layers.0` and `k_layers.0`, only the number says that they belong together.
            attention = "" if module[-1:].isdigit() else module_of(module)
            return side, attention, end.address.layer.numbers, "cross" in link.meanings
    return link[Side.ACTUAL].module, link[Side.EXPECTED].module


def _row_order(link: Link) -> tuple[bool, int] | None:
    """Whether EXPECTED has the two halves of each head apart, and the length of a half."""
    if not is_rotary(link):
        return None
    before, _ = pattern_axes(link.rule.rearrange or "")
    sizes = dict(link.rule.sizes)
    axis = next(axis for axis, names in enumerate(before) if "d" in names)
    others = prod(sizes[name] for name in before[axis] if name != "d")
    pieces = [name for names in before for name in names]
    half = link.ends[Side.EXPECTED].shape[axis] // others
    return pieces.index("half") < pieces.index("d"), half


def _is_constant(link: Link, linker: Linker) -> bool:
    tensor = _expected_tensor(link.rule, linker)
    [sample] = gather_each([tensor], sample_positions(tensor.size))
    return bool((sample == sample[0]).all())
