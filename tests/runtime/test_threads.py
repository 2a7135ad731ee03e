"""The path that real models take: large and small tensors, side by side on several threads."""

import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import tensorctl_engine as engine
from tensorctl_engine.runtime import parallel, schedule

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")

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
    """The one result that 1, 2 and 5 threads all give, and so do 3 processes."""
    results = []
    monkeypatch.setattr(schedule, "_WORTH_FORKING", 0)
    for count in (1, 2, 5, 3):
        monkeypatch.setattr(parallel, "can_fork", lambda count=count: count == 3)
        monkeypatch.setattr(parallel, "jobs", lambda count=count: count)
        results.append(work())
    assert results == results[:1] * 4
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


@pytest.mark.parametrize("forked", [False, True])
def test_a_worker_checks_the_checksums_of_what_it_read(cli, monkeypatch, model, forked):
    data = bytearray((model[0] / "actual.npz").read_bytes())
    data[data.index(model[1]["layer.22"][600].tobytes())] ^= 1
    with open("bad.npz", "wb") as file:
        file.write(data)
    monkeypatch.setattr(schedule, "_WORTH_FORKING", 0)
    monkeypatch.setattr(parallel, "jobs", lambda: 2)
    monkeypatch.setattr(parallel, "can_fork", lambda: forked)
    error = cli("inspect", "bad.npz", "--json").json["error"]
    assert (error["kind"], "layer.22" in error["message"]) == ("file", True)


@pytest.mark.skipif(sys.platform != "linux" or parallel.jobs() < 2, reason="nothing forks")
@pytest.mark.parametrize(
    ("victim", "number", "code"),
    [
        ("parent", signal.SIGKILL, -9),
        ("parent", signal.SIGTERM, 143),
        ("worker", signal.SIGKILL, 2),
    ],
)
def test_no_worker_outlives_a_kill_and_no_verdict_comes_of_one(tmp_path, victim, number, code):
    for at in range(64):
        with open(tmp_path / f"{at}.raw", "wb") as sparse:
            sparse.truncate(128 << 20)
    command = [sys.executable, "-m", "tensorctl", "inspect", tmp_path, "--raw", "float32"]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        while not (workers := parent.children()):
            assert parent.poll() is None
            time.sleep(0.01)
        (parent if victim == "parent" else workers[0]).send_signal(number)
        # The pipe closes only when every process that holds it has ended.
        printed, errors = parent.communicate(timeout=60)
        assert (printed, parent.returncode) == (b"", code)
        assert (b"a worker process was killed" in errors) == (victim == "worker")


@pytest.mark.skipif(sys.platform != "linux" or parallel.jobs() < 2, reason="nothing forks")
def test_a_signal_that_comes_while_workers_start_ends_the_command(tmp_path):
    for at in range(8):
        with open(tmp_path / f"{at}.raw", "wb") as sparse:
            sparse.truncate(64 << 20)
    program = (
        "import os, runpy, signal\n"
        "os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGTERM))\n"
        "runpy.run_module('tensorctl', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "inspect", tmp_path, "--raw", "float32"]
    result = subprocess.run(command, capture_output=True, timeout=60, check=False)
    assert (result.stdout, result.returncode) == (b"", 143)
