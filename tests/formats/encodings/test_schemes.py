import json
import random

import numpy as np
import pytest

from tensorctl_engine.core.errors import FileError, TensorctlError
from tensorctl_engine.formats import ReadOptions, open_checkpoint
from tensorctl_engine.formats.encodings.activations import activation_parameters
from tensorctl_engine.formats.encodings.dequantize import could_dequantize, dequantize
from tests.formats.encodings.exports import (
    DECODED,
    FOLDER,
    block_fp8,
    checkpoint_of,
    config_of,
    joined,
    metadata_of,
    opened,
    parts_of,
)

ENCODINGS = {
    "awq": "AWQ int4 group 32",
    "block_fp8": "fp8 block 16x16",
    "block_fp8_powers": "fp8 block 16x32",
    "bnb_fp4": "FP4 group 64",
    "bnb_int8": "int8 per row",
    "bnb_nf4": "NF4 group 64",
    "bnb_ragged": "NF4 group 64",
    "fp8_ragged": "fp8 block 24x24",
    "fp8_row": "fp8 per row",
    "fp8_tensor": "fp8 per tensor",
    "gpt_oss": "MXFP4",
    "gptq3": "GPTQ int3 group 32",
    "gptq4": "GPTQ int4 group 32",
    "gptq8": "GPTQ int8 group 32",
    **{f"gptqmodel{bits}": f"GPTQ int{bits} group 32" for bits in (2, 3, 4, 8)},
    "mlx3": "uint3 group 32",
    "mlx4": "uint4 group 32",
    "mlx_mxfp4": "MXFP4",
    "mlx_mxfp8": "MXFP8",
    "mlx_nvfp4": "NVFP4",
    "torchao_fp8": "fp8 per row",
    "torchao_int4": "int4 group 32",
    "torchao_int8": "int8 per row",
    "int3": "int3 group 32",
    "int4": "int4 group 32",
    "int4_asymmetric": "int4 group 32",
    "int8_packed": "int8 per row",
    "int8_row": "int8 per row",
    "int8_tensor": "int8 per tensor",
    "mxfp4": "MXFP4",
    "mxfp8": "MXFP8",
    "nvfp4": "NVFP4",
    "onnx_column": "int8 per column",
    "onnx_tensor": "uint8 per tensor",
    "torchao_mxfp4": "MXFP4",
    "torchao_mxfp8": "MXFP8",
}
# Their libraries multiply and add in another order, which moves the last bit.
IN_ANOTHER_ORDER = ("bnb_int8", "mlx3", "mlx4")
NEED_MORE_THAN_SHAPES = ("fp8_ragged", "mlx", "torchao", "gptqmodel")
CONFIGURED = [name for name in DECODED if (FOLDER / name / "config.json").exists()]


@pytest.mark.parametrize("export", DECODED)
def test_decoding_agrees_with_the_library(export):
    saved, truth = opened(export), DECODED[export].tensor.numpy()
    assert (saved.name, saved.encoding.name) == ("layer.weight", ENCODINGS[export])
    for key in (..., np.s_[..., 1::3, 5:14], np.s_[::-1, 9], np.s_[1, -1]):
        decoded = saved.tensor[key].numpy().astype(truth.dtype)
        if export in IN_ANOTHER_ORDER:
            np.testing.assert_allclose(decoded, truth[key], 1e-6, 1e-8)
        else:
            np.testing.assert_array_equal(decoded, truth[key])
    assert could_dequantize(open_checkpoint(str(FOLDER / export)))


@pytest.mark.parametrize(
    "export", [name for name in CONFIGURED if not name.startswith(NEED_MORE_THAN_SHAPES)]
)
def test_shapes_suffice_where_they_leave_no_doubt(export, tmp_path):
    saved = joined(parts_of(export), tmp_path)
    np.testing.assert_array_equal(saved.tensor.numpy(), opened(export).tensor.numpy())
    assert bool(saved.note) == export.startswith("gptq")


def test_stored_bytes_count_codes_and_scales():
    assert opened("int4").encoding.stored_bytes == 32 * 64 // 2 + 32 * 2 * 2


@pytest.mark.parametrize("config", [None, {"quant_method": "fp8", "weight_block_size": [128, 128]}])
@pytest.mark.parametrize("shape", [(192, 576), (192, 192), (100, 576), (576, 100)])
def test_ragged_blocks(tmp_path, config, shape):
    parts, truth = block_fp8(np.random.default_rng(0).normal(size=shape).astype("float32"))
    saved = joined(parts, tmp_path, config)
    np.testing.assert_array_equal(saved.tensor.numpy(), truth)


