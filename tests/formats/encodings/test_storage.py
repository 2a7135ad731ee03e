import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices
from hypothesis.strategies import permutations

from tensorctl_engine.core.dtypes import UINT8
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.storage import HostStorage
from tensorctl_engine.formats.encodings import storage
from tensorctl_engine.formats.encodings.ggml import GgmlBlocks

Q4_1 = gguf.GGMLQuantizationType.Q4_1
BLOCKS = gguf.quantize(np.random.default_rng(0).normal(size=(3, 4, 96)), Q4_1)
TRUTH = gguf.dequantize(BLOCKS, Q4_1)
TENSOR = storage.decoded_tensor(GgmlBlocks("Q4_1", HostStorage(BLOCKS.ravel()), TRUTH.shape, False))


@pytest.mark.parametrize("shape", [(3, 4, 96), (6, 8, 24), (9, 2, 64)])
@pytest.mark.parametrize("largest_patch", [64, 1 << 20])
@settings(max_examples=40, derandomize=True, deadline=None)
@given(key=basic_indices((3, 2, 24)), order=permutations(range(3)))
def test_any_view_reads_as_numpy_would(shape, largest_patch, key, order):
    whole = TENSOR.view(Layout.dense(shape))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_LARGEST_PATCH", largest_patch)
        assert np.array_equal(whole[key].numpy(), TRUTH.reshape(shape)[key])
        assert np.array_equal(whole.permuted(order).numpy(), TRUTH.reshape(shape).transpose(order))


def test_values_can_be_read_as_their_bytes():
    assert TENSOR[1, :, 40:50].split_into(UINT8).numpy().tobytes() == TRUTH[1, :, 40:50].tobytes()


def test_bytes_are_fetched_and_released_as_their_values_are(monkeypatch):
    calls = []
    monkeypatch.setattr(HostStorage, "prefetch", lambda _, *span: calls.append(span))
    monkeypatch.setattr(HostStorage, "release", lambda _: calls.append("released"))
    pieces = TENSOR.split_into(UINT8).storage
    pieces.prefetch(0, TRUTH.nbytes)
    pieces.release()
    assert calls == [(0, BLOCKS.nbytes), "released"]
