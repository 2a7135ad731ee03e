"""What holds for the cases of every adapter, with no framework installed."""

import ast
import builtins
import re
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from tensorctl_engine.check.cases import FAMILIES, all_cases
from tensorctl_engine.check.framework import Difference, Target
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.check.frameworks.numpy import NUMPY
from tensorctl_engine.check.globs import matches
from tensorctl_engine.check.runner.interpreter import WORKER
from tensorctl_engine.core.place import Place
from tests.check.running import having, run

DOCS = Path(__file__).parents[2] / "docs"
TARGETS = {
    f"{name} on {kind}": Target(framework, Place(kind))
    for name, framework in FRAMEWORKS.items()
    for kind in framework.places
    if kind != "gpu_pinned" or name == "self"
}


def unbound_names(tree):
    bound, used = set(dir(builtins)), set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Load()):
                used.add(name)
            case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name):
                bound.add(name)
            case ast.alias(name, alias):
                bound.add(alias or name.partition(".")[0])
    return used - bound


@cache
def cases_on(name):
    return list(all_cases(TARGETS[name]))


@pytest.mark.parametrize("name", TARGETS)
def test_cases_are_short_whole_scripts_with_ids_of_their_own(name):
    target, cases = TARGETS[name], cases_on(name)
    assert len(cases) > 500
    assert [name for name, count in Counter(case.id for case in cases).items() if count > 1] == []
    assert {case.id.partition("/")[0] for case in cases} == set(FAMILIES)
    for case in cases:
        script = case.script(target.header)
        assert re.fullmatch(r"[a-z]+/[a-z0-9_-]+", case.id)
        assert script.count("\n") <= 20
        if case.cards or target.framework.name == "cupy":  # these may never have run
            assert unbound_names(ast.parse(script, feature_version=(3, 9))) == set(), script


def test_the_worker_is_python_3_9_and_imports_nothing_of_ours():
    tree = ast.parse(WORKER.read_text(), feature_version=(3, 9))
    imports = [ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert "import json" in imports
    assert not any("tensorctl" in line for line in imports)


@pytest.mark.parametrize("page", ["reference/checks.md", "findings.md"])
def test_the_ids_in_the_docs_exist(page):
    text = (DOCS / page).read_text(encoding="utf-8")
    globs = set(re.findall(rf"[`']((?:{'|'.join(FAMILIES)})/[\w*-]+)[`']", text))
    ids = {case.id for name in TARGETS for case in cases_on(name)}
    assert len(globs) > 10
    assert [glob for glob in globs if not any(matches(name, glob) for name in ids)] == []


def test_numpy_passes_all_but_the_drift_that_its_docs_warn_of():
    checks = run(NUMPY)
    assert set(checks) - having("pass", checks) == {"reduce/mean-long-float32-axis0"}
    assert checks["reduce/mean-long-float32-axis0"].status == "warn"


def test_the_adapter_in_the_docs_runs():
    text = (DOCS / "reference" / "checks.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(from tensorctl_engine.*?)```", text, re.DOTALL)
    names = {}
    exec(example, names)
    checks = run(names["MASKED"], "view", "copy", "empty/sum-*-axis0", "reduce/sum-*-axis0")
    assert {check.family for check in checks.values()} == {"view", "copy", "empty", "reduce"}
    assert having("pass", checks) == set(checks)


def with_calls(differences=(), **calls):
    spelled = {name.replace("_", ":", 1): source for name, source in calls.items()}
    return replace(NUMPY, calls={**NUMPY.calls, **spelled}, differences=differences)


@pytest.mark.parametrize(
    ("calls", "name"),
    [
        pytest.param({"reduce_mean": "np.float32('nan')"}, "empty/mean-2x0x4-axis1", id="shape"),
        pytest.param({"clone_copy": "{x}.astype('f8')"}, "copy/copy-dense", id="dtype"),
        pytest.param({"reduce_sum": "np.sum({x}) * 1.0"}, "reduce/sum-int64-highest", id="float"),
        pytest.param({"reduce_sum": "np.summ({x})"}, "reduce/sum-axis-repeated", id="no such call"),
        pytest.param({"reduce_sum": "np.sum({x})"}, "reduce/sum-axis-repeated", id="no error"),
        pytest.param({"dlpack_from": "np.oops({x})"}, "dlpack/from_numpy-stepped", id="no refusal"),
        pytest.param({"tensor": "np.asarray({data})"}, "create/ndarray-is_copied", id="alias"),
    ],
)
def test_a_near_miss_does_not_pass(calls, name):
    assert run(with_calls(**calls), name)[name].status == "fail"


def test_a_difference_excuses_only_what_it_names():
    differences = [
        Difference("reduce/sum-*", "refused", "invalid literal"),
        Difference("reduce/min-*", "refused", "invalid literal"),
        Difference("reduce/max-*", "other values"),
        Difference("reduce/mean-*", "other values"),
        Difference("reduce/prod-*", "other values"),
    ]
    framework = with_calls(
        differences,
        reduce_sum="int('x')",
        reduce_min="np.min({x}) + 1",
        reduce_max="np.max({x}) + 1",
        reduce_mean="int('x')",
        reduce_prod="__import__('os').abort()",
        reduce_std="int('x')",
    )
    wanted = {
        "sum": "unsupported",
        "min": "fail",
        "max": "unsupported",
        "mean": "fail",
        "prod": "crash",
        "std": "fail",
    }
    checks = run(framework, *(f"reduce/{name}-dense-all" for name in wanted))
    assert {name: checks[f"reduce/{name}-dense-all"].status for name in wanted} == wanted
