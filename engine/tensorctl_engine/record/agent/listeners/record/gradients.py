"""Waiting for the gradients of outputs and of parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .writer import ModelLike, Writer


class Gradients:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # The hooks on each model's parameters, which would otherwise stay from step to step.
        self._handles: dict[int, list[Any]] = defaultdict(list)

    def of_output(self, model: ModelLike, tensor: Any, module: str, name: str, number: int) -> None:
        save = self._once(model, module, f"{name}.grad", gradient_of=number)
        with suppress(RuntimeError):  # the report counts the gradients that never came
            if getattr(tensor, "_base", None) is None:
                tensor.register_hook(save)
            else:
                _hook_view(tensor, save)

    def of_parameters(self, model: ModelLike, parameters: list[tuple[str, Any]]) -> None:
        """Those of the next backward pass, unless the model is called again before it."""
        for name, parameter in parameters:
            module = name.rpartition(".")[0]
            if self._writer.wants(model, module, name):
                save = self._once(model, module, f"{name}.grad")
                self._handles[model.number].append(parameter.register_hook(save))

    def stop_waiting(self, model: ModelLike | None = None) -> None:
        for number in list(self._handles) if model is None else [model.number]:
            for handle in self._handles.pop(number, ()):
                handle.remove()

    def _once(
        self, model: ModelLike, module: str, name: str, **facts: Any
    ) -> Callable[[Any], None]:
        writers = [self._writer]

        def save(gradient: Any) -> None:
            if gradient is not None and writers:
                writers.pop().save_unasked(model, module, name, gradient, role="gradient", **facts)

        return save


def _hook_view(view: Any, save: Callable[[Any], None]) -> None:
    """PyTorch routes the gradient of a view that is changed in place past the view's own hooks.

    It still reaches those of the tensor that it is a view of, as that was before the change.
    """
    base = view._base
    witness, version = view.detach(), view._version  # it shares the count of changes
    whole = base.shape, base.stride()
    part = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def if_unchanged(gradient: Any) -> None:
        if witness._version == version:
            save(gradient)

    def if_changed(gradient: Any) -> None:
        if gradient is not None and witness._version != version:
            save(gradient.new_empty_strided(*whole).copy_(gradient).as_strided(*part))

    view.register_hook(if_unchanged)
    if base.dtype == view.dtype and base.grad_fn is not None and 0 not in base.stride():
        base.register_hook(if_changed)
