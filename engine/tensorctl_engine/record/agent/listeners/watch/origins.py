"""Following each NaN and infinity from the operation that made it.

An output is checked as it is made. One that is not finite inherits the `Birth` of such an input,
or is a birth itself, and that is noted for its memory. Notes only name an
origin and spare a pass: an output of a model and a loss are always judged by their values.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...events import (
    ALWAYS,
    BACKWARD,
    BY_ITS_RESULT,
    FORWARD,
    NEVER,
    OPTIMIZER,
    Operation,
    Operator,
)
from ...sources import Source, running_line
from . import causes
from .causes import ARRIVAL, INTENDED, MASK, NAN, OVERFLOW, Case, Cause
from .tensors import Tensors

_FINITE = "finite"
READS_A_SCALAR = "local_scalar_dense"  # as `item` and `float` do
OUT_OF_SIGHT = (
    "no operation that was seen made it: it came in with data, as from NumPy, or from compiled "
    "code or a custom kernel"
)
_UNWRITTEN = (
    "this memory was never written, or only out of sight, by compiled code or a custom kernel"
)
_IN_ITS_STATE = (
    "the optimizer's state is not finite, though the gradients are, as after an overflow"
)
FROM_ANOTHER_RANK = "it came from another rank"
_DROPPED_IN_VAIN = "that value was dropped, as by `where`, but its gradient is still computed"

# From finite tensors, these give finite ones, in any dtype.
_KEEP_FINITE = {
    *("clone", "cat", "stack", "unsafe_view", "embedding", "index_select", "gather", "neg", "abs"),
    *("relu", "threshold_backward", "tanh", "sigmoid", "silu", "softmax", "safe_softmax"),
    *("bernoulli", "max_pool2d_with_indices", "select_backward", "slice_backward"),
    *("gelu", "tanh_backward", "sigmoid_backward", "sin", "cos", "zeros", "ones"),
}
# So do these, if their second argument is such a number.
_SHRINKS_BY: dict[str, Callable[[float], bool]] = {
    "mul": lambda size: size <= 1,
    "div": lambda size: size >= 1,
    "add": lambda size: size <= 1,
}


class Site(NamedTuple):
    operation: str
    module: str | None
    source: Source | None
    phase: str


@dataclass
class Birth:
    value: str
    site: Site
    cause: Cause
    step: int
    parent: Birth | None = None
    # Whether it does harm where it arrives. A mask, or the logarithm of 0, does none.
    is_fault: bool = True
    # Where an infinity that was a fault first gave a NaN.
    became_nan: Site | None = None
    inputs: list[Any] = field(default_factory=list)  # kept for a recording

    def chain(self) -> list[Birth]:
        return [*self.parent.chain(), self] if self.parent else [self]


class _Traits(NamedTuple):
    """What an operator's name says of it."""

    name: str
    allocates: bool  # its output holds whatever the memory held
    imports: bool  # it wraps values that were made elsewhere
    communicates: bool  # its outputs are written later, by other ranks
    overwrites: bool  # it does not read what it writes
    clamps: bool
    inspects: bool  # its input matters even where its output is finite
    is_loss: bool
    mixes: bool  # it sums products, so that an infinity means nothing any more
    keeps_finite: bool
    is_ignored: bool


_known_traits: dict[str, _Traits] = {}


def _traits(operator: Operator) -> _Traits:
    if operator.full_name not in _known_traits:
        _known_traits[operator.full_name] = _traits_by_name(operator)
    return _known_traits[operator.full_name]


def _traits_by_name(operator: Operator) -> _Traits:
    name = operator.name.removeprefix("foreach_")
    imports = name in ("lift_fresh", "lift_fresh_copy", "set", "assign_value")
    clamps = bool(re.match(r"clamp|clip|nan_to_num|hardtanh|minimum|maximum", name))
    return _Traits(
        name=_plain_name(name),
        allocates=bool(re.match(r"(new_)?empty|resize", name)),
        imports=imports,
        communicates=operator.full_name.startswith(("c10d.", "_c10d_functional.")),
        overwrites=name in ("copy", "fill", "zero", "full", "normal", "uniform", "bernoulli")
        or any(key != "self" and key.startswith("out") for _, key in operator.writes),
        clamps=clamps,
        inspects=clamps or name == READS_A_SCALAR,
        is_loss=bool(re.search(r"loss|cross_entropy|kl_div", name)) and "backward" not in name,
        mixes=bool(re.match(r"(add|badd)?b?m[mv]$|matmul|linear|conv|dot", name)),
        keeps_finite=name in _KEEP_FINITE,
        is_ignored=(operator.is_view and not imports) or operator.full_name.startswith("profiler"),
    )


