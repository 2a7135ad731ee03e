"""The limits of each GGUF block type, against llama.cpp's own encoders.

It needs llama-quantize on PATH, for the ggml library beside it, and torch and transformers.
For each type, with and without an importance matrix, it prints the worst that a right encoding
gave beside each limit, then the false alarms, and the misses of each planted fault.
"""

from __future__ import annotations

import ctypes
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import gguf
import numpy as np

from tensorctl_engine.analysis.diff.quantized import compare_quantized
from tensorctl_engine.analysis.diff.quantized.columns import Columns
from tensorctl_engine.analysis.diff.quantized.encoders import limits_of
from tensorctl_engine.analysis.diff.quantized.ggml_limits import TYPES
from tensorctl_engine.analysis.diff.quantized.survey import Survey
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.storage import HostStorage
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.encodings.ggml import GgmlBlocks
from tensorctl_engine.formats.encodings.storage import decoded_tensor

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-t5/t5-small",
)
MATRICES_OF_A_MODEL = 6
# Of Python's own help, as text to measure importance on.
TOPICS = ("assignment", "debugger", "exceptions", "floating", "formatstrings", "import", "objects")
ROWS, MOST_COLUMNS = 192, 768
NEEDS_IMPORTANCE = ("IQ2_XS", "IQ2_XXS", "IQ1_S")


class Case(NamedTuple):
    name: str
    weight: Array
    importance: Array  # the mean square of the input to each column
    is_usual: bool = True  # whether its noise counts among the worst, and faults are planted


@cache
def _encoder() -> Any:
    if not (program := shutil.which("llama-quantize")):
        raise SystemExit("llama-quantize is not on PATH; install llama.cpp")
    library = next(Path(program).resolve().parents[1].glob("lib*/libggml-base.*"))
    function = ctypes.CDLL(str(library)).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    return function


