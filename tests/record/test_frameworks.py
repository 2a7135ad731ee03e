"""Real releases, each in its own environment under $TENSORCTL_FRAMEWORKS. See .ci/real."""

import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tensorctl_engine.formats import open_checkpoint

FOLDER = os.environ.get("TENSORCTL_FRAMEWORKS")
PROGRAMS = Path(__file__).with_name("programs")
pytestmark = [
    pytest.mark.framework,
    pytest.mark.skipif(not FOLDER, reason="run .ci/real to test against real frameworks"),
]
both = pytest.mark.parametrize("environment", ["torch", "paddle-3.3.1"])


def command(environment, program, *words):
    python = Path(FOLDER, environment, "bin", "python")
    return [python, PROGRAMS / program, environment.partition("-")[0], *words]


def output_of(arguments, **settings):
    done = subprocess.run(arguments, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @cache
    def record(environment, *words):
        path = tmp_path_factory.mktemp("recording") / "run.safetensors"
        options = ["-o", path, *["--gradients"] * ("train" in words)]
        program = command(environment, "network.py", *words)
        # The program's interpreter cannot import tensorctl.
        launcher = "import os; del os.environ['PYTHONPATH']; import tensorctl.__main__"
        return path, output_of([sys.executable, "-c", launcher, "record", *options, "--", *program])

    return record


@both
@pytest.mark.parametrize("noise", ["noisy", "bf16"])
@pytest.mark.parametrize("wrong", [None, 0, 5])
def test_a_wrong_activation_is_named_and_noise_is_not(cli, recorded, environment, noise, wrong):
    good, bad = recorded(environment)[0], recorded(environment, noise, f"wrong={wrong}")[0]
    found = cli("diff", bad, good, "--cast", "--first", "--json").json["divergence"]
    assert (found and found["name"]) == (None if wrong is None else f"blocks.{wrong}.act")


def test_a_port_is_followed_through_rules(cli, recorded):
    Path("rules.toml").write_text(
        'version = 1\n[[rule]]\nactual = "output"\nexpected = "blocks"\n'
        'rearrange = "n c h w -> n c w h"\n[[rule]]\nactual = "blocks"\nexpected = "output"\n'
        'rearrange = "n c h w -> n c w h"\n'
    )
    for wrong, name in ((None, None), (5, "blocks.5.act")):
        sides = recorded("paddle-3.3.1", "noisy", f"wrong={wrong}")[0], recorded("torch")[0]
        found = cli("diff", *sides, "--rules", "rules.toml", "--first", "--json").json["divergence"]
        assert (found and found["name"]) == name


@both
def test_an_overflow_is_the_first_problem(cli, recorded, environment):
    path, _ = recorded(environment, "overflow=3")
    assert cli("inspect", path, "--problems", "--get", "name").out.split()[0] == "blocks.3.conv"


@pytest.mark.parametrize("environment", ["torch", "paddle-3.0.0", "paddle-3.3.1"])
def test_a_training_step_is_recorded_and_unchanged(recorded, environment):
    path, done = recorded(environment, "train", "loader")
    assert done.stdout == output_of(command(environment, "network.py", "train", "loader")).stdout
    assert "note:" not in done.stderr
    saved, values = open_checkpoint(str(path)).tensors, load_file(path)
    names = [each.name for each in saved]
    assert names[:5] == ["input", "stem", "blocks.0.conv", "blocks.0.act", "blocks.0"]
    assert (names[-3], sorted(names[-2:])) == ("stem.grad", ["stem.bias.grad", "stem.weight.grad"])
    assert np.allclose(values["stem.bias.grad"], values["stem.grad"].sum((0, 2, 3)), 1e-3)
    assert np.allclose(values["loss"], np.square(values["output"]).sum())
    assert saved[names.index("output")].saved_strides == (1152, 144, 1, 12)
    assert np.array_equal(values["output"], values["blocks"].swapaxes(2, 3))
    before = values["blocks.5.conv"]  # which PyTorch's ReLU then overwrites
    assert before.min() < 0
    assert np.array_equal(values["blocks.5.conv.grad"], 2 * np.maximum(before, 0))


@pytest.mark.parametrize(
    ("environment", "how"),
    [("torch", "compiled"), ("torch", "scripted"), ("paddle-3.3.1", "compiled")],
)
def test_what_cannot_be_seen_is_reported_by_record_and_by_the_file(cli, recorded, environment, how):
    path, done = recorded(environment, how)
    note = f"{how}, so nothing inside is recorded: blocks"
    assert note in done.stderr
    assert note in cli("diff", path, path).out
    assert sorted(load_file(path)) == ["blocks", "input", "output", "stem"]


def with_our_dependencies(environment, program, **settings):
    """They go last on the path, so that the framework keeps its own NumPy."""
    python, *arguments = command(environment, program)
    if not Path(FOLDER, environment, "lib", f"python{sysconfig.get_python_version()}").exists():
        pytest.skip("our compiled dependencies load only in an environment of the same Python")
    start = (
        f"import runpy, sys; sys.path += {[str(PROGRAMS), sysconfig.get_path('purelib')]}; "
        "del sys.argv[0]; runpy.run_path(sys.argv[0])"
    )
    return output_of([python, "-c", start, *arguments], **settings)


@pytest.mark.parametrize("environment", ["torch", "paddle-3.0.0", "paddle-3.3.1", "jax"])
def test_the_library_takes_the_frameworks_own_tensors(environment):
    with_our_dependencies(environment, "library.py")


@both
def test_a_model_is_recorded_and_compared_in_a_test(environment, tmp_path):
    with_our_dependencies(environment, "uses_testing.py", cwd=tmp_path)


@both
@pytest.mark.parametrize("reentrant", [True, False])
def test_the_second_forward_pass_of_a_checkpoint_is_no_step(environment, reentrant, tmp_path):
    start = {
        "torch": "import torch; from torch import nn; x = torch.ones(4, requires_grad=True)\n"
        "from torch.utils.checkpoint import checkpoint",
        "paddle-3.3.1": "import paddle; from paddle import nn; x = paddle.ones([4])\n"
        "x.stop_gradient = False\n"
        "from paddle.distributed.fleet.utils import recompute as checkpoint",
    }
    program = f"""{start[environment]}
class Net(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant={reentrant}, preserve_rng_state=False)
model = Net(nn.Tanh())
for step in (1, 2):
    model(x * step).sum().backward()
"""
    path, python = tmp_path / "run.safetensors", Path(FOLDER, environment, "bin", "python")
    record = [sys.executable, "-m", "tensorctl", "record", "-o", path, "--steps", "2"]
    output_of([*record, "--", python, "-c", program])
    values = load_file(path)
    assert sorted(values) == ["0", "0#2", "input", "input#2", "output", "output#2"]
    assert np.allclose(values["0#2"], np.tanh(2))


def test_a_slice_of_a_tensor_without_memory_is_left_out(tmp_path):
    program = (
        "import torch\n"
        "x = torch.ones(4, 8)\n"
        "freed = torch.ones(4, 8)[1:]\n"
        "freed.untyped_storage().resize_(0)\n"
        "torch.nn.Identity()((x, freed))\n"
    )
    path, python = tmp_path / "run.safetensors", Path(FOLDER, "torch", "bin", "python")
    record = [sys.executable, "-m", "tensorctl", "record", "-o", path]
    assert "no memory of its own" in output_of([*record, "--", python, "-c", program]).stderr
    assert sorted(load_file(path)) == ["input.0", "output.0"]


def recorded_source(environment, tmp_path, program, *options):
    (tmp_path / "model.py").write_text(program)
    path, python = tmp_path / "run.safetensors", Path(FOLDER, environment, "bin", "python")
    record = [sys.executable, "-m", "tensorctl", "record", "-o", path, *options]
    output_of([*record, "--", python, tmp_path / "model.py"])
    return load_file(path), open_checkpoint(str(path)).recording


def test_a_view_that_is_changed_in_place_gets_all_of_its_gradient(tmp_path):
    program = """import torch
from torch import nn
class Net(nn.Sequential):
    def forward(self, x):
        y = self[0](x)  # with three axes, a view
        return y.sum() * 3 + self[1](y).sum() * 2
Net(nn.Linear(8, 8), nn.ReLU(inplace=True))(torch.randn(2, 4, 8)).backward()
"""
    values, _ = recorded_source("torch", tmp_path, program, "--gradients")
    assert np.array_equal(values["0.grad"], 3 + 2 * (values["0"] > 0))


@both
def test_operations_are_saved_only_inside_the_chosen_modules_with_their_lines(
    environment, tmp_path
):
    name = environment.partition("-")[0]
    program = f"""import {name} as framework
nn = framework.nn
class Attend(nn.Identity):
    def forward(self, x):
        scores = framework.matmul(x, x)
        return nn.functional.softmax(scores, -1)
nn.Sequential(Attend(), nn.Sequential(Attend()))(framework.rand([3, 3]))
"""
    values, run = recorded_source(environment, tmp_path, program, "--ops", "1")
    operations = {name: each for name, each in run.tensors.items() if each.role == "operation"}
    assert [(each.module, each.line) for each in operations.values()] == [("1.0", 5), ("1.0", 6)]
    assert operations["1.0:softmax"].file == "model.py"
    assert np.array_equal(values["1.0:softmax"], values["output"])
