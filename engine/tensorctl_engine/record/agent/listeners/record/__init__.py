"""The listener of `record`. ONNX Runtime's and Flax's hooks go to its `writer` themselves."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from ...events import FORWARD, Context, Listener, ModuleCall, Operation
from ...nests import dotted, leaves, parameter_names
from .choices import Choices, matched
from .gradients import Gradients
from .writer import ModelLike, Outermost, Writer

__all__ = ["Choices", "Recorder"]

# Their results hold no new values, or none at all yet.
_IDLE_OPERATIONS = re.compile(r"(new_)?empty|unsafe_view|detach|lift_fresh|resize|set$")
# The relative error of quantised weights, by the class of their module or their own.
_WEIGHT_ROUNDINGS = (
    (re.compile(r"4bit|Int4|NF4|FP4"), 0.12),
    (re.compile(r"[Qq]uantiz|8bit|Int8|Float8"), 0.03),
)
_DYNAMIC_LEVELS = 128  # PyTorch's dynamic int8 leaves one bit unused


class _Saved(NamedTuple):
    """The state of a call that is saved. One that is only counted has its `Outermost`."""

    sources: list[int]
    with_operations: bool


class Recorder(Listener):
    frameworks = ("torch", "paddle", "onnxruntime", "flax")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.writer = Writer(context)
        self._choices = self.writer.choices
        self.wants_operations = bool(self._choices.ops or self._choices.gradients)
        self._gradients = Gradients(self.writer)
        self._trained: ModelLike | None = None  # whose latest call is saved, and may have a loss
        self._last_error = 0

    def attached(self) -> None:
        self.writer.spool.log(attached=True)

    def close(self) -> None:
        self._gradients.stop_waiting()
        self.writer.close()

    def failed(self, error: Exception) -> None:
        self.writer.note(f"a call of a module could not be recorded: {error!r}")

    def out_of_sight(self, what: str) -> None:
        self.writer.note(f"no module is recorded inside {what}")

    def module_entered(self, call: ModuleCall, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if call.outer is None:
            self._begin(call, args, kwargs)
        elif isinstance(outer := call.outer.state, _Saved):
            call.model.calls[call.name] += 1
            given = self.writer.tensors_in(args[0] if args else kwargs, "")
            sources = self.writer.save_source(call.model, call.name, given[0][1]) if given else []
            call.state = _Saved(sources, outer.with_operations or self._wants_operations(call))

    def _begin(self, call: ModuleCall, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        call.state = outermost = self.writer.begin(call.model, call.name)
        if not call.name:
            self._gradients.stop_waiting(call.model)
        is_saved = outermost is not None and outermost.saved
        if not call.model.stateless:
            self._trained = call.model if is_saved else None
        if outermost and is_saved:
            call.model.calls[call.name] += 1
            call.state = _Saved([], self._wants_operations(call))
            self.writer.save_inputs(outermost, args, kwargs, parameter_names(call.module.forward))

    def _wants_operations(self, call: ModuleCall) -> bool:
        return matched(self._choices.ops, [call.label, dotted(call.model.label, call.name)])

    def module_raised(self, call: ModuleCall, error: BaseException) -> None:
        if not isinstance(call.state, _Saved):
            return
        if id(error) != self._last_error:
            self._last_error = id(error)
            self.writer.note(f"{call.label} raised {type(error).__name__}")
        if call.outer is None:
            self.writer.spool.log(
                failure=f"stopped when {call.label} raised {type(error).__name__}"
            )

    def module_left(self, call: ModuleCall, result: Any) -> None:
        if isinstance(call.state, Outermost):
            self.writer.keep_if_nonfinite(call.state, result)
        elif call.state:
            self._save_outputs(call, result)
            if call.outer is None:
                self._await_parameters(call)
                self._account_for_idle(call)

    def _save_outputs(self, call: ModuleCall, result: Any) -> None:
        writer, module, kind = self.writer, call.name or "output", type(call.module).__name__
        tensors = writer.tensors_in(result, module)
        # Not `module.weight`, which a parametrization would compute. TorchScript's is no dict.
        parameters = vars(call.module).get("_parameters")
        weight: Any = parameters.get("weight") if isinstance(parameters, dict) else None
        rounding = _weight_rounding(call.module.__class__, weight.__class__)
        is_dynamic = type(call.module).__module__.startswith("torch.ao.nn.quantized.dynamic")
        for name, tensor in tensors:
            awaits = self._choices.gradients and self.framework.wants_gradient(tensor)
            number = writer.save(
                call.model,
                module,
                name,
                tensor,
                role=None if call.outer else "output",
                made_by=kind,
                # An outermost module's result is that of a module inside it, or else its own.
                sources=call.state.sources if call.outer else writer.source_number(tensor),
                weight_rounding=rounding,
                input_levels=_DYNAMIC_LEVELS if is_dynamic else None,
                awaits=awaits or None,
            )
            if number and awaits:
                self._gradients.of_output(call.model, tensor, module, name, number)
        if not tensors and writer.wants(call.model, module):
            strange = (
                leaf for _, leaf in leaves(result) if not isinstance(leaf, (int, float, str))
            )
            if (leaf := next(strange, None)) is not None:
                writer.note(f"{kind} returns a {type(leaf).__name__}, which is not recorded")

    def _await_parameters(self, call: ModuleCall) -> None:
        if self._choices.gradients:
            trained = [
                (dotted(call.name, name), parameter)
                for name, parameter in call.module.named_parameters()
                if self.framework.wants_gradient(parameter)
            ]
            self._gradients.of_parameters(call.model, trained)

    def loss_given(self, loss: Any) -> None:
        if self._choices.gradients and self._trained:
            self.writer.save(self._trained, "loss", "loss", loss, role="loss")

    def after_operation(self, operation: Operation) -> None:
        call, operator = operation.call, operation.operator
        if not (call and isinstance(call.state, _Saved) and call.state.with_operations):
            return
        if operator.is_view or operation.phase != FORWARD or _IDLE_OPERATIONS.match(operator.name):
            return
        # Further results are statistics or scratch for the backward pass.
        for _, tensor in self.writer.tensors_in(operation.result, "")[:1]:
            path, line = operation.source or (None, None)
            file = path and os.path.basename(path)  # its folders may name the user
            facts = {"role": "operation", "made_by": operator.name, "file": file, "line": line}
            name = f"{call.label}:{operator.name}"
            self.writer.save_unasked(call.model, call.label, name, tensor, **facts)

    def _account_for_idle(self, call: ModuleCall) -> None:
        """Report the modules inside an outermost one whose calls were not seen."""
        framework, model = self.framework, call.model
        inside = framework.submodules(call.module)
        modules = [(call.name, call.module), *((dotted(call.name, n), each) for n, each in inside)]
        # A Sequential whose members are called one by one is not idle.
        paths = [name.split(".") for name, count in list(model.calls.items()) if count]
        active = {".".join(path[: at + 1]) for path in paths for at in range(len(path))}
        sealed: dict[str, str] = {}
        idle = []
        for name, module in modules:
            if any(name.startswith(f"{outer}.") or not outer for outer in sealed):
                continue
            if how := framework.sealed(module):
                sealed[name] = how
                continue
            is_container = type(module).forward is framework.Module.forward
            was_called = (model.name_of(module) or name) in active
            if not (is_container or was_called) and self.writer.wants(model, name):
                idle.append(name)
        self.writer.spool.log(idle=idle, sealed=sealed, of=model.number)


@cache
def _weight_rounding(module_class: type, weight_class: type) -> float | None:
    classes = weight_class.__name__
    if module_class.__module__.startswith(("torch.ao.", "bitsandbytes.")):
        classes += f" {module_class.__module__}.{module_class.__name__}"
    return next((error for pattern, error in _WEIGHT_ROUNDINGS if pattern.search(classes)), None)


LISTENER = Recorder
