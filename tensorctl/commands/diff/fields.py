"""The fields of `diff`, and their types."""

from collections.abc import Sequence

from tensorctl.commands.diff.divergence_types import DIVERGENCE_TYPES
from tensorctl.commands.diff.settings import SETTINGS_TYPES, settings_fields
from tensorctl.commands.shared.checkpoint_view import CAVEAT_TYPES, caveat_fields, metadata_field
from tensorctl.commands.shared.comparison_view import (
    COMPARISON_TYPES,
    WHOLE_ERRORS,
    comparison_fields,
)
from tensorctl.output.fields import Caseless, Indices, Sometimes
from tensorctl.output.report import Fields
from tensorctl_engine.analysis.diff.checkpoints import Diff, DiffRow, MetadataDifference
from tensorctl_engine.analysis.inspection import stored_bytes
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.place import Place
from tensorctl_engine.formats.checkpoint import SavedTensor

_SIDE_TYPES = {
    "dtype": DType,
    "shape": Indices,
    "encoding": Caseless,
    "place": Place,
    "strides": Indices,
}
_EXPECTED_KEYS = [f"expected_{key}" for key in _SIDE_TYPES]
# Scripts may take these from CSV by their position.
_FIRST_COLUMNS = dict.fromkeys(
    [
        *("name", "dtype", "shape", "finite"),
        *(key for key in COMPARISON_TYPES if key not in WHOLE_ERRORS),
        *("expected_dtype", "expected_shape"),
    ]
)
_MAP_TYPES = {"rows_per_cell": int, "columns_per_cell": int, "shares": [[float]]}
ROW_TYPES = {
    "name": str,
    **_SIDE_TYPES,
    "nbytes": int,
    "finite": bool,
    **COMPARISON_TYPES,
    **dict(zip(_EXPECTED_KEYS, _SIDE_TYPES.values(), strict=True)),
    **dict.fromkeys(("expected_name", "actual_slice", "expected_slice", "rearrange"), str),
    "operation": str,
    "map": Sometimes(_MAP_TYPES, "with --map"),
}
REPORT_TYPES = {
    "tensors": [ROW_TYPES],
    "divergence": Sometimes(DIVERGENCE_TYPES, "with --first"),
    "suggested_rename": str,
    "metadata": [{"name": str, "actual": object, "expected": object}],
    **CAVEAT_TYPES,
    **SETTINGS_TYPES,
}


def _side(entry: SavedTensor | None) -> tuple[object, ...]:
    if entry is None:
        return (None,) * len(_SIDE_TYPES)
    tensor, encoding = entry.tensor, entry.encoding and entry.encoding.name
    strides = entry.saved_strides or tensor.strides
    return tensor.dtype.name, tensor.shape, encoding, entry.saved_place, strides


def row_fields(row: DiffRow) -> Fields:
    pair, rule = row.pair, row.pair.rule
    return {
        **_FIRST_COLUMNS,
        "name": pair.name,
        **dict(zip(_SIDE_TYPES, _side(pair.actual), strict=True)),
        "nbytes": pair.actual and stored_bytes(pair.actual),
        "finite": row.comparison.finite,
        **comparison_fields(row.comparison, pair.actual and pair.actual.tensor, pair.position),
        **dict(zip(_EXPECTED_KEYS, _side(pair.expected), strict=True)),
        "expected_name": pair.expected_name,
        "actual_slice": rule and rule.actual_slice,
        "expected_slice": rule and rule.expected_slice,
        "rearrange": rule and rule.rearrange,
        "operation": str(rule.operation) if rule and rule.operation else None,
    }


def metadata_fields(differences: Sequence[MetadataDifference]) -> list[Fields]:
    return [
        {"name": name, "actual": metadata_field(actual), "expected": metadata_field(expected)}
        for name, actual, expected in differences
    ]


def whole_fields(result: Diff) -> Fields:
    """All but the rows."""
    return {
        "suggested_rename": result.suggested_rename,
        "metadata": metadata_fields(result.metadata),
        **caveat_fields(result.notes, result.unread),
        **settings_fields(result.settings),
    }
