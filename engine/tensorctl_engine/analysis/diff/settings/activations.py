"""The scales and zero points of activations, which a quantiser adds to the weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorctl_engine.analysis.diff.settings.setting import (
    Doubt,
    Finding,
    Setting,
    SettingsOptions,
    TensorNames,
    Words,
)
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.encodings.activations import activation_parameters


def compare_activation_scales(
    actual: Checkpoint, expected: Checkpoint, options: SettingsOptions, taken: TensorNames
) -> Iterator[Finding]:
    """Those that both sides have under one name are left to be compared as tensors."""
    ours, theirs = activation_parameters(actual), activation_parameters(expected)
    taken.if_unpaired[Side.ACTUAL].update(ours)
    # A float model has not lost them, and two graphs show whether they correspond.
    if not any(saved.encoding for saved in actual.tensors) or (actual.graphs and expected.graphs):
        taken.if_unpaired[Side.EXPECTED].update(theirs)
    return _unverified(actual, {name for name in ours if options.renamed(name) not in theirs})


def _unverified(actual: Checkpoint, names: set[str]) -> Iterator[Finding]:
    for saved in actual.tensors:
        if saved.name in names and saved.tensor.dtype.inexact and "zero" not in saved.name:
            scales = saved.tensor.numpy().astype(np.float64).reshape(-1)
            if (unsound := scales[~((scales > 0) & (scales < np.inf))]).size:
                yield Setting(saved.name, float(unsound[0]), Words("a positive number"), False)
    if names:
        text = "only a comparison of runs can show whether ACTUAL's activation scales suit"
        yield Doubt("calibration", text)
