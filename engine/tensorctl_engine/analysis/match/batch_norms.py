"""Finding the batch norms of one side that the other has folded into the layers before them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product, takewhile
from typing import NamedTuple

from tensorctl_engine.analysis.match.derivations import whole_derivations
from tensorctl_engine.analysis.match.found import Found, Part
from tensorctl_engine.analysis.match.names import DIGITS, indexed, module_of
from tensorctl_engine.analysis.match.search import search
from tensorctl_engine.analysis.match.weight_uses import WeightUses
from tensorctl_engine.analysis.rules.computed import computed
from tensorctl_engine.analysis.rules.operations import FoldBias, FoldWeight
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor

_MOST_NORMS_FOR_A_LAYER = 6
_EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6, 2e-5, 1.001e-5, 1e-12)
_WEIGHT = re.compile(r"(weight|kernel)$")
_SEPARATOR = re.compile(r"[./]")
_derive = partial(whole_derivations, rotary=False)


class _Norm(NamedTuple):
    """The names of a batch norm's tensors, and the epsilon that its framework gives it."""

    scale: str
    bias: str
    mean: str
    variance: str
    epsilon: float

    @property
    def names(self) -> tuple[str, str, str, str]:
        return self.scale, self.bias, self.mean, self.variance


_SPELLINGS = (
    _Norm(scale="weight", bias="bias", mean="running_mean", variance="running_var", epsilon=1e-5),
    _Norm(scale="weight", bias="bias", mean="_mean", variance="_variance", epsilon=1e-5),
    _Norm(scale="scale", bias="bias", mean="mean", variance="var", epsilon=1e-5),
    _Norm(scale="gamma", bias="beta", mean="moving_mean", variance="moving_variance", epsilon=1e-3),
)


class _Fold(NamedTuple):
    layer: str  # the name of its weight
    norm: _Norm
    axis: int
    likeliest: _Norm  # the norm that the names put after the layer

    @property
    def operation(self) -> FoldWeight:
        norm = self.norm
        return FoldWeight(
            scale=norm.scale, variance=norm.variance, epsilon=norm.epsilon, axis=self.axis
        )


def find_folded_norms(found: Found, side: Side, uses: Sequence[WeightUses]) -> None:
    """Pair the other side's tensors with the layers and norms of `side`, folded together.

    `uses` has what each side says of its weights.
    """
    tensors, parts = found.unpaired(side), found.unpaired(side.other)
    if _count_vectors(parts) >= _count_vectors(tensors):
        return
    # Untrained norms are all alike, so each goes to the layer with the nearest name.
    likeliest_first = sorted(
        _possible_folds(tensors), key=lambda fold: _nearness(fold.layer, fold.norm), reverse=True
    )
    folds = {str(at): fold for at, fold in enumerate(likeliest_first)}
    wholes = {key: computed(tensors[f.layer], f.operation, tensors) for key, f in folds.items()}
    near = search(parts, wholes, _derive, found.samples[side.other], sliced=False)
    for name in sorted(near, key=lambda name: min(map(int, near[name].derivations))):
        part, candidates = Part(side.other, name), near[name]
        tries = {}
        for key in sorted(candidates.derivations, key=int)[:_MOST_NORMS_FOR_A_LAYER]:
            fold, derivation = folds[key], candidates.derivations[key][0]
            if fold.norm.variance in found.uncovered[side] and not candidates.constant:
                tries[part.rule(fold.layer, replace(derivation, operation=fold.operation))] = fold
        if tries and not _take_fold(found, part, tries, uses) and candidates.striking:
            found.guesses[part] = next(iter(tries))


def _take_fold(
    found: Found, part: Part, tries: Mapping[Rule, _Fold], uses: Sequence[WeightUses]
) -> bool:
    """Whether one of `tries`, the rules that suit the sample of `part`, holds at some epsilon."""
    side = part.side.other
    usual = _usual_epsilons(next(iter(tries.values())).norm, uses[side].epsilons())
    with_epsilons = {
        plain._replace(operation=replace(fold.operation, epsilon=epsilon)): (fold, epsilon)
        for epsilon, (plain, fold) in product([*usual, *_EPSILONS], tries.items())
    }
    rule = found.first_passing(with_epsilons)
    if rule is None:
        return False
    fold, epsilon = with_epsilons[rule]
    found.take(rule)
    found.uncovered[side].pop(f"{module_of(fold.norm.variance)}.num_batches_tracked", None)
    if fold.norm != fold.likeliest:
        found.doubts[rule] = (
            f"it is {rule.source} folded with {module_of(fold.norm.variance)}, "
            f"and not with {module_of(fold.likeliest.variance)}"
        )
    elif epsilon not in usual:
        found.doubts[rule] = f"it is folded with an epsilon of {epsilon:g}, and not {usual[0]:g}"
    bias = uses[part.side].biases.get(part.name, _WEIGHT.sub("bias", part.name))
    _take_bias(found, Part(part.side, bias), part, fold.layer, fold.norm._replace(epsilon=epsilon))
    return True


