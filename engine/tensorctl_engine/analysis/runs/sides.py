"""One side of the comparison: the tensors of a run, in order of execution."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorctl_engine.analysis.runs.values import dequantized
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.run_facts import Role, RunFacts, TensorFacts

_GRAPH_RUNTIMES = ("onnxruntime",)


@dataclass(eq=False)
class RunTensor:
    name: str
    position: int  # in its run
    saved: SavedTensor
    facts: TensorFacts

    @cached_property
    def values(self) -> Tensor:
        """With quantised codes as the real values that they stand for."""
        quantizer = self.facts.quantizer
        return dequantized(self.saved.tensor, quantizer) if quantizer else self.saved.tensor

    @cached_property
    def kind(self) -> tuple[str, str | None]:
        """What it shares with the same tensor of every other layer and step."""
        return re.sub(r"#?\d+", "", self.name), self.facts.made_by

    @property
    def inexact(self) -> bool:
        return self.values.dtype.inexact

    @property
    def is_of_a_parameter(self) -> bool:
        """Whether it is a parameter's gradient."""
        return self.role == Role.GRADIENT and self.facts.module is not None

    @property
    def role(self) -> Role:
        return self.facts.role


class Run:
    """A recording, or any other checkpoint, which is then taken as a dump of one step."""

    def __init__(self, side: Side, checkpoint: Checkpoint) -> None:
        self.side = side
        self.recorded = checkpoint.recording is not None
        self.facts = checkpoint.recording or RunFacts({})
        self.tensors = _in_order(checkpoint.tensors, self.facts)
        self.named = {each.name: each for each in self.tensors}

    @property
    def is_graph(self) -> bool:
        """Whether its tensors are those of nodes, whose names an exporter made up."""
        return self.facts.framework in _GRAPH_RUNTIMES

    @property
    def knows_steps(self) -> bool:
        """Version 1 shows them only by its inputs, which a choice of modules leaves out."""
        return self.recorded and (self.facts.framework is not None or not self.facts.narrowed)

    @cached_property
    def ordered(self) -> bool:
        """False where the order is only that of the names, as in a folder."""
        files = {(each.saved.file, each.saved.format) for each in self.tensors}
        return self.recorded or (len(files) == 1 and files.pop()[1] != "safetensors")

    @cached_property
    def quantized(self) -> bool:
        return any(each.facts.quantizer or each.facts.weight_rounding for each in self.tensors)

    def having(self, *roles: Role) -> list[RunTensor]:
        return [each for each in self.tensors if each.role in roles]

    def steps(self) -> list[list[RunTensor]]:
        by_step = defaultdict(list)
        for each in self.tensors:
            if each.role != Role.LATE_NAN:
                by_step[each.facts.step].append(each)
        return list(by_step.values()) or [[]]

    def source_of(self, tensor: RunTensor) -> RunTensor | None:
        """The main input of the module or node that made `tensor`, if that was recorded."""
        return self.named.get(tensor.facts.sources[0]) if tensor.facts.sources else None


def _in_order(entries: Sequence[SavedTensor], run: RunFacts) -> list[RunTensor]:
    saved = {entry.name or "": entry for entry in entries}
    file = entries[0].file if entries else ""
    saved |= {name: SavedTensor(file, name, values) for name, values in run.layer_inputs.items()}
    names = dict.fromkeys([*(name for name in run.tensors if name in saved), *saved])
    return [
        RunTensor(name, position, saved[name], run.tensors.get(name) or _dumped(name))
        for position, name in enumerate(names)
    ]


def _dumped(name: str) -> TensorFacts:
    if name.endswith(".grad"):
        return TensorFacts(Role.GRADIENT)
    return TensorFacts(Role.INPUT if re.fullmatch(r"input(\.[^#]*)?", name) else Role.LAYER)
