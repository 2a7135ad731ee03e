"""`match` on what PyTorch's two ONNX exporters and llama.cpp's converter really write."""

import shutil

import gguf
import numpy as np
import pytest

from tests.real.llama_cpp import KINDS, convert, gguf_of, model

pytestmark = pytest.mark.real
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
onnx = pytest.importorskip("onnx")
safetensors = pytest.importorskip("safetensors.torch")


def exceptions(outcome):
    return {row["name"]: row["exception"] for row in outcome.json["tensors"] if row["exception"]}


def export(module, example, *, dynamo=False):
    torch.onnx.export(module.eval(), (example,), "model.onnx", dynamo=dynamo, verbose=False)
    return onnx.load("model.onnx")


def exchange_initializers(graph, first, second):
    one, other = (next(x for x in graph.initializer if x.name == name) for name in (first, second))
    one.name, other.name = second, first


def perturbed(module):
    torch.manual_seed(0)
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.1 * torch.rand_like(tensor))
    return module


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    try:
        module = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    except OSError:
        pytest.skip("the hub cannot be reached")
    folder = tmp_path_factory.mktemp("resnet")
    module.save_pretrained(folder)
    module.config.return_dict = False
    return module, folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_resnet_in_onnx_is_its_weights_with_the_norms_folded(resnet, dynamo, cli):
    module, folder = resnet
    exported = export(module, torch.zeros(1, 3, 64, 64), dynamo=dynamo)
    found = cli("match", "model.onnx", folder, "-o", "rules.toml", "--json")
    assert found.code == 0, found.out[-2000:]
    assert len(found.json["tensors"]) == 2 * 53 + 2
    assert cli("diff", "model.onnx", folder, "--rules", "rules.toml").code == 0

    first, second = [node for node in exported.graph.node if node.op_type == "Conv"][1:3]
    exchange_initializers(exported.graph, first.input[2], second.input[2])
    onnx.save(exported, "wrong.onnx")
    rows = cli("match", "wrong.onnx", folder, "--json").json["tensors"]
    wrong = {row["name"] for row in rows if row["verdict"] == "different"}
    assert wrong == {first.input[2], second.input[2]}


@pytest.mark.filterwarnings("ignore")
def test_an_epsilon_needs_the_config_to_vouch_for_it(cli):
    config = transformers.MobileNetV2Config(depth_multiplier=0.25, tf_padding=False)
    module = perturbed(transformers.MobileNetV2ForImageClassification(config))
    module.save_pretrained("original")
    module.config.return_dict = False
    export(module, torch.zeros(1, 3, 32, 32))
    assert cli("match", "model.onnx", "original").code == 0
    shutil.copy("original/model.safetensors", "bare.safetensors")
    found = exceptions(cli("match", "model.onnx", "bare.safetensors", "--json"))
    assert set(found.values()) == {"it is folded with an epsilon of 0.001, and not 1e-05"}


@pytest.mark.filterwarnings("ignore")
def test_the_graph_says_which_way_round_a_square_matrix_belongs(cli):
    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.pooler = torch.nn.Linear(6, 8), torch.nn.Linear(8, 8)

        def forward(self, tokens):
            return self.pooler(self.up(tokens)[:, 0])

    module = Pooled()
    safetensors.save_file(module.state_dict(), "original.safetensors")
    exported = export(module, torch.zeros(2, 3, 6))
    assert cli("match", "model.onnx", "original.safetensors").code == 0

    [gemm] = [node for node in exported.graph.node if node.op_type == "Gemm"]
    next(each for each in gemm.attribute if each.name == "transB").i = 0
    onnx.save(exported, "wrong.onnx")
    found = exceptions(cli("match", "wrong.onnx", "original.safetensors", "--json"))
    assert list(found) == ["pooler.weight"]


@pytest.mark.parametrize("kind", ["mixtral", "gemma3", "qwen35", "deepseek2", "mamba", "bert"])
def test_a_known_gguf_passes_and_so_do_the_rules_that_are_written(kind, cli):
    assert cli("match", gguf_of(kind, "f16"), model(kind), "-o", "rules.toml").code == 0
    assert cli("diff", gguf_of(kind, "f16"), model(kind), "--rules", "rules.toml").code == 0


def test_a_gemma_whose_norms_lack_their_one_is_an_exception(cli, tmp_path):
    folder = shutil.copytree(model("gemma", "float32"), tmp_path / "less_one")
    tensors = safetensors.load_file(folder / "model.safetensors")
    # Multiples of a power of two come back exactly when 1 is taken away and added again.
    norms = {name: (w * 256).round() / 256 for name, w in tensors.items() if "norm" in name}
    original = shutil.copytree(folder, tmp_path / "original")
    safetensors.save_file(tensors | norms, original / "model.safetensors")
    less_one = {name: w - 1 for name, w in norms.items()}
    safetensors.save_file(tensors | less_one, folder / "model.safetensors")
    wrong = convert(folder, tmp_path / "wrong.gguf", "f16", splitting=KINDS["gemma"].splitting)

    found = exceptions(cli("match", wrong, original, "--json"))
    stored = [each for each in gguf.GGUFReader(wrong).tensors if np.size(each.shape) == 1]
    assert set(found) == {each.name for each in stored}
    assert all("by the built-in rules the values + 1" in text for text in found.values())
