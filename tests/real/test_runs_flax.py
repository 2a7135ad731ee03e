"""Recording Flax, and following it against PyTorch with no rules."""

from functools import partial

import numpy as np
import pytest

from tensorctl.testing import record
from tensorctl_engine.formats import open_checkpoint

jax = pytest.importorskip("jax")
linen = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore:.*later call")]

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 6, 6), np.float32)
CHANNELS_LAST = IMAGES.transpose(0, 2, 3, 1)
KERNELS = [np.random.default_rng(n).standard_normal((3, 3, 3, 3), np.float32) / 3 for n in range(3)]


def kernel(n):
    return lambda *_: jax.numpy.asarray(KERNELS[n].transpose(2, 3, 1, 0))


def activation(is_wrong, x):
    """JAX's default is the approximation by tanh, and PyTorch's is not."""
    return jax.nn.gelu(x, approximate=is_wrong)


class LinenBlock(linen.Module):
    n: int
    is_wrong: bool

    @linen.compact
    def __call__(self, x):
        x = linen.Conv(3, (3, 3), use_bias=False, kernel_init=kernel(self.n))(x)
        return activation(self.is_wrong, x)


class LinenNet(linen.Module):
    wrong: int | None = None

    @linen.compact
    def __call__(self, x):
        for n in range(3):
            x = LinenBlock(n, n == self.wrong, name=f"stage_{n}")(x)
        return x.mean((1, 2))


class NnxBlock(nnx.Module):
    def __init__(self, n, is_wrong):
        self.conv = nnx.Conv(3, 3, (3, 3), use_bias=False, kernel_init=kernel(n), rngs=nnx.Rngs(0))
        self.is_wrong = is_wrong

    def __call__(self, x):
        return activation(self.is_wrong, self.conv(x))


class NnxNet(nnx.Module):
    def __init__(self, wrong=None):
        self.stage_0, self.stage_1, self.stage_2 = (NnxBlock(n, n == wrong) for n in range(3))

    def __call__(self, x):
        return self.stage_2(self.stage_1(self.stage_0(x))).mean((1, 2))


def flax_model(api, wrong=None):
    """The model, and a function of the images."""
    if api == "nnx":
        model = NnxNet(wrong)
        return model, lambda x: model(x)
    model = LinenNet(wrong)
    return model, partial(model.apply, model.init(jax.random.key(0), CHANNELS_LAST))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    nn, layers = torch.nn, []
    for weight in KERNELS:
        layers += [nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.GELU()]
        layers[-2].weight.data = torch.tensor(weight)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    path = tmp_path_factory.mktemp("torch") / "original.safetensors"
    with record(model, path):
        model(torch.tensor(IMAGES))
    return path


@pytest.mark.parametrize("wrong", [None, 0, 2])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_a_port_is_followed_to_its_wrong_activation(cli, original, api, compiled, wrong):
    model, function = flax_model(api, wrong)
    usual = function(CHANNELS_LAST)
    with record(model, "port.safetensors"):
        result = (jax.jit(function) if compiled else function)(CHANNELS_LAST)
    np.testing.assert_allclose(result, usual, 1e-5)
    found = cli("diff", "port.safetensors", original, "--first", "--json").json["divergence"]
    named = found and (found["name"], found["expected_name"])
    assert named == (None if wrong is None else (f"stage_{wrong}", str(2 * wrong + 1)))


def names(path):
    return [each.name for each in open_checkpoint(path).tensors]


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_steps_are_counted_as_compiled_code_runs_and_a_later_nan_is_kept(cli, api):
    model, function = flax_model(api)
    with record(model, "run.safetensors", steps="1:3", only="*put"):
        compiled = jax.jit(jax.value_and_grad(lambda x: function(x).sum()))
        for factor in (0, 1, 2, 3, np.nan):
            compiled(CHANNELS_LAST * np.float32(factor))
    assert names("run.safetensors") == ["input", "output", "input#2", "output#2", "output#4"]
    second = open_checkpoint("run.safetensors::input#2").tensors[0].tensor
    assert np.array_equal(second.numpy(), CHANNELS_LAST * 2)


def test_each_example_under_vmap_is_recorded(cli):
    model, function = flax_model("linen")
    with pytest.warns(match="vmap"), record(model, "run.safetensors", only="output"):
        jax.vmap(function)(CHANNELS_LAST[:, np.newaxis])
    assert names("run.safetensors") == ["output", "output#2"]
