"""The NaNs and infinities that two runs gave after their last saved steps."""

from __future__ import annotations

import numpy as np

from tensorctl_engine.analysis.runs.names import Names
from tensorctl_engine.analysis.runs.sides import Run, RunTensor
from tensorctl_engine.analysis.runs.values import flat_blocks
from tensorctl_engine.formats.run_facts import Role


def unshared_nonfinite(run: Run, other: Run, names: Names) -> RunTensor | None:
    """A later output of `run` with a NaN or an infinity that `other` had not given by then."""
    for late in run.having(Role.LATE_NAN):
        if names.skips(late):
            continue
        lacking = _kinds(late)
        for each in other.having(Role.LATE_NAN, Role.OUTPUT):
            if lacking and each.facts.step <= late.facts.step:
                lacking -= _kinds(each)
        if lacking:
            return late
    return None


def _kinds(tensor: RunTensor) -> set[str]:
    found: set[str] = set()
    for block in flat_blocks(tensor.values) if tensor.inexact else ():
        with np.errstate(invalid="ignore"):
            wide = block.real.astype(np.float64)
        found.update(map(str, np.unique(wide[~np.isfinite(wide)])))
    return found
