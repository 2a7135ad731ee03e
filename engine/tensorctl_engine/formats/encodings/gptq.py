"""GPTQ and AWQ. Both are calibrated, and both store `qweight`, `qzeros` and `scales`."""

from __future__ import annotations

from collections.abc import Mapping

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.scaled import Field, Scaled
from tensorctl_engine.formats.encodings.scheme import Scheme, encoding_name
from tensorctl_engine.formats.encodings.storage import decoded_tensor

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


class Gptq(Scheme):
    """A word holds some inputs in GPTQ, and some outputs in AWQ. Both give [outputs, inputs]."""

    methods = ("gptq", "awq")

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        stem = name.removesuffix("qweight")
        return f"{stem}weight" if stem != name and f"{stem}scales" in tensors else None

    def join(self, weight: str) -> Tensor:
        stem = weight.removesuffix("weight")
        codes, zeros = self.take(self.codes_name, "int32"), self.take(f"{stem}qzeros", "int32")
        scales = self.take(f"{stem}scales", "float", "bfloat")
        if any(len(part.shape) != 2 for part in (codes, zeros, scales)):
            raise self.refusal("its parts are not all matrices")
        groups, outputs = scales.shape
        bits = self.config.get("bits", 32 * zeros.shape[1] // outputs)
        if type(bits) is not int or bits not in (2, 3, 4, 8):
            raise self.refusal(f"codes of {bits!r} bits are not known")
        self.take(f"{stem}qzeros", "int32", shape=(groups, -(-outputs * bits // 32)))
        method = self.config.get("quant_method", "gptq" if codes.shape[1] == outputs else "awq")
        if method == "awq":
            return self._awq(Field(codes, bits, _AWQ_ORDER), zeros, scales)
        return self._gptq(stem, Field(codes.permuted((1, 0)), bits), zeros, scales)

    def _gptq(self, stem: str, codes: Field, zeros: Tensor, scales: Tensor) -> Tensor:
        groups, outputs = scales.shape
        layout = self.config.get("checkpoint_format", self.config.get("format", "gptq"))
        if layout not in ("gptq", "gptq_v2") or self.config.get("is_marlin_format"):
            raise self.refusal(f"the checkpoint_format {layout!r} is not known")
        if not self.config:
            self.note = "with no config.json, GPTQ zero points are read as version 1 stores them"
        inputs, spare = divmod(32 * codes.tensor.shape[1], codes.bits)
        if spare or codes.tensor.shape[0] != outputs:
            raise self.refusal(f"its words do not hold {outputs:,} rows of {codes.bits}-bit codes")
        column_groups = None
        if self.has(index := f"{stem}g_idx"):
            column_groups = self.take_column_groups(index, inputs, groups)
        shape, group = (outputs, inputs), (1, self._group_size(inputs, groups))
        # Version 1 stores each zero point less one.
        offsets = Field(zeros, codes.bits, bias=int(layout == "gptq"), transposed=True)
        name = encoding_name(f"GPTQ int{codes.bits}", scales.dtype, group, shape)
        parts = codes, Field(scales, transposed=True), offsets
        return decoded_tensor(Scaled(name, shape, group, *parts, None, column_groups))

    def _awq(self, codes: Field, zeros: Tensor, scales: Tensor) -> Tensor:
        (groups, outputs), (inputs, words) = scales.shape, codes.tensor.shape
        version = str(self.config.get("version", "gemm")).lower()
        if version != "gemm" or codes.bits != 4 or 8 * words != outputs:
            raise self.refusal("of AWQ's layouts, only 4-bit 'gemm' is known")
        size = self._group_size(inputs, groups)
        name = encoding_name("AWQ int4", scales.dtype, (1, size), (outputs, inputs))
        parts = codes, Field(scales), codes._replace(tensor=zeros)
        encoding = Scaled(name, (inputs, outputs), (size, 1), *parts, None)
        return decoded_tensor(encoding).permuted((1, 0))

    def _group_size(self, inputs: int, groups: int) -> int:
        size = self.config.get("group_size", -1)
        # Each layer may have a size of its own, under `dynamic`.
        free = size == -1 or self.config.get("dynamic")
        stated = [] if free else [(1, self.count(size, "group_size"))]
        return self.group((1, inputs), (1, groups), stated)[1]
