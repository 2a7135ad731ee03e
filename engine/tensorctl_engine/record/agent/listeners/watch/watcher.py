"""Judging what does harm: a fault in a model's output, a loss, a weight or scaled gradients."""

from __future__ import annotations

import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

from ...events import (
    BACKWARD,
    FORWARD,
    NEVER,
    Context,
    Listener,
    ModuleCall,
    Operation,
    Operator,
    StopProgram,
)
from ...nests import leaves
from ...sources import running_line
from . import files, tensors
from .causes import ARRIVAL, INFINITY, MASK, NAN
from .evidence import Evidence
from .history import History
from .losses import Losses, Scalar
from .origins import FROM_ANOTHER_RANK, OUT_OF_SIGHT, READS_A_SCALAR, Birth, Origins, Site
from .replicas import Replicas
from .steps import Steps
from .updates import Updates
from .weights import Weights, arrived

_SECONDS_BETWEEN_STATES = 5
# A rank that ends makes its launcher end the others, one of which may know more.
_SECONDS_FOR_OTHER_RANKS, _SECONDS_FOR_THE_ORIGIN = 1, 15

_SAMPLED_VALUES = 1 << 15

_Event = TypeVar("_Event", bound=Callable[..., None])


def _while_watching(event: _Event) -> _Event:
    """For every event but an operation's, which has to be quicker."""

    @wraps(event)
    def guarded(self: Watcher, *arguments: Any) -> None:
        self._watching = self._watching and not self.framework.loads_data()
        if self._watching:
            with self._tensors.quietly():
                event(self, *arguments)

    return cast("_Event", guarded)


