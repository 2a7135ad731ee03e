"""A tensor's fields, its row in a table, a preview of its values, its storage and its place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import takewhile
from math import prod

import numpy as np

from tensorctl.output.fields import Elements, Indices, OnDemand, Sometimes
from tensorctl.output.report import Drawing, Fields, Line, Section, Table
from tensorctl.output.text import byte_size, cell
from tensorctl_engine.backends.host.numerics import printable_values
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.named_layouts import cells_of
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.ops.probe import PlaceStatus
from tensorctl_engine.ops.reduce import reduce
from tensorctl_engine.runtime.trace import Event

MAX_VALUES = 1000
_COUNTED_UNASKED = 1 << 20
_PREVIEW_ALL, _PREVIEW_CORNER = 120, (1, 6, 5)
_MAX_DRAWN_ELEMENTS, _MAX_DRAWN_CELLS = 256, 1024
_LINE_WIDTH = 79

LAYOUT_TYPES = {
    "name": str,
    "dtype": DType,
    "shape": Indices,
    "strides": Indices,
    "offset": int,
    "place": Place,
    "contiguous": bool,
    "nbytes": int,
}
TENSOR_TYPES = {
    **LAYOUT_TYPES,
    "finite": bool,
    "nan": int,
    "inf": int,
    "values": Sometimes(Elements(), f"for up to {MAX_VALUES:,} elements"),
}


def layout_fields(tensor: Tensor, name: str | None) -> Fields:
    return {
        "name": name,
        "dtype": tensor.dtype.name,
        "shape": tensor.shape,
        "strides": tensor.strides,
        "offset": tensor.offset,
        "place": tensor.place,
        "contiguous": tensor.contiguous,
        "nbytes": tensor.nbytes,
    }


def tensor_fields(tensor: Tensor, name: str | None) -> Fields:
    @cache
    def count(op: str) -> int:
        if op == "nan" and not count("nonfinite"):
            return 0
        return int(reduce(tensor, op).tolist())

    counts: dict[str, Callable[[], int]] = {
        "finite": lambda: not count("nonfinite"),
        "nan": lambda: count("nan"),
        "inf": lambda: count("nonfinite") - count("nan"),
    }
    cheap = tensor.size <= _COUNTED_UNASKED or not tensor.dtype.inexact
    fields = layout_fields(tensor, name)
    fields |= {key: compute() if cheap else OnDemand(compute) for key, compute in counts.items()}
    if has_few_values(tensor):
        fields["values"] = printable_values(tensor).tolist()
    return fields


def has_few_values(tensor: Tensor) -> bool:
    """The empty lists of a shape such as [1000000, 0] count too."""
    return prod(takewhile(bool, tensor.shape)) <= MAX_VALUES


def tensor_table(tensors: Mapping[str, Tensor]) -> Table:
    keys = ["dtype", "shape", "strides", "offset", "place", "contiguous"]
    headers = ["tensor", *keys, "bytes"]
    rows = [
        [role, *(cell(layout_fields(tensor, None)[key]) for key in keys), byte_size(tensor.nbytes)]
        for role, tensor in tensors.items()
    ]

    def turned() -> list[Section]:
        first, *others = zip(headers, *rows, strict=True)
        return [Table(first, others)]

    return Table(headers, rows, ["offset", "bytes"], narrow=turned)


def preview(tensor: Tensor, title: str = "") -> Drawing:
    """All the values of a small tensor, or the first corner of a large one."""
    lines = [title] if title else []
    if not tensor.size:
        return Drawing([*lines, "(no elements)"])
    if tensor.size > _PREVIEW_ALL:
        rank = len(tensor.shape)
        limits = ((1,) * rank + _PREVIEW_CORNER)[-rank:] if rank > 1 else (20,)
        cuts = (
            f":{n}" if n < length else ":" for n, length in zip(limits, tensor.shape, strict=True)
        )
        lines = [f"{title or 'values'}[{', '.join(cuts)}]"]
        tensor = tensor[tuple(slice(limit) for limit in limits)]
    return Drawing(lines + np.array2string(printable_values(tensor), _LINE_WIDTH).splitlines())


def memory_cells(tensor: Tensor) -> list[int]:
    if tensor.size > _MAX_DRAWN_ELEMENTS:
        raise UsageError(
            f"--memory draws up to {_MAX_DRAWN_ELEMENTS} elements, and the result has "
            f"{tensor.size:,}; use a smaller shape, or --slice"
        )
    return cells_of(tensor.layout)


def memory_drawing(tensor: Tensor, cells: Sequence[int]) -> Drawing:
    if not cells:
        return Drawing(["no element occupies a storage cell"])
    lines = ["the storage cell of each element"]
    lines += np.array2string(np.reshape(cells, tensor.shape), _LINE_WIDTH).splitlines()
    if max(cells) < _MAX_DRAWN_CELLS:
        used = set(cells)
        strip = "".join("#" if at in used else "." for at in range(max(cells) + 1))
        lines += ["", "the storage from cell 0 (# an element, . a gap)"]
        lines += [strip[at : at + 64] for at in range(0, len(strip), 64)]
    return Drawing(lines)


def trace_section(events: Sequence[Event]) -> Section:
    if not events:
        return Line("trace: nothing was allocated or transferred")
    rows = [
        [e["event"], str(e.get("place") or f"{e['from']} to {e['to']}"), str(e["bytes"])]
        for e in events
    ]
    return Table(["event", "place", "bytes"], rows, ["bytes"])


def reasons_unavailable(statuses: Sequence[PlaceStatus]) -> Iterator[str]:
    """Places that are missing for one reason share it."""
    by_cause: dict[str, list[PlaceStatus]] = {}
    for status in statuses:
        if status.reason:
            by_cause.setdefault(status.reason.split(": ", 1)[-1], []).append(status)
    for cause, group in by_cause.items():
        places = " and ".join(str(status.place) for status in group)
        yield f"{places} are not available: {cause}" if group[1:] else str(group[0].reason)
