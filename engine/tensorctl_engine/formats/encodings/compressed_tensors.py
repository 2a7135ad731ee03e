"""compressed-tensors, as llm-compressor writes it: integers, fp8, MX and NVFP4."""

from __future__ import annotations

from collections.abc import Mapping

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.layout import MAX_ELEMENTS, MAX_RANK, Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.encoding import matrix_shape
from tensorctl_engine.formats.encodings.scaled import (
    E8M0,
    FP4,
    Field,
    Scaled,
    float_rounding,
    integer_rounding,
)
from tensorctl_engine.formats.encodings.scheme import Config, Group, Scheme, encoding_name, is_bytes
from tensorctl_engine.formats.encodings.storage import decoded_tensor

_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized", None),
)


class CompressedTensors(Scheme):
    """`X` or `X_packed`, with `X_scale`. Other exporters of fp8 and MX use the same names."""

    methods = ("compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "mxfp8")

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        weight = name.removesuffix("_packed")
        is_codes = weight != name or is_bytes(tensors[name])
        return weight if is_codes and f"{weight}_scale" in tensors else None

    def join(self, weight: str) -> Tensor:
        codes = self.take(self.codes_name, "int8", "int32", "uint8", "float8", "float6", "float4")
        scales = self.take_scales(f"{weight}_scale")
        shape, field, kind, bits = self._codes(weight, codes, scales)
        scales = self.oriented(scales, shape)
        stated = self._stated(kind, bits if field.bits or kind == "float" else None)
        group = self.group(shape, scales.shape, [self._stated_group(args) for args in stated])
        searched = any("mse" in str(args.get("observer")) for args in stated)
        if kind == "float":
            rounding = float_rounding(field.dtype or codes.dtype, scales.dtype, searched=searched)
        else:
            if not field.bits and stated:  # int8 may hold narrower integers
                bits = max(self.count(args.get("num_bits"), "num_bits") for args in stated)
            half = 2 ** (min(bits, 8) - 1)
            rounding = integer_rounding(range(-half, half), scales.dtype, searched=searched)
        name = encoding_name(
            f"{'fp' if kind == 'float' else kind}{bits}", scales.dtype, group, shape
        )
        divisor, column_groups = 1.0, None
        if field.dtype and scales.dtype != E8M0:
            divisor = self._global_scale(weight)
            # A float8 scale is coarse, and more so where it is subnormal.
            name, rounding = "NVFP4", rounding._replace(overshoot=3, slack=2.0**-7)
        zeros = self._zeros(weight, field, scales)
        if zeros is None and any(args.get("symmetric") is False for args in stated):
            raise self.refusal(
                f"config.json calls it asymmetric, but it has no {weight}_zero_point"
            )
        if self.has(index := f"{weight}_g_idx"):
            column_groups = self.take_column_groups(index, shape[-1], self.matrix(scales).shape[1])
        # Only GPTQ orders columns by their activations.
        calibrated = column_groups is not None or any(args.get("actorder") for args in stated)
        calibrated |= self.config.get("calibrated", False)
        parts = field, Field(self.matrix(scales)), zeros
        promise = None if calibrated else rounding
        return decoded_tensor(Scaled(name, shape, group, *parts, promise, column_groups, divisor))

    def _codes(self, weight: str, codes: Tensor, scales: Tensor) -> tuple[Shape, Field, str, int]:
        """The weight's shape, its codes, and their kind and bits."""
        matrix = self.matrix(codes)
        if codes.dtype.name == "uint8":
            if scales.dtype not in (E8M0, DTYPES["float8_e4m3fn"]):
                raise self.refusal("unsigned bytes with such scales are of no scheme that is known")
            shape = *codes.shape[:-1], 2 * matrix.shape[1]
            if shape[-1] != self.matrix(scales).shape[1] * (32 if scales.dtype == E8M0 else 16):
                raise self.refusal("its bytes and scales are neither MXFP4 nor NVFP4")
            return shape, Field(matrix, 4, dtype=FP4), "float", 4
        if codes.dtype.name != "int32":
            return codes.shape, Field(matrix), codes.dtype.kind, codes.dtype.stored_bits
        sizes = self.take(f"{weight}_shape", "int64", "int32", shape=(len(codes.shape),))
        shape = tuple(sizes.tolist()) if 1 < sizes.size <= MAX_RANK else (0,)
        fitting = [n for n in range(2, 9) if -(-shape[-1] * n // 32) == matrix.shape[1]]
        if len(fitting) > 1:
            fitting = [n for n in fitting if any(a.get("num_bits") == n for a in self._weights())]
        if len(fitting) != 1 or shape[:-1] != codes.shape[:-1]:
            raise self.refusal(f"its words do not hold {list(shape)} integers of any one width")
        (bits,) = fitting
        return shape, Field(matrix, bits, bias=-(2 ** (bits - 1))), "int", bits

    def _weights(self) -> list[Config]:
        """What each of config.json's groups says of its weights."""
        groups = self.config.get("config_groups") or {}
        if not isinstance(groups, dict) or not all(isinstance(g, dict) for g in groups.values()):
            raise self.refusal("the config_groups in config.json make no sense")
        for holder in (self.config, *groups.values()):
            if holder.get("format") not in _FORMATS:
                raise self.refusal(f"the format {holder['format']!r} is not known")
        return [g["weights"] for g in groups.values() if isinstance(g.get("weights"), dict)]

    def _stated(self, kind: str, bits: int | None) -> list[Config]:
        every = self._weights()
        stated = [a for a in every if a.get("type") == kind and bits in (None, a.get("num_bits"))]
        if every and not stated:
            raise self.refusal(
                f"it holds {kind}{bits or 8} codes, which config.json does not state"
            )
        return stated

    def _stated_group(self, args: Config) -> Group:
        match args.get("strategy"):
            case "tensor":
                return MAX_ELEMENTS, MAX_ELEMENTS
            case "channel":
                return 1, MAX_ELEMENTS
            case "group" | "tensor_group":
                return 1, self.count(args.get("group_size"), "group_size")
            case "block":
                return self.block(args.get("block_structure"), "block_structure")
        raise self.refusal(f"the strategy {args.get('strategy')!r} is not known")

    def _global_scale(self, weight: str) -> float:
        scale = self.take(f"{weight}_global_scale", "float32")
        return float(self.sized(scale, 1, f"{weight}_global_scale").numpy().item())

    def _zeros(self, weight: str, codes: Field, scales: Tensor) -> Field | None:
        if not self.has(name := f"{weight}_zero_point"):
            return None
        zeros = self.take(name, "int", "float", "bfloat", "uint8")
        rows, columns = matrix_shape(scales.shape)
        if zeros.dtype.name != "int32" or not codes.bits:
            return Field(self.reshaped(self.sized(zeros, scales.size, name), (rows, columns)))
        self.take(name, "int32", shape=(-(-rows * codes.bits // 32), columns))
        return codes._replace(tensor=zeros.permuted((1, 0)), transposed=True)
