"""`diff --first` on real models: a healthy pair and planted faults of each kind."""

import copy
import inspect
import json
import warnings
from functools import cache

import pytest

torch = pytest.importorskip("torch")
for library in ("transformers", "onnx", "onnxruntime", "onnxscript"):
    pytest.importorskip(library)

from tensorctl.testing import record  # noqa: E402
from tests.real import run_makers as make  # noqa: E402

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("runs")]

PROMPT = "The capital of the country of France is"
LONGER = "Once upon a time, in a land far away, there lived a very old king who"


def fetched(load, *arguments):
    try:
        return load(*arguments)
    except OSError as error:
        pytest.skip(f"the model cannot be fetched: {error}")


@pytest.fixture
def parting(cli):
    """The field `divergence`, once the exit code is known to go with it."""

    def diff(actual, expected):
        done = cli("diff", actual, expected, "--first", "--get", "divergence")
        assert done.code == (done.out != "null\n"), done.err
        return json.loads(done.out)

    return diff


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@cache
def model_and_inputs(name):
    if name == "resnet":
        return fetched(make.resnet), make.resnet_inputs()
    if name == "smollm":
        return fetched(make.smollm_start), tokens(PROMPT, LONGER, padding_side="left")
    return fetched(make.minilm), make.minilm_inputs()


@cache
def original(folder, name, *ops):
    path = folder / f"{name}{len(ops)}.safetensors"
    return make.record_call(path, *model_and_inputs(name), ops=ops)


@cache
def export(folder, name, exporter):
    if exporter.endswith(".onnx"):
        return fetched(make.published_export, exporter)
    path = folder / f"{name}-{exporter}.onnx"
    return make.exported(*model_and_inputs(name), path, dynamo=exporter == "dynamo")


def session_run(graph, name):
    return make.record_session("session.safetensors", graph, model_and_inputs(name)[1])


EXPORTERS = ["torchscript", "dynamo"]


@pytest.mark.parametrize("exporter", [*EXPORTERS, "model.onnx"])
def test_minilm_in_onnx_runtime(parting, folder, exporter):
    graph, expected = export(folder, "minilm", exporter), original(folder, "minilm")
    assert parting(session_run(graph, "minilm"), expected) is None
    for layer in (0, 3):
        attention = f"layer.{layer}.attention.self"
        wrong = make.with_factor(graph, make.nodes_in(graph, attention, "MatMul")[3], 1.1)
        found = parting(session_run(wrong, "minilm"), expected)
        assert (found["module"], "planted" in found["nodes"]) == (f"encoder.{attention}", True)
    wrong = make.with_factor(graph, make.last_node(graph), 1.001)
    found = parting(session_run(wrong, "minilm"), expected)
    assert (found["expected_name"], found["nodes"]) == ("output.last_hidden_state", ["planted"])


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_resnet_in_onnx_runtime(parting, folder, exporter):
    graph, expected = export(folder, "resnet", exporter), original(folder, "resnet")
    assert parting(session_run(graph, "resnet"), expected) is None
    convolutions = make.nodes_in(graph, "", "Conv")
    for node, layer in (
        (convolutions[0], "resnet.embedder.embedder."),
        (convolutions[25], "resnet.encoder.stages.2.layers.0.layer.1."),
        (make.last_node(graph), "output.logits"),
    ):
        found = parting(session_run(make.with_factor(graph, node, 1.01), "resnet"), expected)
        assert found["expected_name"].startswith(layer)
        assert "planted" in found["nodes"]


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_smollm_in_onnx_runtime(parting, folder, exporter):
    graph, expected = export(folder, "smollm", exporter), original(folder, "smollm")
    assert parting(session_run(graph, "smollm"), expected) is None
    softmaxes = make.nodes_in(graph, "", "Softmax")
    for node, layer in (
        (softmaxes[0], "model.layers.0.self_attn"),
        (softmaxes[2], "model.layers.2.self_attn"),
        (make.last_node(graph), "output.logits"),
    ):
        found = parting(session_run(make.with_factor(graph, node, 1.01), "smollm"), expected)
        assert found["expected_name"].startswith(layer)
        assert "planted" in found["nodes"]


def test_pytorchs_dynamic_int8_passes_and_hides_no_large_fault(parting, folder):
    model, inputs = model_and_inputs("minilm")
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    expected, wrong = original(folder, "minilm"), "encoder.layer.0.intermediate.dense"
    assert parting(make.record_call("int8.safetensors", quantized, inputs), expected) is None
    quantized.get_submodule(wrong).register_forward_hook(lambda _, given, result: result * 2)
    assert (
        parting(make.record_call("int8.safetensors", quantized, inputs), expected)["name"] == wrong
    )


@pytest.mark.filterwarnings("ignore:.*never called")
def test_the_gradients_of_two_kinds_of_attention_agree_though_a_keys_bias_has_none(parting):
    model, inputs = model_and_inputs("minilm")
    model = copy.deepcopy(model)
    for kind in ("eager", "sdpa"):
        model.set_attn_implementation(kind)
        with record(model, f"{kind}.safetensors", gradients=True, only=["encoder.layer.[45].*"]):
            model(**inputs).last_hidden_state[..., 0].sum().backward()
    assert parting("sdpa.safetensors", "eager.safetensors") is None


