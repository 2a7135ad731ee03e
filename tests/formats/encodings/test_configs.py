"""A quantization_config must fit its tensors, and lets a lone quantised side be decoded."""

import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.formats.encodings.exports import FOLDER, ORIGINALS, config_of, parts_of

WEIGHT = ORIGINALS["layer.weight"].astype("float32")
LAYERS = [f"model.layers.{n}.{kind}" for n in (0, 1) for kind in ("attn.q_proj", "mlp.mix")]
FIRST_MIX, HEAD = LAYERS[1], "lm_head"


def save(folder, tensors, config=None):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    model = {"model_type": "llama"} | ({"quantization_config": config} if config else {})
    (folder / "config.json").write_text(json.dumps(model))


@pytest.fixture
def diff(cli, tmp_path):
    def of_export(export, config, plain=()):
        """The embedding and the head are always plain."""
        floats = {f"{name}.weight": WEIGHT for name in (*LAYERS, HEAD, "model.embed_tokens")}
        save(tmp_path / "original", floats)
        for layer in set(LAYERS) - set(plain):
            del floats[f"{layer}.weight"]
            floats |= {f"{layer}.{name}": part for name, part in parts_of(export).items()}
        save(tmp_path / "export", floats, config)
        return cli("diff", "export", "original")

    return of_export


def compressed(export="int4", targets=("Linear",), ignore=(), **weights):
    config = config_of(export) | {"ignore": [HEAD, *ignore]}
    config["config_groups"]["group_0"]["targets"] = list(targets)
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


