"""FILE::NAME, folders and shards."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.formats import files_behind, open_one, open_tensors
from tests.formats.samples import FIXTURES, by_name, fixture_bytes, values, written

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, or colons in names")
WEIGHTS = {"c.weight": 1, "a.weight": 2, "b.weight": 3}
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
INDEX = "model.safetensors.index.json"


def save(path, **numbers):
    path.parent.mkdir(exist_ok=True)
    save_file({name: np.array([number]) for name, number in numbers.items()}, path)


def index_text(shards=SHARDS):
    weight_map = dict(sorted(zip(WEIGHTS, shards, strict=True)))
    return json.dumps({"metadata": {"total_size": 24}, "weight_map": weight_map}, indent=2)


@pytest.fixture
def snapshot(tmp_path):
    for shard, (name, number) in zip(SHARDS, WEIGHTS.items(), strict=True):
        save(tmp_path / shard, **{name: number})
    (tmp_path / INDEX).write_text(index_text())
    (tmp_path / "config.json").write_text('{"layers": 3}')
    (tmp_path / "tokenizer.model").write_bytes(bytes(range(256)))
    (tmp_path / "README.md").write_text("")
    return tmp_path


def test_a_name_picks_one_tensor():
    file = FIXTURES / "torch/views.pt"
    assert open_one(f"{file}::element").tensor.tolist() == 19
    with pytest.raises(UsageError, match="did you mean 'stepped'"):
        open_one(f"{file}::steped")
    with pytest.raises(UsageError, match=r"13 tensors \(base, transposed, .*views.pt::base"):
        open_one(str(file))
    with pytest.raises(UsageError, match="has no name"):
        open_one(f"{FIXTURES / 'numpy/plain.npy'}::x")


def test_a_missing_file(tmp_path):
    with pytest.raises(FileError, match=r"cannot read .*absent\.pt: "):
        open_tensors(f"{tmp_path}/absent.pt::w")


@posix_only
def test_colons_in_paths_and_in_names(tmp_path):
    save(path := tmp_path / "a::b", **{"c::d": 1, "e": 2})
    save(tmp_path / "a", b=3)
    assert values(path) == {"c::d": 1, "e": 2}
    assert values(f"{path}::c::d") == {"c::d": 1}
    assert files_behind(f"{path}::c::d") == [str(path)]


@pytest.mark.parametrize("target", ["", INDEX])
def test_shards_come_in_their_own_order(snapshot, target):
    assert list(values(snapshot / target).items()) == list(WEIGHTS.items())
    files = [saved.file for saved in open_tensors(str(snapshot / target))]
    assert files == [str(snapshot / shard) for shard in SHARDS]
    assert {*files, str(snapshot / INDEX)} <= set(files_behind(f"{snapshot / target}::a.weight"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(snapshot, encoding):
    (snapshot / INDEX).write_text(index_text(), encoding, newline="\r\n")
    assert values(snapshot / INDEX) == values(snapshot) == WEIGHTS


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("shard", SHARDS)
def test_a_missing_shard(snapshot, shard, indexed):
    if not indexed:
        (snapshot / INDEX).unlink()
    assert values(snapshot) == WEIGHTS
    (snapshot / shard).unlink()
    with pytest.raises(FileError, match=f"{shard} is missing"):
        values(snapshot)


def test_shards_that_disagree_with_their_index(snapshot):
    save(snapshot / SHARDS[0], **{"c.weight": 1, "unlisted": 4})
    assert values(snapshot) == {**WEIGHTS, "unlisted": 4}
    save(snapshot / SHARDS[0], **{"c.weight": 1, "a.weight": 4})
    assert values(snapshot) == WEIGHTS
    for shard, (name, number) in zip(SHARDS, WEIGHTS.items(), strict=True):
        save(snapshot / shard, **{name: number, "unlisted": 4})
    with pytest.raises(FileError, match="end up with the name 'unlisted'"):
        values(snapshot)
    save(snapshot / SHARDS[0], other=1)
    with pytest.raises(FileError, match=r"lacks 'c\.weight'"):
        values(snapshot)


def test_an_index_stays_inside_its_folder(snapshot):
    (snapshot / INDEX).write_text(index_text([f"../{snapshot.name}/{name}" for name in SHARDS]))
    with pytest.raises(FileError, match="outside its folder"):
        values(snapshot / INDEX)


@posix_only
def test_a_cache_of_links(snapshot, tmp_path_factory):
    links = tmp_path_factory.mktemp("links")
    for number, file in enumerate(list(snapshot.iterdir())):
        (links / file.name).symlink_to(file.rename(snapshot / str(number)))
    (links / "loop").symlink_to(links)
    assert values(links) == values(links / INDEX) == WEIGHTS
    (links / "extra.npy").symlink_to("nowhere")
    with pytest.raises(FileError, match="broken link"):
        values(links)


def test_one_model_in_two_formats(snapshot):
    written(snapshot, fixture_bytes("torch/views.pt"), "pytorch_model.bin")
    with pytest.raises(FileError, match=rf"{INDEX} and .*pytorch_model\.bin .*name the one"):
        values(snapshot)


def test_weights_that_are_not_read_are_noted(snapshot):
    (snapshot / "pytorch_model.bin.index.json").write_text(index_text(["x.bin"] * 3))
    written(snapshot, b"\x89HDF\r\n\x1a\n", "tf_model.h5")
    assert values(snapshot) == WEIGHTS
    assert "tf_model.h5, pytorch_model.bin.index.json" in by_name(snapshot)["a.weight"].note
    for shard in SHARDS:
        (snapshot / shard).unlink()
    with pytest.raises(FileError, match="is missing"):
        values(snapshot)


def test_dumps_are_named_by_stem_in_natural_order(tmp_path):
    stems = [".root", "layer0", "layer1.attn", "layer2", "layer10"]
    for number, stem in enumerate(stems):
        np.save(tmp_path / f"{stem}.npy", number)
    written(tmp_path, b"\0\5\x16\7", "._layer0.npy")
    written(tmp_path, fixture_bytes("numpy/scalar.npy"), "output")
    save(tmp_path / "layer3.safetensors", q=7)
    save(tmp_path / "step2/model.safetensors", w=8)
    save(tmp_path / ".cache/model.safetensors", w=9)
    assert list(values(tmp_path).items()) == [
        *zip(stems[:4], range(4), strict=True),
        *[("layer3.q", 7), ("layer10", 4), ("output", 2.5), ("step2/w", 8)],
    ]


@pytest.mark.parametrize("name", ["b.npy", "b.bin", "sub/b.PT"])
@pytest.mark.parametrize("data", [b"", b"<html>", b"\x93NUMPY\1\0", bytes(99)])
def test_a_damaged_file_in_a_folder_is_never_skipped(tmp_path, name, data):
    np.save(tmp_path / "a.npy", 1)
    (tmp_path / "sub").mkdir()
    written(tmp_path, data, name)
    with pytest.raises(FileError, match=os.path.basename(name)):
        values(tmp_path)


def test_a_folder_of_raw_dumps(tmp_path):
    written(tmp_path, b"\1", "a.bin")
    written(tmp_path, b"\2", "b.u8")
    written(tmp_path, b"notes", "notes.txt")
    assert values(tmp_path, (DTYPES["uint8"], None)) == {"a": 1, "b.u8": 2}


def test_a_folder_without_tensors(tmp_path):
    written(tmp_path, b"{}", "config.json")
    with pytest.raises(FileError, match="holds no tensors"):
        values(tmp_path)


def test_a_paddle_checkpoint_folder(tmp_path):
    written(tmp_path, fixture_bytes("paddle/adam.pdopt"), "last.pdopt")
    written(tmp_path, fixture_bytes("paddle/split.pdparams"), "last.pdparams")
    assert {"last.pdopt.linear_0.w_0_moment1_0", "last.large"} < set(values(tmp_path))
