"""MXFP4 as in the experts of gpt-oss."""

from __future__ import annotations

from collections.abc import Mapping

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.encoding import Encoder
from tensorctl_engine.formats.encodings.fields import FP4_TABLE, Field
from tensorctl_engine.formats.encodings.levels import FP4_LEVELS
from tensorctl_engine.formats.encodings.scaled import E8M0, Parts, Scaled
from tensorctl_engine.formats.encodings.scheme import Scheme, is_bytes
from tensorctl_engine.formats.encodings.storage import decoded_tensor


class Mxfp4Blocks(Scheme):
    """`X_blocks`, whose last axis is the 16 bytes of a block, and `X_scales`."""

    methods = ("mxfp4",)

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        weight = name.removesuffix("_blocks")
        found = weight != name and f"{weight}_scales" in tensors and is_bytes(tensors[name])
        return weight if found else None

    def join(self, weight: str) -> Tensor:
        scales = self.take_scales(f"{weight}_scales")
        if scales.dtype != E8M0 or len(scales.shape) < 2:
            raise self.refusal("its scales are not a matrix of powers of two")
        blocks = self.take(self.codes_name, "uint8", shape=(*scales.shape, 16))
        rows, groups = self.matrix(scales).shape
        codes = Field(self.reshaped(blocks, (rows, 16 * groups)), FP4_TABLE)
        shape = *scales.shape[:-1], 32 * groups
        parts = Parts(codes, Field(self.matrix(scales)))
        decoded = decoded_tensor(Scaled("MXFP4", shape, (1, 32), parts, FP4_LEVELS, Encoder.RANGE))
        # A stack of experts is stored with each one turned, as transformers reads it.
        return decoded.permuted((0, 2, 1)) if len(shape) == 3 else decoded
