"""compressed-tensors, as llm-compressor writes it: integers, fp8, MX and NVFP4."""

from __future__ import annotations

from collections.abc import Mapping

from tensorctl_engine.core.layout import MAX_ELEMENTS, MAX_RANK, Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import FRESH
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.config import Config
from tensorctl_engine.formats.encodings.encoding import Encoder, Group, matrix_shape
from tensorctl_engine.formats.encodings.fields import FP4_TABLE, Field, counting
from tensorctl_engine.formats.encodings.levels import (
    FP4_LEVELS,
    Levels,
    float_levels,
    integer_levels,
)
from tensorctl_engine.formats.encodings.scaled import E4M3, E8M0, Parts, Scaled
from tensorctl_engine.formats.encodings.scheme import Scheme, encoding_name, is_bytes, layer_of
from tensorctl_engine.formats.encodings.storage import decoded_tensor

_PACKED_FORMATS = ("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized")
_PLAIN_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_CODES_LOOKED_AT = 256  # along each axis


def _stored_input_scale(group: Config) -> str | None:
    """What a loader needs, beside the weight, to quantise the layer's input."""
    match group.get("input_activations"):
        case {"dynamic": False}:
            return "input_scale"
        case {"dynamic": "local"}:
            return "input_global_scale"
    return None


