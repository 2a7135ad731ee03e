"""Which of a graph's constants are settings, and whether two constants agree."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorctl_engine.analysis.diff.compare import compare
from tensorctl_engine.analysis.diff.settings.setting import Words
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import default_tolerance
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.settings.graph import Graph
from tensorctl_engine.formats.settings.numbers import plain_number

_FEW_ELEMENTS, _MOST_SHOWN = 32, 8
_TAKES_CODES = re.compile(r"Quant|QLinear|QGemm|Integer|NBits")
# Float16 converters bring a larger number down to no less than this.
_LEAST_CLAMP = 1e4


def is_setting(saved: SavedTensor) -> bool:
    """Whether a constant is a shape, an index, a mask or a lone number, and not a weight."""
    if saved.name is None:
        return True
    if not isinstance(tensor := saved.content, Tensor):
        return False
    if tensor.dtype.inexact:
        return not tensor.shape
    return tensor.dtype.name in ("int64", "int32", "bool") or tensor.size <= _FEW_ELEMENTS


def setting_names(model: Graph) -> Iterator[tuple[str, SavedTensor]]:
    """Each constant that is a setting of some node, by its name among the tensors if it has one."""
    for graph, constants in model.scopes():
        for node in graph.nodes:
            if not _TAKES_CODES.search(node.op_type):
                used = ((name, constants[name]) for name in node.inputs if name in constants)
                yield from (
                    (saved.name or name, saved) for name, saved in used if is_setting(saved)
                )


def agree(actual: Tensor, expected: Tensor, cast: bool) -> bool:
    if actual.shape != expected.shape:
        return False
    dtypes = actual.dtype, expected.dtype
    are_floats = all(dtype.kind == "float" for dtype in dtypes)
    if actual.dtype != expected.dtype and not (cast and are_floats):
        return False
    if actual.size > _FEW_ELEMENTS and compare(actual, expected, cast=cast).passed:
        return True
    if not are_floats:
        return actual.size <= _FEW_ELEMENTS and np.array_equal(actual.numpy(), expected.numpy())
    coarse, fine = sorted((actual, expected), key=lambda tensor: tensor.dtype.precision)
    if coarse.dtype != fine.dtype:
        return _is_converted(coarse.numpy(), fine.numpy(), coarse.dtype)
    ours, theirs = (tensor.numpy().astype(np.float64) for tensor in (actual, expected))
    return bool(np.allclose(ours, theirs, default_tolerance(dtypes[0], 0).rtol, 0, equal_nan=True))


def shown(tensor: Tensor) -> Any:
    if tensor.size > _MOST_SHOWN or tensor.dtype.kind == "complex":
        return Words(f"{tensor.dtype} {list(tensor.shape)}")
    values = tensor.numpy()
    if tensor.dtype.inexact and values.dtype.kind != "f":
        values = values.astype(np.float32)
    items = [plain_number(each) for each in values.reshape(-1)]
    return items if tensor.shape else items[0]


def _is_converted(coarse: Array, fine: Array, dtype: DType) -> bool:
    """Converters round, but keep a tiny number from being 0 and a mask from being infinite."""
    with np.errstate(all="ignore"):
        rounded = fine.astype(coarse.dtype).astype(np.float64)
        ours, theirs = coarse.astype(np.float64), fine.astype(np.float64)
    tiny = np.maximum(abs(ours), abs(theirs)) <= 2 * dtype.smallest_step
    clamped = np.isinf(rounded) & (abs(ours) >= _LEAST_CLAMP)
    kept_in_range = (tiny | clamped) & (np.sign(ours) == np.sign(theirs))
    return bool(((ours == rounded) | (np.isnan(ours) & np.isnan(theirs)) | kept_in_range).all())
