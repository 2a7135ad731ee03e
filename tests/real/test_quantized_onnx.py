"""ONNX Runtime's quantisers, each with a right export and a wrong one."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node

from tests.real.quantizers import diff

pytestmark = pytest.mark.real
quantization = pytest.importorskip("onnxruntime.quantization")
Type, Format = quantization.QuantType, quantization.QuantFormat

SHAPES = {
    "conv.weight": (8, 3, 3, 3),
    "conv.bias": (8,),
    "up.weight": (8, 8, 2, 2),
    "fc.weight": (64, 200),
    "fc.bias": (64,),
    "table": (20, 64),
    "square": (64, 64),
    "head": (64, 10),
}
NODES = [
    make_node("Conv", ["x", "conv.weight", "conv.bias"], ["c"], "conv"),
    make_node("ConvTranspose", ["c", "up.weight"], ["u"], "up"),
    make_node("Flatten", ["u"], ["f"], "flat"),
    make_node("Gemm", ["f", "fc.weight", "fc.bias"], ["g"], "fc", transB=1),
    make_node("Gather", ["table", "ids"], ["e"], "embed"),
    make_node("Add", ["g", "e"], ["a"], "add"),
    make_node("MatMul", ["a", "square"], ["m"], "mix"),
    make_node("MatMul", ["m", "head"], ["y"], "out"),
]


def save_model(path, tuned=None):
    chance, tensors = np.random.default_rng(0), []
    for name, shape in SHAPES.items():
        values = 0.1 * chance.standard_t(5, shape)
        if name == tuned:
            values += np.random.default_rng(1).normal(0, 0.01, shape)
        tensors.append(numpy_helper.from_array(values.astype(np.float32), name))
    floats, port = onnx.TensorProto.FLOAT, helper.make_tensor_value_info
    inputs = [port("x", floats, [1, 3, 6, 6]), port("ids", onnx.TensorProto.INT64, [1])]
    graph = helper.make_graph(NODES, "net", inputs, [port("y", floats, [1, 10])], tensors)
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        images = np.random.default_rng(0).standard_normal((4, 1, 3, 6, 6), np.float32)
        self._left = iter({"x": x, "ids": np.array([n])} for n, x in enumerate(images))

    def get_next(self):
        return next(self._left, None)


def dynamic(**options):
    return lambda source, target: quantization.quantize_dynamic(source, target, **options)


def static(**options):
    return lambda source, target: quantization.quantize_static(source, target, Samples(), **options)


def n_bits(**options):
    def quantize(source, target):
        from onnxruntime.quantization import matmul_nbits_quantizer as library

        config = library.DefaultWeightOnlyQuantConfig(block_size=32, **options)
        tool = library.MatMulNBitsQuantizer(str(source), bits=config.bits, algo_config=config)
        tool.process()
        tool.model.save_model_to_file(str(target))

    return quantize


QUANTIZERS = {
    "dynamic": dynamic(),
    "dynamic uint8": dynamic(weight_type=Type.QUInt8),
    "dynamic per channel": dynamic(per_channel=True, reduce_range=True),
    "qdq": static(),
    "qdq per channel": static(per_channel=True),
    "qdq int4": static(per_channel=True, weight_type=Type.QInt4),
    "qdq with float weights": static(extra_options={"AddQDQPairToWeight": True}),
    "operators": static(quant_format=Format.QOperator, activation_type=Type.QUInt8),
    "operators per channel": static(
        quant_format=Format.QOperator, activation_type=Type.QUInt8, per_channel=True
    ),
    **{f"{bits} bits": n_bits(bits=bits) for bits in (2, 4, 8)},
    **{f"{bits} bits symmetric": n_bits(bits=bits, is_symmetric=True) for bits in (2, 4, 8)},
    "4 bits qdq": n_bits(quant_format=Format.QDQ),
    "4 bits qdq symmetric": n_bits(quant_format=Format.QDQ, is_symmetric=True),
    "4 bits and a table": n_bits(op_types_to_quantize=("MatMul", "Gather")),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_right_export_passes_and_one_of_a_fine_tune_fails(cli, tmp_path, name):
    original, export = save_model(tmp_path / "original.onnx"), tmp_path / "export.onnx"
    QUANTIZERS[name](original, export)
    if_static = ["--skip", "calibration"] if name.startswith(("qdq", "operators")) else []
    status, rows, causes = diff(cli, export, original, *if_static)
    assert (causes, status) == ({}, 0)
    assert set(rows) == set(SHAPES)
    assert rows["square"]["verdict"] == "quantized"

    QUANTIZERS[name](save_model(tmp_path / "tuned.onnx", tuned="square"), export)
    status, _, causes = diff(cli, export, original)
    assert (set(causes), status) == ({"square"}, 1)
    assert causes["square"]["kind"] == "encoding"
