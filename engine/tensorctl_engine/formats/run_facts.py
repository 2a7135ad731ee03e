"""What a recording knows of its run, beside the values of its tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import NamedTuple

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.tensor import Tensor


class Role(StrEnum):
    INPUT = "input"  # of an outermost module
    OUTPUT = "output"  # of an outermost module
    LAYER = "layer"  # the output of a module inside it, or of a node of a graph
    LAYER_INPUT = "layer input"  # what bare functions made, and a module then took
    OPERATION = "operation"
    LOSS = "loss"
    GRADIENT = "gradient"
    LATE_NAN = "late nan"  # the first output after the saved steps with a NaN, or an infinity


class Quantizer(NamedTuple):
    """How the integers of a tensor stand for real values: `(code - zero_point) * scale`."""

    scale: float
    zero_point: int


class TensorFacts(NamedTuple):
    role: Role = Role.LAYER
    step: int = 0  # counted from the first that was saved
    # The class of its module, the type of its node, or the name of its operation.
    made_by: str | None = None
    # The names of the recorded tensors that its module or node took, the main one first.
    sources: Sequence[str] = ()
    module: str | None = None  # that an operation or a node lies in
    node: str | None = None
    file: str | None = None
    line: int | None = None
    argument: str | None = None  # the name of the parameter that took an input
    of_main_model: bool = True
    quantizer: Quantizer | None = None
    # The relative error that the quantised weights of its module or node are expected to have.
    weight_rounding: float = 0.0
    # To how many levels its module rounds its input at each call, between that input's extremes.
    input_levels: int = 0
    # The coarsest float that its program had computed in by then.
    coarsest_so_far: DType | None = None


class RunFacts(NamedTuple):
    tensors: Mapping[str, TensorFacts]  # in order of execution, layer inputs included
    # These serve only to locate a fault, so they are not among a checkpoint's tensors.
    layer_inputs: Mapping[str, Tensor] = MappingProxyType({})
    framework: str | None = None  # None in version 1
    failure: str | None = None  # how the program failed, such as "exited with status 1"
    first_step: int = 0
    calls_left_out: int | None = None  # after the last saved step; None in version 1
    narrowed: bool = False  # whether only some modules were chosen
    rank: int | None = None
    # The script's name, versions, devices and switches.
    made_with: Mapping[str, str] = MappingProxyType({})
