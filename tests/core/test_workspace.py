import numpy as np

import tensorctl_engine as engine
from tensorctl_engine.core.workspace import Workspace, borrowed_workspace


def test_a_later_read_leaves_an_earlier_one_alone(tmp_path):
    for value in (1, 2):
        np.save(tmp_path / f"{value}.npy", np.full(5, value))
    first, second = (engine.load(tmp_path / f"{value}.npy").read() for value in (1, 2))
    engine.statistics(engine.load(tmp_path / "2.npy"))
    assert (first.tolist(), second.tolist()) == ([1] * 5, [2] * 5)


def test_arrays_keep_their_values_while_the_workspace_grows():
    workspace, arrays = Workspace(), []
    for at in range(12):
        arrays.append(workspace.take((3**at,), np.uint8))
        arrays[-1][:] = at
    assert [set(array.tolist()) for array in arrays] == [{at} for at in range(12)]


def test_memory_is_reused_only_once_it_is_given_back():
    with borrowed_workspace() as workspace, borrowed_workspace() as other:
        with workspace:
            first = workspace.take((100,), np.float32)
            assert not np.shares_memory(first, other.take((100,), np.float32))
        assert np.shares_memory(first, workspace.take((100,), np.float32))