class Watcher(Listener):
    """Its one setting, `saves`, says whether to keep tensors for a recording."""

    wants_operations = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._prefix = os.path.join(context.folder, f"{os.getpid()}-{os.urandom(4).hex()}")
        self._watching = True
        self._steps, self._history = Steps(), History()
        self._operations = self._checks = self._skipped = self._faults_seen = 0
        self._measured_after = -1  # operations
        self._model_call: int | None = None
        self._unseen: dict[str, None] = {}
        self._next_state = 0.0
        self._spoilt_gradient: Birth | None = None

    @cached_property
    def _tensors(self) -> tensors.Tensors:
        return tensors.load(self.context.framework)

    @cached_property
    def _origins(self) -> Origins:
        return Origins(self._tensors, lambda: self.framework.rank() is not None, self._born)

    @cached_property
    def _weights(self) -> Weights:
        return Weights(self._tensors, self._origins)

    @cached_property
    def _losses(self) -> Losses:
        return Losses(self._tensors, self._origins)

    @cached_property
    def _updates(self) -> Updates:
        return Updates(self._tensors, self._origins)

    @cached_property
    def _replicas(self) -> Replicas:
        return Replicas(self._tensors, self._prefix)

    @cached_property
    def _evidence(self) -> Evidence | None:
        return Evidence(self.framework) if self.context.settings["saves"] else None

    def attached(self) -> None:
        self._write_state()

    def interest(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        interest = self._origins.interest(operator, args, kwargs) if self._watching else NEVER
        self._operations += interest == NEVER
        return interest

    def is_eventful(self, result: Any) -> bool:
        tensors = self._tensors
        for each in result if isinstance(result, (list, tuple)) else (result,):
            if (tensor := tensors.floats(each)) is not None and not tensors.is_finite(tensor):
                return True
        self._operations += 1
        return False

    def before_operation(self, operation: Operation) -> None:
        if self._watching and operation.operator.writes:
            self._origins.before(operation)

    def after_operation(self, operation: Operation) -> None:
        if not self._watching:
            return
        self._operations += 1
        origins = self._origins
        loss = origins.after(operation)
        if origins.faults_written != self._faults_seen:
            self._faults_seen = origins.faults_written
            self._weights.suspect()
        if operation.call is None and operation.phase == FORWARD:
            self._losses.after(operation)
        if operation.operator.name == READS_A_SCALAR and origins.faults_written:
            scalar = operation.args[0]
            read = self._losses.that_is_read(scalar, self.framework.wants_gradient(scalar))
            loss = read and (read.value, read.birth)
        if loss is not None and not self.framework.loads_data():
            self._found_in_loss(*loss)

    def _check_losses(self) -> None:
        if loss := self._losses.settle():
            self._found_in_loss(loss.value, loss.birth)

    def _born(self, birth: Birth, operation: Operation) -> None:
        if self._evidence:
            self._evidence.keep_inputs(birth, operation)

    def module_entered(self, call: ModuleCall, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if call.outer is None:
            self._model_entered(call, args, kwargs)

    @_while_watching
    def _model_entered(self, call: ModuleCall, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._check_weights()
        self._check_losses()
        calls = call.model.calls[call.name]
        call.model.calls[call.name] += 1
        self._steps.model_called(calls)
        self._origins.step = self._steps.current
        inputs = [*leaves(args[0] if len(args) == 1 else args, "input"), *leaves(kwargs, "input")]
        if self._evidence:
            self._evidence.keep_batch(self._steps.current, call.label, inputs)
        if not (_is_loss(call) or _is_metric(call)):
            self._model_call = calls
            root = call.model.root()
            self._weights.add_model(call.module if root is None else root, call.model.label)
            self._note_data(call, inputs)

    def _note_data(self, call: ModuleCall, inputs: list[tuple[str, Any]]) -> None:
        for name, tensor, value in self._spoilt(inputs):
            site = Site("input", call.label, running_line(), FORWARD)
            birth = self._origins.birth_of(tensor, value, site)
            if birth.site.module in (None, call.label):  # or else another model made it
                self._origins.note(tensor, arrived(birth, "data", f"{name} of {call.label}"))

    def _spoilt(self, named: list[tuple[str, Any]]) -> list[tuple[str, Any, str]]:
        """The name, tensor and worst value of each that is not finite."""
        dense = [(name, self._tensors.floats(each)) for name, each in named]
        return [
            (name, tensor, value)
            for name, tensor in dense
            if tensor is not None and (value := self._origins.value_in(tensor))
        ]

    def module_left(self, call: ModuleCall, result: Any) -> None:
        # With no operation since the last one, a module only hands on what that one gave.
        if self._operations != self._measured_after:
            self._measured_after = self._operations
            self._measure(call, result)
        if call.outer is None:
            self._model_left(call, result)

    @_while_watching
    def _measure(self, call: ModuleCall, result: Any) -> None:
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        if (tensor := self._tensors.floats(first)) is not None:
            least, most = self._tensors.extremes(_leading_part(tensor))
            if math.isfinite(most - least):
                self._history.add_size(self._steps.current, call.label, max(-least, most))

    @_while_watching
    def _model_left(self, call: ModuleCall, result: Any) -> None:
        if not _is_metric(call):
            self._check_outputs(call.label, result, _is_loss(call))
        self._check_weights()

    @_while_watching
    def compiled_function_left(self, name: str, result: Any) -> None:
        if result is not None:
            self._check_outputs(name, result, is_loss=False)

    def _check_outputs(self, label: str, result: Any, is_loss: bool) -> None:
        outputs = self._tensors_in(result) or self._tensors_in(getattr(result, "__dict__", None))
        if outputs:
            self._checked()
        else:
            self._unseen[f"what {label} returns, which holds no tensor that was found"] = None
        for name, tensor, value in self._spoilt(outputs):
            site = Site("output", label, running_line(), FORWARD)
            birth = self._origins.birth_of(tensor, value, site)
            if not tensor.shape and (is_loss or name.endswith("loss")):
                self._found_in_loss(value, birth)
            elif is_loss:
                continue  # the losses of single elements may yet be masked
            elif birth.is_fault or (birth.cause.kind == ARRIVAL and value == INFINITY):
                self._found(f"the {name} of {label} holds {value}", birth)
        self._losses.model_gave(each for _, each in outputs)

    def _tensors_in(self, result: Any) -> list[tuple[str, Any]]:
        named = leaves(result, "output")
        return [(name, each) for name, each in named if isinstance(each, self.framework.Tensor)]

    @_while_watching
    def loss_given(self, loss: Any) -> None:
        self._steps.loss_given()
        self._origins.latest_gradient = None
        self._origins.step = self._steps.current
        tensor = self._tensors.floats(loss)
        if tensor is None:
            return
        self._checked()
        self._losses.trained_on(tensor)
        if value := self._origins.value_in(tensor):
            site = Site("backward", None, running_line(), FORWARD)
            self._found_in_loss(value, self._origins.birth_of(tensor, value, site))
        self._history.at(self._steps.current).loss = self._tensors.extremes(tensor)[0]

    def _found_in_loss(self, value: str, birth: Birth) -> None:
        self._history.at(self._steps.current).loss = float(value)
        self._found(f"the loss is {value}", birth)

    @_while_watching
    def backward_ended(self) -> None:
        self._steps.backward_ended()
        self._losses.backward_ended()
        gradients = self._weights.gradients()
        norms = [self._tensors.norm(each) for each in gradients]
        if norms:
            self._history.at(self._steps.current).gradient_norm = math.hypot(*norms)
        self._updates.gradients_made(math.hypot(*norms))
        self._spoilt_gradient = None
        for gradient, norm in zip(gradients, norms):
            if not math.isfinite(norm) and (value := self._origins.value_in(gradient)):
                site = Site("backward", None, running_line(), BACKWARD)
                birth = self._origins.birth_of_gradient(gradient, value, site)
                self._origins.note(gradient, birth)
                self._spoilt_gradient = self._spoilt_gradient or birth
        self._origins.latest_gradient = self._spoilt_gradient
        if self._unseen:  # compiled code may update the weights too
            self._weights.suspect(by_values=True)

    @_while_watching
    def optimizer_made(self, optimizer: Any) -> None:
        self._updates.optimizer_made(optimizer)
        self._steps.optimizer_made()
        self._origins.step = self._steps.current

    @_while_watching
    def optimizer_entered(self, optimizer: Any) -> None:
        self._steps.optimizer_entered(optimizer)
        self._origins.step = self._steps.current
        self._weights.add_optimizer(optimizer)
        if type(optimizer).__module__.partition(".")[0] == self.context.framework:
            self._updates.begin(optimizer)

    def skips_update(self, optimizer: Any) -> bool:
        return not self._watching or self._updates.skips(optimizer)

    @_while_watching
    def optimizer_left(self, optimizer: Any) -> None:
        self._origins.latest_gradient = None
        if self._updates.end(optimizer):
            self._weights.suspect()
        self._check_weights()
        self._replicas.publish(optimizer, self._steps.current, self.framework.rank())
        self._checked()
        self._steps.optimizer_left()
        self._origins.step = self._steps.current

    @_while_watching
    def scaler_updated(self, scale: float, skipped: bool) -> None:
        self._history.unscale(scale)
        self._skipped += skipped
        if skipped and scale < 1:
            site = Site("update", None, running_line(), BACKWARD)
            birth = self._spoilt_gradient or self._origins.unseen(NAN, site)
            harm = f"the gradient scaler still skips steps, at a scale of {scale:.3g}"
            self._found(harm, birth, self._steps.begun - 1)

    @_while_watching
    def replicated(self, parameters: Any, ranks: Sequence[int]) -> None:
        if self.context.depth:  # only a supervisor sees more than one rank
            self._replicas.add(parameters, ranks)

    def out_of_sight(self, what: str) -> None:
        self._unseen[f"the operations inside {what}"] = None

    def failed(self, error: Exception) -> None:
        if self._watching:
            self._watching = False
            frames = traceback.extract_tb(error.__traceback__)
            where = [f" ({os.path.basename(each.filename)}:{each.lineno})" for each in frames[-1:]]
            with suppress(OSError):
                os.rename(self._prefix + files.STATE, self._prefix + files.ABANDONED)
            files.put(self._prefix + files.ABANDONED, {"error": repr(error) + "".join(where)})

    @_while_watching
    def close(self) -> None:
        with suppress(StopProgram):
            self._check_weights()
            self._check_losses()
        self._write_state()

    def _check_weights(self) -> None:
        if spoilt := self._weights.check():
            self._found(f"{spoilt.what} holds {spoilt.value}", spoilt.birth)

    def _checked(self) -> None:
        """Something that could have been harmed has been looked at."""
        self._checks += 1
        if self._checks & (self._checks - 1) == 0 or time.monotonic() > self._next_state:
            self._write_state()  # the process may be killed, or end without its exit handlers

    def _write_state(self) -> None:
        self._next_state = time.monotonic() + _SECONDS_BETWEEN_STATES
        state: dict[str, Any] = {"framework": self.context.framework, "pid": os.getpid()}
        state.update(checks=self._checks, unseen=list(self._unseen))
        if self._checks:
            origins = self._origins
            state.update(
                rank=self.framework.rank(),
                steps=self._steps.begun,
                operations=self._operations,
                skipped_steps=self._skipped,
                undecided=(scalar := self._losses.undecided) and _undecided(scalar),
                spoilt_weights=dict(self._weights.spoilt_at_start),
                births=[
                    {"kind": key[0], "value": key[1], "count": count, "why": origins.reasons[key]}
                    | _place(key[2])
                    for key, count in list(origins.counts.items())
                    if key in origins.reasons
                ],
                clamped=[
                    {**_place(overflow), "why": why, "clamp": _place(clamp)}
                    for (overflow, clamp), why in list(origins.clamped.items())
                ],
            )
        files.put(self._prefix + files.STATE, state)

    def _found(self, harm: str, birth: Birth, step: int | None = None) -> None:
        """Leave the finding, and stop the program."""
        chain = birth.chain()
        if chain[0].cause.why == OUT_OF_SIGHT and chain[0].site.phase == FORWARD:
            chain[0] = self._weights.blamed(chain[0])
        finding = {
            "step": self._steps.current if step is None else step,
            "model_call": self._model_call,
            "rank": self.framework.rank(),
            "time": time.time(),
            "harm": harm,
            "chain": [{"value": each.value, **_place(each.site)} for each in chain],
            "whys": [
                each.cause.why for each in chain if each is chain[-1] or each.cause.kind != MASK
            ],
            "became_nan": birth.became_nan and _place(birth.became_nan),
            "history": self._history.rows(),
            "first_to_grow": self._history.first_to_grow(),
            "tensors": self._evidence and self._evidence.write(self._prefix + files.TENSORS, birth),
        }
        is_symptom = FROM_ANOTHER_RANK in chain[0].cause.why
        self._checks += 1
        self._write_state()
        files.put(self._prefix + (files.SYMPTOM if is_symptom else files.FINDING), finding)
        self._watching = False
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # the program may have closed or replaced it
                stream.flush()
        if finding["rank"] is not None and self.context.depth:
            self._wait_for_other_ranks()
        raise StopProgram(1)

    def _wait_for_other_ranks(self) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_THE_ORIGIN
        time.sleep(_SECONDS_FOR_OTHER_RANKS)
        with suppress(OSError):
            while time.monotonic() < deadline and not any(
                name.endswith(files.FINDING) for name in os.listdir(self.context.folder)
            ):
                time.sleep(0.1)


def _leading_part(tensor: Any) -> Any:
    """Enough of a tensor to show how large its values are, at a fraction of a pass."""
    index, size = [], math.prod(tensor.shape)
    if size <= _SAMPLED_VALUES:
        return tensor
    for length in tensor.shape:
        size //= length
        index.append(slice(max(1, _SAMPLED_VALUES // size)))
        if size <= _SAMPLED_VALUES:
            break
    return tensor[tuple(index)]


def _is_loss(call: ModuleCall) -> bool:
    return type(call.module).__name__.endswith("Loss") and call.model.size == 0


def _is_metric(call: ModuleCall) -> bool:
    """One of TorchMetrics, which gives NaN where it is not defined, as for a single sample."""
    packages = (each.__module__.partition(".")[0] for each in type(call.module).__mro__)
    return "torchmetrics" in packages


def _undecided(scalar: Scalar) -> dict[str, Any]:
    birth = scalar.birth
    return {
        "value": scalar.value,
        "why": birth.cause.why,
        "at": scalar.source,
        **_place(birth.site),
    }


def _place(site: Site) -> dict[str, Any]:
    file, line = site.source or (None, None)
    return {
        "phase": site.phase,
        "operation": site.operation,
        "module": site.module,
        "file": file,
        "line": line,
    }
