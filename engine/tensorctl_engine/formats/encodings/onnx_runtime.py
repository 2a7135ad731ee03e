"""The integers that ONNX Runtime's quantiser writes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.encoding import matrix_shape
from tensorctl_engine.formats.encodings.scaled import Field, Scaled, integer_rounding
from tensorctl_engine.formats.encodings.scheme import Scheme, encoding_name
from tensorctl_engine.formats.encodings.storage import decoded_tensor

_LINES_LOOKED_AT = 256


class OnnxRuntime(Scheme):
    """`X_quantized`, `X_scale` and `X_zero_point`."""

    methods = ()

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        weight = name.removesuffix("_quantized")
        found = weight != name and (f"{weight}_scale" in tensors or f"{name}_scale" in tensors)
        return weight if found else None

    def join(self, weight: str) -> Tensor:
        codes = self.take(self.codes_name, "int", "uint")
        stem = weight if self.has(f"{weight}_scale") else self.codes_name  # as biases are named
        scales = self.take(f"{stem}_scale", "float", "bfloat")
        zeros = self.take(f"{stem}_zero_point", codes.dtype.name)
        self.sized(zeros, scales.size, f"{stem}_zero_point")
        shape, count = codes.shape, scales.size
        rows, columns = matrix_shape(shape)
        is_vector = len(scales.shape) == 1
        if count == 1:
            group, counts = (rows, columns), (1, 1)
        elif is_vector and len(shape) <= 2 and count == columns and not _by_rows(codes):
            group, counts = (rows, 1), (1, count)
        elif is_vector and count == shape[0]:
            group, counts = (rows // count, columns), (count, 1)
        else:
            raise self.refusal(f"scales of {list(scales.shape)} fit no axis of {list(shape)}")
        kind = codes.dtype.kind
        bits = self._tensors[self.codes_name].narrow_bits or codes.dtype.stored_bits
        lowest = -(2 ** (bits - 1)) if kind == "int" else 0
        rounding = integer_rounding(range(lowest, lowest + 2**bits), scales.dtype)
        # With reduce_range only half of the levels are used, and a bias takes its input's scale.
        rounding = rounding._replace(least_peak=rounding.least_peak / 2 * (len(shape) > 1))
        name = encoding_name(f"{kind}{bits}", scales.dtype, group, shape)
        if count > 1 and len(shape) > 2:
            name = f"{kind}{bits} per channel"
        scale, zero = (Field(self.reshaped(part, counts)) for part in (scales, zeros))
        encoding = Scaled(name, shape, group, Field(self.matrix(codes)), scale, zero, rounding)
        encoding.stored_bytes -= (codes.size + count) * (codes.dtype.stored_bits - bits) // 8
        return decoded_tensor(encoding)


def _by_rows(codes: Tensor) -> bool:
    """Whether a square matrix has a scale for each row, as under Gemm, and not for each column.

    Its shape cannot tell, but the lines that have a scale each all reach the end of the range.
    """
    if len(codes.shape) != 2 or codes.shape[0] != codes.shape[1]:
        return False

    def falling_short(lines: Tensor) -> int:
        values = lines[:_LINES_LOOKED_AT].numpy()
        low, high = (end.astype(np.int64) for end in (values.min(axis=1), values.max(axis=1)))
        # A scale that is symmetric about 0 may leave the lowest code unused.
        return int(((low < high) & (low > low.min() + 1) & (high < high.max())).sum())

    return falling_short(codes) < falling_short(codes.permuted((1, 0)))