def test_a_stack_of_experts(tmp_path):
    parts, truth = block_fp8(np.random.default_rng(0).normal(size=(48, 40)).astype("float32"), 8)
    stacked = {name: part.reshape(3, -1, part.shape[1]) for name, part in parts.items()}
    assert np.array_equal(joined(stacked, tmp_path).tensor.numpy(), truth.reshape(3, 16, 40))


def test_gptq_version_2_stores_zero_points_as_they_are(tmp_path):
    parts = parts_of("gptq4")
    parts["qzeros"] += 0x11111111
    saved = joined(parts, tmp_path, config_of("gptq4") | {"checkpoint_format": "gptq_v2"})
    np.testing.assert_array_equal(saved.tensor.numpy(), DECODED["gptq4"].tensor.numpy())


def test_a_gptq_layer_may_have_bits_of_its_own(tmp_path):
    config = config_of("gptq4") | {"dynamic": {"+:other": {"bits": 2}, "+:lay.*": {"bits": 8}}}
    saved = joined(parts_of("gptq8"), tmp_path, config)
    np.testing.assert_array_equal(saved.tensor.numpy(), DECODED["gptq8"].tensor.numpy())


def test_an_mlx_layer_may_have_bits_of_its_own(tmp_path):
    config = {"group_size": 64, "bits": 8, "layer": config_of("mlx3")}
    assert joined(parts_of("mlx3"), tmp_path, config).encoding.name == "uint3 group 32"


def test_fp8_scales_may_be_named_scale(tmp_path):
    parts = parts_of("block_fp8")
    parts["scale"] = parts.pop("weight_scale_inv")
    np.testing.assert_array_equal(
        joined(parts, tmp_path).tensor.numpy(), DECODED["block_fp8"].tensor.numpy()
    )


def test_torchaos_packed_int4_has_signed_codes_and_offsets(tmp_path):
    codes = np.arange(-8, 8, dtype=np.int8).reshape(2, 8)
    scales, offsets = np.float32([[1, 2], [3, 4]]), np.float32([[10, 20], [30, 40]])
    packed = codes[:, ::2] & 15 | codes[:, 1::2] << 4
    parts = {"_weight_qdata": packed, "_weight_scale": scales, "_weight_zero_point": offsets}
    metadata = {"layer.weight": '{"_type": "Int4Tensor", "_data": {"block_size": [1, 4]}}'}
    (saved,) = dequantize(checkpoint_of(parts, tmp_path, None, metadata)).tensors
    truth = codes * scales.T.repeat(4, axis=1) + offsets.T.repeat(4, axis=1)
    np.testing.assert_array_equal(saved.tensor.numpy(), truth)


def test_what_is_not_quantised_stays_as_it_is(tmp_path):
    path = str(FOLDER / "original.safetensors")
    assert not could_dequantize(open_checkpoint(path))
    assert len(open_checkpoint(path, ReadOptions(dequantize=True)).tensors) == 2
    ones = np.ones(4, "float32")
    parts = {"bias": ones, **parts_of("fp8_row"), "input_scale": ones, "gain": ones}
    result = dequantize(checkpoint_of(parts | {"gain_scale": ones}, tmp_path))
    names = [saved.name.removeprefix("layer.") for saved in result.tensors]
    assert names == ["bias", "weight", "input_scale", "gain", "gain_scale"]
    assert activation_parameters(result) == {"layer.input_scale"}


