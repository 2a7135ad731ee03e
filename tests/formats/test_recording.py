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


def test_version_1_gets_its_roles_from_its_names():
    run = open_checkpoint(str(SAMPLE)).recording
    roles = [each.role for each in run.tensors.values()]
    assert roles == ["input", "layer", "layer", "output", "output", *["gradient"] * 3]
    assert (run.failure, run.narrowed, run.calls_left_out) == (None, False, None)


def test_a_recording_of_version_2_opens_whole():
    # Made by: tensorctl record -o version2.safetensors --gradients --steps 1:2 --ops Model
    #              -- python make_version2.py
    checkpoint = open_checkpoint(str(SAMPLE.with_name("version2.safetensors")))
    saved, run = {each.name: each.tensor for each in checkpoint.tensors}, checkpoint.recording
    forward = ["input", "Model:add", "fc:mm", "fc", "output", "loss"]
    assert list(saved) == [*forward, "fc.grad", "output.grad", "fc.weight.grad", "output#3"]
    assert (saved["loss"].tolist(), saved["fc.weight.grad"].tolist()) == (4, [[2, 2], [2, 2]])
    assert run.layer_inputs[run.tensors["fc"].sources[0]].tolist() == [[2, 2]]
    assert (run.tensors["Model:add"].line, run.tensors["output#3"].role) == (13, "late nan")
    assert (run.framework, run.first_step, run.calls_left_out) == ("torch", 1, 2)
    assert run.made_with["script"] == "make_version2.py"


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
        ({"version": 2, "first_step": "one"}, "makes no sense"),
        ({"version": 2, "made_with": []}, "makes no sense"),
        ({"version": 2, "tensors": [{"name": "relu", "role": "hero"}]}, "makes no sense"),
        ({"tensors": [{"name": "relu", "place": "moon", "strides": [3, 1]}]}, "makes no sense"),
        ({"tensors": [{"name": "relu", "place": "cpu", "strides": "ab"}]}, "makes no sense"),
    ],
)
def test_a_newer_or_damaged_list_is_refused(tmp_path, changes, said):
    with pytest.raises(FileError, match=said):
        rewritten(tmp_path / "a.safetensors", **changes)
