"""torchao's integers and fp8, as it flattens them into safetensors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.formats.encodings.encoding import Encoder, Group
from tensorctl_engine.formats.encodings.fields import Field, counting
from tensorctl_engine.formats.encodings.levels import Levels, float_levels, integer_levels
from tensorctl_engine.formats.encodings.scaled import Parts, Scaled
from tensorctl_engine.formats.encodings.scheme import Scheme, encoding_name
from tensorctl_engine.formats.encodings.storage import decoded_tensor
from tensorctl_engine.io.validation import parse_json

_CODES = re.compile(r"(.*\.)_([^.]+)_qdata")
_SIGNED_NIBBLES = (*counting(3), *counting(3, start=-8))


class Torchao(Scheme):
    """`X._weight_qdata` and `X._weight_scale`, with their class in the file's metadata."""

    methods = ("torchao",)

    @classmethod
    def weight_name(cls, name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
        found = name.endswith("_qdata") and _CODES.fullmatch(name)
        return found[1] + found[2] if found else None

    def join(self, weight: str) -> Tensor:
        kind, attributes = self._described(weight)
        if kind == "Int4Tensor":
            return self._packed_int4(attributes)
        if kind not in ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor"):
            raise self.refusal(f"torchao's {kind} is not known")
        codes = self.take(self.codes_name, "float8" if kind == "Float8Tensor" else "int8")
        scales = self.take(self._part("scale"), "float", "bfloat")
        group = self._group(codes.shape, scales.shape, attributes)
        parts = Parts(Field(self.matrix(codes)), Field(self.matrix(scales)))
        if self.has(name := self._part("zero_point")):
            zeros = self.take(name, "int", "float", "bfloat", shape=scales.shape)
            parts = parts._replace(zeros=Field(self.matrix(zeros)))
        if codes.dtype.inexact:
            return self._decoded("fp8", codes.shape, group, parts, float_levels(codes.dtype))
        width = re.search(r"'int([1-8])'", str(attributes.get("target_dtype")))
        bits = int(width[1]) if width else 7 if attributes.get("reduce_range") else 8
        return self._decoded(f"int{bits}", codes.shape, group, parts, integer_levels(bits))

    def _packed_int4(self, attributes: dict[str, Any]) -> Tensor:
        """Its scales lie transposed, and what it calls zero points are added to the values."""
        packed = self.take(self.codes_name, "int8", "uint8")
        scales = self.take(self._part("scale"), "float", "bfloat")
        offsets = self.take(self._part("zero_point"), "float", "bfloat", shape=scales.shape)
        if len(packed.shape) != 2 or len(scales.shape) != 2:
            raise self.refusal("its parts are not all matrices")
        shape = packed.shape[0], 2 * packed.shape[1]
        parts = Parts(
            codes=Field(packed, _SIGNED_NIBBLES),
            scales=Field(scales, transposed=True),
            offsets=Field(offsets, transposed=True),
        )
        group = self._group(shape, scales.shape[::-1], attributes)
        return self._decoded("int4", shape, group, parts, integer_levels(4))

    def _decoded(
        self, codes: str, shape: Shape, group: Group, parts: Parts, levels: Levels
    ) -> Tensor:
        encoder = Encoder.TORCHAO
        if self.has(self._part("act_pre_scale")):  # AWQ and SmoothQuant move this into the weight
            encoder = Encoder.CALIBRATED
        elif "HQQ" in str(self.config):
            encoder = Encoder.SEARCH
        name = encoding_name(codes, parts.scales.tensor.dtype, group, shape)
        return decoded_tensor(Scaled(name, shape, group, parts, levels, encoder))

    def _part(self, word: str) -> str:
        return self.codes_name.removesuffix("qdata") + word

    def _described(self, weight: str) -> tuple[str, dict[str, Any]]:
        """The name of its class, and its attributes."""
        if isinstance(text := self.metadata.get(weight), str):
            match parse_json(text.encode(errors="replace"), self.file, f"the entry for '{weight}'"):
                case {"_type": str(kind), "_data": dict(attributes)}:
                    return kind, attributes
        raise self.refusal("the file's metadata does not say which of torchao's classes it is")

    def _group(self, shape: Shape, scales: Shape, attributes: dict[str, Any]) -> Group:
        block = attributes.get("block_size")
        stated = [self.block(block[-2:], "block_size")] if isinstance(block, list) else []
        return self.group(shape, scales, stated)
