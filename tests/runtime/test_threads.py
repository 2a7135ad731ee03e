"""The path that real models take: large and small tensors, side by side on several threads."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorctl_engine as engine
from tensorctl_engine.runtime import parallel

SHAPES = [(2300, 2000), *[(300, 500)] * 20, *[(700, 900)] * 3, *[(40,)] * 9, (), (0, 3)]
SPOILED = {"layer.0": 1.0, "layer.7": np.nan, "layer.22": 0.5, "layer.27": np.inf}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    expected = {
        f"layer.{at}": np.array(rng.standard_normal(shape, np.float32) + at)
        for at, shape in enumerate(SHAPES)
    }
    actual = {name: np.array(np.nextafter(each, np.float32(99))) for name, each in expected.items()}
    for name, error in SPOILED.items():
        actual[name].flat[-2] += error
    save_file(expected, folder / "expected.safetensors")
    np.savez(folder / "actual.npz", **actual | {"layer.0": np.asfortranarray(actual["layer.0"])})
    return folder, actual, expected


def on_threads(monkeypatch, work):
    """The one result that 1, 2 and 5 threads all give."""
    results = []
    for count in (1, 2, 5):
        monkeypatch.setattr(parallel, "usable_cores", lambda count=count: count)
        results.append(work())
    assert results[0] == results[1] == results[2]
    return results[0]


def test_diff_gives_each_tensor_its_own_verdict(cli, monkeypatch, model):
    folder, actual, expected = model
    sides = folder / "actual.npz", folder / "expected.safetensors"
    rows = on_threads(monkeypatch, lambda: cli("diff", *sides, "--json").json["tensors"])
    assert {row["name"] for row in rows if row["verdict"] == "different"} == set(SPOILED)
    for row in rows:
        apart = np.abs(actual[row["name"]].astype(float) - expected[row["name"]])
        assert row["max_abs"] == apart[np.isfinite(apart)].max(initial=0)


def test_inspect_gives_each_tensor_its_own_statistics(cli, monkeypatch, model):
    folder, actual, _ = model
    rows = on_threads(monkeypatch, lambda: cli("inspect", folder / "actual.npz", "--json").json)
    for row in rows["tensors"][:-1]:
        values = actual[row["name"]].astype(float)
        finite = values[np.isfinite(values)]
        assert row["finite"] == (finite.size == values.size)
        assert (row["mean"], row["std"]) == pytest.approx((finite.mean(), finite.std()), 1e-10)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_reduction_has_the_same_bits(monkeypatch, axis):
    values = np.random.default_rng(0).standard_normal((2300, 2000))
    tensor = engine.from_dlpack(values)
    found = on_threads(monkeypatch, lambda: engine.reduce(tensor, "std", axis).tolist())
    assert found == pytest.approx(values.std(axis).tolist(), rel=1e-12)
