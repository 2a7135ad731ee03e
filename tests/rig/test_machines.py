"""tensorctl on machines that only the rig can arrange: one card, no NVRTC, no memory to lock."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import tensorctl_engine as engine
from benchmarks import gpu as gpu_benchmark
from tensorctl_engine.backends.card import STAGING_BYTES
from tensorctl_engine.check.frameworks.cupy import CUPY
from tensorctl_engine.runtime.parallel import MAX_THREADS
from tests.check.running import having, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("driver")]


def python(*arguments, **variables):
    command, variables = [sys.executable, *arguments], {**os.environ, **variables}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)


def refusal(line, start=("-m", "tensorctl"), **variables):
    done = python(*start, *line.split(), **variables)
    assert done.returncode == 2
    assert "internal error" not in done.stderr
    return " ".join((done.stdout + done.stderr).split())


def test_a_first_transfer_imports_nothing_for_its_threads_to_race_for():
    script = """if True:
        import sys, numpy as np, tensorctl_engine as engine
        from tensorctl_engine.backends import backend_for

        def loaded():
            modules = sys.modules.items()
            return {name for name, m in modules if "cupy" in name and type(m) is type(sys)}

        backend_for(engine.Place("gpu"))
        before = loaded()
        made = engine.new_tensor(np.ones((1500, 1500)), place="gpu:0", layout="transposed")
        print(engine.new_tensor(made, layout="dense").numpy().min(), sorted(loaded() - before))
    """
    done = python("-c", script)
    assert done.stdout.strip() == "1.0 []", done.stderr


@pytest.mark.parametrize("nbytes", [0, 1, (1 << 20) + 1])
def test_pinned_memory_is_what_was_asked_for_and_is_given_back(driver, nbytes):
    before = driver.rig_pinned_bytes()
    tensor = engine.create((nbytes,), 1, dtype="uint8", place="gpu_pinned")
    assert driver.rig_pinned_bytes() - before == max(nbytes, 1)
    del tensor
    assert driver.rig_pinned_bytes() == before


def test_transfers_of_any_size_keep_one_pinned_buffer_for_each_thread(driver):
    engine.create((1,), place="gpu:0").tolist()
    before = driver.rig_pinned_bytes()
    for length in (1 << 10, 1 << 14, 1 << 18):
        engine.create((length,), 0, place="gpu:0").numpy()
    assert driver.rig_pinned_bytes() == before
    engine.create((1 << 24,), 0, place="gpu:0").numpy()
    assert driver.rig_pinned_bytes() - before <= MAX_THREADS * STAGING_BYTES


@pytest.mark.parametrize("where", ["gpu_pinned", "gpu:0"])
def test_memory_that_cannot_be_locked_is_a_clear_error(where):
    said = refusal(f"copy --shape 1000 --to {where}", RIG_PINNED_BYTES="100")
    assert f"{where} cannot page-lock" in said
    assert "ulimit -l" in said


# How CuPy's search comes back empty, even if this machine has a CUDA Toolkit.
WITHOUT = {
    "NVRTC": "pathfinder.load_nvidia_dynamic_lib = Mock(side_effect=DynamicLibNotFoundError())",
    "headers": "pathfinder.find_nvidia_header_directory = Mock(return_value=None)",
}


@pytest.mark.parametrize("missing", WITHOUT)
def test_a_machine_with_only_a_driver_is_told_what_to_install(missing):
    script = f"""if True:
        from unittest.mock import Mock
        from cuda import pathfinder
        from cuda.pathfinder import DynamicLibNotFoundError
        {WITHOUT[missing]}
        from tensorctl.main import main
        main()
    """
    said = refusal("create --shape 3 --place gpu:0", start=("-c", script))
    assert "CuPy cannot compile" in said
    assert "cuda12 or cuda13 extra" in said


def test_one_card_is_not_offered_as_a_range():
    assert "use gpu:0, or sim:1" in refusal("create --shape 3 --place gpu:1", RIG_CARDS="1")


@pytest.mark.parametrize(
    "line",
    [
        "copy --shape 3000,3000 --to gpu:1 --layout transposed",
        "reduce --shape 50,60 --axis 1 --place gpu:1 --against cpu",
        "place require gpu:1",
    ],
)
def test_a_command_on_one_card_leaves_a_busy_one_alone(line):
    done = python("-m", "tensorctl", *line.split(), RIG_BUSY_CARD="0")
    assert done.returncode == 0, done.stderr


def test_a_busy_card_is_a_clear_error():
    assert "full or taken" in refusal("create --shape 3 --place gpu:0", RIG_BUSY_CARD="0")


@pytest.mark.parametrize(("current", "busy"), [(0, 7), (1, 0)])
def test_the_library_touches_only_the_callers_card_and_leaves_it_current(current, busy):
    script = f"""if True:
        import cupy, numpy as np, tensorctl_engine as engine
        cupy.cuda.Device({current}).use()
        made = engine.new_tensor(np.ones((3000, 3000)), place="gpu:1")
        print(made.numpy().min(), cupy.cuda.runtime.getDevice())
    """
    done = python("-c", script, RIG_BUSY_CARD=str(busy))
    assert done.stdout.strip() == f"1.0 {current}", done.stderr


def test_a_child_forked_after_cuda_started_is_told_to_spawn():
    script = """if True:
        import os, tensorctl_engine as engine
        engine.create((3,), place="gpu:0")
        if os.fork():
            os.wait()
        else:
            print(engine.probe("gpu:0").reason, flush=True)
            os._exit(0)
    """
    assert "use the spawn start method" in python("-c", script).stdout


def test_the_gpu_benchmark_runs_and_says_that_this_is_no_gpu(tmp_path):
    heading, *rows = gpu_benchmark.run(tmp_path, side=64)
    assert heading == {"job": "on emulated driver, not a card"}
    assert [row["peer"] for row in rows] == ["cupy"] * 16


def test_check_runs_a_framework_that_starts_cuda_when_it_is_imported():
    adapter = replace(
        CUPY,
        name="starts_cuda",
        module="starts_cuda",
        imports="import cupy, starts_cuda",
        environment={"PYTHONPATH": str(Path(__file__).parent)},
    )
    checks = run(adapter, "moveaxis/*-transposed*", "create/named_*", "process/queue-*")
    assert len(checks) > 10
    assert having("pass", checks) == set(checks)
