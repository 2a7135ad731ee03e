"""One transform for each kind of tensor, and one order of rows for all that make up q and k."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from tensorctl_engine.analysis.match.found import are_identical, tensors_of, viewed_pair
from tensorctl_engine.analysis.match.names import indexed, module_of
from tensorctl_engine.analysis.match.pattern.axes import is_rotary, pattern_axes
from tensorctl_engine.analysis.match.pattern.links import Link, Linker, Misfit, transform_of
from tensorctl_engine.analysis.match.pattern.votes import weight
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

    def likeness(link: Link) -> Hashable:
        # A side that only counts its tensors has one kind for many, and the other tells them apart.
        return tuple((end.address.kind, end.shape) for end in link.ends)

    for alike in indexed(links, likeness).values():
        # Whether a norm is folded depends on what follows the layer, which may vary.
        alike = [link for link in alike if not link.rule.operands(link.rule.computed_side)]
        by_transform = indexed(alike, lambda link: _transform(link.rule))
        if len(by_transform) < 2:
            continue
        # In a tie, a step is more easily left out than added.
        usual = max(by_transform, key=lambda each: (len(by_transform[each]), sum(map(bool, each))))
        for link in alike:
            intended = link.rule._replace(**usual._asdict())
            if intended != link.rule and not _give_the_same(link.rule, intended, linker):
                yield _unlike(link, by_transform[usual][0])._replace(intended=intended)


def other_row_order(links: Sequence[Link], linker: Linker) -> Iterator[Misfit]:
    """Rotary embeddings reorder the rows of q and k alike, with their biases, and nothing else."""
    if not any(map(is_rotary, links)):
        return
    # LoRA's A has the inputs of its layer, and not its rows.
    with_rows = [link for link in links if not {"lora", "a"} <= link.meanings]
    for together in indexed(with_rows, _rotated_together).values():
        by_order = indexed(together, _row_order)
        plain = by_order.pop(None, [])
        if not by_order:
            continue
        usual = max(by_order.values(), key=weight)
        for link in together:
            if is_rotary(link) and "v" in link.meanings:
                text = f"it is {transform_of(link.rule)}, which only q and k should be"
                yield Misfit(link.rule, text)
            elif link not in usual and not (link in plain and _is_constant(link, linker)):
                yield _unlike(link, usual[0])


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
    return pieces.index("half") < pieces.index("d"), link.ends[Side.EXPECTED].shape[axis] // others


def _is_constant(link: Link, linker: Linker) -> bool:
    tensor = _expected_tensor(link.rule, linker)
    [sample] = gather_each([tensor], sample_positions(tensor.size))
    return bool((sample == sample[0]).all())
