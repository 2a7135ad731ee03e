"""NumPy's type codes, such as `<f4`, as .npy headers and pickled arrays spell them."""

from __future__ import annotations

import sys
from typing import NamedTuple

from tensorctl_engine.core.dtypes import BFLOAT16, DTYPES, DType
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.formats.saved import Undecodable

_BY_CODE = {
    f"{dtype.kind[0]}{dtype.itemsize}": dtype
    for dtype in DTYPES.values()
    if not dtype.from_ml_dtypes
}
# NumPy saves the types of ml_dtypes under these codes, without their names.
_ASSUMED = {"V2": BFLOAT16, "f1": DTYPES["float8_e5m2"]}
_NOT_NUMBERS = {
    "O": "object",
    "S": "string",
    "U": "string",
    "M": "datetime",
    "m": "timedelta",
    "V": "record",
}
_FOREIGN_ORDER = ">" if sys.byteorder == "little" else "<"


class StoredType(NamedTuple):
    dtype: DType
    swapped: bool
    note: str | None


def stored_type(code: str, shape: Shape) -> StoredType | Undecodable:
    """What an array of this type code holds."""
    bare = code.lstrip("<>|=")
    swapped = code.startswith(_FOREIGN_ORDER)
    if dtype := _BY_CODE.get(bare):
        return StoredType(dtype, swapped, None)
    if dtype := _ASSUMED.get(bare):
        return StoredType(dtype, swapped, f"NumPy's unnamed type '{code}' is read as {dtype}")
    if bare == "V1":
        reason = "NumPy did not record which 8-bit type this is; save it as safetensors"
        return Undecodable(reason, code, shape)
    if kind := _NOT_NUMBERS.get(bare[:1]):
        return Undecodable(f"{kind} arrays are not tensors", kind, shape)
    return Undecodable(f"NumPy's type '{code}' is not supported", code, shape)
