"""MLX: affine integers of 2 to 8 bits, MXFP4, MXFP8 and NVFP4."""

from __future__ import annotations

from collections.abc import Mapping

from tensorctl_engine.backends.host.numerics import float32_table
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.encoding import Encoder
from tensorctl_engine.formats.encodings.fields import FP4_TABLE, Field, counting
from tensorctl_engine.formats.encodings.levels import FP4_LEVELS, float_levels, integer_levels
from tensorctl_engine.formats.encodings.scaled import E4M3, E8M0, Parts, Scaled
from tensorctl_engine.formats.encodings.scheme import Scheme, dtype_name, encoding_name, layer_of
from tensorctl_engine.formats.encodings.storage import decoded_tensor

# The bits of a code, and the size of a group.
_FLOAT_MODES = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
_AFFINE_BITS = (2, 3, 4, 5, 6, 8)


class Mlx(Scheme):
    """`X.weight` as words of codes, with `X.scales`, and `X.biases` if it is affine."""

    methods = ("mlx",)

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        is_words = name.endswith("weight") and dtype_name(tensors[name]) == "uint32"
        return name if is_words and f"{name.removesuffix('weight')}scales" in tensors else None

    def join(self, weight: str) -> Tensor:
        stem = weight.removesuffix("weight")
        mode, bits, size = self._stated(layer_of(weight))
        words = self.take(weight, "uint32")
        columns, spare = divmod(32 * self.matrix(words).shape[1], bits)
        shape = *words.shape[:-1], columns
        scales = self.take(f"{stem}scales", "float", "bfloat", "uint8")
        fits = not (spare or columns % size) and scales.shape == (*shape[:-1], columns // size)
        if not fits or scales.dtype.inexact != (mode == "affine"):
            raise self.misfit(f"'{weight}' is not {bits}-bit {mode} in groups of {size}")
        if mode == "affine":
            biases = self.take(f"{stem}biases", "float", "bfloat", shape=scales.shape)
            table, kind, levels = counting(bits), "uint", integer_levels(bits, signed=False)
            offsets = Field(self.matrix(biases))
        else:
            scales = scales.view(scales.layout, E4M3 if mode == "nvfp4" else E8M0)
            table = FP4_TABLE if bits == 4 else tuple(float32_table(E4M3).tolist())
            kind, levels, offsets = "fp", FP4_LEVELS if bits == 4 else float_levels(E4M3), None
        parts = Parts(Field(self.matrix(words), table), Field(self.matrix(scales)), offsets=offsets)
        name = encoding_name(f"{kind}{bits}", scales.dtype, (1, size), shape)
        return decoded_tensor(Scaled(name, shape, (1, size), parts, levels, Encoder.MLX))

    def _stated(self, layer: str) -> tuple[str, int, int]:
        """The mode, the bits and the group's size, which the shapes alone would leave in doubt."""
        if not self.config:
            raise self.refusal("no config.json beside it states the bits of MLX's codes")
        own = self.config.get(layer)
        stated = own if isinstance(own, dict) else self.config
        mode = str(stated.get("mode", "affine"))
        if mode != "affine" and mode not in _FLOAT_MODES:
            raise self.refusal(f"the mode '{mode}' is not known")
        default_bits, default_size = _FLOAT_MODES.get(mode, (4, 64))
        bits = self.count(stated.get("bits") or default_bits, "bits")
        size = self.count(stated.get("group_size") or default_size, "group_size")
        if bits not in _AFFINE_BITS or _FLOAT_MODES.get(mode, (bits, size)) != (bits, size):
            raise self.refusal(f"{bits}-bit {mode} in groups of {size} is not known")
        return mode, bits, size