def test_the_published_int8_minilm_passes(parting, folder):
    graph = export(folder, "minilm", "model_quantized.onnx")
    assert parting(session_run(graph, "minilm"), original(folder, "minilm")) is None


@pytest.mark.parametrize("name", ["minilm", "resnet"])
def test_a_healthy_int8_model_passes_and_a_scale_that_clips_is_named(parting, folder, name):
    graph = make.calibrated(export(folder, name, "torchscript"), name, folder / "int8.onnx")
    assert parting(session_run(graph, name), original(folder, name)) is None
    quantizers = make.nodes_in(graph, "", "QuantizeLinear")
    for node in (quantizers[0], quantizers[-1]):
        found = parting(
            session_run(make.with_scale(graph, node, 0.1), name), original(folder, name)
        )
        assert (found["kind"], found["name"]) == ("quantizer", node.output[0])


@pytest.mark.parametrize("layer", [None, 0, 5])
def test_a_port_of_minilm_with_names_of_its_own(parting, folder, layer):
    model, inputs = model_and_inputs("minilm")
    port = make.Port(model, wrong_layer=layer)
    make.record_call("port.safetensors", port, inputs)
    found = parting("port.safetensors", original(folder, "minilm"))
    if layer is None:
        assert found is None
    else:
        assert found["name"] == f"stages.{layer}.squash"
        assert found["module"].startswith(f"stages.{layer}.")


def tokens(*prompts, **options):
    tokenizer = fetched(make.tokenizer, make.SMOLLM)
    return dict(tokenizer(list(prompts), return_tensors="pt", padding=True, **options))


def generation(path, **options):
    model = fetched(make.smollm)
    with make.recording(model, path, steps="2"):
        model.generate(**tokens(PROMPT), max_new_tokens=2, do_sample=False, **options)
    return path


def test_smollm_with_a_cache_against_without(parting, monkeypatch):
    expected = generation("whole.safetensors", use_cache=False)
    assert parting(generation("cached.safetensors"), expected) is None
    update = make.transformers.DynamicCache.update
    for wrong in (0, 29):

        def keys_shifted(cache, keys, values, layer, *rest, wrong=wrong, **options):
            all_keys, all_values = update(cache, keys, values, layer, *rest, **options)
            is_wrong = layer == wrong and keys.shape[2] == 1
            return all_keys.roll(1, 2) if is_wrong else all_keys, all_values

        monkeypatch.setattr(make.transformers.DynamicCache, "update", keys_shifted)
        found = parting(generation("cached.safetensors"), expected)
        assert (found["module"], found["step"]) == (f"model.layers.{wrong}.self_attn.o_proj", 1)


def test_smollm_in_a_padded_batch_against_alone(parting):
    model = fetched(make.smollm)
    alone = make.record_call("alone.safetensors", model, tokens(PROMPT))
    for side in ("right", "left"):
        batch = tokens(LONGER, PROMPT, padding_side=side)
        assert parting(make.record_call("batch.safetensors", model, batch), alone) is None

    def only_causal(module, args, kwargs):
        mask = torch.full_like(kwargs["attention_mask"][0, 0], -1e30).triu(1)
        return args, {**kwargs, "attention_mask": mask}

    for layer in (0, 12):
        with model.model.layers[layer].self_attn.register_forward_pre_hook(
            only_causal, with_kwargs=True
        ):
            found = parting(make.record_call("batch.safetensors", model, batch), alone)
        assert found["module"].startswith(f"model.layers.{layer}.self_attn")


def test_a_second_look_ends_at_the_operation_and_its_line(parting, monkeypatch):
    model, inputs = fetched(make.smollm), tokens(PROMPT)
    ops = ["model.layers.7.self_attn"]
    good = make.record_call("good.safetensors", model, inputs, ops=ops)
    assert parting(make.record_call("again.safetensors", model, inputs, ops=ops), good) is None
    attention = model.model.layers[7].self_attn
    monkeypatch.setattr(attention, "scaling", attention.scaling * 1.01)
    found = parting(make.record_call("bad.safetensors", model, inputs, ops=ops), good)
    assert (found["operation"], found["module"]) == ("mul", ops[0])
    source = inspect.getmodule(attention)
    assert source.__file__.endswith(found["file"])
    assert "* scaling" in inspect.getsource(source).splitlines()[found["line"] - 1]


def test_the_operations_of_a_module_are_followed_into_a_graph(parting, folder):
    graph = export(folder, "minilm", "dynamo")
    expected = original(folder, "minilm", "encoder.layer.3.attention")
    assert parting(session_run(graph, "minilm"), expected) is None
    softmax = make.nodes_in(graph, "layer.3.attention.self", "Softmax")[0]
    found = parting(session_run(make.with_factor(graph, softmax, 1.01), "minilm"), expected)
    assert (found["operation"], found["nodes"]) == ("bmm", ["planted", found["nodes"][-1]])
