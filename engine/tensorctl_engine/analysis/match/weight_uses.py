"""What a model's graph or config says of its weights, which their names and shapes do not."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from tensorctl_engine.analysis.diff.pairing import Named
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.config import model_config

# Nodes that hand on their first input, in the same layout.
_TRANSPARENT = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear")
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")


class WeightUses(NamedTuple):
    transposed: set[str]  # the matrices that it transposes before it multiplies by them
    biases: dict[str, str]  # by the weight that each is added to
    epsilons: Callable[[], dict[str, float]]  # those of its config, which is read only if needed


def weight_uses(checkpoint: Checkpoint, named: Named) -> WeightUses:
    """For the tensors of `checkpoint`, under the names that they have in `named`."""
    uses = WeightUses(set(), {}, epsilons=cache(partial(_epsilons, checkpoint)))
    renamed = {entry.name: name for name, entry in named.items()}
    for prefix, model in checkpoint.graphs.items():
        for graph, constants in model.scopes():
            weights = {
                value: renamed[prefix + saved.name]
                for value, saved in constants.items()
                if saved.name and prefix + saved.name in renamed
            }
            for node in graph.nodes:
                first, second, third, *_ = *map(weights.get, node.inputs), None, None, None
                if first and node.op_type in _TRANSPARENT:
                    weights[node.outputs[0]] = first
                if first and node.op_type == "Transpose" and node.attributes.get("perm") != (0, 1):
                    uses.transposed.add(first)
                if second and node.op_type == "Gemm" and node.attributes.get("transB"):
                    uses.transposed.add(second)
                if second and third and node.op_type in _WITH_BIAS:
                    uses.biases[second] = third
    return uses


def _epsilons(checkpoint: Checkpoint) -> dict[str, float]:
    config = model_config(checkpoint) or {}
    return {key: value for key, value in config.items() if "eps" in key and type(value) is float}