def _usual_epsilons(norm: _Norm, stated: Mapping[str, float]) -> list[float]:
    """Those that are no surprise. A config may keep a batch norm's under `layer_norm_eps`."""
    own = [epsilon for key, epsilon in stated.items() if "batch" in key or "bn" in key]
    return own or [norm.epsilon, *stated.values()]


def _take_bias(found: Found, bias: Part, weight: Part, layer: str, norm: _Norm) -> None:
    """`bias` is the one that goes with the folded `weight`, if there is a tensor of that name."""
    side = bias.side.other
    tensors = {name: found.sides[side][name].tensor for name in norm.names}
    layer_bias = _WEIGHT.sub("bias", layer)
    has_bias = _is_like(found.uncovered[side].get(layer_bias), tensors[norm.variance])
    if has_bias:
        tensors[layer_bias] = found.uncovered[side][layer_bias]
    operation = FoldBias(
        scale=norm.scale,
        mean=norm.mean,
        variance=norm.variance,
        epsilon=norm.epsilon,
        layer_bias=layer_bias if has_bias else None,
    )
    folded = computed(tensors[norm.bias], operation, tensors)
    entry = found.sides[bias.side].get(bias.name)
    if entry and bias != weight and entry.tensor.size == folded.size:
        shapes = {bias.name: entry.tensor.shape}
    else:
        others = found.unpaired(bias.side)
        near = search(others, {"": folded}, _derive, found.samples[bias.side], sliced=False)
        shapes = {name: others[name].shape for name in near}
    rules = [
        Part(bias.side, name).rule(norm.bias, replace(derivation, operation=operation))
        for name, shape in shapes.items()
        for derivation in _derive(folded.shape, shape)[:1]
    ]
    # Its own bias is its partner whatever the values say.
    rule = rules[0] if rules and bias.name in shapes else found.first_passing(rules)
    if rule:
        found.take(rule)


def _count_vectors(tensors: Mapping[str, Tensor]) -> int:
    return sum(len(tensor.shape) == 1 for tensor in tensors.values())


def _norms(tensors: Mapping[str, Tensor]) -> Iterator[_Norm]:
    for name in tensors:
        for spelling in _SPELLINGS:
            if name.endswith(spelling.variance):
                stem = name.removesuffix(spelling.variance)
                scale, bias, mean, variance = (stem + word for word in spelling.names)
                norm = _Norm(scale, bias, mean, variance, spelling.epsilon)
                if all(_is_like(tensors.get(each), tensors[name]) for each in norm.names):
                    yield norm


def _is_like(tensor: Tensor | None, variance: Tensor) -> bool:
    return tensor is not None and tensor.shape == (variance.size,) and tensor.dtype.kind == "float"


def _possible_folds(tensors: Mapping[str, Tensor]) -> Iterator[_Fold]:
    """Each layer with the norms that have as many channels and the nearest names."""
    norms = indexed(_norms(tensors), lambda norm: tensors[norm.variance].size)
    for layer, tensor in tensors.items() if norms else ():
        if len(tensor.shape) < 2 or tensor.dtype.kind != "float":
            continue
        axis = _output_axis(layer, tensor, [size for size in norms if norms[size]])
        nearness = partial(_nearness, layer)
        nearest = sorted(norms[tensor.shape[axis]], key=nearness, reverse=True)
        for norm in nearest[:_MOST_NORMS_FOR_A_LAYER]:
            as_near = nearness(norm) == nearness(nearest[0])
            yield _Fold(layer, norm, axis, likeliest=norm if as_near else nearest[0])


def _output_axis(layer: str, weight: Tensor, channels: Sequence[int]) -> int:
    """Keras and Flax have the outputs last. A transposed convolution has them second."""
    if layer.endswith("kernel"):
        return len(weight.shape) - 1
    return 0 if weight.shape[0] in channels or len(weight.shape) == 2 else 1


def _nearness(layer: str, norm: _Norm) -> tuple[int, bool, bool]:
    """How well the names say that the norm follows the layer."""
    ours, theirs = ([int(n) for n in DIGITS.findall(name)] for name in (layer, norm.variance))
    is_next = bool(ours) and theirs == [*ours[:-1], ours[-1] + 1]
    modules = zip(_SEPARATOR.split(layer), _SEPARATOR.split(norm.variance), strict=False)
    shared = len(list(takewhile(lambda both: both[0] == both[1], modules)))
    return shared, ours == theirs, is_next
