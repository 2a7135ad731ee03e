"""The limits by which `diff --first` tells a fault from noise, on random and real models.

Each limit is halved and doubled in turn. Healthy pairs count the false alarms, and planted faults
the misses. The real models, in half floats and int8, need PyTorch, transformers and ONNX Runtime.
"""

from __future__ import annotations

import copy
import importlib.util
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from tabulate import tabulate

from tensorctl_engine.analysis.runs import following, noise, pairing, quantizers
from tensorctl_engine.analysis.runs.compare import diff_runs
from tensorctl_engine.analysis.runs.sides import Run
from tensorctl_engine.analysis.runs.steps import IncomparableRunsError
from tensorctl_engine.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats import Checkpoint, open_checkpoint

_SEEDS = range(3)
_LAYERS = 8
_NOISE_LIMITS = {
    noise: (
        "MEAN_JUMP",
        "L2_JUMP",
        "LOCAL_JUMP",
        "NEAR_NOISE",
        "FAR_NOISE",
        "FEW_ELEMENTS",
        "DRIFT",
    ),
    pairing: ("OUTBID", "UNRELATED"),
    following: ("HABIT",),
}
_QUANTIZER_LIMITS = {
    noise: ("QUANTIZER_NOISE", "QUANTIZER_DRIFT", "MOST_DRIFT"),
    quantizers: ("MOST_CLIPPED", "MOST_ROUNDED", "WASTED_RANGE", "MOST_ROUNDED_IN_VAIN"),
}
# The smallest faults that a run in each dtype should still show.
_FAULT_SIZES = {FLOAT32: 1e-4, FLOAT16: 0.01, BFLOAT16: 0.08}


class Case(NamedTuple):
    actual: Checkpoint
    expected: Checkpoint
    fault_in: str | None  # a part of the name that should be given


def _made_up_cases() -> Iterator[Case]:
    made_up: Any = importlib.import_module("tests.analysis.runs.made_up_runs")
    for seed, dtype, graph in product(_SEEDS, _FAULT_SIZES, (False, True)):
        expected = made_up.Transformer(layers=_LAYERS, seed=seed)().checkpoint()
        for layer, part in ((None, ""), (0, "up"), (3, "v"), (_LAYERS - 1, "act")):
            tape = made_up.Tape("onnxruntime" if graph else "torch", dtype.numpy)
            faults = {f"h.{layer}.{part}": made_up.times(1 + _FAULT_SIZES[dtype])}
            actual = made_up.Transformer(tape, faults, _LAYERS, seed, graph)().checkpoint()
            yield Case(actual, expected, None if layer is None else f"h.{layer}")


def _half_float_cases(folder: Path) -> Iterator[Case]:
    """Real models have outliers, which make their noise far less even."""
    make: Any = importlib.import_module("tests.real.run_makers")
    prompt = dict(make.tokenizer(make.SMOLLM)(make.SENTENCES[:1], return_tensors="pt"))
    models = {
        "minilm": (make.minilm(), make.minilm_inputs()),
        "resnet": (make.resnet(), make.resnet_inputs()),
        "smollm": (make.smollm(), prompt),
    }
    for name, (model, inputs) in models.items():
        expected = make.record_call(folder / f"{name}.safetensors", model, inputs)
        for dtype in (make.torch.float16, make.torch.bfloat16):
            cast = {k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()}
            path = folder / f"{name}-{dtype}.safetensors"
            make.record_call(path, copy.deepcopy(model).to(dtype), cast)
            yield Case(open_checkpoint(str(path)), open_checkpoint(str(expected)), None)


def _quantized_cases(folder: Path) -> Iterator[Case]:
    make: Any = importlib.import_module("tests.real.run_makers")
    models = {
        "minilm": (make.minilm(), make.minilm_inputs()),
        "resnet": (make.resnet(), make.resnet_inputs()),
    }
    for name, (model, inputs) in models.items():
        expected = open_checkpoint(
            str(make.record_call(folder / f"{name}.safetensors", model, inputs))
        )
        exported = make.exported(model, inputs, folder / "float.onnx", dynamo=False)
        static = make.calibrated(exported, name, folder / "int8.onnx")
        graphs: list[tuple[Any, str | None]] = [(static, None)]
        if name == "minilm":
            graphs.append((make.published_export("model_quantized.onnx"), None))
        nodes = make.nodes_in(static, "", "QuantizeLinear")
        for node, factor in product(nodes[:: len(nodes) // 2 - 1], (0.1, 0.25, 64)):
            first_to_use_it = next(each for each in nodes if each.input[1] == node.input[1])
            graphs.append((make.with_scale(static, node, factor), first_to_use_it.output[0]))
        for number, (graph, fault_in) in enumerate(graphs):
            path = make.record_session(folder / f"{name}{number}.safetensors", graph, inputs)
            yield Case(open_checkpoint(str(path)), expected, fault_in)


def _errors(cases: list[Case]) -> str:
    missed = misplaced = false_alarms = 0
    for actual, expected, fault_in in cases:
        try:
            found = diff_runs(actual, expected).divergence
        except IncomparableRunsError:
            false_alarms += fault_in is None
            misplaced += fault_in is not None
            continue
        if fault_in is None:
            false_alarms += found is not None
        elif found is None:
            missed += 1
        else:
            misplaced += not any(each and fault_in in each.name for each in found.tensors)
    return f"{missed} / {misplaced} / {false_alarms}"


def _print_table(limits: dict[Any, Any], cases: list[Case]) -> None:
    faults = sum(case.fault_in is not None for case in cases)
    print(
        f"{faults} faults, {len(cases) - faults} healthy pairs: missed / misplaced / false alarms"
    )
    as_set, rows = _errors(cases), []
    for module, names in limits.items():
        for name in names:
            value, results = getattr(module, name), []
            for factor in (0.5, 2):
                with mock.patch.object(module, name, value * factor):
                    results.append(_errors(cases))
            rows.append((name, value, results[0], as_set, results[1]))
    print(tabulate(rows, ["limit", "value", "halved", "as set", "doubled"]), end="\n\n", flush=True)


def main() -> None:
    cases = list(_made_up_cases())
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "onnxruntime"))):
        _print_table(_NOISE_LIMITS, cases)
        print("real models, and all quantisers, need PyTorch, transformers and ONNX Runtime")
        return
    with tempfile.TemporaryDirectory() as folder:
        _print_table(_NOISE_LIMITS, [*cases, *_half_float_cases(Path(folder))])
        cases = list(_quantized_cases(Path(folder)))
        _print_table(_QUANTIZER_LIMITS, cases)
        healthy = [Run(Side.ACTUAL, case.actual) for case in cases if case.fault_in is None]
        errors = [error for run in healthy for error in quantizers.quantizer_errors(run)]
        print(f"healthy quantisers clip up to {max(each.clipping for each in errors):.3f}", end="")
        print(f", and round up to {max(each.rounding.l2 for each in errors):.3f}")
