"""GPTQ and AWQ. Both are calibrated, and both store `qweight`, `qzeros` and `scales`."""

from __future__ import annotations

from collections.abc import Mapping

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.encoding import Encoder
from tensorctl_engine.formats.encodings.fields import Field, counting
from tensorctl_engine.formats.encodings.levels import integer_levels
from tensorctl_engine.formats.encodings.scaled import Parts, Scaled
from tensorctl_engine.formats.encodings.scheme import Scheme, encoding_name, layer_of
from tensorctl_engine.formats.encodings.storage import decoded_tensor

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_ONES_OF_A_WORD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class Gptq(Scheme):
    """A word holds some inputs in GPTQ, and some outputs in AWQ. Both give [outputs, inputs]."""

    methods = ("gptq", "awq")

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        stem = name.removesuffix("qweight")
        return f"{stem}weight" if stem != name and f"{stem}scales" in tensors else None

    def join(self, weight: str) -> Tensor:
        stem = weight.removesuffix("weight")
        self.config = {**self.config, **(self.targets.overrides_of(layer_of(weight)) or {})}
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
            return self._awq(Field(codes, counting(bits), _AWQ_ORDER), zeros, scales)
        return self._gptq(stem, Field(codes.permuted((1, 0)), counting(bits)), zeros, scales)

    def _gptq(self, stem: str, codes: Field, stored_zeros: Tensor, scales: Tensor) -> Tensor:
        (groups, outputs), bits = scales.shape, codes.bits
        zeros = self._gptq_zeros(Field(stored_zeros, codes.table, transposed=True))
        inputs, spare = divmod(32 * codes.tensor.shape[1], bits)
        if spare or codes.tensor.shape[0] != outputs:
            raise self.refusal(f"its words do not hold {outputs:,} rows of {bits}-bit codes")
        if self.config.get("sym") is True and not zeros.is_all(2 ** (bits - 1), (outputs, groups)):
            raise self.misfit(f"it is symmetric, but '{stem}qzeros' has other zero points")
        parts = Parts(codes, Field(scales, transposed=True), zeros)
        if self.has(index := f"{stem}g_idx"):
            parts = parts._replace(column_groups=self.take_column_groups(index, inputs, groups))
        shape, group = (outputs, inputs), (1, self._group_size(inputs, groups))
        name = encoding_name(f"GPTQ int{bits}", scales.dtype, group, shape)
        levels = integer_levels(bits, signed=False)
        return decoded_tensor(Scaled(name, shape, group, parts, levels, Encoder.CALIBRATED))

    def _gptq_zeros(self, stored: Field) -> Field:
        """Version 1 stores each zero point less one, and writers differ in what 0 then becomes."""
        layout = self.config.get("checkpoint_format", self.config.get("format", "gptq"))
        if layout not in ("gptq", "gptq_v2") or self.config.get("is_marlin_format"):
            raise self.refusal(f"the checkpoint_format {layout!r} is not known")
        if not self.config:
            self.note = "with no config.json, GPTQ zero points are read as version 1 stores them"
        if layout == "gptq_v2":
            return stored
        # GPTQModel subtracts from whole words, so that a 0 borrows from its neighbour.
        if "gptqmodel" in str(self.config.get("meta")).lower() and stored.bits in _ONES_OF_A_WORD:
            return stored._replace(added_to_words=_ONES_OF_A_WORD[stored.bits])
        return stored._replace(table=(*stored.table[1:], 0))

    def _awq(self, codes: Field, zeros: Tensor, scales: Tensor) -> Tensor:
        (groups, outputs), (inputs, words) = scales.shape, codes.tensor.shape
        version = str(self.config.get("version", "gemm")).lower()
        if version != "gemm" or codes.bits != 4 or 8 * words != outputs:
            raise self.refusal("of AWQ's layouts, only 4-bit 'gemm' is known")
        size = self._group_size(inputs, groups)
        name = encoding_name("AWQ int4", scales.dtype, (1, size), (outputs, inputs))
        parts = Parts(codes, Field(scales), codes._replace(tensor=zeros))
        levels = integer_levels(4, signed=False)
        encoding = Scaled(name, (inputs, outputs), (size, 1), parts, levels, Encoder.CALIBRATED)
        return decoded_tensor(encoding).permuted((1, 0))

    def _group_size(self, inputs: int, groups: int) -> int:
        size = self.config.get("group_size", -1)
        stated = [] if size == -1 else [(1, self.count(size, "group_size"))]
        return self.group((1, inputs), (1, groups), stated)[1]