class CompressedTensors(Scheme):
    """`X` or `X_packed`, with `X_scale`. Other exporters of fp8 and MX use the same names."""

    methods = ("compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "mxfp8")

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        weight = name.removesuffix("_packed")
        is_codes = weight != name or is_bytes(tensors[name])
        return weight if is_codes and f"{weight}_scale" in tensors else None

    def join(self, weight: str) -> Tensor:
        stored = self.take(self.codes_name, "int8", "int32", "uint8", "float8", "float6", "float4")
        scales = self.take_scales(f"{weight}_scale")
        stated = self._stated(weight)
        shape, codes = self._codes(weight, stored, scales, stated)
        is_float = stored.dtype.kind != "int"
        stated = self._of_these_codes(stated, codes, is_float)
        scales = self.oriented(scales, shape)
        group = self.group(shape, scales.shape, [self._stated_group(args) for args in stated])
        parts = Parts(codes, Field(self.matrix(scales)), self._zeros(weight, codes, scales, stated))
        if self.has(index := f"{weight}_g_idx"):
            groups = self.take_column_groups(index, shape[-1], self.matrix(scales).shape[1])
            parts = parts._replace(column_groups=groups)
        if codes.table == FP4_TABLE and scales.dtype == E4M3:
            parts = parts._replace(divisor=self._global_scale(weight))
        bits = codes.bits
        levels: Levels
        if is_float:
            levels = FP4_LEVELS if codes.table else float_levels(stored.dtype)
        else:  # int8 may hold narrower integers
            widths = [self.count(args.get("num_bits"), "num_bits") for args in stated]
            bits = min(bits, max(widths, default=bits))
            levels = integer_levels(bits)
            if bits < codes.bits:
                self._require_within(codes, bits)
        name = encoding_name(f"{'fp' if is_float else 'int'}{bits}", scales.dtype, group, shape)
        encoder = self._encoder(parts, stated)
        return decoded_tensor(Scaled(name, shape, group, parts, levels, encoder))

    def _require_within(self, codes: Field, bits: int) -> None:
        """Each group of wider codes reaches the ends of their range, so a few rows show it."""
        rows, columns = (slice(0, min(n, _CODES_LOOKED_AT)) for n in codes.tensor.shape)
        numbers, limit = codes.read(rows, columns, FRESH), 2 ** (bits - 1)
        if ((numbers < -limit) | (numbers >= limit)).any():
            raise self.misfit(f"it states {bits} bits, but '{self.codes_name}' has wider codes")

    def _encoder(self, parts: Parts, stated: list[Config]) -> Encoder:
        # Only GPTQ orders columns by their activations.
        ordered = parts.column_groups is not None or any(args.get("actorder") for args in stated)
        if ordered or self.config.get("calibrated"):
            return Encoder.CALIBRATED
        searched = any("mse" in str(args.get("observer")) for args in stated)
        return Encoder.SEARCH if searched else Encoder.RANGE

    def _codes(
        self, weight: str, codes: Tensor, scales: Tensor, stated: list[Config]
    ) -> tuple[Shape, Field]:
        """The weight's shape, and its codes."""
        matrix = self.matrix(codes)
        if codes.dtype.name == "uint8":
            if scales.dtype not in (E8M0, E4M3):
                raise self.refusal("unsigned bytes with such scales are of no scheme that is known")
            shape = *codes.shape[:-1], 2 * matrix.shape[1]
            if shape[-1] != self.matrix(scales).shape[1] * (32 if scales.dtype == E8M0 else 16):
                raise self.refusal("its bytes and scales are neither MXFP4 nor NVFP4")
            return shape, Field(matrix, FP4_TABLE)
        if codes.dtype.name != "int32":
            return codes.shape, Field(matrix)
        sizes = self.take(f"{weight}_shape", "int64", "int32", shape=(len(codes.shape),))
        shape = tuple(sizes.tolist()) if 1 < sizes.size <= MAX_RANK else (0,)
        fitting = [n for n in range(2, 9) if -(-shape[-1] * n // 32) == matrix.shape[1]]
        if len(fitting) > 1:
            fitting = [n for n in fitting if any(args.get("num_bits") == n for args in stated)]
        if len(fitting) != 1 or shape[:-1] != codes.shape[:-1]:
            raise self.refusal(f"its words do not hold {list(shape)} integers of any one width")
        (bits,) = fitting
        return shape, Field(matrix, counting(bits, start=-(2 ** (bits - 1))))

    def _stated(self, weight: str) -> list[Config]:
        """What config.json says of this weight, in each group that may be its own."""
        groups = self.targets.groups_of(layer_of(weight))
        fitting = _PLAIN_FORMATS if self.codes_name == weight else _PACKED_FORMATS
        layouts = [group.get("format") or self.config.get("format") for group in groups]
        for layout in (self.config.get("format"), *layouts):
            if layout not in (*_PACKED_FORMATS, *_PLAIN_FORMATS, "mixed-precision", None):
                raise self.refusal(f"the format {layout!r} is not known")
        if groups and not any(layout in (*fitting, "mixed-precision", None) for layout in layouts):
            raise self.misfit(f"'{self.codes_name}' is not in the format '{layouts[0]}'")
        if groups and all(group["weights"].get("dynamic") is True for group in groups):
            raise self.misfit(f"it has no stored scales, but there is '{weight}_scale'")
        needed = {_stored_input_scale(group) for group in groups}
        self.require_input_scale(weight, [] if None in needed else list(filter(None, needed)))
        return [group["weights"] for group in groups]

    def _of_these_codes(self, stated: list[Config], codes: Field, is_float: bool) -> list[Config]:
        kind = "float" if is_float else "int"
        any_width = not (is_float or codes.table)
        fitting = [
            args
            for args in stated
            if args.get("type") == kind
            and args.get("num_bits") in (range(2, 9) if any_width else [codes.bits])
        ]
        if stated and not fitting:
            raise self.misfit(f"it does not state the {kind}{codes.bits} of '{self.codes_name}'")
        return fitting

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

    def _zeros(
        self, weight: str, codes: Field, scales: Tensor, stated: list[Config]
    ) -> Field | None:
        symmetric = [args.get("symmetric") is not False for args in stated]
        if not self.has(name := f"{weight}_zero_point"):
            if stated and not any(symmetric):
                raise self.misfit(f"it is asymmetric, but there is no '{name}'")
            return None
        stored = self.take(name, "int", "float", "bfloat", "uint8")
        rows, columns = matrix_shape(scales.shape)
        if stored.dtype.name == "int32" and codes.table:
            self.take(name, "int32", shape=(-(-rows * codes.bits // 32), columns))
            zeros = Field(stored.permuted((1, 0)), codes.table, transposed=True)
        else:
            zeros = Field(self.reshaped(self.sized(stored, scales.size, name), (rows, columns)))
        # Older releases saved zeros for a symmetric scheme, which a loader may drop unharmed.
        if stated and all(symmetric) and not zeros.is_all(0, (rows, columns)):
            raise self.misfit(f"it is symmetric, but '{name}' has zero points")
        return zeros
