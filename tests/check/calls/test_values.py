"""The value families find each planted fault, and pass its right twin."""

import pytest

from tensorctl_engine.core.errors import UsageError
from tests.check.calls.test_consistency import WITH_GRADIENTS, defects, statuses, sweep
from tests.check.running import run_alone

SOFTMAX = " == kernels.softmax(x0)"
# A call, and one of the cases that it has to fail.
FAULTS = {
    "tail_is_skipped(float32[2,64])": "position/size1025",
    "narrow_sum(float16[2,64])": "precision/positive-size4099-x0_axis1",
    "drops_the_tail_of_a_sum(float32[2,64])": "order/size17-x0_axis1",
    "online_softmax(float32[3,64], False)": "order/spread-size4096-x0_axis1",
    "sums_tiles_in_half(float16[2,64])": "order/cancelling-size4096-x0_axis1",
    "unshifted_softmax(float32[2,64])": "precision/spread",
    f"online_softmax(float32[2,64], False){SOFTMAX}": "reference/spread-size4099-x0_axis1",
    "double_(float32[2,64]) == x0 * 2": "reference/listed",
    "small_and_wrong(float32[2,64]) == x0 * 2e-12": "reference/listed",
    "flat_when_empty(float32[2,64])": "degenerate/shape-x0_axis0",
}
RIGHT = [
    "tanh(float32[2,64])",
    "normalised(float16[2,64])",
    "wide_sum(float16[2,64]) == x0.sum(-1)",
    f"online_softmax(float32[2,64], True){SOFTMAX}",
    "right_(float32[2,64], float32[2,64]) == x0 * 2 + x1",
    "all_rounding(float32[2,64]) == 0 * x0.sum(-1)",
    "masked(float16[2,64])",
    "block_sums(float32[2,64])",
    "misreads_float64(float32[2,64])",
    "minus_its_group(float32[2,64])",
    "at_the_largest(float16[2,64], float16[2,64])",
    "window_sum(float32[2,64]) == x0[:, -128:].sum(-1)",
]
SLOPES = {
    "float32[2,9], 'tanh'": {"pass"},
    "float32[2,9], 'tanh', 'float32'": {"pass"},
    "float16[2,9], 'tanh', 'float16'": {"pass"},
    "float32[2,9], 'tanh_in_float16'": {"pass"},
    "float32[2,9], 'abs'": {"pass"},
    "float32[2,9], 'round'": {"warn"},
    "float32[2,9], 'tanh_5_percent_off'": {"fail"},
    "float32[2,9], 'tanh_5_percent_off', 'float32'": {"fail"},
    "float32[2,9], 'leaking_relu'": {"fail"},
}


def call_of(line):
    return line.partition(" == ")[0]


@pytest.fixture(scope="module")
def checks():
    only = ("precision", "reference", "order", "position", "degenerate/*-shape-*")
    return sweep([*FAULTS, *RIGHT], *only)


@pytest.mark.parametrize("line", FAULTS)
def test_a_planted_fault_is_found_and_its_repro_fails_alone(checks, line, tmp_path):
    assert FAULTS[line] in defects(checks, call_of(line))
    family, _, details = FAULTS[line].partition("/")
    start = f"{family}/{line.partition('(')[0]}-{details}-"
    check = min((each for each in checks.values() if each.id.startswith(start)), key=str)
    assert "AssertionError" in run_alone(check.repro, tmp_path).stderr


@pytest.mark.parametrize("line", RIGHT)
def test_a_right_kernel_raises_no_alarm(checks, line):
    assert set(statuses(checks, call_of(line)).values()) - {"unsupported"} == {"pass"}


def test_a_family_that_does_not_apply_says_why(checks):
    reasons = {
        check.family: check.reason
        for check in checks.values()
        if "not_applied" in check.id and "misreads_float64" in check.id
    }
    assert reasons == {
        "precision": "it needs a wider dtype that runs",
        "reference": "it needs == REFERENCE on the line",
    }
    assert statuses(checks, RIGHT[1])["position/not_applied"] == "unsupported"


def test_derivative():
    lines = {f"with_slope({arguments})": wanted for arguments, wanted in SLOPES.items()}
    tail = "with_slope(float32[2,9], 'stale_tail')"
    only = ["derivative/*-listed-*", "derivative/*-spread-x0-*", "derivative/*1025-x0_axis1-*"]
    checks = sweep([*lines, tail], *only, framework=WITH_GRADIENTS)
    for line, wanted in lines.items():
        assert set(statuses(checks, line).values()) - {"unsupported"} == wanted, line
    assert defects(checks, tail) == {"derivative/size1025-x0_axis1-x0"}


def test_an_index_is_never_left_outside_a_shortened_axis():
    line = "np.take(float32[100], int64[7](0, 100))"
    sizes = {name for name in statuses(sweep([line], "precision"), line) if "/size" in name}
    assert {name for name in sizes if "x0" in name} == {
        "precision/size1025-x0_axis0",
        "precision/size4099-x0_axis0",
    }
    assert "precision/size1-x1_axis0" in sizes


@pytest.mark.parametrize(
    ("line", "only", "reason"),
    [
        ("refuses_views(float32[3,5])", "strided/*-stepped-*", "says why"),
        ("promotes_0d(float32[3])", "degenerate/*-0d-*", "0-d"),
        ("sleeps_when_large(float32[3])", "strided/*-size4099-*", "only slow"),
    ],
)
def test_what_is_only_a_warning(line, only, reason):
    (check,) = sweep([line], only, timeout=3).values()
    assert check.status == "warn"
    assert reason in check.reason


def test_a_reference_that_does_not_run_stops_the_run():
    with pytest.raises(UsageError, match=r"line 2 .*has a reference that does not run.*x1"):
        sweep(["tanh(float32[3]) == np.tanh(x1)"], "reference")
