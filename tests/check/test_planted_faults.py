"""Every family finds the fault that was planted for it, and only where it was planted."""

import pytest

from tensorctl_engine.check.cases import FAMILIES
from tests.check.broken_adapter import BROKEN
from tests.check.running import having, run, run_alone

# For each family: a case that meets the fault, and a neighbour that does not.
FAULTS = {
    "place": ("place/equal-two_tensors", None),
    "create": ("create/full-int64-odd53", "create/list-int64-odd53"),
    "process": ("process/pickle-transposed", "process/pickle-dense"),
    "empty": ("empty/mean-2x0x4-axis1", "empty/sum-2x0x4-axis1"),
    "reduce": ("reduce/max-nan-middle-tiny-all", "reduce/min-nan-middle-tiny-all"),
    "moveaxis": ("moveaxis/arguments-unchanged", "moveaxis/axes-lists"),
    "view": ("view/fill-stepped", "view/fill-dense"),
    "copy": ("copy/copyto-dense-into-transposed", "copy/copyto-transposed-into-dense"),
    "dlpack": ("dlpack/from_numpy-transposed", "dlpack/from_numpy-dense"),
}


@pytest.fixture(scope="module")
def checks():
    named = [name for pair in FAULTS.values() for name in pair if name]
    return run(BROKEN, *named, "process/queue-*-transposed", "reduce/max-nan-last-large-axis1")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fault_is_found_and_its_repro_fails_alone(checks, family, tmp_path):
    faulty, sound = FAULTS[family]
    assert checks[faulty].status == "fail"
    alone = run_alone(checks[faulty].repro, tmp_path, environment=BROKEN.environment)
    assert alone.returncode == 1
    assert "AssertionError" in alone.stderr
    if sound:
        assert (checks[sound].status, checks[sound].repro) == ("pass", None)


def test_a_tensor_scrambled_in_a_queue_is_found(checks, tmp_path):
    check = checks["process/queue-spawn-transposed"]
    assert check.expected == "[[1.0, 3.0, 5.0], [2.0, 4.0, 6.0]]"
    assert check.got == "[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]"
    alone = run_alone(check.repro, tmp_path, environment=BROKEN.environment)
    assert "Arrays are not equal" in alone.stderr


def test_a_large_result_is_shown_where_it_is_wrong(checks):
    check = checks["reduce/max-nan-last-large-axis1"]
    assert (check.expected, check.got) == ("nan at [514]", f"{515 * 1031 - 1}.0 at [514]")


def test_an_assertion_inside_the_framework_is_an_error_and_not_a_wrong_value(checks):
    assert checks["empty/mean-2x0x4-axis1"].got == "AssertionError: cannot reduce an empty tensor"


def test_a_write_is_judged_by_the_base():
    checks = run(BROKEN, "view/fill-*")
    assert having("fail", checks) == {"view/fill-stepped", "view/fill-padded", "view/fill-column"}