def with_weights(export, **changes):
    config = config_of(export)
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("export", "changed", "config", "cause"),
    [
        ("int4", {}, {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("int4", {}, {"bits": 4, "group_size": 64}, "quant_method is None"),
        ("int4", {}, config_of("gptq4"), "not stored as 'gptq'"),
        ("int4", {}, config_of("int4") | {"format": "marlin-24"}, "'marlin-24' is not known"),
        ("int4", {}, with_weights("int4", group_size=16), "do not fit the groups"),
        ("int4", {}, with_weights("int4", strategy="attn_head"), "'attn_head' is not known"),
        ("int4", {"weight_shape": None}, None, "'layer.weight_shape' is missing"),
        ("int4", {"weight_shape": np.array([32, 640])}, None, "any one width"),
        ("int4", {"weight_scale": None}, None, "no scheme that is known"),
        ("fp8_ragged", {}, None, "any one grouping"),
        ("fp8_row", {"weight_scale_2": np.float32(2)}, None, "no scheme that is known"),
        ("fp8_row", {"weight.absmax": np.float32(2)}, None, "no scheme that is known"),
        ("fp8_row", {"weight": np.ones((32, 64), "uint8")}, None, "no scheme that is known"),
        ("int8_row", {"weight_scale": None}, None, "no scheme that is known"),
        ("fp8_row", {"weight_scale": None}, config_of("fp8_row"), "no scheme that is known"),
        ("fp8_row", {"weight_scale": None, "scale_weight": np.float32(2)}, None, "no scheme"),
        ("mlx4", {}, None, "no config.json beside it"),
        ("mlx4", {"biases": None}, config_of("mlx4"), "'layer.biases' is missing"),
        ("torchao_int8", {}, None, "metadata does not say"),
        ("bnb_nf4", {"weight.quant_map": np.ones(16, "f")}, None, "not those of nf4"),
        ("bnb_int8", {"weight_format": np.uint8(2)}, None, "tiles"),
        ("gptq4", {"g_idx": np.full(64, 2, "int32")}, None, "not one of its 2"),
        ("gptq4", {"weight": np.ones(1)}, None, "is there already"),
        ("gptq4", {}, config_of("gptq4") | {"checkpoint_format": "marlin"}, "'marlin'"),
        ("awq", {}, config_of("awq") | {"version": "gemv"}, "only 4-bit 'gemm'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_understood_is_refused(tmp_path, export, changed, config, cause):
    parts = {name: part for name, part in (parts_of(export) | changed).items() if part is not None}
    with pytest.raises(FileError, match=f"cannot dequantize .*{cause}"):
        dequantize(checkpoint_of(parts, tmp_path, config))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(tmp_path, encoding):
    text = json.dumps({"quantization_config": config_of("fp8_ragged")}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert joined(parts_of("fp8_ragged"), tmp_path).encoding.name == "fp8 block 24x24"


def spoil(value, chance):
    if isinstance(value, dict) and value and chance.random() < 0.8:
        key = chance.choice(list(value))
        return value | {key: spoil(value[key], chance)}
    return chance.choice([None, 0, -1, 3, 16, 1 << 70, 0.5, "x", [], [0, 0], [[]], {}, {"a": 1}])


@pytest.mark.parametrize("export", [name for name in DECODED if not name.startswith("onnx")])
def test_parts_and_configs_that_make_no_sense_decode_or_are_refused(export, tmp_path):
    chance, sound, refused = random.Random(export), parts_of(export), 0
    metadata = metadata_of(export)
    for _ in range(40):
        parts, config = dict(sound), config_of(export) if export in CONFIGURED else {}
        for name in chance.sample(list(parts), chance.choice([0, 1, 1, 2])):
            part = np.atleast_1d(parts[name])
            other = np.ones(part.shape, chance.choice(["u1", "i1", "i4", "i8", "f8", "?", "c8"]))
            cuts = part[:0], part[:-1], part[..., :-1], part[0], part[None], part.T, part.ravel()
            parts[name] = chance.choice([other, *cuts])
        config = chance.choice([config, {}, spoil(config, chance)])
        try:
            for saved in dequantize(checkpoint_of(parts, tmp_path, config or {}, metadata)).tensors:
                assert saved.tensor.numpy().shape == saved.tensor.shape
        except TensorctlError:
            refused += 1
    assert 0 < refused < 40


@pytest.mark.parametrize(("shape", "axis"), [((4, 12), 0), ((12, 4), 0), ((4, 12), 1)])
def test_a_vector_of_scales_goes_with_the_axis_of_its_length(tmp_path, shape, axis):
    codes, scales = np.ones(shape, np.int8), np.arange(1, 1 + shape[axis], dtype=np.float32)
    tensor = joined({"weight": codes, "weight_scale": scales}, tmp_path).tensor
    assert np.array_equal(tensor.numpy(), codes * np.expand_dims(scales, 1 - axis))


@pytest.mark.parametrize(("shape", "count"), [((4, 4), 4), ((4, 12), 3)])
def test_a_vector_of_scales_is_not_guessed_at(tmp_path, shape, count):
    parts = {"weight": np.ones(shape, np.int8), "weight_scale": np.ones(count, np.float32)}
    with pytest.raises(FileError, match="in doubt"):
        joined(parts, tmp_path)