def static_inputs():
    config = compressed("fp8_row")
    config["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8, "dynamic": False}
    return config


def bitsandbytes(*skipped):
    return config_of("bnb_nf4") | {"llm_int8_skip_modules": list(skipped)}


@pytest.mark.parametrize(
    ("export", "config", "plain"),
    [
        ("int4", compressed(), []),
        ("int4", compressed(ignore=[FIRST_MIX]), [FIRST_MIX]),
        ("int4", compressed(ignore=[r"re:.*\.mix$"]), LAYERS[1::2]),
        ("int4", compressed(targets=["re:.*q_proj"]), LAYERS[1::2]),
        ("int4", compressed(), LAYERS[1::2]),  # nothing shows that they are Linear
        ("bnb_nf4", bitsandbytes(), []),
        ("bnb_nf4", bitsandbytes("model.layers.0"), LAYERS[:2]),
        ("bnb_nf4", bitsandbytes("q_proj"), LAYERS[::2]),
    ],
)
def test_a_config_that_fits_passes_with_no_option(diff, export, config, plain):
    done = diff(export, config, plain)
    assert (done.code, f"{4 - len(plain)} quantized" in done.out) == (0, True), done


@pytest.mark.parametrize(
    ("export", "config", "plain", "cause"),
    [
        ("int4", compressed(ignore=[FIRST_MIX]), [], f"leaves out '{FIRST_MIX}'"),
        ("int4", compressed(ignore=["re:.*proj"]), [], "leaves out"),
        ("int4", compressed(), [FIRST_MIX], f"targets '{FIRST_MIX}'"),
        ("int4", compressed(), LAYERS[::2], "q_proj', which is not quantised"),
        ("int4", compressed() | {"ignore": []}, [], "targets 'lm_head'"),
        ("int4", compressed(targets=["re:.*q_proj"]), [], "none of its targets"),
        ("int4", compressed(targets=["re:model.layers"]), LAYERS[1::2], "mix', which is not"),
        ("int4", compressed(ignore=["re:("]), [], "is not a pattern"),
        ("int4", compressed(num_bits=8), [], "does not state the int4"),
        ("int4", compressed(symmetric=False), [], "it is asymmetric, but there is no"),
        ("int4_asymmetric", compressed(), [], "it is symmetric, but"),
        ("int4", compressed("int8_row", num_bits=4), [], "not in the format 'int-quantized'"),
        ("int8_row", compressed("int8_row", num_bits=4), [], "4 bits, but"),
        ("int8_row", compressed("int8_row", num_bits=16), [], "does not state the int8"),
        ("int4", compressed(dynamic=True), [], "no stored scales"),
        ("int4", compressed() | {"config_groups": {}}, [], "none of its targets"),
        ("int4", compressed() | {"kv_cache_scheme": {"dynamic": False}}, [], "no tensor k_scale"),
        ("int4", compressed() | {"transform_config": {"u": "hadamard"}}, [], "transform_config"),
        ("fp8_row", static_inputs(), [], "input_scale'"),
        ("block_fp8", config_of("block_fp8") | {"activation_scheme": "static"}, [], "input_scale'"),
        ("bnb_nf4", bitsandbytes("mix"), [], "leaves out"),
        ("bnb_nf4", bitsandbytes(), [FIRST_MIX], "which is not quantised"),
        ("bnb_nf4", bitsandbytes() | {"load_in_4bit": False}, [], "does not state the nf4"),
        ("bnb_nf4", config_of("bnb_int8"), [], "does not state the nf4"),
        ("gptq4", config_of("gptq4") | {"sym": True}, [], "it is symmetric, but"),
        ("gptq4", config_of("gptq4") | {"dynamic": {"-:.*mix": {}}}, [], "leaves out"),
        ("gptq4", config_of("gptq4"), LAYERS, "no weight is quantised"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_does_not_fit_gives_no_verdict(diff, export, config, plain, cause):
    done = diff(export, config, plain)
    assert (done.code, cause in " ".join(done.err.split())) == (2, True), done


@pytest.mark.parametrize(("ignored", "code"), [([HEAD], 0), ([], 2)])
def test_a_tied_output_matrix_is_a_target_although_no_file_holds_it(cli, tmp_path, ignored, code):
    model = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    model["quantization_config"] = compressed() | {"ignore": ignored}
    save(tmp_path / "export", {f"fc.{name}": part for name, part in parts_of("int4").items()})
    (tmp_path / "export/config.json").write_text(json.dumps(model))
    assert cli("inspect", "export", "--dequantize").code == code


def test_codes_that_are_named_alone_are_compared_as_they_are(cli):
    np.save("codes.npy", parts_of("int8_row")["weight"])
    codes = f"{FOLDER / 'int8_row'}::layer.weight"
    assert cli("diff", codes, "codes.npy", "--get", "verdict").out == "identical\n"


def test_two_quantised_sides_are_compared_part_by_part(cli):
    shutil.copytree(FOLDER / "int4", "copy")
    rows = cli("diff", "copy", FOLDER / "int4", "--json").json["tensors"]
    assert [row["verdict"] for row in rows] == ["identical"] * 3


@pytest.mark.parametrize("export", ["int4", "bnb_nf4", "mlx3", "torchao_int8", "onnx_column"])
def test_either_side_may_be_the_quantised_one(cli, export):
    np.savez("original.npz", **{"layer.weight": WEIGHT})
    for sides in ((FOLDER / export, "original.npz"), ("original.npz", FOLDER / export)):
        assert cli("diff", *sides, "--get", "verdict").out == "quantized\n"
    assert cli("match", FOLDER / export, "original.npz").code == 0


@pytest.mark.parametrize(
    ("factors", "code"), [([0.01, 0.02], 0), ([0.01, 0.01], 1), ([1, 1, 1], 2)]
)
def test_the_scale_tensor_of_nvfp4_multiplies_each_expert(cli, factors, code):
    (blocks,) = (t for t in gguf.GGUFReader(FOLDER / "ggml.gguf").tensors if t.name == "NVFP4")
    writer = gguf.GGUFWriter("model.gguf", "sample")
    writer.add_tensor("experts.weight", blocks.data.reshape(2, 4, -1), raw_dtype=blocks.tensor_type)
    writer.add_tensor("experts.scale", np.float32(factors))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    experts = ORIGINALS["wide.weight"].astype("float32").reshape(2, 4, -1)
    np.savez("original.npz", **{"experts.weight": experts * np.float32([[[0.01]], [[0.02]]])})
    assert cli("diff", "model.gguf", "original.npz").code == code


def test_iq1_gives_no_verdict_until_it_is_skipped_or_given_a_limit(cli):
    export = FOLDER / "ggml_weighted.gguf"
    names = [tensor.name for tensor in gguf.GGUFReader(export).tensors]
    np.savez("original.npz", **dict.fromkeys(names, ORIGINALS["wide.weight"].astype("float32")))
    done = cli("diff", export, "original.npz")
    assert (done.code, "a fine-tune would pass" in " ".join(done.err.split())) == (2, True)
    assert cli("diff", export, "original.npz", "--skip", "IQ1*").code == 0
    assert cli("diff", export, "original.npz", "--only", "IQ1*", "--max-rel-l2", "0.7").code == 0
