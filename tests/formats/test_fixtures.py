"""Files from the real libraries read as those libraries read them."""

import subprocess
import sys

import pytest

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.place import Place
from tensorctl_engine.formats import Undecodable, open_tensors
from tests.formats.samples import FIXTURES, TRUTH, by_name


def described(saved):
    if isinstance(saved.content, Undecodable):
        return {"name": saved.name, "undecodable": True}
    tensor = saved.tensor
    return {
        "name": saved.name,
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "strides": list(tensor.strides),
        "offset": tensor.offset,
        "place": str(saved.saved_place).replace("gpu", "cuda"),
        "hex": tensor.numpy().tobytes().hex(),
    }


@pytest.mark.parametrize("file", TRUTH)
def test_reading_agrees_with_the_library(file):
    found = [described(saved) for saved in open_tensors(str(FIXTURES / file))]
    if file.endswith(".safetensors"):  # the format keeps no order of saving
        order = [row["name"] for row in TRUTH[file]]
        found.sort(key=lambda row: order.index(row["name"]))
    assert [row["name"] for row in found] == [row["name"] for row in TRUTH[file]]
    for row, truth in zip(found, TRUTH[file], strict=True):
        assert {key: row.get(key) for key in truth} == truth


def test_every_fixture_has_its_truth():
    folders = [truth.parent for truth in FIXTURES.glob("*/truth.json")]
    files = {f"{folder.name}/{path.name}" for folder in folders for path in folder.iterdir()}
    assert {file for file in files if not file.endswith("truth.json")} == set(TRUTH) != set()


@pytest.mark.parametrize("file", ["views.pt", "views_legacy.pt", "deflated.pt"])
def test_views_of_one_storage_share_a_key(file):
    groups = {}
    for name, saved in by_name(FIXTURES / "torch" / file).items():
        groups.setdefault(saved.storage_key, []).append(name)
    assert groups.pop(None) == ["none", "channels_last", "neg"]
    assert list(groups.values()) == [
        ["base", "transposed", "stepped", "broadcast", "windows", "element", "tied"],
        ["waves", "conj", "conj_neg"],
    ]


def test_saved_place_is_a_value():
    assert by_name(FIXTURES / "torch/cuda1.pt")["base"].saved_place == Place("gpu", 1)


@pytest.mark.parametrize(
    ("file", "name", "reason", "shape", "place"),
    [
        ("torch/undecodable.pt", "sparse", "sparse", (3, 3), "cpu"),
        ("torch/undecodable.pt", "compressed_rows", "sparse", (3, 3), "cpu"),
        ("torch/undecodable.pt", "quantised", "quantised", (4, 6), "cpu"),
        ("torch/undecodable.pt", "meta", "no values", (2, 5), "meta"),
        ("torch/undecodable.pt", "half_waves", "complex32", (2,), "cpu"),
        ("torch/undecodable.pt", "strided_pairs", "strided", (3, 2), "cpu"),
        ("numpy/not_tensors.npz", "words", "string arrays", (2,), "cpu"),
        ("numpy/not_tensors.npz", "objects", "object arrays", (2,), "cpu"),
        ("numpy/not_tensors.npz", "records", "record arrays", (2,), "cpu"),
    ],
)
def test_what_cannot_be_decoded_says_what_it_is(file, name, reason, shape, place):
    saved = by_name(FIXTURES / file)[name]
    assert (saved.content.shape, str(saved.saved_place)) == (shape, place)
    with pytest.raises(FileError, match=f"::{name} cannot be decoded: .*{reason}"):
        _ = saved.tensor


def test_an_assumed_dtype_is_noted():
    assert "bfloat16" in by_name(FIXTURES / "numpy/bfloat16.npy")[None].note
    assert "bfloat16" in by_name(FIXTURES / "paddle/dtypes.pdparams")["bfloat16"].note
    assert by_name(FIXTURES / "numpy/plain.npy")[None].note is None


@pytest.mark.parametrize(
    ("file", "unwanted"),
    [
        (
            "numpy/plain.npy",
            ["json", "zipfile", "zlib_ng", "tensorctl_engine.formats.pickle.unpickler"],
        ),
        ("safetensors/dtypes.safetensors", ["zipfile", "safetensors"]),
        ("torch/checkpoint.pt", ["torch", "argparse"]),
        ("paddle/nested.pdparams", ["paddle", "zipfile"]),
    ],
)
def test_opening_imports_only_what_the_format_needs(file, unwanted):
    script = (
        "import sys, numpy; before = set(sys.modules);"
        "from tensorctl_engine.formats import open_tensors;"
        "open_tensors(sys.argv[1]); print(*set(sys.modules) - before)"
    )
    command = [sys.executable, "-c", script, FIXTURES / file]
    imported = subprocess.check_output(command, text=True).split()
    assert "tensorctl_engine.formats" in imported
    assert not set(unwanted) & set(imported)
