"""Looking past the nodes that only convert or quantise.

Each quantised operator is first rewritten as its float operator between DequantizeLinear and
QuantizeLinear, so that only those two, and Cast, remain to be looked past.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.settings.onnx.flow import Operation, Value, Web
from tensorctl_engine.analysis.diff.settings.setting import Setting
from tensorctl_engine.core.workspace import Array

FLOAT_TYPE_CODES = (1, 10, 11, 16)
_LONGEST_CHAIN = 16
# The attributes that only say how a weight is stored.
_OF_STORAGE = ("K", "N", "bits", "block_size", "accuracy_level", "quantize_axis", "opset")


class _Quantized(NamedTuple):
    type: str  # of its float operator
    # The positions among its inputs. Each operand has its scale and its zero point after it.
    operands: tuple[int, ...]
    result_scale: int | None = None
    bias: int | None = None


_UNARY = ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "Softmax")
_QUANTIZED = {
    "QLinearMatMul": _Quantized("MatMul", operands=(0, 3), result_scale=6),
    "QLinearAdd": _Quantized("Add", operands=(0, 3), result_scale=6),
    "QLinearMul": _Quantized("Mul", operands=(0, 3), result_scale=6),
    "QLinearConv": _Quantized("Conv", operands=(0, 3), result_scale=6, bias=8),
    "QGemm": _Quantized("Gemm", operands=(0, 3), result_scale=7, bias=6),
    **{f"QLinear{name}": _Quantized(name, operands=(0,), result_scale=3) for name in _UNARY},
}


def as_floats(web: Web) -> set[Operation]:
    """Rewrite `web` in place, and give the operations that then only pass their input on."""
    for rewrite in (_rewrite_quantized, _rewrite_integer_product, _join_bias, _split_gemm):
        for operation in list(web.operations):
            rewrite(operation, web)
    return {
        operation
        for operation in web.operations
        if operation.type in ("QuantizeLinear", "DequantizeLinear")
        or (operation.type == "Cast" and operation.attributes.get("to") in FLOAT_TYPE_CODES)
    }


def unequal_scales(web: Web) -> Iterator[Setting]:
    """Activations that are decoded with another scale or zero point than they were encoded with."""
    for decoder in web.operations:
        if decoder.type != "DequantizeLinear":
            continue
        encoder = _maker(decoder.input(0))
        for _ in range(_LONGEST_CHAIN):  # codes may be reshaped or pooled on their way
            if encoder and encoder.type != "QuantizeLinear":
                encoder = _maker(encoder.input(0))
        if encoder and encoder.type == "QuantizeLinear":
            yield from unequal_grids(decoder, encoder)


def unequal_grids(ours: Operation, theirs: Operation) -> Iterator[Setting]:
    """Of two nodes that quantise or dequantise."""
    for position, part in ((1, "scale"), (2, "zero point")):
        one, other = _numbers(ours.input(position)), _numbers(theirs.input(position))
        if one.shape != other.shape or not np.allclose(one, other, rtol=1e-6, atol=0):
            shown = (
                each[0] if len(each) == 1 else each[:8] for each in (one.tolist(), other.tolist())
            )
            yield Setting(f"node {ours.name}", next(shown), next(shown), False, part=part)


def decoded(codes: Array, dequantizer: Operation) -> tuple[Array, float] | None:
    """The values, and the step between two codes. None unless one scale serves all."""
    scale, zero = _numbers(dequantizer.input(1)), _numbers(dequantizer.input(2))
    if scale.size != 1 or zero.size != 1 or not np.isfinite([scale, zero]).all():
        return None
    return (codes.astype(np.float64) - zero[0]) * scale[0], float(scale[0])


def clamps_for(quantizer: Operation, activation: Operation) -> bool:
    """Whether the codes' range lies within a Relu's or a Clip's, so that a quantiser drops that."""
    zero = quantizer.input(2)
    dtype = zero.constant.tensor.dtype if zero and zero.constant else None
    if activation.type not in ("Relu", "Clip") or not dtype or dtype.kind not in ("int", "uint"):
        return False
    limits = np.iinfo(dtype.numpy)
    if not (found := decoded(np.array([limits.min, limits.max]), quantizer)):
        return False
    (lowest, highest), step = found
    low = activation.attributes.get("min", 0.0 if activation.type == "Relu" else -np.inf)
    high = activation.attributes.get("max", np.inf)
    low = _numbers(activation.input(1))[0] if activation.input(1) else low
    high = _numbers(activation.input(2))[0] if activation.input(2) else high
    return bool(lowest >= low - step / 2 and highest <= high + step / 2)


def _numbers(value: Value | None) -> Array:
    """A constant's elements. One that is left out is 0, and one that is computed is infinite."""
    if value is None:
        return np.zeros(1)
    if value.constant is None or not value.constant.tensor.size:
        return np.full(1, np.inf)
    return value.constant.tensor.numpy().astype(np.float64).reshape(-1)


