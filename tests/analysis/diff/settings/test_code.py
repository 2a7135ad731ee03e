"""The code of two models, which must be the same for there to be a verdict."""

import json
import zipfile

import pytest

from tests.analysis.diff.settings.folders import CONFIG, NORM, save_folder

REMOTE = {"config.json": CONFIG | {"auto_map": {"AutoModel": "net.Net"}}}


@pytest.mark.parametrize(
    ("file", "ours", "more", "code"),
    [
        ("net.py", "eps = 1e-5  # a comment\n\n", REMOTE, 0),
        ("net.py", "eps = 1e-2", REMOTE, 2),
        ("net.py", "eps = = 1e-5", REMOTE, 2),
        ("net.py", None, REMOTE, 1),
        ("helper.py", "eps = 1e-2", REMOTE, 2),
        ("modeling_net.py", "eps = 1e-2", {}, 2),
        ("train.py", "eps = 1e-2", {}, 0),
    ],
)
def test_python_files_that_a_loader_runs(file, ours, more, code, cli):
    save_folder("actual", more | {file: ours})
    save_folder("expected", more | {file: "eps = 0.00001"})
    assert cli("diff", "actual", "expected").code == code
    assert cli("diff", "actual", "expected", "--skip", "code").code == 0


@pytest.mark.framework
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_may_be_traced_again_but_not_changed(cli):
    torch = pytest.importorskip("torch")
    for name, strides in (("first", (1, 2)), ("again", (1, 2)), ("exchanged", (2, 1))):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Conv1d(2, 2, 3, stride) for stride in strides))
        torch.jit.trace(model, torch.ones(1, 2, 16)).save(f"{name}.pt")
    assert cli("diff", "again.pt", "first.pt").code == 0
    assert cli("diff", "exchanged.pt", "first.pt").code == 2


@pytest.mark.framework
def test_a_pickled_module_must_make_the_same_choices(cli):
    torch = pytest.importorskip("torch")
    for form in ("none", "tanh"):
        torch.save(torch.nn.Sequential(torch.nn.LayerNorm(2), torch.nn.GELU(form)), f"{form}.pt")
    assert '1.approximate: "tanh", expected "none"' in cli("diff", "tanh.pt", "none.pt").out


@pytest.mark.parametrize(("activation", "code"), [("relu", 0), ("tanh", 2)])
def test_the_layers_of_a_keras_model_may_only_be_renamed(activation, code, cli):
    h5py = pytest.importorskip("h5py")
    with h5py.File("model.weights.h5", "w") as file:
        file["w"] = NORM
    for name, own in (("actual", activation), ("expected", "relu")):
        layer = {"name": f"dense_{len(name)}", "activation": own, "shared_object_id": len(name)}
        with zipfile.ZipFile(f"{name}.keras", "w") as archive:
            archive.write("model.weights.h5")
            archive.writestr("config.json", json.dumps({"layers": [layer]}))
    assert cli("diff", "actual.keras", "expected.keras").code == code