def encoded(kind: str, weight: Array, importance: Array | None) -> Tensor:
    """A float32 matrix as llama.cpp quantises it, given a float32 for each column or nothing."""
    code, weight = gguf.GGMLQuantizationType[kind], np.ascontiguousarray(weight, np.float32)
    blocks = np.zeros(gguf.quant_shape_to_byte_shape(weight.shape, code), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    _encoder()(code, weight.ctypes.data, blocks.ctypes.data, 0, *weight.shape, weights)
    storage = HostStorage(blocks.ravel())
    return decoded_tensor(GgmlBlocks(kind, storage, weight.shape, importance is not None))


def noise_cases() -> Iterator[Case]:
    chance = np.random.default_rng(0)
    for freedom, spread in ((30, 1), (4, 2)):
        weight = 0.02 * chance.standard_t(freedom, (ROWS, 512))
        importance = chance.lognormal(0, spread, 512).astype(np.float32)
        yield Case(f"t({freedom})", weight.astype(np.float32), importance)
    fading = weight * np.logspace(0, -8, ROWS)[:, np.newaxis]
    yield Case("rows whose scales underflow", fading.astype(np.float32), importance, False)


def model_cases(name: str) -> Iterator[Case]:
    """Some of its matrices, with the importance that they have on some English text."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    squares: dict[Any, Any] = {}

    def note(layer: Any, inputs: Sequence[Any]) -> None:
        squares[layer] = squares.get(layer, 0) + inputs[0].flatten(0, -2).square().mean(0)

    for layer in model.modules():
        if type(layer).__name__ in ("Linear", "Conv1D"):
            layer.register_forward_pre_hook(note)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    for topic in TOPICS:
        text = " ".join(topics[topic].split())
        tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=256).input_ids
        with torch.no_grad():
            model(tokens, **({"decoder_input_ids": tokens} if "t5" in name else {}))
    layers = list(squares)
    for at in np.linspace(0, len(layers) - 2, MATRICES_OF_A_MODEL).astype(int):
        layer = layers[at]
        weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
        width = min(weight.shape[1] // 256 * 256, MOST_COLUMNS)
        weight, importance = weight[:ROWS, :width].detach(), squares[layer][:width] / len(TOPICS)
        yield Case(f"{name} {at}", weight.numpy().copy(), importance.numpy())


def _with_column(weight: Array, factor: float) -> Array:
    changed = weight.copy()
    changed[:, np.argsort(weight.std(axis=0))[weight.shape[1] // 2]] *= factor
    return changed


def _with_row_halved(weight: Array) -> Array:
    return weight * np.where(np.arange(len(weight)) == 5, 0.5, 1)[:, np.newaxis]


def _fine_tuned(weight: Array) -> Array:
    return weight + np.random.default_rng(1).normal(0, 0.01 * weight.std(), weight.shape)


# What was quantised in the place of the original.
FAULTS: dict[str, Callable[[Array], Array]] = {
    "1% fine-tune": _fine_tuned,
    "zeroed column": lambda weight: _with_column(weight, 0),
    "tripled column": lambda weight: _with_column(weight, 3),
    "halved row": _with_row_halved,
}
FACTORS = (1.03, 1.06, 1.12, 1.2, 1.3, 1.5)


def passes(tensor: Tensor, original: Array) -> bool:
    return compare_quantized(tensor, share_array(original.astype(np.float32))).passed


def measures(tensor: Tensor, weight: Array) -> dict[str, Array]:
    """What the limits bound, for one right encoding."""
    encoding = tensor.storage.encoding
    limits = limits_of(encoding, tensor.dtype)
    assert limits.noise is not None
    survey = Survey(tensor, share_array(weight), Side.ACTUAL, limits)
    fit, error = survey.run().fit, tensor.numpy() - weight
    found = {"slope": np.array([fit.slope - limits.noise.lean * fit.squared_sine])}
    sizes = {"tensor": weight.size, "row": weight.shape[1], "block": encoding.alignment}
    for name, size in sizes.items():
        lost, held = (np.linalg.norm(each.reshape(-1, size), axis=1) for each in (error, weight))
        found[name] = (lost - limits.floor * size**0.5).clip(0) / held.clip(1e-30)
    if survey.column_sums is not None:
        found["row gain"] = np.abs(tensor.numpy()).sum(axis=1) / np.abs(weight).sum(axis=1)
        found["gain"], median, _ = Columns.of(survey.column_sums)
        found["median_slope"] = np.array([median], float)
    return found


def report(kind: str, weighted: bool, cases: Sequence[Case]) -> str:
    alarms, misses, seen = [], Counter[str](), []
    for case in cases:
        importance = case.importance if weighted else None
        tensor = encoded(kind, case.weight, importance)
        if not passes(tensor, case.weight):
            alarms.append(case.name)
        if case.is_usual:
            seen.append(measures(tensor, case.weight))
            for name, plant in FAULTS.items():
                misses[name] += passes(encoded(kind, plant(case.weight), importance), case.weight)
            for factor in FACTORS:
                either = (passes(tensor, case.weight * each) for each in (factor, 1 / factor))
                misses[f"factor {factor}"] += any(either)
    limits = limits_of(tensor.storage.encoding, tensor.dtype)
    assert limits.noise is not None
    every = {name: np.concatenate([each[name] for each in seen]) for name in seen[0]}
    worst = [
        f"{name} {every[name].max():.3g} of {getattr(limits.noise, name)}"
        for name in ("tensor", "row", "block")
    ]
    ranges = {"slope": limits.noise.slope, **(limits.columns._asdict() if limits.columns else {})}
    for name, allowed in ranges.items():
        if allowed:
            low, high = np.nanmin(every[name]), np.nanmax(every[name])
            worst.append(f"{name} {low:.3f} to {high:.3f} of {allowed[0]} to {allowed[1]}")
    if limits.least_row_gain:
        worst.append(f"row gain {np.nanmin(every['row gain']):.3f} of {limits.least_row_gain}")
    missed = ", ".join(f"{name} {count}" for name, count in misses.items() if count)
    return (
        f"{kind}{' with an importance matrix' if weighted else ''}: {', '.join(worst)}\n"
        f"  false alarms: {len(alarms)} of {len(cases)} {alarms or ''}\n"
        f"  misses, of {len(seen)} each: {missed or 'none'}"
    )


def main(kinds: Sequence[str] = ()) -> None:
    cases = [*noise_cases(), *(case for name in MODELS for case in model_cases(name))]
    for kind in kinds or TYPES:
        for weighted in (True,) if kind in NEEDS_IMPORTANCE else (False, True):
            print(report(kind, weighted, cases), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
