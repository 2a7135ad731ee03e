"""Batch norms as PyTorch's exporter folds them, under rules that are written by hand."""

import pytest

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")

RULES = """version = 2
[[rule]]
actual = "{weight}"
expected = "0.weight"
fold_weight = {{ scale = "1.weight", variance = "1.running_var" }}
[[rule]]
actual = "{bias}"
expected = "1.bias"
[rule.fold_bias]
scale = "1.weight"
mean = "1.running_mean"
variance = "1.running_var"
layer_bias = "0.bias"
"""


@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-5, "rounded"), (1e-3, "different")])
def test_a_fold_passes_only_with_the_right_epsilon(epsilon, verdict, cli, tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16, epsilon))
    for tensor in network[1].state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 2)
    torch.save(network.state_dict(), "original.pt")
    torch.onnx.export(network.eval(), (torch.zeros(1, 3, 8, 8),), "model.onnx", dynamo=False)
    [convolution] = onnx.load("model.onnx").graph.node
    _, weight, bias = convolution.input
    (tmp_path / "fold.toml").write_text(RULES.format(weight=weight, bias=bias))
    outcome = cli("diff", "model.onnx", "original.pt", "--rules", "fold.toml", "--json")
    assert [row["verdict"] for row in outcome.json["tensors"]] == [verdict] * 2