def _plain_name(name: str) -> str:
    name = name.removeprefix("native_").removesuffix("_forward")
    return {"lift_fresh": "tensor", "set": "load", "to_copy": "to"}.get(name, name)


def _flat(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += _flat(value)
        elif value is not None:
            found.append(value)
    return found


class _Input(NamedTuple):
    """One that is not finite."""

    tensor: Any
    value: str
    birth: Birth


class Origins:
    def __init__(
        self, tensors: Tensors, is_parallel: Callable[[], bool], on_birth: Callable[..., None]
    ) -> None:
        """`on_birth` is given each birth at an operation, and that operation's arguments."""
        self._tensors, self._is_parallel, self._on_birth = tensors, is_parallel, on_birth
        self._notes = tensors.new_table()
        self.step = 0
        self.faults_written = 0  # how many outputs have held one
        self.latest_gradient: Birth | None = None
        # While a framework's own optimizer runs, the memory of its parameters. All its operations
        # have one line of the program, so only those that write a parameter are worth a pass.
        self.parameters_in_update: set[Hashable] | None = None
        self._forward_births: dict[tuple[str, Source | None], Birth] = {}
        self.counts: Counter[tuple[str, str, Site]] = Counter()  # by kind, value and site
        self.reasons: dict[tuple[str, str, Site], str] = {}  # the first of each
        self.clamped: dict[tuple[Site, Site], str] = {}  # why, by the overflow and the clamp

    def value_in(self, tensor: Any) -> str | None:
        if self._tensors.is_finite(tensor):
            return None
        return causes.value_of(*self._tensors.extremes(tensor))

    def noted(self, tensor: Any) -> Birth | None:
        """The latest birth in this tensor's memory, which may no longer be there."""
        note = self._notes.get(self._tensors.memory(tensor))
        return None if note is _FINITE else note

    def birth_of(self, tensor: Any, value: str, site: Site) -> Birth:
        """Of a tensor that holds `value`. If it was not seen, it has arrived at `site`."""
        birth = self.noted(tensor)
        if birth is not None and birth.cause.kind == ARRIVAL and birth.value != value:
            is_fault = birth.is_fault or value == NAN or site.phase != FORWARD
            return replace(birth, value=value, is_fault=is_fault)
        if birth is not None and (birth.is_fault or value != NAN):
            return birth
        return self.unseen(value, site)

    def birth_of_gradient(self, gradient: Any, value: str, site: Site) -> Birth:
        """Paddle may have summed it, out of sight, into memory that the forward pass has freed."""
        birth = self.birth_of(gradient, value, site)
        is_stale = birth.site.phase == FORWARD and birth.cause.kind != ARRIVAL
        return self.latest_gradient if is_stale and self.latest_gradient else birth

    def unseen(self, value: str, site: Site) -> Birth:
        """Of a `value` that has turned up at `site`, and that no operation was seen to write."""
        latest = self.latest_gradient
        if site.phase != FORWARD and latest is not None:
            return latest  # gradients are summed, and moved, out of sight
        if site.phase == OPTIMIZER and self.parameters_in_update is not None:
            return Birth(value, site, Cause(OVERFLOW, _IN_ITS_STATE), self.step)
        is_shared = site.phase != FORWARD and self._is_parallel()
        cause = Cause(ARRIVAL, FROM_ANOTHER_RANK if is_shared else OUT_OF_SIGHT)
        return Birth(value, site, cause, self.step, is_fault=value == NAN or site.phase != FORWARD)

    def note(self, tensor: Any, birth: Birth) -> None:
        self._notes[self._tensors.memory(tensor)] = birth
        self.faults_written += birth.is_fault

    def interest(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        traits = _traits(operator)
        if traits.is_ignored:
            return NEVER
        if traits.allocates or traits.communicates or (traits.inspects and self.faults_written):
            return ALWAYS
        if _keeps_finite(traits, args, kwargs):
            inputs = self.floats([args, *kwargs.values()])
            if not any(map(self.noted, inputs)):
                return NEVER
        return ALWAYS if operator.writes else BY_ITS_RESULT

    def before(self, operation: Operation) -> None:
        """Keep the state of what the operation is about to read and overwrite."""
        traits = _traits(operation.operator)
        if traits.overwrites or traits.allocates or traits.imports or traits.communicates:
            return
        tensors = self._tensors
        for tensor in self._worth_a_pass(operation, operation.written):
            is_known = self._notes.get(tensors.memory(tensor)) is _FINITE
            if not is_known and not tensors.is_finite(tensor):
                with tensors.quietly():
                    found = self._input(tensor, _site(operation))
                operation.state = [*(operation.state or ()), *found]

    def after(self, operation: Operation) -> tuple[str, Birth] | None:
        """Note the outputs. If one is a loss that is not finite, return its value and birth."""
        traits, tensors = _traits(operation.operator), self._tensors
        if traits.is_ignored:
            return None
        if traits.allocates or traits.communicates:
            self._note_unread(operation, traits)
            return None
        written = operation.written if operation.operator.writes else None
        outputs = self._worth_a_pass(operation, [operation.result, written])
        stays_finite = bool(outputs) and self._stays_finite(operation, traits, outputs[0].dtype)
        loss = None
        for at, output in enumerate(outputs):
            if stays_finite or tensors.is_finite(output):
                if tensors.fills_memory(output):
                    self._notes[tensors.memory(output)] = _FINITE
                if traits.clamps and self.faults_written:
                    self._note_clamp(operation)
                continue
            with tensors.quietly():
                value = causes.value_of(*tensors.extremes(output)) or NAN
                birth = self._trace(operation, traits, output, value)
            self.note(output, birth)
            if traits.is_loss and at == 0 and not output.shape and operation.phase == FORWARD:
                loss = value, birth
        return loss

    def floats(self, values: Iterable[Any]) -> list[Any]:
        found: dict[int, Any] = {}
        for value in _flat(values):
            if id(value) not in found:
                found[id(value)] = self._tensors.floats(value)
        return [each for each in found.values() if each is not None]

    def _worth_a_pass(self, operation: Operation, values: Iterable[Any]) -> list[Any]:
        wanted, found = self.parameters_in_update, self.floats(values)
        if wanted is None or operation.phase != OPTIMIZER:
            return found
        # A fused optimizer counts the gradients among what it writes.
        return [each for each in found if self._tensors.memory(each) in wanted or self.noted(each)]

    def _stays_finite(self, operation: Operation, traits: _Traits, dtype: Any) -> bool:
        """Whether its inputs were finite in this `dtype`, and it can make nothing else of such."""
        inputs = operation.args
        if not _keeps_finite(traits, inputs, operation.kwargs):
            return False
        notes, memory = self._notes, self._tensors.memory
        found = self.floats([inputs, list(operation.kwargs.values())])
        return bool(found) and all(
            each.dtype == dtype and notes.get(memory(each)) is _FINITE for each in found
        )

    def _note_unread(self, operation: Operation, traits: _Traits) -> None:
        """For memory that is written later, and out of sight."""
        why = FROM_ANOTHER_RANK if traits.communicates else _UNWRITTEN
        touched = [operation.result, operation.args if traits.communicates else ()]
        for tensor in self.floats(touched):
            own = self.noted(tensor)
            if not (traits.communicates and own and own.is_fault and own.step == self.step):
                birth = Birth("", _site(operation), Cause(ARRIVAL, why), self.step, is_fault=False)
                self.note(tensor, birth)

    def _note_clamp(self, operation: Operation) -> None:
        overwritten = [each.birth for each in operation.state or ()]
        noted = [self.noted(each) for each in self.floats(operation.args[:1])]
        for birth in (*overwritten, *noted):
            if birth and birth.cause.kind == OVERFLOW and birth.site.phase == FORWARD:
                self.clamped.setdefault((birth.site, _site(operation)), birth.cause.why)

    def _input(self, tensor: Any, site: Site) -> list[_Input]:
        value = self.value_in(tensor)
        return [_Input(tensor, value, self.birth_of(tensor, value, site))] if value else []

    def _trace(self, operation: Operation, traits: _Traits, output: Any, value: str) -> Birth:
        site, memory = _site(operation), self._tensors.memory
        if traits.imports:
            why = "it came in with the data that this tensor was made from"
            kind = ARRIVAL if len(output.shape) or value == NAN else MASK
            return self._born(operation, Birth(value, site, Cause(kind, why), self.step))
        arguments = _arguments_for(operation, output)
        # A step of Paddle's backward pass may write its result over the gradient that it was given.
        is_opaque = operation.operator.function is None
        written = [output] if is_opaque else self.floats(operation.written)
        overwritten = set(map(memory, written))
        given = self.floats(arguments)
        inputs = [each for each in given if memory(each) not in overwritten]
        own = [each for each in operation.state or () if memory(each.tensor) in map(memory, given)]
        spoilt = [*own, *(found for each in inputs for found in self._input(each, site))]
        case = Case(traits.name, inputs, _flat(arguments), output, value)
        if is_opaque and len(inputs) < len(given) and self.latest_gradient is not None:
            spoilt.append(_Input(output, value, self.latest_gradient))
        if operation.phase == BACKWARD:
            return self._trace_gradient(operation, case, site, spoilt)
        if not spoilt:
            cause = causes.from_finite(case, self._tensors)
            return self._born(operation, Birth(value, site, cause, self.step))
        source = self._likeliest(spoilt, output)
        if source.birth.is_fault:
            return _inherited(source, value, site)
        if value == NAN:
            cause = causes.from_infinity(case, source.tensor, self._tensors)
            return self._born(operation, Birth(value, site, cause, self.step, source.birth))
        # The first argument of `addmm` and its like is only added, and may be a mask.
        is_added = "add" in traits.name and source.tensor is given[0]
        if traits.mixes and not is_added:
            return replace(source.birth, is_fault=True)
        # A number is first made into a tensor, which the program's line does not show.
        is_number = source.birth.cause.kind == MASK and source.birth.site.source == site.source
        if is_number and traits.name in ("masked_fill", "where"):
            return replace(source.birth, site=site)
        return source.birth

    def _trace_gradient(
        self, operation: Operation, case: Case, site: Site, spoilt: list[_Input]
    ) -> Birth:
        gradients = [each for each in spoilt if each.birth.site.phase != FORWARD]
        gradients = [each for each in gradients if each.birth.is_fault]
        if gradients:
            return _inherited(self._likeliest(gradients, case.output), case.value, site)
        # The forward pass's values are here only if the derivative needs them.
        parent = self._likeliest(spoilt, case.output).birth if spoilt else None
        earlier = self._forward_births.get((site.operation, site.source))
        if parent is None and earlier is not None and earlier.step == self.step:
            parent = earlier
        if parent is not None and parent.cause.kind == MASK:
            cause = Cause(causes.INVALID, "its gradient is computed from an infinity")
        elif parent is not None:
            cause = Cause(causes.INVALID, _DROPPED_IN_VAIN if parent.site.phase == FORWARD else "")
        elif operation.operator.function is None:
            cause = causes.of_gradient(site.operation, case.output, None)
        else:
            cause = causes.from_finite(case, self._tensors)
            if operation.forward is not None and running_line(within_backward=True) is None:
                cause = causes.of_gradient(site.operation, case.output, cause)
        if parent is not None and not cause.why:
            return replace(parent, is_fault=True)  # it arrived during this backward pass
        return self._born(operation, Birth(case.value, site, cause, self.step, parent))

    def _likeliest(self, spoilt: Sequence[_Input], output: Any) -> _Input:
        """The input that the output's values came from. `where` may have dropped another's."""
        if len({id(each.birth) for each in spoilt}) == 1:
            return spoilt[0]
        widened = self._tensors.widened
        bad = ~widened(output).isfinite()

        def weight(each: _Input) -> tuple[bool, bool, bool]:
            aligned = each.tensor.shape == output.shape
            overlaps = not aligned or bool((bad & ~widened(each.tensor).isfinite()).any())
            return overlaps, each.birth.is_fault, each.value == NAN

        return max(spoilt, key=weight)

    def _born(self, operation: Operation, birth: Birth) -> Birth:
        site, kind = birth.site, birth.cause.kind
        is_intended = kind in INTENDED and birth.value != NAN
        birth.is_fault = not is_intended or site.phase == BACKWARD
        self.counts[kind, birth.value, site] += 1
        self.reasons.setdefault((kind, birth.value, site), birth.cause.why)
        if site.phase == FORWARD and kind != MASK:
            self._forward_births[site.operation, site.source] = birth
        if site.phase != FORWARD and birth.is_fault:
            self.latest_gradient = birth
        if kind != MASK:
            self._on_birth(birth, operation)
        return birth


def _keeps_finite(traits: _Traits, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if traits.name not in _SHRINKS_BY:
        return traits.keeps_finite
    is_by_number = len(args) == 2 and not kwargs and type(args[1]) in (int, float)
    return is_by_number and _SHRINKS_BY[traits.name](abs(args[1]))


def _inherited(source: _Input, value: str, site: Site) -> Birth:
    """An infinity that is a fault stays the origin: a NaN is only what must come of it."""
    birth = source.birth
    if value == NAN and birth.value != NAN and birth.became_nan is None:
        birth.became_nan = site
    return birth


def _site(operation: Operation) -> Site:
    """In the backward pass it is the forward call's, unless the program's own code is running."""
    forward, name = operation.forward, _traits(operation.operator).name
    if forward is not None and running_line(within_backward=True) is None:
        name = _plain_name(forward.name)
    return Site(name, operation.module, operation.source, operation.phase)


def _arguments_for(operation: Operation, output: Any) -> list[Any]:
    """Those of an operation on many tensors at once are cut down to the ones for this output."""
    arguments = [*operation.args, *operation.kwargs.values()]
    if not operation.operator.name.startswith(("foreach_", "fused_", "amp_foreach")):
        return arguments
    lists = [each for each in (operation.result, *arguments) if isinstance(each, (list, tuple))]
    places = [at for each in lists for at, item in enumerate(each) if item is output]
    if not places:
        return arguments
    return [
        each[places[0] : places[0] + 1] if isinstance(each, (list, tuple)) else each
        for each in arguments
    ]
