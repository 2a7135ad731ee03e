"""The fields of `inspect`, and their types."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tensorctl.commands.shared.checkpoint_view import CAVEAT_TYPES
from tensorctl.commands.shared.tensor_view import (
    LAYOUT_TYPES,
    MAX_VALUES,
    has_few_values,
    layout_fields,
)
from tensorctl.output.fields import Caseless, Elements, Indices, Sometimes, Unknown
from tensorctl.output.report import Fields
from tensorctl_engine.analysis.inspection import Inspected, Totals
from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.tensor import Tensor

_STATISTICS_TYPES = {
    "finite": bool,
    **dict.fromkeys(("nan", "inf", "zeros"), int),
    **dict.fromkeys(("min", "max"), Elements()),
    **dict.fromkeys(("mean", "std"), float),
    "first_nonfinite": Indices,
    "absmax": Elements(),
}
_OF_ANY_FINITE = {"finite": True, "nan": 0, "inf": 0, "first_nonfinite": None}
# What a finite tensor has only once its statistics are taken.
MEASURED_FIELDS = _STATISTICS_TYPES.keys() - {*_OF_ANY_FINITE, "absmax"}
_FIT_TYPES = {"overflow": int, "underflow": int, "fits": bool}
_TOTALS_TYPES = dict.fromkeys(Totals._fields, int)
ROW_TYPES = {
    **LAYOUT_TYPES,
    "encoding": Caseless,
    "undecodable": str,
    "file": Path,
    "note": str,
    "shares_storage_with": [str],
    **{key: Sometimes(kind, "without --no-stats") for key, kind in _STATISTICS_TYPES.items()},
    **{key: Sometimes(kind, "with --fits") for key, kind in _FIT_TYPES.items()},
    "hist": Sometimes([int], "with --hist"),
    "values": Sometimes(Elements(), f"with --values, for up to {MAX_VALUES:,} elements"),
}
REPORT_TYPES = {
    "tensors": [ROW_TYPES],
    "totals": {**_TOTALS_TYPES, "dtypes": dict.fromkeys(DTYPES, _TOTALS_TYPES)},
    "metadata": dict,
    **CAVEAT_TYPES,
}


def row_fields(item: Inspected, *, measured: bool, values: bool, hist: bool, fits: bool) -> Fields:
    saved, content = item.saved, item.saved.content
    unknown = None
    if isinstance(content, Tensor):
        fields = layout_fields(content, saved.name)
        fields |= {"nbytes": item.stored_bytes, "undecodable": None}
        if (strides := saved.saved_strides) is not None:
            fields |= {"strides": strides, "contiguous": Layout(content.shape, strides).contiguous}
        if values and has_few_values(content):
            fields["values"] = content.tolist()
    else:
        unknown = Unknown(
            f"{saved.name or saved.file} cannot be decoded ({content.reason}); "
            "leave it out with --skip"
        )
        header = {key: value for key, value in content._asdict().items() if value is not None}
        fields = {key: header.get(key, unknown) for key in LAYOUT_TYPES}
        fields |= {"name": saved.name, "undecodable": content.reason}
    fields["place"], fields["file"], fields["note"] = saved.saved_place, saved.file, saved.note
    fields["shares_storage_with"] = item.shares_storage_with
    if item.proved_absmax is not None:
        fields |= {**_OF_ANY_FINITE, "absmax": item.proved_absmax}
    elif measured:
        fields |= {key: getattr(item.statistics, key, unknown) for key in _STATISTICS_TYPES}
    fields["encoding"] = saved.encoding and saved.encoding.name
    if hist:
        fields["hist"] = unknown or item.histogram
    if fits:  # what is no float is not cast
        fields |= item.fit._asdict() if item.fit else {**dict.fromkeys(_FIT_TYPES), "fits": True}
    return fields


def totals_fields(items: Sequence[Inspected]) -> Fields:
    by_dtype = defaultdict(list)
    for item in items:
        if isinstance(item.saved.content, Tensor):
            by_dtype[item.saved.content.dtype.name].append(item)
    dtypes = {name: Totals.of(group)._asdict() for name, group in by_dtype.items()}
    return {**Totals.of(items)._asdict(), "dtypes": dtypes}
