"""The element types, one table row each. Importing this does not import NumPy."""

from __future__ import annotations

import math
import re
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorctl_engine.core.errors import UsageError, suggestion

if TYPE_CHECKING:
    import numpy as np


class DType(NamedTuple):
    name: str
    kind: str  # bool, int, uint, float or complex
    itemsize: int  # in bytes
    precision: int  # significant bits: every integer from 0 to 2**precision - 1 is exact
    safetensors: str | None

    @classmethod
    def parse(cls, spelling: object) -> DType:
        """Read a dtype from a name, an alias, or a NumPy or framework dtype."""
        if isinstance(spelling, DType):
            return spelling
        text = str(getattr(spelling, "__name__", None) or getattr(spelling, "name", spelling))
        full = text.strip().strip("'\"").lower()
        word = full if full in _ALIASES else re.sub(r"^(?:\w+\.)+", "", full)
        if found := DTYPES.get(_ALIASES.get(word, word)):
            return found
        raise UsageError(f"unknown dtype '{text}'; {suggestion(word, DTYPES)}")

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_dtype(self.name)

    @property
    def inexact(self) -> bool:
        """Whether this is a float or complex type, which rounds and can hold NaN."""
        return self.kind in ("float", "complex")

    @property
    def from_ml_dtypes(self) -> bool:
        """Whether NumPy itself, and therefore the .npy format, has no name for it."""
        return self.name == "bfloat16" or (self.kind == "float" and self.itemsize == 1)

    @property
    def stored_bits(self) -> int:
        """How many bits of an element are used: all of them, but for the 4-bit and 6-bit floats."""
        return {"float4_": 4, "float6_": 6}.get(self.name[:7], 8 * self.itemsize)

    @property
    def smallest_step(self) -> float:
        """The distance between the smallest values of a float or complex type."""
        exponent_bits = self.real.stored_bits - self.precision
        bias = 2 ** (exponent_bits - 1) - 1 + self.name.endswith("fnuz")
        return 2.0**-127 if self.name.endswith("fnu") else 2.0 ** (2 - bias - self.precision)

    @property
    def largest(self) -> float:
        """The largest finite value of a float of 16 bits or more."""
        exponent_bits = self.stored_bits - self.precision
        return math.ldexp(2 - 2.0 ** (1 - self.precision), 2 ** (exponent_bits - 1) - 1)

    @property
    def float_limits(self) -> Any:
        """NumPy's `finfo`, for any of our float types."""
        import ml_dtypes

        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]

    @property
    def real(self) -> DType:
        """The type of each part of a complex number; any other type is its own."""
        return DTYPES[f"float{self.itemsize * 4}"] if self.kind == "complex" else self

    @property
    def bits(self) -> DType:
        """The unsigned integer of the same width; complex128 is two of them."""
        return DTYPES[f"uint{min(self.itemsize, 8) * 8}"]

    @property
    def integer_range(self) -> range:
        """The values of an integer or bool type."""
        return range(-(2**self.precision) if self.kind == "int" else 0, 2**self.precision)

    def __str__(self) -> str:
        return self.name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", "bool", 1, 1, "BOOL"),
        DType("int8", "int", 1, 7, "I8"),
        DType("int16", "int", 2, 15, "I16"),
        DType("int32", "int", 4, 31, "I32"),
        DType("int64", "int", 8, 63, "I64"),
        DType("uint8", "uint", 1, 8, "U8"),
        DType("uint16", "uint", 2, 16, "U16"),
        DType("uint32", "uint", 4, 32, "U32"),
        DType("uint64", "uint", 8, 64, "U64"),
        DType("float16", "float", 2, 11, "F16"),
        DType("bfloat16", "float", 2, 8, "BF16"),
        DType("float32", "float", 4, 24, "F32"),
        DType("float64", "float", 8, 53, "F64"),
        DType("complex64", "complex", 8, 24, "C64"),
        DType("complex128", "complex", 16, 53, None),
        DType("float8_e4m3fn", "float", 1, 4, "F8_E4M3"),
        DType("float8_e5m2", "float", 1, 3, "F8_E5M2"),
        DType("float8_e4m3fnuz", "float", 1, 4, "F8_E4M3FNUZ"),
        DType("float8_e5m2fnuz", "float", 1, 3, "F8_E5M2FNUZ"),
        DType("float8_e8m0fnu", "float", 1, 1, "F8_E8M0"),
        # In memory these take a byte each. Files pack them.
        DType("float6_e2m3fn", "float", 1, 4, "F6_E2M3"),
        DType("float6_e3m2fn", "float", 1, 3, "F6_E3M2"),
        DType("float4_e2m1fn", "float", 1, 2, "F4"),
    )
}

_ALIASES = {
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int64",
    "torch.int": "int32",
    "long": "int64",
    "bool_": "bool",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "e4m3": "float8_e4m3fn",
    "f8_e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "f8_e5m2": "float8_e5m2",
    "e8m0": "float8_e8m0fnu",
    "f8_e8m0": "float8_e8m0fnu",
    "fp4": "float4_e2m1fn",
    "e2m1": "float4_e2m1fn",
}

BOOL = DTYPES["bool"]
UINT8 = DTYPES["uint8"]
INT64 = DTYPES["int64"]
UINT64 = DTYPES["uint64"]
FLOAT16 = DTYPES["float16"]
BFLOAT16 = DTYPES["bfloat16"]
FLOAT32 = DTYPES["float32"]
FLOAT64 = DTYPES["float64"]
COMPLEX64 = DTYPES["complex64"]
COMPLEX128 = DTYPES["complex128"]


@cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    scalar_type: type[Any] | str = name
    if DTYPES[name].from_ml_dtypes:
        import ml_dtypes

        scalar_type = getattr(ml_dtypes, name)
    dtype: np.dtype[Any] = np.dtype(scalar_type)
    return dtype
