import hashlib
import json
import struct

import gguf
import numpy as np
import pytest

from tensorctl.main import run
from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.formats import Blob, Undecodable, open_checkpoint
from tensorctl_engine.formats.encodings.ggml import BLOCK_TYPES
from tensorctl_engine.io.validation import UnsupportedFormatError
from tests.formats.samples import FIXTURES, by_name, fixture_bytes, written

Type = gguf.GGMLQuantizationType
ROWS = np.random.default_rng(0).normal(size=(4, 64)).astype("float32")


def write(path, tensors, fill=None, **options):
    writer = gguf.GGUFWriter(path, "sample", **options)
    if fill:
        fill(writer)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def string(text):
    return struct.pack("<Q", len(text)) + text


def forged(keys=(), tensors=(), data=b"", version=3, counts=None):
    """`tensors` are (name, sizes, type, offset)."""
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    header += b"".join(string(name) + value for name, value in keys)
    for name, sizes, kind, offset in tensors:
        header += string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)
    return header + bytes(-len(header) % 32) + data


def test_every_type_that_the_library_decodes_is_decoded_alike():
    path = FIXTURES / "quantized/ggml_weighted.gguf"
    ours = by_name(path)
    assert set(ours) == set(BLOCK_TYPES) == {t.name for t in gguf.quants._type_traits} - {"BF16"}
    for theirs in gguf.GGUFReader(path).tensors:
        saved = ours[theirs.name]
        assert (saved.encoding.name, saved.encoding.stored_bytes) == (theirs.name, theirs.n_bytes)
        truth = gguf.dequantize(theirs.data, theirs.tensor_type)
        np.testing.assert_array_equal(saved.tensor.numpy(), truth, strict=True)
        np.testing.assert_array_equal(saved.tensor[5:2:-1, 300:333].numpy(), truth[5:2:-1, 300:333])


def test_metadata_is_shown_and_long_values_are_blobs(tmp_path):
    words = [f"word{n}" * (n % 7) for n in range(40_000)]  # several chunks of the header

    def fill(writer):
        writer.add_array("vocabulary", words)
        writer.add_array("scores", [0.5] * 2000)
        writer.add_array("few", ["a", "é"])
        writer.add_string("template", "x" * 5000)
        writer.add_float32("epsilon", 1e-5)
        writer.add_bool("flag", True)
        writer.add_int64("negative", -(2**40))

    path = write(tmp_path / "a.gguf", {"w": (ROWS, None)}, fill)

    def blob(data):
        return Blob(len(data), hashlib.sha256(data).hexdigest())

    assert open_checkpoint(str(path)).metadata == {
        "general.architecture": "sample",
        "vocabulary": blob(b"".join(string(word.encode()) for word in words)),
        "scores": blob(struct.pack("<f", 0.5) * 2000),
        "few": '["a", "é"]',
        "template": blob(b"x" * 5000),
        "epsilon": 1e-5,
        "flag": True,
        "negative": -(2**40),
    }
    np.testing.assert_array_equal(by_name(path)["w"].tensor.numpy(), ROWS)


def test_another_alignment(tmp_path):
    tensors = {"a": (ROWS[0, :3].copy(), None), "b": (ROWS, None)}
    path = write(tmp_path / "a.gguf", tensors, lambda writer: writer.add_custom_alignment(256))
    np.testing.assert_array_equal(by_name(path)["b"].tensor.numpy(), ROWS)


