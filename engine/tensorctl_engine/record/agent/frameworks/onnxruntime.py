"""ONNX Runtime.

A session gives only its graph's outputs, and fuses the nodes before them. So the program's own
session runs as ever, and a second one, unoptimised, runs the same inputs for the nodes' results.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import Session

from ..hooks import Hooks
from ..listeners.record.writer import Outermost, PlainModel, Writer
from ..onnx_graph import Node, computing_nodes, with_outputs
from . import Call, hide_this_frame
from .arrays import bystander, loads_data, rank
from .arrays import values_of as values

__all__ = ["bystander", "install", "loads_data", "rank", "values"]

Tensor = np.ndarray
HAS_OPERATIONS = False

_SILENT = 4
_UNSEEN_METHODS = ("run_async", "run_with_iobinding", "run_with_ortvaluevector")


def install(hooks: Hooks) -> None:
    graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()
    numbers = itertools.count()

    def begin(session: Any, feed: Mapping[str, Any]) -> _Run | None:
        if session not in graphs:
            graphs[session] = _Graph(next(numbers), session)
        writer: Writer = hooks.listener.writer  # type: ignore[attr-defined]
        call = writer.begin(graphs[session])
        return call and _Run(writer, call, graphs[session], session, feed)

    def followed(original: Call, feed_name: str) -> Call:
        @wraps(original)
        def run(session: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = {**dict(zip(("output_names", feed_name), args)), **kwargs}
            muted = hooks.thread.muted
            begun = None if muted else hooks.safely(begin, session, given.get(feed_name, {}))
            try:
                results = original(session, *args, **kwargs)
            except BaseException as error:
                if begun:
                    hooks.safely(begun.fail, error)
                hide_this_frame(error)
                raise
            if begun:
                hooks.safely(begun.end, given.get("output_names"), results)
            return results

        return run

    def unseen(original: Call) -> Call:
        @wraps(original)
        def run(*args: Any, **kwargs: Any) -> Any:
            hooks.emit("out_of_sight", f"a session's {original.__name__}; call its run instead")
            return original(*args, **kwargs)

        return run

    for name, feed_name in (
        ("run", "input_feed"),
        ("run_with_ort_values", "input_dict_ort_values"),
    ):
        hooks.replace(Session, name, followed(getattr(Session, name), feed_name))
    for name in _UNSEEN_METHODS:
        hooks.replace(Session, name, unseen(getattr(Session, name)))


class _Graph(PlainModel):
    def __init__(self, number: int, session: Any) -> None:
        self._path, self._bytes = session._model_path, session._model_bytes
        label = os.path.splitext(os.path.basename(self._path))[0] if self._path else "session"
        super().__init__(number, label)
        self.inputs = [each.name for each in session.get_inputs()]
        self.outputs = [each.name for each in session.get_outputs()]
        self._providers = session.get_providers(), session.get_provider_options()
        self.nodes: list[Node] = []

    @cached_property
    def _second_session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _SILENT
        model = self._bytes
        if self._path:
            folder = os.path.dirname(os.path.abspath(self._path))
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, folder)
            with open(self._path, "rb") as file:
                model = file.read()
        self.nodes = computing_nodes(model, self.inputs)
        self.size = len(self.nodes)
        wanted = [name for node in self.nodes for name in (*node.outputs, *node.quantizer) if name]
        more = [name for name in dict.fromkeys(wanted) if name not in self.outputs]
        providers, settings = self._providers
        return onnxruntime.InferenceSession(
            with_outputs(model, more), options, [(each, settings[each]) for each in providers]
        )

    def every_result(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        session = self._second_session
        names = [each.name for each in session.get_outputs()]
        return dict(zip(names, session.run(names, feed)))

    def forget_second_session(self) -> None:
        vars(self).pop("_second_session", None)


class _Run:
    """One call of a session."""

    def __init__(
        self, writer: Writer, call: Outermost, graph: _Graph, session: Any, feed: Mapping[str, Any]
    ) -> None:
        self._writer, self._call, self._graph, self._feed = writer, call, graph, feed
        self._numbers: dict[str, int | None] = {}
        if call.saved:
            writer.spool.log(made_with=_setup(session))
            for name in filter(feed.__contains__, graph.inputs):
                self._save(name, "input", _under("input", name), _array(feed[name]), role="input")

    def fail(self, error: BaseException) -> None:
        if self._call.saved:
            self._writer.spool.log(
                failure=f"stopped when its session raised {type(error).__name__}"
            )

    def end(self, names: Sequence[str] | None, results: Sequence[Any]) -> None:
        named = zip(names or self._graph.outputs, map(_array, results))
        outputs = {name: array for name, array in named if isinstance(array, np.ndarray)}
        if not self._call.saved:
            self._writer.keep_if_nonfinite(self._call, outputs)
            return
        self._save_nodes()
        for name, array in outputs.items():
            sources = list(self._sources([name]))
            self._save(
                name, "output", _under("output", name), array, role="output", sources=sources
            )
        self._writer.describe(self._graph)
        if self._call.step + 1 == self._writer.choices.steps:
            self._graph.forget_second_session()

    def _save_nodes(self) -> None:
        graph = self._graph
        try:
            results = graph.every_result(self._feed)
        except Exception as error:  # such as a custom operator, or a model in the .ort format
            reason = str(error).partition("\n")[0][:200]
            self._writer.note(f"no node of {graph.label} is recorded: {reason}")
            return
        for node in graph.nodes:
            if node.has_subgraph:
                self._writer.note(f"no node is recorded inside the branches of {node.type}")
            for at, name in enumerate(node.outputs):
                if isinstance(results.get(name), np.ndarray):
                    # The graph's outputs are saved as the program's own session gave them.
                    shown = f"{node.name or node.type}:{at}" if name in graph.outputs else name
                    self._save(
                        name,
                        node.module,
                        shown,
                        results[name],
                        node=node.name,
                        made_by=node.type,
                        sources=list(self._sources(node.inputs)),
                        quantizer=None if at else _quantizer(node, results),
                        weight_rounding=node.weight_rounding or None,
                    )

    def _save(self, name: str, module: str, shown: str, array: Any, **facts: Any) -> None:
        if isinstance(array, np.ndarray):
            self._numbers[name] = self._writer.save(self._graph, module, shown, array, **facts)

    def _sources(self, names: Sequence[str]) -> Iterator[int]:
        return filter(None, map(self._numbers.get, names))


def _under(end: str, name: str) -> str:
    return end if name == end else f"{end}.{name}"


def _array(value: Any) -> Any:
    if isinstance(value, onnxruntime.OrtValue):
        return value.numpy() if value.is_tensor() else None
    is_numbers = isinstance(value, list) and not any(
        isinstance(v, (dict, np.ndarray)) for v in value
    )
    return np.asarray(value) if is_numbers else value


def _quantizer(node: Node, results: Mapping[str, Any]) -> list[float] | None:
    """The scale and the zero point, where all of the tensor has the same."""
    parts = [results[name] for name in node.quantizer]
    if not parts or any(part.size != 1 for part in parts) or not np.isfinite(parts[0]).all():
        return None
    return [float(parts[0].item()), int(parts[1].item()) if parts[1:] else 0]


def _setup(session: Any) -> dict[str, str]:
    options = session.get_session_options()
    return {
        "providers": ", ".join(session.get_providers()),
        "graph optimisation": options.graph_optimization_level.name,
        "threads of a node": str(options.intra_op_num_threads or "default"),
    }
