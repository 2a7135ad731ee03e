"""ONNX graphs from PyTorch's exporter, as ONNX Runtime converts and optimises them."""

import logging
import warnings
from functools import cache

import numpy as np
import pytest

pytestmark = pytest.mark.real

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")

SHAPE = (1, 3, 8, 8)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 3, padding=1)
        self.positions = torch.nn.Embedding(8, 64)
        self.norm = torch.nn.LayerNorm(64, eps=1e-12)
        self.query, self.key = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
        self.act = torch.nn.LeakyReLU(0.1)
        self.head = torch.nn.Linear(64, 64)
        torch.nn.init.normal_(self.norm.weight)
        torch.nn.init.normal_(self.norm.bias)

    def forward(self, x):
        x = self.conv(x).relu().flatten(2)
        x = self.norm(x + self.positions(x.argmax(-1) % 8))
        scores = self.query(x) @ self.key(x).transpose(1, 2) * 0.125
        x = self.act(scores.softmax(-1) @ x)
        return self.head(x.mean(1))


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [np.random.default_rng(n).normal(size=SHAPE).astype("f") for n in range(4)]

    def get_next(self):
        return {"x": self.left.pop()} if self.left else None


def to_float16(source, target):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def to_4_bits(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def statically(layout):
    return lambda source, target: quantization.quantize_static(
        source, target, Samples(), quant_format=quantization.QuantFormat[layout]
    )


def optimize(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


CONVERSIONS = {
    "float16": (to_float16, "--cast"),
    "dynamic": (quantization.quantize_dynamic, "--dequantize"),
    "4 bits": (to_4_bits, "--dequantize"),
    "QDQ": (statically("QDQ"), "--dequantize"),
    "QOperator": (statically("QOperator"), "--dequantize"),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "output_names": ["y"], "opset_version": 17}
        inputs = (torch.randn(SHAPE),)
        torch.onnx.export(Network().eval(), inputs, folder / "float.onnx", dynamo=False, **names)

    @cache
    def path(kind):
        if kind != "float":
            logging.disable()
            convert = optimize if kind == "optimized" else CONVERSIONS[kind][0]
            convert(str(folder / "float.onnx"), str(folder / f"{kind}.onnx"))
            logging.disable(logging.NOTSET)
        return folder / f"{kind}.onnx"

    return path


def node_of(model, ending):
    return next(node for node in model.graph.node if node.op_type.endswith(ending))


def attribute_of(node, name):
    return next(attribute for attribute in node.attribute if attribute.name == name)


def with_another_slope(model):
    attribute_of(node_of(model, "LeakyRelu"), "alpha").f = 0.01


def with_another_axis(model):
    attribute_of(node_of(model, "Softmax"), "axis").i = 1


def with_other_padding(model):
    convolution = next(node for node in model.graph.node if "Conv" in node.op_type)
    attribute_of(convolution, "pads").ints[:] = [2, 2, 0, 0]


def with_another_operator(model):
    node_of(model, "ReduceMean").op_type = "ReduceMax"


FAULTS = {
    with_another_slope: "alpha 0.01, expected 0.1",
    with_another_axis: "axis 1, expected -1",
    with_other_padding: "pads [2, 2, 0, 0], expected [1, 1, 1, 1]",
    with_another_operator: "type ReduceMax, expected ReduceMean",
}


def changed(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, "changed.onnx")
    return "changed.onnx"


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_a_conversion_is_looked_past_and_a_fault_within_it_is_not(kind, made, cli):
    flag = CONVERSIONS[kind][1]
    if_static = ["--skip", "calibration"] if kind in ("QDQ", "QOperator") else []
    right = cli("diff", made(kind), made("float"), flag, *if_static)
    assert right.code == 0, right.out + right.err
    assert "settings agree" in right.out
    for fault, words in FAULTS.items():
        wrong = cli("diff", changed(made(kind), fault), made("float"), flag)
        assert wrong.code == 1, wrong.err
        assert words in wrong.out


def test_a_calibration_that_ruins_the_model_does_not_pass(made, cli):
    faint = Samples()
    faint.left = [sample / 100 for sample in faint.left]
    quantization.quantize_static(made("float"), "clipped.onnx", faint)
    exact, healthy, clipped = (
        onnxruntime.InferenceSession(path).run(None, Samples().get_next())[0]
        for path in (made("float"), made("QDQ"), "clipped.onnx")
    )
    assert np.linalg.norm(clipped - exact) > 3 * np.linalg.norm(healthy - exact)
    outcome = cli("diff", "clipped.onnx", made("float"))
    assert (outcome.code, "--skip 'calibration'" in outcome.err) == (2, True)


def test_a_quantised_graph_needs_no_option_and_a_float16_one_says_which_to_give(made, cli):
    assert cli("diff", made("dynamic"), made("float")).code == 0
    outcome = cli("diff", made("float16"), made("float"))
    assert outcome.code == 2
    assert "--cast" in outcome.err


def test_an_optimised_graph_has_no_verdict(made, cli):
    outcome = cli("diff", made("optimized"), made("float"))
    assert outcome.code == 2
    assert "--skip graph" in outcome.err


def test_an_activation_that_is_decoded_with_another_scale_fails(made, cli):
    def mix_up(model):
        decoders = [node for node in model.graph.node if node.op_type == "DequantizeLinear"]
        decoders[-1].input[1] = "x_scale"

    outcome = cli("diff", changed(made("QDQ"), mix_up), made("float"), "--dequantize")
    assert outcome.code == 1
    assert ": scale " in outcome.out


def test_two_quantised_models_must_have_the_same_activation_scales(made, cli):
    def double(model):
        scale = next(each for each in model.graph.initializer if each.name == "x_scale")
        scale.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * 2, "x_scale")
        )

    for flags in ([], ["--dequantize"]):
        assert cli("diff", made("QDQ"), made("QDQ"), *flags).code == 0
        assert cli("diff", changed(made("QDQ"), double), made("QDQ"), *flags).code == 1