@pytest.fixture
def parts(tmp_path):
    tensors = {f"t{n}": (gguf.quantize(ROWS + n, Type.Q8_0), Type.Q8_0) for n in range(5)}
    write(tmp_path / "model.gguf", tensors, split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_the_first_part_or_the_folder_stands_for_a_split_file(parts):
    for path in (parts[0], parts[0].parent):
        tensors = by_name(path)
        assert list(tensors) == ["t0", "t1", "t2", "t3", "t4"]
        np.testing.assert_allclose(tensors["t4"].tensor.numpy(), ROWS + 4, atol=0.04)


def test_naming_every_part_counts_each_tensor_once(parts, monkeypatch, capsys):
    monkeypatch.chdir(parts[0].parent)
    for form in ("{}", "./{}", f"{parts[0].parent}/{{}}"):
        assert run(["inspect", *(form.format(part.name) for part in parts), "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert [row["name"] for row in report["tensors"]] == ["t0", "t1", "t2", "t3", "t4"]
        assert report["notes"] == []


def test_a_later_part_says_that_it_is_one(parts):
    checkpoint = open_checkpoint(str(parts[1]))
    assert [saved.name for saved in checkpoint.tensors] == ["t2", "t3"]
    assert "part 2 of 3" in checkpoint.notes[0]


def test_parts_that_are_missing_or_mixed_up(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(FileError, match="not part 3 of 3"):
        open_checkpoint(str(parts[0]))
    parts[2].unlink()
    with pytest.raises(FileError, match=r"00003-of-00003\.gguf.* missing|missing.*00003-of"):
        open_checkpoint(str(parts[0]))
    with pytest.raises(FileError, match="found by its name"):
        open_checkpoint(str(parts[0].rename(parts[0].with_name("renamed.gguf"))))


def test_every_faulty_part_is_named_once(parts):
    parts[1].unlink()
    parts[2].write_bytes(parts[2].read_bytes()[:-40])
    for path in (parts[0], parts[0].parent):
        with pytest.raises(FileError) as refusal:
            open_checkpoint(str(path))
        missing, short = sorted(str(refusal.value).splitlines(), key=lambda line: "cut" in line)
        assert f"{parts[1]} is missing" in missing
        assert f"{parts[2]} is cut off" in short


def test_a_part_may_not_lead_outside_the_folder(parts, tmp_path_factory):
    parts[1].symlink_to(parts[1].rename(tmp_path_factory.mktemp("elsewhere") / "part"))
    with pytest.raises(FileError, match="outside its folder"):
        open_checkpoint(str(parts[0]))


def test_types_that_cannot_be_decoded_are_listed(tmp_path):
    tensors = [(b"new", [32], 200, 0), (b"q8_1", [32], Type.Q8_1, 96), (b"f", [8], Type.F32, 160)]
    found = by_name(written(tmp_path, forged(tensors=tensors, data=bytes(192))))
    assert found["new"].content == Undecodable("the GGUF type 200 is not supported", "200", (32,))
    assert found["q8_1"].content.dtype == "Q8_1"
    assert found["f"].tensor.tolist() == [0] * 8


def test_big_endian_blocks_are_not_guessed_at(tmp_path):
    tensors = {"q": (gguf.quantize(ROWS, Type.Q8_0), Type.Q8_0)}
    path = write(tmp_path / "a.gguf", tensors, endianess=gguf.GGUFEndian.BIG)
    assert "big-endian Q8_0" in by_name(path)["q"].content.reason


ONE = (b"a", [8], 0, 0)
UINT32 = struct.pack("<I", 4)


@pytest.mark.parametrize(
    ("data", "error", "cause"),
    [
        (fixture_bytes("gguf/little.gguf")[:100], FileError, "cut off: it ends inside its header"),
        (fixture_bytes("gguf/little.gguf")[:-1], FileError, "1 byte is missing, from 'float32' on"),
        (fixture_bytes("gguf/little.gguf") + bytes(5), FileError, "5 bytes are left"),
        (forged(version=1), FileError, "version 1"),
        (forged(counts=(1 << 60, 0)), LimitError, "500,000 tensors"),
        (forged(counts=(0, 1 << 60)), LimitError, "100,000 metadata keys"),
        (forged([(b"k", struct.pack("<IIQ", 9, 8, 1 << 60))]), FileError, "inside its header"),
        (forged([(b"k", struct.pack("<IIQ", 9, 6, 1 << 60))]), FileError, "inside its header"),
        (forged([(b"k", struct.pack("<IIQ", 9, 9, 1))]), UnsupportedFormatError, "array of arrays"),
        (forged([(b"k", struct.pack("<I", 77))]), FileError, "unknown type 77"),
        (forged([(b"k", UINT32 * 2)] * 2), FileError, "names 'k' twice"),
        (forged([(b"general.alignment", UINT32 + bytes(4))]), FileError, "power of two"),
        (forged([(b"split.no", UINT32 * 2)], [ONE], bytes(32)), FileError, "split.no"),
        (forged([], [ONE, (b"b", [8], 0, 0)], bytes(64)), FileError, "'b' overlaps"),
        (forged([], [ONE, (b"b", [8], 0, 64)], bytes(96)), FileError, "'b' leaves a gap"),
        (forged([], [ONE, (b"a", [8], 0, 32)], bytes(64)), FileError, "the name 'a'"),
        (forged([], [(b"a", [33], Type.Q8_0, 0)], bytes(64)), FileError, "not whole blocks"),
        (forged([], [(b"a", [1 << 40] * 2, 0, 0)]), LimitError, "2\\^56"),
        (forged([], [(b"a", [1] * 33, 0, 0)]), LimitError, "rank 33"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, data, error, cause):
    with pytest.raises(error, match=cause):
        open_checkpoint(str(written(tmp_path, data)))
