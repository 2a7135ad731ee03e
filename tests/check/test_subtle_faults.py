"""Faults beyond a wrong value on a small tensor: dtypes, stray memory, overflow, and slips."""

import os
from dataclasses import replace

import pytest

from tensorctl_engine.check.cases import all_cases, configured
from tensorctl_engine.check.cases.api_config import parse_line
from tensorctl_engine.check.framework import Target
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.place import CPU
from tests.check.broken_adapter import BROKEN
from tests.check.running import having, run, run_alone

NUMPY, ENGINE = FRAMEWORKS["numpy"], FRAMEWORKS["self"]


def planted(calls, **fields):
    imports = "import misreducing_numpy as faulty"
    calls = {**NUMPY.calls, **{f"reduce:{name}": call for name, call in calls.items()}}
    return replace(BROKEN, module="misreducing_numpy", imports=imports, calls=calls, **fields)


def statuses(checks):
    return {name: check.status for name, check in checks.items()}


def test_a_result_of_another_dtype_fails():
    framework = planted(
        {
            "mean": 'np.mean({x}, {axis}).astype("float64")',
            "max": 'np.max({x}, {axis}).astype("float16")',
            "argmax": 'np.argmax({x}, {axis}).astype("float32")',
            "any": 'np.any({x}, {axis}).astype("uint8")',
            "sum": 'np.sum({x}, {axis}).astype("float32")',
        }
    )
    wrong = {
        "reduce/mean-dense-all": "float64, not float32",
        "empty/mean-2x0x4-axis1": "float64, not float32",
        "reduce/max-dense-int8-axis0": "float16, not int8",
        "reduce/argmax-nan-first-tiny-all": "float32, not an integer",
        "reduce/any-dense-all": "uint8, not bool",
        "reduce/sum-dense-int32-axis0": "float32, not an integer",
    }
    right = {
        "reduce/mean-dense-float64-axis0",
        "reduce/mean-dense-int32-axis0",
        "reduce/sum-dense-all",
    }
    checks = run(framework, *wrong, *right)
    assert (having("fail", checks), having("pass", checks)) == (set(wrong), right)
    for name, words in wrong.items():
        assert checks[name].got == f"AssertionError: the result is {words}"


def test_stray_memory_fails_where_a_fixed_answer_is_a_warning(tmp_path):
    calls = {"amax": "faulty.stray_max({x}, {axis})", "amin": "np.min({x}, {axis}, initial=np.inf)"}
    checks = run(planted(calls), "empty/am??-2x0x4-axis1", "empty/max-2x0x4-axis1")
    assert statuses(checks) == {
        "empty/amax-2x0x4-axis1": "fail",
        "empty/amin-2x0x4-axis1": "warn",
        "empty/max-2x0x4-axis1": "pass",
    }
    alone = run_alone(
        checks["empty/amax-2x0x4-axis1"].repro, tmp_path, environment=BROKEN.environment
    )
    assert "AssertionError: the result is uninitialised memory" in alone.stderr


@pytest.mark.parametrize(("documented", "cut"), [(True, "pass"), (False, "fail")])
def test_an_integer_mean_may_be_cut_if_documented_but_never_wrap(documented, cut):
    framework = planted(
        {"mean": "faulty.wrapping_mean({x}, {axis})"}, mean_keeps_integers=documented
    )
    assert statuses(
        run(framework, "reduce/mean-dense-int32-axis0", "reduce/mean-int32-highest")
    ) == {
        "reduce/mean-dense-int32-axis0": cut,
        "reduce/mean-int32-highest": "fail",
    }


def test_a_long_mean_that_is_4_percent_low_fails():
    name = "reduce/mean-long-float32-all"
    assert run(planted({"mean": "faulty.low_mean({x}, {axis})"}), name)[name].status == "fail"


@pytest.mark.parametrize(
    ("framework", "call", "spelled"),
    [
        ("paddle", "mean({}, axis=list[0,], )", "paddle.mean(x, axis=[0])"),
        ("paddle", "mean({}, axis=list[], )", "paddle.mean(x, axis=[])"),
        ("paddle", "mean({}, axis=tuple(-1,), )", "paddle.mean(x, axis=(-1,))"),
        ("paddle", "mean({}, 0, )", "paddle.mean(x, axis=0)"),
        ("paddle", "moveaxis({}, list[0,], tuple(1,), )", "paddle.moveaxis(x, [0], (1,))"),
        ("numpy", "mean({}, axis=list[0,], )", "np.mean(x, axis=(0,))"),
        ("numpy", "argmax({}, axis=list[0,], )", "np.argmax(x, axis=0)"),
        ("torch", "prod({}, axis=list[0,], )", "torch.prod(x, dim=0)"),
    ],
)
def test_a_configs_axes_reach_the_framework_as_written(framework, call, spelled):
    line = parse_line("paddle." + call.format('Tensor([2, 3],"float32")'), 1)
    (case,) = configured.cases(Target(FRAMEWORKS[framework], CPU), [line])
    assert spelled in "\n".join(case.steps)


def test_a_fault_on_a_list_of_one_axis_is_found_and_shows_its_line():
    texts = [f'paddle.sum(Tensor([2, 3],"float32"), axis={axis}, )' for axis in ("0", "list[0,]")]
    framework = planted({"sum": "np.sum({x}, {axis} if isinstance({axis}, int) else None)"})
    config = [parse_line(text, number) for number, text in enumerate(texts, 1)]
    bare, listed = run(framework, "cases", config=config).values()
    assert (bare.status, listed.status, listed.call) == ("pass", "fail", texts[1])
    assert texts[1] in listed.repro


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"calls": {**NUMPY.calls, "asign": ""}}, "key 'asign'; did you mean 'assign'"),
        ({"calls": {**NUMPY.calls, "reduce:maen": ""}}, "did you mean 'reduce:mean'"),
        ({"calls": {**NUMPY.calls, "write:fil": ""}}, "did you mean 'write:fill'"),
        ({"calls": {**NUMPY.calls, "clones:deep": ""}}, "did you mean 'clone:deep'"),
        ({"calls": {"tensor": "", "read": ""}}, "lacks the key 'permute'"),
        ({"dtypes": ["flaot32"]}, "dtype 'flaot32'; did you mean 'float32'"),
        ({"places": {"cpu": "", "cuda": ""}}, "unknown place 'cuda'"),
    ],
)
def test_a_slip_in_an_adapter_is_an_error(change, message):
    with pytest.raises(UsageError, match=message):
        list(all_cases(Target(replace(NUMPY, **change), CPU)))


def test_check_self_finds_8_bit_floats_read_as_another_kind(tmp_path):
    (tmp_path / "planted.py").write_text(
        "import tensorctl_engine as te\n"
        "from tensorctl_engine.core.dtypes import DTYPES\n"
        "reduce = te.reduce\n"
        "def confused(x, *arguments):\n"
        "    wrong = DTYPES[x.dtype.name.replace('e4m3fnuz', 'e4m3fn')]\n"
        "    return reduce(x.view(x.layout, wrong), *arguments)\n"
        "te.reduce = confused\n"
    )
    path = f"{tmp_path}{os.pathsep}{ENGINE.environment['PYTHONPATH']}"
    imports = f"import planted\n{ENGINE.imports}"
    faulty = replace(ENGINE, imports=imports, environment={"PYTHONPATH": path})
    checks = run(faulty, "reduce/sum-*float8_e4m3*", places=[CPU])
    assert having("fail", checks) == {name for name in checks if "fnuz" in name} != set()
    assert having("pass", checks)
