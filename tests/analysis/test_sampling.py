import numpy as np
import pytest

import tensorctl_engine as engine
from tensorctl_engine.analysis.sampling import gather_each, sample_positions

VALUES = np.arange(701 * 503).reshape(701, 503)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i8"])
@pytest.mark.parametrize("samples", [1, 40])
def test_a_sample_of_a_view_in_a_file_holds_its_elements(tmp_path, order, dtype, samples):
    np.save(tmp_path / "plain.npy", stored := VALUES.astype(dtype, order=order))
    np.savez_compressed(tmp_path / "deflated.npz", stored)
    box = slice(7, 700), slice(1, 500)
    expected = VALUES[box].T
    positions = (sample_positions(expected.size) + np.arange(samples)[:, None]) % expected.size
    for name in ("plain.npy", "deflated.npz"):
        tensor = engine.load(tmp_path / name).window(box).permuted((1, 0))
        np.testing.assert_array_equal(gather_each([tensor], positions)[0], expected.flat[positions])
