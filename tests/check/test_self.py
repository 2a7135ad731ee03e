"""`check self` passes on the engine, and fails when a fault is planted in it."""

import os
from dataclasses import replace

import pytest

from tensorctl_engine.check.cases import FAMILIES
from tensorctl_engine.check.execute import run_checks
from tensorctl_engine.check.frameworks.engine import ENGINE
from tensorctl_engine.check.selection import Selection
from tensorctl_engine.core.place import Place

DROPPED_STRIDE = """
from tensorctl_engine.core.layout import Layout
sliced = Layout.sliced
def without_step(self, key):
    result = sliced(self, key)
    halved = result.strides[-1:] == (2,)
    return result._replace(strides=(*result.strides[:-1], 1)) if halved else result
Layout.sliced = without_step
"""
SKIPPED_LAST_BLOCK = """
from tensorctl_engine.core import blocks
boxes = blocks.boxes
def all_but_last(*arguments, **options):
    every = list(boxes(*arguments, **options))
    return iter(every[:-1] or every)
blocks.boxes = all_but_last
"""
FLOAT32_SUM = """
import numpy as np
from tensorctl_engine.backends.host.backend import HostBackend
fold = HostBackend.fold
def narrow(self, tensor, axes, plan):
    if plan.kind != "sum" or str(tensor.dtype) != "float32":
        return fold(self, tensor, axes, plan)
    return tensor.numpy().sum(axes, np.float32, keepdims=True).astype(np.float64)
HostBackend.fold = narrow
"""
IDLE_COPY = """
import tensorctl_engine
tensorctl_engine.copy = lambda *arguments: None
"""
# This one also breaks the small calculation that shows a place to be available.
IDLE_KERNEL = """
from tensorctl_engine.backends.host.backend import HostBackend
HostBackend.copy = lambda self, target, source: None
"""


def test_the_engine_passes_every_family_on_every_place():
    checks = run_checks(Selection([ENGINE]))
    assert [check for check in checks if check.status in ("fail", "crash", "warn")] == []
    passed = {(check.place, check.family) for check in checks if check.status == "pass"}
    assert passed >= {("cpu", family) for family in FAMILIES}
    assert passed >= {(f"sim:{n}", family) for n in (0, 1) for family in {*FAMILIES} - {"process"}}
    assert {check.family for check in checks if check.status == "unsupported"} == {"process"}
    assert all("GPU" in check.reason for check in checks if check.status == "skipped")


@pytest.mark.parametrize(
    ("fault", "caught_by", "unharmed"),
    [
        pytest.param(DROPPED_STRIDE, "view/read-stepped", "view/read-dense", id="dropped stride"),
        pytest.param(
            SKIPPED_LAST_BLOCK,
            "reduce/sum-many_blocks-all",
            "reduce/sum-dense-all",
            id="skipped last block",
        ),
        pytest.param(
            FLOAT32_SUM, "reduce/sum-float64-dense-all", "reduce/sum-dense-all", id="float32 sum"
        ),
        pytest.param(IDLE_COPY, "copy/strict-dense-into-dense", "view/read-dense", id="idle copy"),
        pytest.param(
            IDLE_KERNEL,
            "copy/strict-dense-into-dense",
            "place/equal-constructed",
            id="idle copy kernel",
        ),
    ],
)
def test_a_fault_in_the_engine_is_caught(fault, caught_by, unharmed, tmp_path):
    (tmp_path / "planted.py").write_text(fault)
    faulty = replace(
        ENGINE,
        imports=f"import planted\n{ENGINE.imports}",
        environment={"PYTHONPATH": f"{tmp_path}{os.pathsep}{ENGINE.environment['PYTHONPATH']}"},
    )
    places = [Place("cpu"), Place("sim")]
    checks = run_checks(Selection([faulty], places, [caught_by, unharmed]))
    assert {(check.place, check.id): check.status for check in checks} == {
        (str(place), name): status
        for place in places
        for name, status in ((caught_by, "fail"), (unharmed, "pass"))
    }
    slips = ("TypeError", "AttributeError", "ImportError")
    assert not any(check.got.startswith(slips) for check in checks)
