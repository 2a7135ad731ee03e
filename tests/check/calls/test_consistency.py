"""Each rule finds its planted fault, in just the cases that reach it, and passes what is right."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from tensorctl_engine.check.calls.call_list import parse_calls
from tensorctl_engine.check.calls.scripts import ON_GLIBC
from tensorctl_engine.check.calls.variations import ODD_SIZES
from tensorctl_engine.check.case import ID_PATTERN
from tensorctl_engine.check.frameworks.numpy import NUMPY
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.place import CPU
from tests.check.running import run, run_alone

MOVED = ("transposed", "stepped", "padded", "reversed")
WRITTEN = ("transposed", "stepped")
RIGHT = [
    "right(float32[3,5], float32[3,5])",
    "right(float16[3,5], float16[5], out=float16[3,5])",
    "right_(float32[3,5], float32[3,5])",
    "right_into(float32[3,5], float32[3,5])",
    "scaled_by_length(float32[3,5])",
    "noisy(float32[3,5])",
    "all_rounding(float32[4,4096])",
    "masked(float16[3,5])",
]
# A call, and its cases that are not to pass.
FAULTS = {
    "ignores_strides(float32[3,5], float32[3,5])": {f"strided/{each}-x1" for each in MOVED},
    "refuses_views(float32[3,5])": set(),
    "trips_on_views(float32[3,5])": {f"strided/{each}-x0" for each in MOVED},
    "lacks_a_kernel_for_views(float32[3,5])": {f"strided/{each}-x0" for each in MOVED},
    "small_and_wrong(float32[3,5])": {f"strided/{each}-x0" for each in MOVED},
    "small_but_for_a_stray_value(float32[3,5])": {"strided/reversed-x0"},
    "masked_and_wrong(float16[3,5])": {f"strided/{each}-x0" for each in MOVED},
    "masked_and_wrong_(float16[3,5])": {"inplace/dense"},
    "ignores_out(float32[3,5])": {"out/dense"},
    "out_as_if_dense(float32[3,5])": {f"out/{each}-x1" for each in WRITTEN},
    "out_as_if_dense(float32[3,5], out=float32[3,5])": {f"out/{each}-x1" for each in WRITTEN},
    "double_(float32[3,5])": {"inplace/dense"},
    "halve_(float32[3,5])": {"inplace/stepped-x0"},
    "spoils_input(float32[3,5])": {"inplace/inputs_kept", "strided/broadcast-x0"},
    "races(float32[7])": {
        "strided/dense",
        "degenerate/0d",
        *(f"strided/size{n}-x0_axis0" for n in ODD_SIZES),
    },
    "dies_of_empty(float32[7])": {"degenerate/empty-x0_axis0", "degenerate/shape-x0_axis0"},
    "empty_in_float64(float32[7])": {"degenerate/empty-x0_axis0"},
    "leaves_sums_unwritten(float32[3,5])": {"degenerate/empty-x0_axis0"} if ON_GLIBC else set(),
    "vector_sqrt(float32[7](1, 2))": {"position/infinity-x0"},
}
# NumPy, with a second place and with gradients.
TOY = replace(
    NUMPY,
    places={"cpu": '"cpu"', "gpu": '"gpu"'},
    calls={**NUMPY.calls, "cards": "1", "tensor": "kernels.on({data}, {place})"},
)
WITH_GRADIENTS = replace(
    NUMPY, dialect=replace(NUMPY.dialect, gradients="from kernels import gradients\n")
)
CONSISTENCY = ("strided", "out", "inplace", "degenerate", "position")


def sweep(lines, *only, framework=NUMPY, **options):
    calls = parse_calls("\n".join(["import kernels", *(f"kernels.{line}" for line in lines)]))
    return run(framework, *only, calls=replace(calls, folder=str(Path(__file__).parent)), **options)


def statuses(checks, line):
    """Of one call's cases, by their ids without the operation and the digest."""
    return {
        re.sub(r"/\w+-(.*)-\w+", r"/\1", name): check.status
        for name, check in checks.items()
        if check.call == f"kernels.{line}"
    }


def defects(checks, line):
    return {name for name, status in statuses(checks, line).items() if status in ("fail", "crash")}


@pytest.fixture(scope="module")
def checks():
    return sweep([*RIGHT, *FAULTS], *CONSISTENCY)


@pytest.mark.parametrize("line", FAULTS)
def test_a_planted_fault_fails_its_cases_and_no_others(checks, line):
    assert defects(checks, line) == FAULTS[line]


@pytest.mark.parametrize("line", RIGHT)
def test_a_right_kernel_raises_no_alarm(checks, line):
    assert set(statuses(checks, line).values()) & {"pass", "fail", "crash", "warn"} == {"pass"}


def test_a_right_kernel_is_put_to_each_rule_that_fits_it(checks):
    passed = [
        {
            name.partition("/")[0]
            for name, status in statuses(checks, line).items()
            if status == "pass"
        }
        for line in RIGHT
    ]
    always = {"strided", "inplace", "degenerate"}
    assert passed[0] == always | {"out", "position"}
    assert passed[1] == always | {"out"}
    assert passed[4] == passed[5] == always
    assert statuses(checks, RIGHT[2])["inplace/dense"] == "pass"
    assert statuses(checks, RIGHT[3])["inplace/stepped-x0"] == "pass"
    assert statuses(checks, RIGHT[5])["strided/views"] == "skipped"


