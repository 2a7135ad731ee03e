"""Real releases, each in its own environment under $TENSORCTL_FRAMEWORKS. See .ci/real."""

import os
from pathlib import Path

import pytest

from tensorctl_engine.check.cases.api_config import read_config
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.check.globs import matches
from tensorctl_engine.core.place import CPU
from tests.check.running import having, run, run_alone

FOLDER = os.environ.get("TENSORCTL_FRAMEWORKS")
pytestmark = [
    pytest.mark.framework,
    pytest.mark.skipif(not FOLDER, reason="run .ci/real to test against real frameworks"),
]

OLDEST, OLDER, CURRENT = "paddle-2.6.2", "paddle-3.0.0", "paddle-3.3.1"
PADDLES = (OLDEST, OLDER, CURRENT)
# A case that shows a defect, the cases that the same defect may fail, and where it is found.
DEFECTS = [
    ("place/equal-constructed", "place/*", (OLDEST, OLDER)),
    ("place/hash-tensor_and_named", "", (OLDEST, OLDER)),
    ("create/full-int64-odd53", "create/full-int64-*", (OLDEST,)),
    ("create/tolist-bfloat16", "", PADDLES),
    ("process/queue-spawn-transposed", "process/queue-*", PADDLES),
    ("process/queue-fork-dense-empty", "", PADDLES),
    ("empty/mean-2x0x4-axis1", "empty/*", (OLDEST, OLDER)),
    ("empty/amax-2x0x4-axis1", "empty/am??-* empty/argm??-*", (CURRENT,)),
    ("reduce/mean-long-float32-axis0", "", PADDLES),
    ("reduce/mean-long-float32-all", "", PADDLES),
    ("reduce/mean-int32-highest", "reduce/mean-int??-*est", PADDLES),
    ("reduce/max-nan-first-tiny-all", "reduce/*m??-nan-*", (OLDEST,)),
    ("reduce/mean-axis-repeated", "reduce/*-axis-repeated reduce/*-aliased", (OLDEST, OLDER)),
    ("moveaxis/arguments-unchanged", "", PADDLES),
    ("moveaxis/axes-two", "", (OLDEST,)),
    ("view/assign_list-scalar-transposed", "view/assign_list-* view/assign_*tensor-*", (CURRENT,)),
    ("view/assign_mask-tensor-transposed", "", (CURRENT,)),
    ("copy/copy_-dense-into-transposed", "copy/copy_-* copy/set_value-*", (OLDEST, OLDER)),
    ("copy/copy_-dense-into-stepped", "", (OLDEST, OLDER)),
    ("copy/set_value_ndarray-dense-into-transposed", "copy/set_value_ndarray-*", PADDLES),
    ("copy/deepcopy-dense-empty", "copy/clone-dense-empty", (OLDEST,)),
    ("dlpack/capsule-transposed", "dlpack/capsule*", (OLDEST,)),
    ("dlpack/capsule_from_numpy-reversed", "dlpack/*-reversed", PADDLES),
    ("dlpack/from_numpy-reversed", "", ("torch", OLDER, CURRENT)),
    ("process/queue-fork-conjugated-complex64", "process/queue-fork-negated", ("torch",)),
    ("dlpack/to_numpy-negated", "dlpack/*-negated", ("torch",)),
    ("dlpack/capsule-conjugated-complex64", "", ("torch",)),
    ("reduce/max-nan-last-large-all", "reduce/m??-nan-*-large-*", ("jax",)),
]


def python_of(environment):
    python = Path(FOLDER, environment, "bin", "python")
    if environment == OLDEST and not python.exists():
        pytest.skip("Paddle 2.6.2 is optional")
    return str(python)


def results(environment, *only):
    config = read_config(Path(__file__).with_name("sample_config.txt")) if "cases" in only else ()
    framework = FRAMEWORKS[environment.partition("-")[0]]
    return run(framework, *only, python=python_of(environment), places=[CPU], config=config)


# One test for a release, so that it is checked once however the tests are shared among processes.
@pytest.mark.parametrize("environment", [*PADDLES, "torch", "jax"])
def test_the_known_defects_are_found_and_nothing_else(environment, tmp_path):
    checks = results(environment)
    defects = {name: more for name, more, found in DEFECTS if environment in found}
    flagged = having("fail", checks) | having("crash", checks)
    known = " ".join([*defects, *defects.values()]).split()
    assert flagged >= defects.keys()
    assert [name for name in flagged if not any(matches(name, glob) for glob in known)] == []
    assert len(having("pass", checks)) > 1000
    for name in defects:
        assert run_alone(checks[name].repro, tmp_path, python_of(environment)).returncode, name


def test_the_place_and_empty_mean_bugs_are_mended_in_the_current_paddle():
    checks = results(CURRENT, "place", "empty/mean-*")
    assert len(checks) > 20
    assert having("pass", checks) == checks.keys()


@pytest.mark.parametrize(("environment", "first"), [(OLDER, "fail"), (CURRENT, "pass")])
def test_a_config_runs_on_paddle(environment, first):
    statuses = [check.status for check in results(environment, "cases").values()]
    assert statuses[:5] == [first, "pass", "pass", "pass", "pass"]
