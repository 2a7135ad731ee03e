import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.formats import open_checkpoint

# Made by: tensorctl record -o version1.safetensors --gradients -- python make.py
SAMPLE = Path(__file__).parents[1] / "fixtures" / "recording" / "version1.safetensors"
KEY = "tensorctl.recording"


def test_a_recording_of_version_1_opens_whole():
    checkpoint = open_checkpoint(str(SAMPLE))
    saved = {each.name: each for each in checkpoint.tensors}
    order = ["input", "relu", "flat", "output.turned", "output.complex"]
    assert list(saved) == [*order, "output.turned.grad", "relu.grad", "flat.grad"]
    turned = saved["output.turned"]
    assert (turned.tensor.dtype.name, turned.saved_strides) == ("bfloat16", (1, 3))
    assert turned.tensor.tolist() == [[0, 1], [0, 2], [0, 3]]
    assert saved["output.complex"].tensor.tolist() == [1 + 2j]
    assert checkpoint.notes == [f"{SAMPLE}: scripted, so nothing inside is recorded: flat"]
    assert not checkpoint.metadata


def rewritten(path, names=("relu", "input"), **changes):
    with safe_open(SAMPLE, "numpy") as file:
        body = json.loads(file.metadata()[KEY]) | changes
    save_file(dict.fromkeys(names, np.ones((2, 3))), path, {KEY: json.dumps(body)})
    return open_checkpoint(str(path))


def test_tensors_that_another_program_added_or_dropped_are_kept_in_order(tmp_path):
    checkpoint = rewritten(tmp_path / "a.safetensors", ["added", "relu", "input"])
    assert [each.name for each in checkpoint.tensors] == ["input", "relu", "added"]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"version": 3}, "version 3"),
        ({"tensors": 3}, "makes no sense"),
        ({"notes": [1]}, "makes no sense"),
        ({"tensors": [{"name": "relu", "place": "moon", "strides": [3, 1]}]}, "makes no sense"),
        ({"tensors": [{"name": "relu", "place": "cpu", "strides": "ab"}]}, "makes no sense"),
    ],
)
def test_a_newer_or_damaged_list_is_refused(tmp_path, changes, said):
    with pytest.raises(FileError, match=said):
        rewritten(tmp_path / "a.safetensors", **changes)
