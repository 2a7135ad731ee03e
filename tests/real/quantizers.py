"""Quantised exports of one small model, each made by the tool that users make it with."""

import numpy as np


def diff(cli, *arguments):
    """The exit code, each tensor's row by its name, and the cause of each that failed."""
    done = cli("diff", *arguments, "--json")
    assert done.code != 2, done.err
    rows = {row["name"]: row for row in done.json["tensors"]}
    passing = "identical", "rounded", "quantized"
    failed = [row for row in rows.values() if row["verdict"] not in passing]
    return done.code, rows, {row["name"]: row["why"] or row["verdict"] for row in failed}


TUNED = "model.layers.1.mlp.down_proj.weight"


def save_llama(folder, dtype, *, tuned=False):
    """Two layers with heavy tails and a nearly dead row in each matrix, as trained models have."""
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=160,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    chance = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        values = 0.02 * chance.standard_t(5, parameter.shape) + (parameter.ndim == 1)
        if parameter.ndim == 2:
            values[3] *= 1e-3
        if tuned and name == TUNED:
            values += np.random.default_rng(1).normal(0, 0.001, values.shape)
        parameter.data = torch.tensor(values, dtype=getattr(torch, dtype))
    model.save_pretrained(folder)
    return folder


def _through_transformers(original, export, config):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        original, quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(export)
    return model


def bitsandbytes(original, export, **options):
    """Each of these functions returns the weights as the library itself decodes them."""
    import bitsandbytes.functional as functional
    import transformers

    model = _through_transformers(original, export, transformers.BitsAndBytesConfig(**options))
    decoded = {}
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            decoded[name] = functional.dequantize_4bit(weight.data, state)
        elif getattr(weight, "SCB", None) is not None:
            decoded[name] = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return {name: values.float().numpy() for name, values in decoded.items()}


def torchao(original, export, kind, group=None, **options):
    import torch
    import transformers
    from torchao import quantization

    if group:
        options["granularity"] = quantization.PerGroup(group)
    if "weight_dtype" in options:
        options["weight_dtype"] = getattr(torch, options["weight_dtype"])
    if "mapping_type" in options:
        options["mapping_type"] = quantization.MappingType[options["mapping_type"]]
    config = transformers.TorchAoConfig(getattr(quantization, kind)(**options))
    model = _through_transformers(original, export, config)
    return {
        name: weight.dequantize().detach().float().numpy()
        for name, weight in model.named_parameters()
        if hasattr(weight, "qdata")
    }


def mlx(original, export, **options):
    """What `mlx_lm.convert --quantize` does, but for copying a tokenizer."""
    import mlx.core as mx
    from mlx_lm import utils

    model, config = utils.load_model(original)
    options = {"group_size": None, "bits": None} | options
    model, config = utils.quantize_model(model, config, **options)
    utils.save_model(export, model)
    utils.save_config(config, export / "config.json")
    return {
        f"{name}.weight": np.array(
            mx.dequantize(
                layer.weight,
                layer.scales,
                layer.get("biases"),
                layer.group_size,
                layer.bits,
                layer.mode,
            ).astype(mx.float32)
        )
        for name, layer in model.named_modules()
        if "scales" in layer
    }


def compressed_tensors(original, export, scheme):
    """A preset of llm-compressor, with the ranges that its observer takes, saved by its library."""
    import torch
    import transformers
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    config = library.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    decoded = {}
    for name, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        arguments, weight = layer.quantization_scheme.weights, layer.weight.data
        rows, columns = (1, 1, *layer.weight_scale.shape)[-2:]
        group = arguments.block_structure or (len(weight) // rows, weight.shape[1] // columns)
        low, high = (
            s * torch.max_pool2d(s * weight[None], group, ceil_mode=True)[0] for s in (-1, 1)
        )
        overall = None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(low, high, arguments, overall)
        layer.weight_scale.data = scale.reshape(layer.weight_scale.shape).to(weight.dtype)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero.reshape(layer.weight_zero_point.shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.05)
        values = library.fake_quantize(
            weight, layer.weight_scale, zero, arguments, global_scale=overall
        )
        decoded[f"{name}.weight"] = values.detach().float().numpy()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(export)
    compressor.update_config(export)
    return decoded


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = {"bnb_4bit_use_double_quant": True}
INT4 = {"kind": "IntxWeightOnlyConfig", "weight_dtype": "int4", "group": 32}
# The tool, its options, and what tensorctl calls the encoding.
EXPORTS = {
    "bnb-nf4": (bitsandbytes, NF4, "NF4 group 64"),
    "bnb-nf4-nested": (bitsandbytes, NF4 | NESTED, "NF4 group 64"),
    "bnb-nf4-in-floats": (
        bitsandbytes,
        NF4 | {"bnb_4bit_quant_storage": "bfloat16"},
        "NF4 group 64",
    ),
    "bnb-fp4": (bitsandbytes, {"load_in_4bit": True}, "FP4 group 64"),
    "bnb-fp4-nested": (bitsandbytes, {"load_in_4bit": True} | NESTED, "FP4 group 64"),
    "bnb-int8": (bitsandbytes, {"load_in_8bit": True}, "int8 per row"),
    **{f"mlx-{n}": (mlx, {"bits": n}, f"uint{n} group 64") for n in (2, 3, 4, 5, 6, 8)},
    **{f"mlx-{mode}": (mlx, {"mode": mode}, mode.upper()) for mode in ("mxfp4", "mxfp8", "nvfp4")},
    "torchao-int8": (torchao, {"kind": "Int8WeightOnlyConfig"}, "int8 per row"),
    "torchao-w8a8": (torchao, {"kind": "Int8DynamicActivationInt8WeightConfig"}, "int8 per row"),
    "torchao-fp8": (torchao, {"kind": "Float8WeightOnlyConfig"}, "fp8 per row"),
    "torchao-int4": (torchao, INT4, "int4 group 32"),
    "torchao-int4-asymmetric": (torchao, INT4 | {"mapping_type": "ASYMMETRIC"}, "int4 group 32"),
    "ct-fp8": (compressed_tensors, {"scheme": "FP8"}, "fp8 per tensor"),
    "ct-fp8-dynamic": (compressed_tensors, {"scheme": "FP8_DYNAMIC"}, "fp8 per row"),
    "ct-w8a8": (compressed_tensors, {"scheme": "W8A8"}, "int8 per row"),
    "ct-w4a16": (compressed_tensors, {"scheme": "W4A16"}, "int4 group 128"),
    "ct-w4a16-asymmetric": (compressed_tensors, {"scheme": "W4A16_ASYM"}, "int4 group 128"),
    "ct-nvfp4": (compressed_tensors, {"scheme": "NVFP4A16"}, "NVFP4"),
    "ct-mxfp4": (compressed_tensors, {"scheme": "MXFP4A16"}, "MXFP4"),
}
