"""Recordings of real models, healthy and with planted faults. It needs the real libraries."""

import copy
import warnings
from contextlib import contextmanager
from functools import cache

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

from tensorctl_engine.record.capture import choices_of, record_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESNET = "microsoft/resnet-50"
SENTENCES = ["The quick brown fox jumps over the lazy dog near the river bank.", "Hello there!"]
CALIBRATION = [
    "Quantisation trades a little accuracy for a good deal of speed.",
    "She sold seven sea shells on Sunday, and bought none.",
    "How far is it to the station?",
    "Rain is expected tomorrow across most of the northern hills.",
]


@contextmanager
def recording(model, path, **choices):
    with record_model(model, str(path), choices_of(**choices)), torch.no_grad():
        yield


def record_call(path, model, inputs, **choices):
    with recording(model, path, **choices):
        model(**inputs)
    return path


def record_session(path, graph, inputs):
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    with recording(session, path):
        session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
    return path


@cache
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


@cache
def minilm():
    return transformers.AutoModel.from_pretrained(MINILM, attn_implementation="eager").eval()


def minilm_inputs(sentences=SENTENCES):
    tokens = tokenizer(MINILM)(sentences, padding="max_length", max_length=18, return_tensors="pt")
    return dict(tokens)


@cache
def smollm():
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, **options).eval()


@cache
def smollm_start():
    """Its first three layers, and its commoner tokens, so that it exports quickly."""
    options = {"dtype": torch.float32, "num_hidden_layers": 3, "use_cache": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, **options).eval()
    model.resize_token_embeddings(8192)
    return model


@cache
def resnet():
    return transformers.AutoModelForImageClassification.from_pretrained(RESNET).eval()


def resnet_inputs(seed=0):
    coarse = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return {"pixel_values": torch.nn.functional.interpolate(coarse, 64, mode="bicubic")}


def published_export(file):
    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))


class _ByPosition(torch.nn.Module):
    """Neither exporter takes a model's keywords and its object of outputs as they are."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def exported(model, inputs, path, *, dynamo):
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _ByPosition(model, list(inputs)).eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=["result"],
            dynamo=dynamo,
            verbose=False,
        )
    return onnx.load(str(path))


def nodes_in(graph, module, op_type):
    """By the scopes that either exporter gives its nodes."""

    def scopes(node):
        return node.name.replace("/", ".") + "".join(each.value for each in node.metadata_props)

    return [node for node in graph.graph.node if node.op_type == op_type and module in scopes(node)]


def with_factor(graph, node, factor):
    """A copy in which the result of one node is multiplied by `factor`."""
    graph = copy.deepcopy(graph)
    node = next(each for each in graph.graph.node if each.output == node.output)
    result, node.output[0] = node.output[0], "unscaled"
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
    scaling = onnx.helper.make_node("Mul", ["unscaled", "factor"], [result], "planted")
    graph.graph.node.insert(list(graph.graph.node).index(node) + 1, scaling)
    return graph


def last_node(graph):
    return next(node for node in graph.graph.node if graph.graph.output[0].name in node.output)


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = ({key: value.numpy() for key, value in each.items()} for each in batches)

    def get_next(self):
        return next(self._batches, None)


def calibrated(graph, name, path):
    """`graph` of "minilm" or "resnet" in int8, with scales from other inputs than the tests'."""
    if name == "resnet":
        batches = [resnet_inputs(seed) for seed in range(1, 9)]
        options = {"activation_type": quantization.QuantType.QUInt8}
    else:
        batches = [minilm_inputs(CALIBRATION[:2]), minilm_inputs(CALIBRATION[2:])]
        options = {"op_types_to_quantize": ["MatMul"]}
    onnx.save(graph, str(path))
    quantization.quantize_static(
        str(path), str(path), _Batches(batches), per_channel=True, **options
    )
    return onnx.load(str(path))


def with_scale(graph, node, factor):
    """A copy in which the scale of this QuantizeLinear is multiplied by `factor`."""
    graph = copy.deepcopy(graph)
    scale = next(each for each in graph.graph.initializer if each.name == node.input[1])
    changed = onnx.numpy_helper.to_array(scale) * np.float32(factor)
    scale.CopyFrom(onnx.numpy_helper.from_array(changed, scale.name))
    return graph


class _Stage(torch.nn.Module):
    def __init__(self, layer, is_wrong):
        super().__init__()
        heads, nn = layer.attention.self, torch.nn
        parts = heads.query, heads.key, heads.value
        self.qkv = nn.Linear(parts[0].in_features, 3 * parts[0].out_features)
        self.qkv.weight.data = torch.cat([part.weight for part in parts])
        self.qkv.bias.data = torch.cat([part.bias for part in parts])
        self.heads = heads.num_attention_heads
        self.mix, self.first_norm = layer.attention.output.dense, layer.attention.output.LayerNorm
        self.widen, self.narrow = layer.intermediate.dense, layer.output.dense
        self.squash = nn.GELU("tanh" if is_wrong else "none")
        self.last_norm = layer.output.LayerNorm

    def forward(self, x, shown):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 1, 3, 0, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, shown)
        x = self.first_norm(x + self.mix(mixed.permute(2, 0, 1, 3).flatten(2)))
        return self.last_norm(x + self.narrow(self.squash(self.widen(x))))


class Port(torch.nn.Module):
    """BERT with other names, one product for q, k and v, and the sequence as its first axis."""

    def __init__(self, bert, wrong_layer=None):
        super().__init__()
        self.lookup = bert.embeddings
        stages = (_Stage(each, n == wrong_layer) for n, each in enumerate(bert.encoder.layer))
        self.stages = torch.nn.ModuleList(stages)

    def forward(self, input_ids, token_type_ids, attention_mask):
        x = self.lookup(input_ids, token_type_ids).transpose(0, 1)
        for stage in self.stages:
            x = stage(x, attention_mask[:, None, None].bool())
        return x.transpose(0, 1)