def test_a_zero_that_rounds_far_more_on_a_view_is_only_a_warning():
    line = "cancels(float16[4,256])"
    checks = sweep([line], "strided/*-dense-*", "strided/*-transposed-*", "out")
    found = statuses(checks, line)
    assert set(found.values()) == {"pass", "warn"}
    assert found["strided/transposed-x0"] == found["out/stepped-x1"] == "warn"
    assert "wider dtype" in next(each.reason for each in checks.values() if each.status == "warn")


@pytest.mark.parametrize(
    "kernel",
    [
        "cancels_but_for_half_views",
        "small_and_wrong_beside_rounding",
        "wrong_in_half_and_idle_otherwise",
        "wrong_residue",
    ],
)
def test_a_fault_is_not_taken_for_rounding(kernel):
    (check,) = sweep([f"{kernel}(float16[4,256])"], "strided/*-transposed-*").values()
    assert check.status == "fail"
    assert "Error" not in check.got


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        ("cancels", "warn"),
        ("wrong_residue", "warn"),
        ("cancels_but_for_half_views", "fail"),
        ("small_and_wrong_beside_rounding", "fail"),
        ("wrong_in_half_and_idle_otherwise", "fail"),
    ],
)
def test_without_a_wider_dtype_only_a_steady_result_fails(kernel, status):
    line = f"in_half_only({kernel!r}, float16[4,256])"
    (check,) = sweep([line], "strided/*-transposed-*").values()
    assert check.status == status
    assert ("no wider dtype" in (check.reason or "")) == (status == "warn")


def test_gradient():
    faults = (None, "upstream", "frozen", "raises")
    lines = [f"product(float32[3,5], float32[3,5], {fault!r})" for fault in faults]
    checks = sweep(lines, "gradient", framework=WITH_GRADIENTS)
    assert set(statuses(checks, lines[0]).values()) == {"pass"}
    assert defects(checks, lines[1]) == {f"gradient/{each}-upstream" for each in WRITTEN}
    assert defects(checks, lines[2]) == {"gradient/alone-x0", "gradient/alone-x1"}
    assert statuses(checks, lines[3]) == {"gradient/dense": "warn"}


def test_a_number_has_no_gradient():
    checks = sweep(["total(float32[3,5])"], "gradient", "inplace", framework=WITH_GRADIENTS)
    assert statuses(checks, "total(float32[3,5])") == {
        "inplace/inputs_kept": "pass",
        "gradient/not_applied": "unsupported",
    }


@pytest.mark.skipif(not ON_GLIBC, reason="stray memory shows only with glibc")
def test_a_small_accumulator_that_is_never_zeroed():
    line = "never_zeroed(float32[3,5])"
    assert "strided/dense" in defects(sweep([line], "strided/*-dense-*"), line)


def test_a_repro_of_one_tensor_is_short(checks):
    check = next(each for name, each in checks.items() if "ignores_strides-stepped-x1" in name)
    assert len([line for line in check.repro.splitlines() if line and line[0] != "#"]) <= 23


def test_across():
    lines = ["double(float32[3,5])", "wrong_on_card(float32[3,5])"]
    checks = sweep(lines, "across", framework=TOY)
    assert [(check.place, check.status) for check in checks.values()] == [
        ("gpu:0", "pass"),
        ("gpu:0", "fail"),
    ]


def test_across_where_the_host_is_numpy():
    dialect = replace(NUMPY.dialect, to_host="pass", tensor_type="kernels.OnCard")
    cards_only = replace(
        TOY, dialect=dialect, places={"gpu": '"gpu"'}, calls={**TOY.calls, "read": "{x}.get()"}
    )
    lines = ["double(float32[3,5])", "wrong_on_card(float32[3,5])"]
    checks = sweep(lines, "across", framework=cards_only)
    assert [check.status for check in checks.values()] == ["pass", "fail"]


def test_across_is_skipped_without_a_card():
    no_card = replace(TOY, calls={**TOY.calls, "cards": "0"})
    checks = sweep(["double(float32[3,5])"], "across", "inplace", framework=no_card)
    assert [check.status for check in checks.values()] == ["pass", "skipped"]


@pytest.mark.parametrize("rule", CONSISTENCY)
def test_a_repro_fails_alone(checks, rule, tmp_path):
    check = next(each for each in checks.values() if each.family == rule and each.status == "fail")
    alone = run_alone(check.repro, tmp_path)
    assert alone.returncode == 1
    assert "AssertionError" in alone.stderr
    assert "tensorctl_engine" not in check.repro


def test_an_id_does_not_depend_on_the_rest_of_the_list(checks):
    alone = sweep(["halve_( float32[3, 5] )  # respelled"], "*/halve_-stepped-*", places=[CPU])
    assert list(alone) == ["inplace/halve_-stepped-x0-adc57abf"]
    assert alone.keys() <= checks.keys()
    assert all(re.fullmatch(ID_PATTERN, name) for name in checks)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("missing(float32[3])", "no attribute 'missing'"),
        ("right(float32[3], float32[4])", "could not be broadcast"),
        ("tape.append(float32[3])", "returns nothing"),
        ("np.log(float32[3](-2, -1))", "nothing but NaN"),
        ("opaque(float32[3])", "not tensors or numbers"),
    ],
)
def test_a_call_that_cannot_be_checked_stops_the_run(line, cause):
    with pytest.raises(UsageError, match=f"line 3 .*{cause}"):
        sweep([RIGHT[0], line])
