"""fp8 with a scale for each block of rows and columns, as in DeepSeek's models."""

from __future__ import annotations

from collections.abc import Mapping

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.encoding import Encoder
from tensorctl_engine.formats.encodings.fields import Field
from tensorctl_engine.formats.encodings.levels import float_levels
from tensorctl_engine.formats.encodings.scaled import Parts, Scaled
from tensorctl_engine.formats.encodings.scheme import Scheme, dtype_name, encoding_name
from tensorctl_engine.formats.encodings.storage import decoded_tensor


class BlockFp8(Scheme):
    """`X.weight` with `X.scale`, or `X.weight_scale_inv`, which multiplies despite its name."""

    methods = ("fp8", "mxfp8")

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        is_fp8 = dtype_name(tensors[name]).startswith("float8")
        return name if is_fp8 and any(each in tensors for each in _scale_names(name)) else None

    def join(self, weight: str) -> Tensor:
        codes, scales_name = (
            self.take(weight, "float8"),
            next(filter(self.has, _scale_names(weight))),
        )
        scales = self.oriented(self.take_scales(scales_name), codes.shape)
        self.require_input_scale(weight)
        block = self.config.get("weight_block_size")
        stated = [self.block(block, "weight_block_size")] if block and scales.size > 1 else []
        group = self.group(codes.shape, scales.shape, stated)
        name = encoding_name("fp8", scales.dtype, stated[0] if stated else group, codes.shape)
        parts = Parts(Field(self.matrix(codes)), Field(self.matrix(scales)))
        levels = float_levels(codes.dtype)
        return decoded_tensor(Scaled(name, codes.shape, group, parts, levels, Encoder.RANGE))


def _scale_names(weight: str) -> list[str]:
    names = [f"{weight}_scale_inv"]
    if weight.endswith(".weight"):
        names.append(weight.removesuffix("weight") + "scale")
    return names
