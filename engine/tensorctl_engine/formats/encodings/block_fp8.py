"""fp8 with a scale for each block of rows and columns, as in DeepSeek's models."""

from __future__ import annotations

from collections.abc import Mapping

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.scaled import Field, Scaled, float_rounding
from tensorctl_engine.formats.encodings.scheme import Scheme, encoding_name, is_bytes
from tensorctl_engine.formats.encodings.storage import decoded_tensor


class BlockFp8(Scheme):
    """`X` and `X_scale_inv`, which multiplies, despite its name."""

    methods = ("fp8", "mxfp8")

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        return name if f"{name}_scale_inv" in tensors and is_bytes(tensors[name]) else None

    def join(self, weight: str) -> Tensor:
        codes, scales = self.take(weight, "float8"), self.take_scales(f"{weight}_scale_inv")
        scales = self.oriented(scales, codes.shape)
        block = self.config.get("weight_block_size")
        stated = [self.block(block, "weight_block_size")] if block and scales.size > 1 else []
        group = self.group(codes.shape, scales.shape, stated)
        name = encoding_name("fp8", scales.dtype, stated[0] if stated else group, codes.shape)
        parts = Field(self.matrix(codes)), Field(self.matrix(scales)), None
        rounding = float_rounding(codes.dtype, scales.dtype)
        return decoded_tensor(Scaled(name, codes.shape, group, *parts, rounding))
