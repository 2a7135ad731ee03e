"""Graphs made by hand. ONNX's reference evaluator says what each one decodes."""

import random

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from tensorctl_engine.analysis.diff.compare import compare
from tensorctl_engine.core.errors import FileError, TensorctlError
from tensorctl_engine.core.tensor import share_array
from tensorctl_engine.formats import open_checkpoint
from tensorctl_engine.formats.encodings.activations import activation_parameters
from tensorctl_engine.formats.encodings.dequantize import decoded_sides, dequantize

FP8 = ml_dtypes.float8_e4m3fn
MICROSOFT = {"domain": "com.microsoft"}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def model_of(nodes, constants):
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    return helper.make_model(helper.make_graph(nodes, "g", [], [output], tensors))


@pytest.fixture
def opened(tmp_path):
    def open_model(nodes, constants, name="model.onnx"):
        onnx.save(model_of(nodes, constants), tmp_path / name)
        return open_checkpoint(str(tmp_path / name))

    return open_model


def by_name(checkpoint):
    return {saved.name: saved for saved in checkpoint.tensors}


def rounded(weight, axis=None, block=0, codes="int8"):
    """Codes, scales and zero points, under names that say nothing."""
    limits = ml_dtypes.iinfo(codes)
    if block:
        starts = np.arange(0, weight.shape[axis], block)
        low, high = (end.reduceat(weight, starts, axis) for end in (np.minimum, np.maximum))
    else:
        others = tuple(n for n in range(weight.ndim) if axis is None or n != axis % weight.ndim)
        low, high = weight.min(others, keepdims=True), weight.max(others, keepdims=True)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    scale = (high - low) / np.float32(limits.max - limits.min)
    zero = np.rint(limits.min - low / scale)
    spread = scale, zero
    if block:
        spread = [each.take(np.arange(weight.shape[axis]) // block, axis) for each in spread]
    else:
        scale, zero = scale.squeeze(), zero.squeeze()
    values = (np.rint(weight / spread[0]) + spread[1]).clip(limits.min, limits.max)
    return {"w": values.astype(codes), "s": scale, "z": zero.astype(codes)}


@pytest.mark.parametrize("codes", ["int8", "uint8", "int4", "uint4", "int16"])
@pytest.mark.parametrize(
    ("shape", "axis", "block"),
    [
        *(((24, 24), axis, block) for axis in (0, 1) for block in (0, 8, 16)),
        *(((6, 6, 6, 6), axis, block) for axis in (0, 1, -1) for block in (0, 3)),
        ((24, 24), None, 0),
        ((40,), None, 0),
    ],
)
def test_dequantize_linear_follows_its_axis_and_block_size(opened, shape, axis, block, codes):
    weight = normal(*shape)
    parts = rounded(weight, axis, block, codes)
    node = make_node("DequantizeLinear", list(parts), ["y"], axis=axis or 0, block_size=block)
    (saved,) = dequantize(opened([node], parts)).tensors
    (truth,) = ReferenceEvaluator(model_of([node], parts)).run(None, {})
    np.testing.assert_array_equal(saved.tensor.numpy(), truth)
    assert saved.encoding.name.startswith(codes)
    assert compare(saved.tensor, share_array(weight)).verdict == "quantized"
    assert not compare(saved.tensor, share_array(weight * 1.2)).passed


def test_a_square_weight_decoded_along_the_wrong_axis_fails(opened):
    parts = rounded(weight := normal(16, 16), axis=1)
    node = make_node("DequantizeLinear", list(parts), ["y"], axis=0)
    (saved,) = dequantize(opened([node], parts)).tensors
    assert not compare(saved.tensor, share_array(weight)).passed


def test_a_transpose_before_the_scales_moves_their_axis(opened):
    parts = rounded(weight := normal(16, 16), axis=0)
    nodes = [make_node("Transpose", ["w"], ["t"]), make_node("DequantizeLinear", [*"tsz"], ["y"])]
    (saved,) = dequantize(opened(nodes, parts)).tensors
    assert compare(saved.tensor, share_array(weight)).verdict == "quantized"


def test_weights_may_share_a_zero_point_and_take_the_names_that_they_had(opened):
    codes, scale = np.arange(6, dtype=np.int8).reshape(2, 3), np.float32(0.5)
    parts = {"a_quantized": codes, "b_q": codes, "s": scale, "t": 2 * scale, "z": np.int8(1)}
    nodes = [
        make_node("DequantizeLinear", ["a_quantized", "s", "z"], ["a_DequantizeLinear_Output"]),
        make_node("DequantizeLinear", ["b_q", "t", "z"], ["b"]),
    ]
    decoded = {
        name: s.tensor.tolist() for name, s in by_name(dequantize(opened(nodes, parts))).items()
    }
    assert decoded == {"a": ((codes - 1) / 2).tolist(), "b": (codes - 1).tolist()}


@pytest.mark.parametrize("factor", [1, 30])
def test_a_float_weight_that_the_graph_rounds_is_judged_as_rounded(opened, factor):
    weight = normal(16, 16)
    parts = rounded(weight, axis=1) | {"w": weight}
    parts["s"] *= factor
    nodes = [
        make_node("QuantizeLinear", [*"wsz"], ["q"]),
        make_node("DequantizeLinear", [*"qsz"], ["y"]),
    ]
    (saved,) = dequantize(opened(nodes, parts)).tensors
    (truth,) = ReferenceEvaluator(model_of(nodes, parts)).run(None, {})
    np.testing.assert_array_equal(saved.tensor.numpy(), truth)
    assert compare(saved.tensor, share_array(weight)).passed == (factor == 1)


def integer_product(quantizer):
    return [
        quantizer,
        make_node("MatMulInteger", ["xq", "w", "xz", "z"], ["sum"]),
        make_node("Cast", ["sum"], ["floats"], to=onnx.TensorProto.FLOAT),
        make_node("Mul", ["xs", "s"], ["both"]),
        make_node("Mul", ["floats", "both"], ["y"]),
    ]


DYNAMIC = integer_product(make_node("DynamicQuantizeLinear", ["x"], ["xq", "xs", "xz"]))
STATIC = integer_product(make_node("QuantizeLinear", ["x", "xs", "xz"], ["xq"]))
ACTIVATION = {"xs": np.float32(0.1), "xz": np.uint8(3)}


@pytest.mark.parametrize(("nodes", "more"), [(DYNAMIC, {}), (STATIC, ACTIVATION)])
def test_an_integer_product_has_its_scale_after_it(opened, nodes, more):
    decoded = dequantize(opened(nodes, rounded(weight := normal(16, 16), axis=1) | more))
    assert compare(by_name(decoded)["w"].tensor, share_array(weight)).verdict == "quantized"
    assert activation_parameters(decoded) == set(more) == set(by_name(decoded)) - {"w"}


@pytest.mark.parametrize("input_scale", [0.1, 0.2])
def test_a_bias_is_scaled_by_its_input_and_its_weight(opened, input_scale):
    parts, bias = rounded(normal(8, 2, 3, 3), axis=0), normal(8)
    parts["b"] = np.rint(bias / parts["s"] / 0.1).astype(np.int32)
    parts |= ACTIVATION | {"xs": np.float32(input_scale)}
    node = make_node("QLinearConv", ["x", "xs", "xz", "w", "s", "z", "xs", "xz", "b"], ["y"])
    decoded = by_name(dequantize(opened([node], parts)))
    assert set(decoded) == {"w", "b", "xs", "xz"}
    assert compare(decoded["b"].tensor, share_array(bias)).passed == (input_scale == 0.1)


def packed(numbers, bits):
    numbers = np.pad(numbers, ((0, 0), (0, -numbers.shape[1] % (8 // bits))))
    shifted = numbers.reshape(len(numbers), -1, 8 // bits) << np.arange(0, 8, bits)
    return shifted.sum(axis=2).astype(np.uint8)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_mat_mul_n_bits_with_a_padded_last_block(opened, bits, has_zeros):
    chance = np.random.default_rng(0)
    codes, zeros = chance.integers(0, 2**bits, (5, 48)), chance.integers(0, 2**bits, (5, 3))
    parts = {"w_Q4": packed(codes, bits).reshape(5, 3, -1), "s": normal(15)}
    if has_zeros:
        parts["z"] = packed(zeros, bits).ravel()
    else:
        zeros[:] = 2 ** (bits - 1)
    node = make_node("MatMulNBits", ["x", *parts], ["y"], K=40, N=5, bits=bits, block_size=16)
    (saved,) = dequantize(opened([node], parts)).tensors
    truth = (codes - zeros.repeat(16, 1)).astype("f") * parts["s"].reshape(5, 3).repeat(16, 1)
    assert saved.name == "w"
    np.testing.assert_array_equal(saved.tensor.numpy(), truth[:, :40].T)


@pytest.mark.parametrize("was_transposed", [True, False])
def test_a_weight_is_turned_back_where_a_gemm_became_a_product(opened, was_transposed):
    weight = normal(16, 16)
    original = opened([make_node("Gemm", ["x", "w"], ["y"], transB=1)], {"w": weight}, "f.onnx")
    export = opened(DYNAMIC, rounded(weight.T if was_transposed else weight))
    ours, theirs = (by_name(side)["w"].tensor for side in decoded_sides(export, original))
    assert compare(ours, theirs).passed == was_transposed


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([make_node("MatMulBnb4", ["x", "w", "s"], ["y"], **MICROSOFT)], "feeds a MatMulBnb4"),
        ([make_node("Cast", ["w"], ["f"], to=1), make_node("Mul", [*"fs"], ["y"])], "feeds a Cast"),
        ([make_node("MatMulInteger", ["x", "w"], ["y"])], "no constant scale"),
        ([make_node("DequantizeLinear", ["w", "x"], ["y"])], "'x' is not a constant"),
        ([make_node("DequantizeLinear", [*"wsz"], ["y"], axis=2)], "no axis 2"),
        (
            [make_node("DequantizeLinear", [*"wsz"], [f"y{n}"], axis=n) for n in (0, 1)],
            "two nodes decode it in different ways",
        ),
        (
            [make_node("Gather", [*"wx"], ["g"]), make_node("DequantizeLinear", [*"gsz"], ["y"])],
            "goes through a Gather",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_codes_that_cannot_be_decoded_are_refused(opened, nodes, cause):
    with pytest.raises(FileError, match=cause):
        dequantize(opened(nodes, rounded(normal(16, 16), axis=1)))


def test_graphs_that_make_no_sense_decode_or_are_refused(opened):
    chance, refused = random.Random(0), 0
    operators = "DequantizeLinear", "MatMulNBits", "GatherBlockQuantized", "QLinearConv", "QGemm"
    shapes = (), (1,), (4,), (0,), (4, 4), (4, 1), (1, 4, 4), (2, 2)
    for _ in range(400):
        dtypes = "uint8", "uint8", "float32", "float32", "int32", "bool", FP8
        parts = {
            name: np.ones(chance.choice(shapes)).astype(chance.choice(dtypes)) for name in "abc"
        }
        keys = chance.sample(["axis", "block_size", "bits", "K", "N", "quantize_axis"], 3)
        attributes = {key: chance.choice([-1, 0, 1, 2, 4, 4, 1 << 40, 0.5]) for key in keys}
        inputs = chance.choices([*"aabbccx", ""], k=chance.randrange(10))
        node = make_node(
            chance.choice([*operators, "DynamicQuantizeLSTM"]), inputs, ["y"], **attributes
        )
        try:
            for saved in dequantize(opened([node], parts)).tensors:
                assert saved.tensor.numpy().shape == saved.tensor.shape
                compare(saved.tensor, share_array(np.ones(saved.tensor.shape, "f")), cast=True)
        except TensorctlError:
            refused += 1
    assert 0 < refused < 400
