"""Whatever a folder holds that may be weights is read, or is listed as unread."""

import gzip
import json
import lzma
import os
import pickle

import gguf
import numpy as np
import pytest

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.formats import files_behind, open_one, shards
from tensorctl_engine.formats.opening import folder
from tensorctl_engine.io import validation
from tests.formats.samples import fixture_bytes, opened, values
from tests.formats.test_damage import LFS_POINTER, entry, safetensors
from tests.formats.test_references import posix_only

NOISE = np.random.default_rng(0).bytes(5000)
NPY = fixture_bytes("numpy/scalar.npy")
JOBLIB = b"\x80\2cjoblib.numpy_pickle\nNumpyArrayWrapper\nq\0)\x81" + NOISE
CONFIG = {"config.json": b'{"model_type": "bert"}'}
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def weights(*names):
    header = {name: entry(8 * at, 8 * at + 8) for at, name in enumerate(names)}
    return safetensors(header, bytes(8 * len(names)))


def index(**homes):
    return json.dumps({"weight_map": homes}).encode()


def filled(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def unread(path, **options):
    return {u.name.replace(os.sep, "/"): u.set_aside for u in opened(path, **options).unread}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("net.tflite", b"\0\0\0\0TFL3"),
        ("net", b"\0\0\0\0TFL3"),
        ("model.pt.best", LFS_POINTER),
        ("model.pt.best", b"Entry not found"),
        ("anything", LFS_POINTER),
        ("model.safetensors.part", b""),
        ("sub/model.onnx", LFS_POINTER),
        ("model.gguf", b"GGUF\3\0\0\0"),
        ("w.npy.xz", lzma.compress(NPY)),
        ("w.npy.gz", gzip.compress(NPY, mtime=0)),
        ("dump", gzip.compress(NPY, mtime=0)),
        ("model.pkl", JOBLIB),
        ("model.pkl", pickle.dumps({"w": np.ones(2)}, 0)),
        ("model.ckpt.data-00000-of-00001", b"\0\1"),
        ("layer0.f32", bytes(8)),
        ("layer0.out", NOISE),
        ("weights", NOISE[:40]),
        ("tiny.model", NOISE[:40]),
        ("dump", pickle.dumps([np.ones(2)], 0)),
        ("dump", pickle.dumps((np.ones(2), 1), 1)),
        ("dump.json", json.dumps({"layer": {"w": [0.25] * 200}}).encode()),
        ("layer0.txt", b"1.250000e+00 -2.500000e-01\n" * 40),
        ("ids.txt", b"101 2023 102\n" * 9),
        ("last.txt", b"1.25e+00\n" * 10),
        ("last.json", json.dumps({"w": [0.25, float("nan"), float("-inf")] * 4}).encode()),
        ("weights.csv", b"a,b,c\n" + b"0.5,-1,2e-3\n" * 9),
        ("logits.json", json.dumps({"prompt": "Hello", "last": [0.25] * 200}).encode()),
        ("fc.bias", NOISE[:40]),
        ("marker", b"\0\1"),
        ("out.txt", b"after the first layer: 0.25, then -1.5"),
        ("out.json", json.dumps({"prompt": "word " * 400, "ids": list(range(9))}).encode()),
        ("out.yaml", b"first: 1e-3"),
        ("out.csv", b"name,value\nfirst,1\n"),
        ("out", "values: 0.5".encode("utf-16")),
        ("ids.txt", b"101 102"),
        ("net.onnxtxt", b"<ir_version: 9>"),
        (".hidden/w.npy", NPY),
        ("sub/.old/deep/best", NPY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_may_hold_weights_holds_up_a_gate(tmp_path, name, data):
    checkpoint = opened(filled(tmp_path, {"good.npy": NPY, name: data}))
    assert unread(tmp_path) == {name: False}
    for skip in ([], ["good"], [tmp_path.name], [f"*{tmp_path.name}*"]):
        with pytest.raises(FileError, match=os.path.basename(name)):
            checkpoint.require_all_read(skip)
    for glob in (name, os.path.basename(name), name.split("/")[0], str(tmp_path / name)):
        checkpoint.require_all_read([glob])
    with pytest.raises(FileError, match="may hold more"):
        open_one(str(tmp_path))


def test_what_raises_no_alarm(tmp_path):
    files = {
        **dict.fromkeys(["plot.png", "tokenizer.model", "spiece.model", ".DS_Store"], NOISE),
        **dict.fromkeys(["tokenizer.bin", "runs/events.out.tfevents.1.host", "a.pyc"], NOISE),
        **dict.fromkeys(["demo.gif", "tokenizer.json"], LFS_POINTER),
        **dict.fromkeys([".git/lfs/objects/ab", ".cache/huggingface/w.npy"], NPY),
        **dict.fromkeys(
            ["README", "notes", "model.pt.sha256", "LICENSE"], "é text\n".encode() * 999
        ),
        **{"picture": b"\x89PNG\r\n" + NOISE, "done": b"", "good.npy": NPY},
        **dict.fromkeys(["scan.tiff", "font.ttf", "sample.opus", "results.xlsx"], NOISE),
        **dict.fromkeys(["make.pt.sh", "model.pt.dvc"], b"text\n"),
        "nohup.out": b"\x1b[0m loss\b\b\r" * 200,
        "count.pkl": pickle.dumps(3, 2),
        "windows.txt": "some notes of mine\r\n".encode("utf-16") * 99,
        "metrics.csv": b"step,loss\n" + b"1,0.5\n" * 999,
        "vocab.json": b'{"a": 1, "weight_map": 2}',
        "config.json": json.dumps({"rope": "long", "factors": [1.25] * 48}).encode(),
        **{"version.txt": b"1.0.2\n", "weights.txt": b"see table 3", "frame.ppm": NOISE},
        "training_args.bin": pickle.dumps({"lr": 0.1}),
    }
    checkpoint = opened(filled(tmp_path, files))
    assert ([saved.name for saved in checkpoint.tensors], checkpoint.unread) == (["good"], [])
    assert checkpoint.metadata == {"count": 3, "training_args.lr": 0.1}


@posix_only
def test_broken_links_and_pipes(tmp_path):
    filled(tmp_path, {"good.npy": NPY})
    for name in ("unet", "model.gguf", "README.md"):
        (tmp_path / name).symlink_to("nowhere")
    for name in ("pipe", "pipe.tflite"):
        os.mkfifo(tmp_path / name)
    assert unread(tmp_path) == dict.fromkeys(["model.gguf", "pipe", "pipe.tflite", "unet"], False)


@pytest.mark.parametrize("name", ["b.npy", "best", "speech_tokenizer.bin"])
def test_a_damaged_file_is_an_error_until_it_is_skipped(tmp_path, name):
    filled(tmp_path, {"a.npy": NPY, name: NPY[:-1]})
    with pytest.raises(FileError, match=f"{name} is cut off"):
        opened(tmp_path)
    assert unread(tmp_path, skip=[name]) == {name: False}


def test_an_index_that_lists_the_loaders_file_is_no_other_export(tmp_path):
    homes = {"a": "model.safetensors", "b": "extra.safetensors"}
    files = {file: weights(name) for name, file in homes.items()}
    filled(tmp_path, {**CONFIG, **files, "model.safetensors.index.json": index(**homes)})
    assert (set(values(tmp_path)), unread(tmp_path)) == ({"a", "b"}, {})
    (tmp_path / "extra.safetensors").unlink()
    with pytest.raises(FileError, match=r"extra\.safetensors is missing"):
        opened(tmp_path)


def test_sound_files_that_are_not_read_are_called_that(tmp_path):
    filled(
        tmp_path, {"a.pkl": JOBLIB, "step/_METADATA": b"{}", "step/d/0": NOISE, "step/d/1": NOISE}
    )
    with pytest.raises(
        FileError, match=r"a\.pkl: it is a joblib file.*\n.*step: it is an Orbax.*$"
    ):
        opened(tmp_path)


MODELS = [
    {"model.safetensors": weights("a")},
    {"model.safetensors.index.json": index(b=FIRST), FIRST: weights("b")},
    {"pytorch_model.bin": weights("c")},
    {
        "pytorch_model.bin.index.json": index(d="pytorch_model-1-of-1.bin"),
        "pytorch_model-1-of-1.bin": weights("d"),
    },
]
EXPORTS = [
    "tf_model.h5",
    "flax_model.msgpack",
    "rust_model.ot",
    "model.fp16.safetensors",
    "64.tflite",
]


@pytest.mark.parametrize("first", range(len(MODELS)))
def test_the_model_is_the_one_that_its_loader_takes(tmp_path, first):
    others = {name: data for model in MODELS[first + 1 :] for name, data in model.items()}
    others |= dict.fromkeys(EXPORTS, LFS_POINTER)
    filled(tmp_path, {**CONFIG, **MODELS[first], **others, "onnx/model.onnx": NPY})
    assert list(values(tmp_path)) == ["abcd"[first]]
    assert unread(tmp_path) == dict.fromkeys([*others, "onnx"], True)
    opened(tmp_path).require_all_read()
    assert str(tmp_path / "onnx/model.onnx") in files_behind(str(tmp_path))


def test_what_is_no_export_is_still_read_in_a_models_folder(tmp_path):
    files = {"model_1.safetensors": weights("b"), "head.pt": weights("c"), "extra.engine": NOISE}
    filled(tmp_path, {**CONFIG, **MODELS[0], **files})
    assert list(values(tmp_path)) == ["head.c", "model.a", "model_1.b"]
    assert unread(tmp_path) == {"extra.engine": False}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (CONFIG, "model-00001-of-00001.safetensors"),
        (CONFIG, "pytorch_model.safetensors"),
        (CONFIG, "weights.safetensors"),
        (CONFIG, "optimizer.pt"),
        (CONFIG, "sub/model.safetensors"),
        ({"config.json": b'{"model_type": "a", "transformers_weights": "b"}'}, "model.safetensors"),
        ({"adapter_config.json": b'{"peft_type": "LORA"}'}, "model.safetensors"),
        ({"unet/config.json": b'{"_class_name": "UNet"}'}, "vae/model.safetensors"),
    ],
)
def test_a_model_whose_loader_would_find_no_weights_holds_up_a_gate(tmp_path, config, name):
    checkpoint = opened(filled(tmp_path, {**config, name: weights("a")}))
    with pytest.raises(FileError, match=r"config\.json: its loader would find no weights"):
        checkpoint.require_all_read()
    checkpoint.require_all_read(list(config))


