"""What lies beside the tensors is shown, and no change to it goes unseen."""

import hashlib
import io
import pickle
import types

import numpy as np
import pytest

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.formats import Blob
from tests.formats.samples import FIXTURES, opened, written, zip_members


def beside(folder, content, protocol=4):
    data = pickle.dumps({"w": np.ones(2), **content}, protocol)
    return opened(written(folder, data)).metadata


def blob(data):
    return Blob(len(data), hashlib.sha256(data).hexdigest())


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numbers_strings_and_blobs(tmp_path, protocol):
    betas, long = (0.9, 0.99), bytes(range(256)) * 40
    content = {
        "step": 3,
        "loss": np.float32(0.5),
        "done": np.True_,
        "args": types.SimpleNamespace(name="run", resume=None, dtype=np.float16),
        "groups": [{"betas": betas}, {"betas": betas}],
        "seen": {"b", "a"},
        "short": b"\xff\0",
        "long": long,
        "buffer": bytearray(long),
        "text": "é" * 5000,
    }
    assert beside(tmp_path, content, protocol) == {
        **{"step": 3, "loss": 0.5, "done": True, "seen": "{'a', 'b'}"},
        **{"args.name": "run", "args.resume": None, "args.dtype": "numpy.float16"},
        **{f"groups.{g}.betas.{b}": betas[b] for g in (0, 1) for b in (0, 1)},
        **{"short": blob(b"\xff\0"), "long": blob(long), "buffer": blob(long)},
        "text": blob("é".encode() * 5000),
    }


@pytest.mark.parametrize(
    "make",
    [
        lambda last: [*range(5000), last],
        lambda last: {*range(50), last},
        lambda last: {**dict.fromkeys(range(5000), 0), "last": last},
        lambda last: [*([n] for n in range(12_000)), [last]],
        lambda last: {"a.b": 0, "a": {"b": last}},
        lambda last: io.BytesIO(bytes(9000) + str(last).encode()),
        lambda last: np.complex64(last),
        lambda last: np.str_(last),
        lambda last: 10**800 + last,
    ],
)
def test_any_change_shows_in_a_listing_of_bounded_length(tmp_path, make):
    one, same, other = (beside(tmp_path, {"x": make(last)}) for last in (-1, -1, -2))
    assert one == same != other
    assert len(one) <= 10_001


def test_real_files():
    assert opened(FIXTURES / "safetensors/dtypes.safetensors").metadata == {"format": "pt"}
    assert opened(FIXTURES / "paddle/dtypes.pdparams").metadata == {}
    assert opened(FIXTURES / "paddle/nested.pdparams").metadata == {"epoch": 3, "kept.1": "text"}
    for file in ("checkpoint.pt", "checkpoint_legacy.pt"):
        metadata = opened(FIXTURES / "torch" / file).metadata
        assert (metadata["epoch"], metadata["optimizer.param_groups.0.lr"]) == (3, 0.001)
        assert not [name for name in metadata if name.startswith("model")]
    script = FIXTURES / "torch/extra_files.pt"
    extra = zip_members(script)["extra_files/extra/mean.npy"]
    assert opened(script).metadata["extra/mean.npy"] == blob(extra)


def test_bits_under_the_wrong_label(tmp_path):
    uint16, bfloat16, float32 = (DTYPES[name] for name in ("uint16", "bfloat16", "float32"))
    np.savez(path := tmp_path / "a.npz", a=np.array([0x3F80, 0xC000], ">u2"), b=np.int16([7]))
    checkpoint = opened(path, reinterpret=[(uint16, bfloat16)])
    assert [saved.tensor.tolist() for saved in checkpoint.tensors] == [[1, -2], [7]]
    assert checkpoint.notes == ["uint16 is read as bfloat16, as was asked"]
    for pairs in ([(uint16, float32)], [(uint16, bfloat16), (uint16, DTYPES["float16"])]):
        with pytest.raises(UsageError, match="reinterpret"):
            opened(path, reinterpret=pairs)
