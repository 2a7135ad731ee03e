"""Pickles: nothing runs, nothing is lost, and nothing grows without bound."""

import collections
import os
import pickle
import sys
import tracemalloc
import types
import zipfile

import numpy as np
import pytest

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.formats import open_tensors
from tensorctl_engine.formats.pickle import unpickler
from tensorctl_engine.formats.pickle import walk as pickle_walk
from tensorctl_engine.io import validation
from tests.formats.samples import FIXTURES, by_name, opened, values, write_zip, written, zip_members

ONE, TWO = np.array([1.0]), np.array([2.0])
START = b"\x80\2}q\0"  # protocol 2, and an empty dict


class Reduced:
    """Pickled as the call, and the state and items, that it is given."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


class Slotted:
    __slots__ = ("__dict__", "slot")


def dumped(folder, content, protocol=4):
    return written(folder, pickle.dumps(content, protocol))


def with_pickle(folder, edit):
    """A real checkpoint of one 6x4 tensor on 24 floats, with its pickle edited."""
    members = zip_members(FIXTURES / "torch/bare.pt")
    members["bare/data.pkl"] = edit(members["bare/data.pkl"])
    return write_zip(folder / "edited.pt", members)


def with_layout(folder, offset, shape, strides, copies=1):
    def edit(data):
        start, end = data.index(b"QK\0") + 1, data.index(b"\x89c")
        numbers = b"".join(pickle.dumps(field, 2)[2:-1] for field in (offset, shape, strides))
        tensor = (data[:start] + numbers + data[end:])[2:-1]
        return b"\x80\2(" + tensor * copies + b"t."

    return with_pickle(folder, edit)


def test_no_code_runs_and_nothing_is_imported(tmp_path):
    trace = tmp_path / "trace"
    content = {
        "a": Reduced(os.mkdir, (str(trace),)),
        "b": Reduced(exec, ("import this",)),
        "w": ONE,
    }
    assert values(dumped(tmp_path, content)) == {"w": 1}
    data = pickle.dumps({"w": ONE}, 2)
    assert values(written(tmp_path, data[:-1] + b"K\1cthis\ns\ns.")) == {"w": 1}
    assert not trace.exists()
    assert "this" not in sys.modules


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_tensors_are_found_wherever_objects_keep_them(tmp_path, protocol):
    slotted = Slotted()
    slotted.slot, slotted.plain = ONE, TWO
    content = {
        "queue": collections.deque([ONE, TWO]),
        "default": collections.defaultdict(list, a=[ONE]),
        "slotted": slotted,
        "argument": Reduced(range, (ONE,)),
        "arguments": Reduced(range, (ONE, TWO)),
        "state": Reduced(range, (), (3, TWO)),
        "python2": Reduced(collections.OrderedDict, ([["a", ONE]],)),
        "twice": Reduced(range, (ONE,), {"a": ONE}, None, iter([("a", ONE)])),
        "set": {Reduced(range, (TWO,))},
        "keyed": {Reduced(range, (ONE,)): TWO, (1, "b"): ONE, b"c": ONE, None: ONE},
        "masked": np.ma.array([1.0], mask=[True]),
    }
    assert values(dumped(tmp_path, content, protocol)) == {
        **{"queue.0": 1, "queue.1": 2, "default.a.0": 1, "slotted.plain": 2, "slotted.slot": 1},
        **{"argument": 1, "arguments.0": 1, "arguments.1": 2, "state.1": 2, "python2.a": 1},
        **{"twice.a": 1, "set.0": 2, "keyed.0": 2, "keyed.keys.0": 1, "keyed.1.b": 1},
        **{"keyed.c": 1, "keyed.None": 1, "masked": None},
    }


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize(
    "wrap",
    [
        *(lambda a: a, lambda a: (1, "a", a), lambda a: [a], lambda a: (a,)),
        *(
            lambda a, first=first: (first, a)
            for first in (True, -1, 1 << 40, (), (1, 2), "x" * 600)
        ),
    ],
)
def test_any_root_is_recognised(tmp_path, protocol, wrap):
    assert list(values(dumped(tmp_path, wrap(TWO), protocol)).values()) == [2]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_large_arrays_stay_in_the_file(tmp_path, protocol):
    array = np.random.default_rng(0).standard_normal((400, 500))
    path = dumped(tmp_path, {"a": array, "b": array.T}, protocol)
    open_tensors(str(path))  # so that importing is not counted
    tracemalloc.start()
    try:
        tensors = by_name(path)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 8
    finally:
        tracemalloc.stop()
    assert np.array_equal(tensors["a"].tensor.numpy(), array)
    assert np.array_equal(tensors["b"].tensor[::-7, 300:].numpy(), array.T[::-7, 300:])


def test_two_paths_that_spell_one_name(tmp_path):
    with pytest.raises(FileError, match=r"end up with the name 'a\.b'"):
        values(dumped(tmp_path, {"a.b": ONE, "a": {"b": TWO}}))


def test_an_object_that_refers_to_itself(tmp_path):
    parent = types.SimpleNamespace(weight=ONE)
    parent.child = {"parent": parent, "bias": TWO}
    content = [parent, parent.child]
    content.append(content)
    expected = {"0.weight": 1, "0.child.bias": 2, "1.parent.weight": 1, "1.bias": 2}
    assert values(dumped(tmp_path, content)) == expected


def fan(leaf):
    for _ in range(60):
        leaf = [leaf, leaf]
    return leaf


def test_a_fan_without_tensors_is_walked_once(tmp_path):
    assert values(dumped(tmp_path, {"fan": fan([]), "w": ONE})) == {"w": 1}


def test_a_fan_of_tensors_is_refused(tmp_path):
    with pytest.raises(LimitError, match="repeats its objects"):
        values(dumped(tmp_path, fan(ONE)))


def test_many_objects_that_share_one_large_state(tmp_path):
    state = dict.fromkeys(range(20_000))
    with pytest.raises(LimitError, match="repeats its objects"):
        values(dumped(tmp_path, [Reduced(range, (), state) for _ in range(20_000)]))


@pytest.mark.parametrize(("module", "kind"), [(unpickler, dict), (pickle_walk, list)])
def test_too_many_objects(tmp_path, monkeypatch, module, kind):
    monkeypatch.setattr(module, "MAX_PICKLE_OBJECTS", 50)
    with pytest.raises(LimitError, match="50 objects"):
        values(dumped(tmp_path, [kind() for _ in range(51)]))


def test_nesting_too_deep_to_hash_or_walk(tmp_path):
    with pytest.raises(LimitError, match="nests"):
        values(written(tmp_path, START + b")" + b"\x85" * 200_000 + b"Ns."))


def test_a_huge_memo_index_costs_nothing(tmp_path):
    data = pickle.dumps({"w": ONE}, 2)
    assert values(written(tmp_path, data[:-1] + b"r\xff\xff\xff\xff.")) == {"w": 1}


@pytest.mark.parametrize("step", [b"B", b"X", b"T", b"\x8b", b"\x8d", b"\x8e", b"\x96"])
def test_a_huge_length_is_not_allocated(tmp_path, step):
    with pytest.raises(FileError, match="cut off"):
        values(written(tmp_path, START + step + b"\x7f" * 20))


def test_the_limits_on_steps_tensors_and_names(tmp_path, monkeypatch):
    with pytest.raises(LimitError, match="1,024 characters"):
        values(dumped(tmp_path, {"k" * 1025: ONE}))
    monkeypatch.setattr(validation, "MAX_TENSORS", 10)
    with pytest.raises(LimitError, match="10 tensors"):
        values(dumped(tmp_path, [ONE] * 11))
    monkeypatch.setattr(unpickler, "MAX_PICKLE_STEPS", 100)
    with pytest.raises(LimitError, match="100 steps"):
        values(dumped(tmp_path, [None] * 100))


@pytest.mark.parametrize(
    ("layout", "error", "message"),
    [
        ((1, (24,), (1,)), FileError, "outside its storage of 24"),
        ((0, (6, 4), (1, 7)), FileError, "outside its storage of 24"),
        ((23, (24,), (-1,)), FileError, "strides"),
        ((0, (1,), (1 << 62,)), FileError, "strides"),
        ((0, (2, 2), (1,)), FileError, "strides"),
        ((0, (1 << 40,), (0,)), LimitError, r"2\^32"),
        ((0, (1 << 31,), (0,), 3), LimitError, "expands"),
    ],
)
def test_views_that_reach_too_far(tmp_path, layout, error, message):
    with pytest.raises(error, match=message):
        open_tensors(str(with_layout(tmp_path, *layout)))


@pytest.mark.parametrize("name", [b"torch._utils\n_rebuild_tensor_v9", b"mine\nrestore"])
def test_an_unknown_rebuilder_is_listed(tmp_path, name):
    known = b"torch._utils\n_rebuild_tensor_v2"
    path = with_pickle(tmp_path, lambda data: data.replace(known, name))
    assert list(values(path).values()) == [None]


def test_the_type_of_a_torchscript_dict_is_no_part_of_a_name(tmp_path):
    data = pickle.dumps({"table": Reduced(range, ({"a": ONE}, "Dict[str, Tensor]"))}, 3)
    data = data.replace(b"builtins\nrange", b"torch.jit._pickle\nrestore_type_tag")
    assert values(written(tmp_path, data)) == {"table.a": 1}


def test_a_long_integer_as_protocol_1_writes_it(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "m.pt", "w") as archive:
        archive.writestr("m/data.pkl", pickle.dumps({"w": ONE, "seed": 1 << 40}, 1))
    assert (values(path), opened(path).metadata) == ({"w": 1}, {"seed": 1 << 40})


@pytest.mark.parametrize("location", [b"CPU\x1b", b"cpu:7", b"?"])
def test_a_garbled_place_is_not_taken_for_the_cpu(tmp_path, location):
    text = b"X" + len(location).to_bytes(4, "little") + location
    path = with_pickle(tmp_path, lambda data: data.replace(b"X\3\0\0\0cpu", text))
    assert by_name(path)[None].saved_place.kind == "unknown"


@pytest.mark.parametrize(("dtype", "noted"), [(b"float32", False), (b"bfloat16", True)])
def test_a_copy_from_a_device_without_storages(tmp_path, dtype, noted):
    call = b"\x80\2ctorch._utils\n_rebuild_device_tensor_from_cpu_tensor\n("
    rest = b"ctorch\n" + dtype + b"\nX\5\0\0\0xla:3\x89tR."
    saved = by_name(with_pickle(tmp_path, lambda data: call + data[2:-1] + rest))[None]
    assert (str(saved.saved_place), bool(saved.note)) == ("xla:3", noted)
    assert np.array_equal(saved.tensor.numpy(), np.arange(24).reshape(4, 6).T)


def test_uint16_is_bfloat16_only_on_evidence_of_paddle(tmp_path):
    plain = pickle.dumps({"bfloat16": np.ones(2, "uint16")})
    for name, data, dtype in [
        ("a.pkl", plain, "uint16"),
        ("a.dat", plain, "uint16"),
        ("a", plain, "uint16"),
        ("a.pdparams", plain, "bfloat16"),
        ("a.pdparams.best", plain, "bfloat16"),
        ("b.pkl", (FIXTURES / "paddle/dtypes.pdparams").read_bytes(), "bfloat16"),
    ]:
        assert by_name(written(tmp_path, data, name))["bfloat16"].tensor.dtype.name == dtype