@pytest.mark.parametrize(
    "name", ["model.fp16.safetensors", "consolidated.00.pth", "mp_rank_00/a.pt", "model.gguf"]
)
def test_weights_that_some_loader_finds(tmp_path, name):
    assert unread(filled(tmp_path, {**CONFIG, name: weights("a")})) == {}


def test_a_later_part_of_a_gguf_holds_up_a_gate(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "test", split_max_tensors=1)
    for name in "abc":
        writer.add_tensor(name, np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert (list(values(tmp_path)), unread(tmp_path)) == (["a", "b", "c"], {})
    for name in ("m.gguf", "m-00001-of-00001.gguf"):
        files = {name: (tmp_path / "m-00002-of-00003.gguf").read_bytes()}
        with pytest.raises(FileError, match="part 2 of 3"):
            opened(filled(tmp_path / name, files)).require_all_read()


@pytest.mark.parametrize("pattern", ["consolidated.0{}.pth", "mp_rank_0{}_000/model.pt"])
def test_a_gap_among_ranks_holds_up_a_gate(tmp_path, pattern):
    filled(tmp_path, {pattern.format(rank): weights("a") for rank in (0, 2)})
    assert unread(tmp_path) == {pattern.format(1).split("/")[0]: False}
    assert unread(filled(tmp_path, {pattern.format(1): weights("a")})) == {}


def test_side_files_are_those_of_the_folder_or_beside_the_file(tmp_path):
    filled(tmp_path, {**CONFIG, **MODELS[0], "pool/config.json": b"{}", "onnx/config.json": b"{}"})
    whole = opened(tmp_path)
    assert (set(whole.side_files), whole.beside) == ({"config.json", "pool/config.json"}, {})
    assert whole.side_files["pool/config.json"].read_whole() == b"{}"
    for reference in (tmp_path / "model.safetensors", f"{tmp_path}::a"):
        part = opened(reference)
        assert (part.side_files, part.beside.get("tokenizer.json")) == ({}, None)
        assert part.beside["config.json"].read_whole() == CONFIG["config.json"]


@posix_only
def test_a_side_file_that_is_a_broken_link_is_not_taken_for_absent(tmp_path):
    (filled(tmp_path, MODELS[0]) / "tokenizer.json").symlink_to("nowhere")
    with pytest.raises(FileError, match=r"tokenizer\.json"):
        opened(tmp_path).side_files.get("tokenizer.json")


def test_metadata_alone_opens_only_on_request(tmp_path):
    path = filled(tmp_path, {"args.pkl": pickle.dumps({"lr": 0.1})}) / "args.pkl"
    assert opened(path, allow_empty=True).metadata == {"lr": 0.1}
    with pytest.raises(FileError, match="holds no tensors"):
        opened(path)


def test_a_config_can_name_the_model(tmp_path):
    config = b'{"model_type": "bert", "transformers_weights": "mine.safetensors"}'
    filled(tmp_path, {"config.json": config, **MODELS[0], "mine.safetensors": weights("z")})
    assert list(values(tmp_path)) == ["z"]


def test_a_pipeline_of_models(tmp_path):
    stem = "unet/diffusion_pytorch_model"
    others = [f"{stem}.bin", f"{stem}.fp16.safetensors", "text_encoder/pytorch_model.fp16.bin"]
    files = {f"{stem}.safetensors": weights("a"), "text_encoder/model.safetensors": weights("b")}
    files["model_index.json"] = b'{"_class_name": "Pipeline"}'
    filled(tmp_path, files | dict.fromkeys(others, weights("x")))
    assert list(values(tmp_path)) == ["text_encoder/b", "unet/a"]
    assert unread(tmp_path) == dict.fromkeys(others, True)


def test_a_download_cache(tmp_path):
    cache = tmp_path / "models--a--b"
    filled(cache, {"snapshots/old/model.safetensors": weights("old"), "blobs/f00d": weights("x")})
    assert list(values(cache)) == ["old"]
    filled(cache, {"snapshots/new/model.safetensors": weights("new")})
    with pytest.raises(FileError, match="2 snapshots and no refs/main"):
        values(cache)
    filled(cache, {"refs/main": b"new\n", "blobs/beef.incomplete": b""})
    assert list(values(tmp_path)) == ["models--a--b/new"]
    assert unread(cache) == {"snapshots/old": True, "blobs/beef.incomplete": False}
    with pytest.raises(FileError, match="'gone', which is missing"):
        values(filled(cache, {"refs/main": b"gone"}))


@pytest.mark.parametrize(
    "name",
    [
        *("model.safetensors.index.json", "model.safetensors.index.fp16.json", "model.index.json"),
        *("index.json", "shards.JSON", "weights.map"),
    ],
)
def test_an_index_under_any_name_decides(tmp_path, name):
    parts = {"base.bin": weights("a", "b"), "sub/overlay.bin": weights("b")}
    filled(tmp_path, {name: index(a="./base.bin", b="sub/overlay.bin"), **parts})
    files = {saved.name: os.path.basename(saved.file) for saved in opened(tmp_path).tensors}
    assert files == {"a": "base.bin", "b": "overlay.bin"}
    (tmp_path / "base.bin").unlink()
    with pytest.raises(FileError, match=r"base\.bin is missing"):
        opened(tmp_path)


@pytest.mark.parametrize("config", [CONFIG, {}])
def test_shards_that_the_index_leaves_out(tmp_path, config):
    old = "model-00001-of-00009.safetensors"
    filled(tmp_path, {**config, **MODELS[1], SECOND: weights("c"), old: weights("b")})
    assert unread(tmp_path) == {SECOND: False, old: True}


def test_every_faulty_shard_is_named_at_once(tmp_path):
    homes = {"a": "1.bin", "b": "2.bin", "c": "3.bin", "d": "4.bin", "e": "5.bin"}
    parts = {"1.bin": weights("a")[:-1], "2.bin": weights("x"), "3.bin": LFS_POINTER}
    filled(tmp_path, {"index.json": index(**homes), **parts, "5.bin": weights("e")})
    for target in (tmp_path, tmp_path / "index.json"):
        with pytest.raises(
            FileError, match=r"(?s)1.bin is cut.*2.bin lacks.*LFS.*4.bin is miss[^5]*$"
        ):
            opened(target)


def test_a_series_that_claims_a_billion_shards(tmp_path):
    with pytest.raises(FileError, match=r"(?s)a-2-of-1000000000\.bin is missing.*and more"):
        opened(filled(tmp_path, {"a-1-of-1000000000.bin": weights("a")}))


@pytest.mark.parametrize("pattern", ["{}.safetensors", "m-{}-of-9.safetensors", "{}/m.safetensors"])
def test_the_limit_on_tensors_stops_the_reading(tmp_path, monkeypatch, pattern):
    filled(tmp_path, {pattern.format(n): weights(f"a{n}", f"b{n}") for n in range(1, 10)})
    monkeypatch.setattr(validation, "MAX_TENSORS", 3)
    sizes, check = [], validation.check_tensor_count
    for module in (folder, shards):
        monkeypatch.setattr(
            module, "check_tensor_count", lambda n, f: sizes.append(n) or check(n, f)
        )
    with pytest.raises(LimitError):
        opened(tmp_path)
    assert sizes == [2, 4]


def test_an_index_of_groups_as_keras_writes_it(tmp_path):
    groups = index(**{"/layers/a/vars": ["0.bin", "1.bin"], "/layers/b/vars": "1.bin"})
    filled(tmp_path, {"k.weights.json": groups, "0.bin": weights("a"), "1.bin": weights("b")})
    assert list(values(tmp_path)) == ["a", "b"]
    (tmp_path / "0.bin").unlink()
    with pytest.raises(FileError, match="missing"):
        values(tmp_path)


def test_a_sound_file_is_skipped_only_by_a_glob_with_its_suffix(tmp_path):
    filled(tmp_path, {"model.safetensors": weights("w"), "norm.npy": NPY})
    for glob in ("norm.npy", "*.npy"):
        assert [saved.name for saved in opened(tmp_path, skip=[glob]).tensors] == ["w"]
        assert unread(tmp_path, skip=[glob]) == {"norm.npy": False}
    assert unread(tmp_path, skip=["*norm*"]) == {}
