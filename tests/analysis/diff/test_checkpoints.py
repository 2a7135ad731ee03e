import math

import numpy as np
import pytest

from tensorctl_engine.analysis.diff.checkpoints import diff
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.pairing import Rename
from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.formats import Checkpoint, Unread, open_checkpoint
from tests.analysis.ports import as_in_paddle, checkpoint, llama, normal

W = normal(8, 6)
EMPTY = np.zeros((0, 3), "f4")


def compared(actual, expected, **options):
    return diff(checkpoint(actual), checkpoint(expected), DiffOptions(**options))


def causes(result):
    return {row.pair.name: row.comparison.why for row in result.rows if not row.passed}


@pytest.mark.parametrize("side", [0, 1])
def test_there_is_no_verdict_while_a_file_is_unread_unless_it_is_skipped(side):
    sides = [checkpoint({"w": W}), checkpoint({"w": W})]
    sides[side] = sides[side]._replace(unread=[Unread("m/net.tflite", "not a known format")])
    with pytest.raises(FileError, match=r"net\.tflite"):
        diff(*sides)
    result = diff(*sides, DiffOptions(skip=["net.tflite"]))
    assert result.passed
    assert result.unread == sides[side].unread


@pytest.mark.parametrize(
    ("actual", "expected", "options"),
    [
        ({}, {}, {}),
        ({}, {"w": W}, {"allow_missing": True}),
        ({"a": W, "b": W}, {"c": W}, {"allow_missing": True, "allow_extra": True}),
        ({"w": W}, {"w": W}, {"skip": ["*"]}),
        ({"e": EMPTY}, {"e": EMPTY, "w": W}, {"allow_missing": True}),
        ({"e": EMPTY, "w": W}, {"e": EMPTY, "w": -W}, {"skip": ["w"]}),
        ({"e": EMPTY, "w": W}, {"e": EMPTY, "w": -W}, {"only": ["e"]}),
        ({"a": W, "w": W}, {"w": W}, {"only": ["a"], "allow_extra": True}),
    ],
)
def test_no_route_passes_having_compared_nothing(actual, expected, options):
    with pytest.raises(UsageError):
        compared(actual, expected, **options)


def test_a_side_with_no_tensors_fails():
    assert not diff(Checkpoint([]), checkpoint({"w": W})).passed


def test_metadata_that_differs_is_listed_and_fails_only_on_request():
    same = {"loss": math.nan, "rate": 1}
    ours = checkpoint({"w": W}, metadata={**same, "step": 3, "flag": True, "none": None})
    theirs = checkpoint({"w": W}, metadata={**same, "step": 9, "flag": 1, "new": "x"})
    result = diff(ours, theirs)
    assert result.passed
    assert result.metadata == [
        ("step", 3, 9),
        ("flag", True, 1),
        ("none", None, None),
        ("new", None, "x"),
    ]
    assert not diff(ours, theirs, DiffOptions(metadata=True)).passed
    assert diff(ours, theirs, DiffOptions(metadata=True, skip=["step", "flag", "n*"])).passed


def test_dequantising_implies_a_cast():
    sides = {"w": W.astype("f2")}, {"w": W}
    assert not compared(*sides).passed
    assert compared(*sides, dequantize=True).passed


def test_names_that_fail_to_pair_suggest_a_rename_or_else_match():
    model = llama(layers=1)
    prefixed = compared({f"module.{name}": array for name, array in model.items()}, model)
    assert (prefixed.suggested_rename, prefixed.suggest_match) == (Rename("module.", ""), False)
    ported = compared({f"p{at}": array for at, array in enumerate(model.values())}, model)
    assert (ported.suggested_rename, ported.suggest_match) == (None, True)
    assert not compared(dict(list(model.items())[1:]), model).suggest_match


def test_what_a_rename_would_not_mend_suggests_match():
    model = llama(layers=1)
    port = as_in_paddle(model)
    assert compared(port, model).suggest_match
    assert compared(dict(zip(model, port.values(), strict=True)), model).suggest_match


def test_swapped_tensors_name_each_other():
    expected = {name: normal(8, 6, seed=at) for at, name in enumerate("abcd")}
    found = causes(compared({**expected, "a": expected["c"], "c": expected["a"]}, expected))
    assert {name: (why.kind, why.detail[-1]) for name, why in found.items()} == {
        "a": ("swapped", "c"),
        "c": ("swapped", "a"),
    }


def test_swapped_is_said_only_of_what_is_so_and_could_not_be_chance():
    expected = {"a": normal(99, 9), "b": normal(99, 9, seed=1), "zero": np.zeros((99, 9), "f4")}
    nearly = expected["b"].copy()
    nearly[50, 4] += 1
    for impostor in (nearly, expected["zero"]):
        why = causes(compared({**expected, "a": impostor}, expected))["a"]
        assert why is None or why.kind != "swapped"


def test_a_missing_tensor_says_if_it_is_tied_to_one_that_is_there():
    arrays = {"embed": W, "head": W, "other": W + 1}
    copies = checkpoint(arrays)
    tied = Checkpoint(
        [entry._replace(storage_key=id(arrays[entry.name])) for entry in copies.tensors]
    )
    for expected, words in ((tied, "is tied to embed"), (copies, "has the same values as embed")):
        found = causes(diff(checkpoint({"embed": W}), expected))
        assert (found["head"].kind, found["other"]) == ("tied", None)
        assert words in found["head"].detail


@pytest.mark.parametrize("damage", [(b"<f4", b"<i4"), (b"(300, 400)", b"(400, 300)")])
def test_a_damaged_header_gives_no_verdict(damage, tmp_path):
    good, bad = tmp_path / "good.npz", tmp_path / "bad.npz"
    np.savez(good, w=np.ones((300, 400), "f4"))
    bad.write_bytes(good.read_bytes().replace(*damage, 1))
    with pytest.raises(FileError, match="damaged"):
        diff(open_checkpoint(str(bad)), open_checkpoint(str(good)))
