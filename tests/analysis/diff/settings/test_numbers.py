"""The numbers that a checkpoint holds beside its tensors."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tensorctl.testing import assert_matches

LOGITS = {"logits": np.ones(4)}
LONG = list(range(5000))


def saved(name, content):
    Path(name).write_bytes(pickle.dumps(LOGITS | content))
    return name


AGREEING = [
    ({"loss": 0.7 + 1e-12}, {"loss": 0.7}),
    ({"loss": np.float32(0.7)}, {"loss": 0.7}),
    ({"loss": np.array(0.7)}, {"loss": 0.7}),
    ({"loss": float("nan")}, {"loss": float("nan")}),
    ({"step": 3.0, "ids": (1, 2)}, {"step": 3, "ids": [1, 2]}),
    ({"ids": np.arange(3)}, {"ids": [0, 1, 2]}),
    ({"ids": {0: 5, 1: 6}}, {"ids": [5, 6]}),
    ({"name": "mine", "new": 1, "step": 3}, {"name": "theirs", "step": 3}),
    ({}, {"step": 3}),
    ({"log": [{"loss": 1, "new": 2}]}, {"log": [{"loss": 1}]}),
]
DIFFERING = [
    ({"loss": float("nan")}, {"loss": 0.7}, "loss: nan, expected 0.7"),
    ({"loss": np.float32(0.8)}, {"loss": 0.7}, "loss: 0.8, expected 0.7"),
    ({"eps": 1e-12}, {"eps": 1e-8}, "eps: 1e-12, expected 1e-08"),
    ({"done": False}, {"done": True}, "done: false, expected true"),
    ({"seed": 2**62 + 1}, {"seed": 2**62}, "seed: "),
    ({"seed": 10**30 + 1}, {"seed": 10**30}, "seed: "),
    ({"ids": [9, 9, 9]}, {"ids": [1, 2, 3]}, "ids: [9, 9, 9], expected [1, 2, 3]"),
    ({"ids": [1, 2, 3]}, {"ids": [1, 2]}, "ids: [1, 2, 3], expected [1, 2]"),
    ({"ids": [1]}, {"ids": []}, "ids: [1], expected []"),
    ({"ids": [*LONG, 1]}, {"ids": [*LONG, 2]}, "ids, item 5,000: 1, expected 2"),
    ({"ids": [*LONG, None, 1]}, {"ids": [*LONG, None, 2]}, "ids.5001: 1, expected 2"),
    ({"ids": [[1], [2, 3]]}, {"ids": [[1], [2, 4]]}, "ids.1: [2, 3], expected [2, 4]"),
    ({"ids": [[1], [2]]}, {"ids": [[1]]}, "ids.1: [2], expected none"),
    ({"ids": [1, None, 3]}, {"ids": [1, None]}, "ids.2: 3, expected none"),
    ({"losses": [0.5, 0.25]}, {"losses": [0.5, 0.2]}, "losses, item 1: 0.25, expected 0.2"),
    ({"losses": [np.float32(0.5), 0.25]}, {"losses": [0.5, 0.2]}, "losses, item 1: 0.25"),
    ({"step": 3}, {"step": 3, "loss": 0.7}, "loss: none, expected 0.7"),
    ({"loss": "nan"}, {"loss": 0.7}, "loss: none, expected 0.7"),
    ({"loss": 0.7}, {"loss": "nan"}, "loss: 0.7, expected none"),
    ({"log": [{"loss": 1}, {"loss": 2}]}, {"log": [{"loss": 1}]}, "log.1.loss: 2, expected none"),
]


@pytest.mark.parametrize(("actual", "expected"), AGREEING)
def test_numbers_that_agree(actual, expected, cli):
    outcome = cli("diff", saved("a.pkl", actual), saved("e.pkl", expected))
    assert outcome.code == 0, outcome.out
    assert_matches(LOGITS | actual, "e.pkl")


@pytest.mark.parametrize(("actual", "expected", "words"), DIFFERING, ids=range(len(DIFFERING)))
def test_numbers_that_differ(actual, expected, words, cli):
    outcome = cli("diff", saved("a.pkl", actual), saved("e.pkl", expected))
    assert outcome.code == 1
    assert words in outcome.out
    with pytest.raises(AssertionError):
        assert_matches(LOGITS | actual, "e.pkl")


def test_one_tensor_of_a_file_has_no_settings(cli):
    saved("a.pkl", {"loss": 1.0}), saved("e.pkl", {"loss": 2.0})
    assert cli("diff", "a.pkl::logits", "e.pkl::logits").code == 0


def test_a_number_that_became_none_is_lost(cli):
    assert cli("diff", saved("a.pkl", {"loss": None}), saved("e.pkl", {"loss": 0.7})).code == 1
    with pytest.raises(AssertionError, match="loss"):
        assert_matches(LOGITS | {"loss": None}, "e.pkl")


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ([], 1),
        (["--rtol", "0.01"], 0),
        (["--rtol", "0.0001"], 1),
        (["--tol", "loss=0.01,0"], 0),
        (["--max-rel-l2", "0.01"], 0),
        (["--skip", "loss"], 0),
    ],
)
def test_tolerances_apply(options, code, cli):
    sides = saved("a.pkl", {"loss": 0.701}), saved("e.pkl", {"loss": 0.7})
    assert cli("diff", *sides, *options).code == code


def test_attributes_of_hdf5(cli):
    h5py = pytest.importorskip("h5py")
    for name, rate, last in [("a", np.float32(0.1), 1), ("b", 0.1, 1), ("c", 0.1, 2)]:
        with h5py.File(f"{name}.h5", "w") as file:
            file["w"] = np.ones(2)
            file.attrs.update({"dropout": rate, "ids": np.array([*LONG, last], ">i8"), "by": name})
    assert cli("diff", "a.h5", "b.h5").code == 0
    assert "ids, item 5,000: 2, expected 1" in cli("diff", "c.h5", "b.h5").out


class Relu:
    def __init__(self):
        self.training = False


class Gelu(Relu):
    pass


def test_the_class_of_a_pickled_module(cli):
    expected = saved("e.pkl", {"act": Relu()})
    assert cli("diff", saved("same.pkl", {"act": Relu()}), expected).code == 0
    outcome = cli("diff", saved("a.pkl", {"act": Gelu()}), expected)
    assert outcome.code == 1
    assert 'act.__class__: "Gelu", expected "Relu"' in outcome.out