def _maker(value: Value | None, *types: str) -> Operation | None:
    maker = value.maker if value else None
    return maker if maker and (not types or maker.type in types) else None


def _added(web: Web, operation: Operation) -> Value:
    web.operations.append(operation)
    return Value(operation.name, operation)


def _become(operation: Operation, kind: str, inputs: list[Value | None]) -> None:
    operation.type, operation.domain, operation.inputs = kind, "", inputs


def _rewrite_quantized(node: Operation, web: Web) -> None:
    def dequantized(*positions: int | None) -> Value:
        inputs = [node.input(at) for at in positions]
        return _added(web, Operation(node.name, "DequantizeLinear", inputs=inputs))

    row = _QUANTIZED.get(node.type)
    if node.type == "QLinearConcat":
        row = _Quantized("Concat", tuple(range(2, len(node.inputs), 3)), result_scale=0)
    attributes = {key: value for key, value in node.attributes.items() if key not in _OF_STORAGE}
    inputs: list[Value | None]
    if row:
        inputs = [dequantized(at, at + 1, at + 2) for at in row.operands]
        inputs += [dequantized(row.bias)] if node.input(row.bias) else []
        if row.result_scale is not None and (scale := node.input(row.result_scale)):
            result = _added(web, Operation(node.name, row.type, "", attributes, inputs))
            _become(node, "QuantizeLinear", [result, scale, node.input(row.result_scale + 1)])
        else:
            _become(node, row.type, inputs)
    elif node.type in ("MatMulNBits", "DynamicQuantizeMatMul"):
        bias = node.input(5 if node.type == "MatMulNBits" else 4)
        inputs = [node.input(0), dequantized(1, 2, 3)]
        if bias:
            inputs = [_added(web, Operation(node.name, "MatMul", inputs=inputs)), bias]
        node.attributes = {}
        _become(node, "Add" if bias else "MatMul", inputs)
    elif node.type == "GatherBlockQuantized":
        node.attributes = {"axis": attributes.get("gather_axis", 0)}
        _become(node, "Gather", [dequantized(0, 2, 3), node.input(1)])


def _rewrite_integer_product(node: Operation, web: Web) -> None:
    """Dynamic quantisation multiplies codes, and then their product by both scales."""
    if node.type != "Mul" or len(node.inputs) != 2:
        return
    for result, factor in (node.inputs, node.inputs[::-1]):
        cast, scaling = _maker(result, "Cast"), _maker(factor, "Mul")
        product = cast and _maker(cast.input(0), "MatMulInteger", "ConvInteger")
        if cast and product and scaling and cast.attributes.get("to") in FLOAT_TYPE_CODES:
            break
    else:
        return
    scales = [(scale.maker, scale.position) for scale in scaling.inputs if scale and scale.maker]
    inputs: list[Value | None] = []
    for position in (0, 1):
        codes, zero = product.input(position), product.input(position + 2)
        if quantizer := _maker(codes, "DynamicQuantizeLinear"):
            if (quantizer, 1) not in scales or not zero or zero[1:3] != (quantizer, 2):
                return
            scales.remove((quantizer, 1))
            inputs.append(quantizer.input(0))
        else:
            scale = next((each for each in scaling.inputs if each and each.constant), None)
            inputs.append(
                _added(web, Operation(node.name, "DequantizeLinear", inputs=[codes, scale, zero]))
            )
    if not scales:
        node.name, node.attributes = product.name, product.attributes
        _become(node, product.type.removesuffix("Integer"), inputs)


def _join_bias(node: Operation, web: Web) -> None:
    """ConvInteger takes no bias, so a quantiser adds it afterwards, along the channels."""
    convolution, reshape = _maker(node.input(0), "Conv"), _maker(node.input(1), "Reshape")
    if node.type == "Add" and convolution and reshape and len(convolution.inputs) == 2:
        is_quantized = _maker(convolution.input(1), "DequantizeLinear")
        shape = _numbers(reshape.input(1)).tolist()
        if is_quantized and shape[:2] == [1, -1] and set(shape[2:]) == {1}:
            node.name, node.attributes = convolution.name, convolution.attributes
            _become(node, "Conv", [*convolution.inputs, reshape.input(0)])


def _split_gemm(node: Operation, web: Web) -> None:
    """As a dynamic quantiser does. Only a MatMul that was a Gemm states `transB`."""
    if node.type != "Gemm":
        return
    attributes = {"transB": 0, **node.attributes}
    beta = attributes.pop("beta", 1.0)
    if bias := node.input(2):
        product = _added(web, Operation(node.name, "MatMul", "", attributes, node.inputs[:2]))
        node.attributes = {"beta": beta}
        _become(node, "Add", [product, bias])
    else:
        node.attributes = attributes
        _become(node, "MatMul", node.inputs[:2])
