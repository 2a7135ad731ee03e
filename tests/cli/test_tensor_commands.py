import shlex

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tensorctl_engine.backends import simulated
from tests import oracles


def run(cli, line):
    return cli(*shlex.split(line))


def test_a_tensor_is_described_by_the_documented_keys(cli):
    body = run(cli, "moveaxis --shape 2,3 --source 0 --destination -1 --json").json
    assert body["input"]["strides"] == [3, 1]
    assert body["result"] == {
        **{"name": None, "dtype": "float32", "shape": [3, 2], "strides": [1, 3], "offset": 0},
        **{"place": "cpu", "contiguous": False, "nbytes": 24, "finite": True, "nan": 0, "inf": 0},
        "values": [[0, 3], [1, 4], [2, 5]],
    }


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("create --get dtype,shape,place", "float32\t0\tcpu"),
        *[
            (f"create --shape '{text}' --get shape", "2,0,4")
            for text in (
                "2x0x4",
                "2X0X4",
                "[2, 0, 4]",
                "(2,0,4,)",
                "torch.Size([2, 0, 4])",
                " 2 0 4 ",
            )
        ],
        ("create --shape '[]' --fill 7 --get values", "7.0"),
        ("create --shape 2 --fill ONES --dtype torch.BF16 --get dtype,values", "bfloat16\t1.0,1.0"),
        ("create --shape 1 --fill -inf --get values,inf", "-inf\t1"),
        ("create --shape 1 --fill 9007199254740993 --dtype long --get values", "9007199254740993"),
        ("create --shape 2,3 --layout '(-1, 4)' --get strides,offset", "-1,4\t1"),
        ("create --shape 2,3,4,5 --layout Channels_Last --get strides", "60,1,15,3"),
        ("create --shape 6,9 --slice '5, :8:3' --get values,offset", "45.0,48.0,51.0\t45"),
        ("create --shape 2,3 --slice '[..., None, -1]' --get shape", "2,1"),
        ("create --data '[true, False,]' --get dtype,values", "bool\ttrue,false"),
        (
            "create --data '[NaN, -Infinity, 1-2j]' --get values,nan,inf",
            "nan+0j,-inf+0j,1-2j\t1\t1",
        ),
        ("""create --data '["nan", "-inf", "1+2j"]' --get nan,inf""", "1\t1"),
        ("create --shape 2000,1000 --fill nan --get nan", "2000000"),
        ("reduce --shape 2,3,4 --op SUM --axis 0 --axis -1 --keepdims --get shape", "1,3,1"),
        ("reduce --shape 2,3 --axis '[]' --get shape", "2,3"),
        ("reduce --shape 2,0,4 --axis 0 --get shape,input.shape.1", "0,4\t0"),
        ("copy --shape 4,6 --layout reversed --to SIM --get strides,copy.verdict", "-6,1\tok"),
        ("place compare 'Place(gpu:0)' CUDA --get a,equal", "gpu:0\ttrue"),
    ],
)
def test_options_as_people_type_them(cli, line, printed):
    assert run(cli, line) == (0, f"{printed}\n".encode(), "")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("reduce", "name a tensor"),
        ("create --shape 2 --data 1", "only one"),
        ("create --data 1 --fill 2", "--fill goes with --shape"),
        ("create --shape 2.5", "whole numbers"),
        ("create --shape 1,024", "thousands"),
        ("create --shape -1", "negative"),
        ("create --shape ''", "whole numbers"),
        ("create --shape 2 --fill 0,5", "point for decimals"),
        ("create --shape 2 --fill randm", "did you mean 'random'"),
        ("create --shape 2 --seed -1", "seed"),
        ("create --data '[[1], [2, 3]]'", "ragged"),
        ("create --data '[1 2]'", "commas"),
        ("create --data '__import__(\"os\")'", "takes a number"),
        ("create --data 1e999", "too large"),
        ("create --data 300 --dtype uint8", "cannot hold 300"),
        ("create --data '[1]' --layout broadcast", "broadcast"),
        ("create --dtype flaot32", "did you mean 'float32'"),
        ("create --place cdua:0", "did you mean 'cuda'"),
        ("create --place gpu:999", "gpu:999 is not available"),
        ("create --place xpu", "cannot allocate"),
        ("create --shape 2,2 --layout 1,1", "one cell"),
        ("create --shape 2 --slice 2", "out of range"),
        ("create --shape 2 --slice '[0, 1],'", "slice"),
        ("create --shape 99,99 --memory", "--memory draws up to"),
        ("create --shape 99999999,99999999", "are free"),
        ("create absent.npy", "absent.npy"),
        ("create --shap 2", "--shape"),
        ("reduce --shape 2 --axis 1.0", "whole numbers"),
        ("reduce --shape 2,0 --op max --axis 1", "no elements"),
        ("reduce --shape 2 --against cpu", "with itself"),
        ("reduce --shape 2 --rtol 1", "--against"),
        ("reduce --shape 2 --against sim --atol nan", "finite"),
        ("moveaxis --shape 2,3 --source 0,1 --destination 0", "one destination for each"),
        ("copy --shape 2", "--to"),
        ("copy --shape 2,2 --to cpu --to-layout broadcast", "broadcast"),
        ("copy --matrix --to-layout broadcast", "broadcast"),
        ("copy --matrix --to gpu:999", "not available"),
        ("place compare cpu cpu:1", "no place cpu:1"),
        ("place require mps", "cannot allocate"),
        ("nonsense", "No such command"),
    ],
)
def test_bad_input_is_exit_2_with_one_line_that_names_the_cause(cli, line, words):
    plain = run(cli, line)
    assert (plain.code, plain.out, plain.err.count("\n")) == (2, "", 1)
    assert words in plain.err
    assert words in run(cli, f"{line} --json").json["error"]["message"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("place compare cuda:0 gpu:1", 1),
        ("place compare cpu gpu_pinned", 1),
        ("place require cpu sim:7", 0),
        ("place require cpu gpu:999", 1),
        ("copy --shape 4,6 --to sim --to-layout stepped", 1),
        ("copy --shape 4,6 --to sim --to-layout stepped --mode strided", 0),
        ("copy --shape 4,6 --to cpu --layout transposed --mode raw", 1),
        ("copy --matrix --place cpu --to sim --mode raw", 1),
    ],
)
def test_the_exit_code_is_the_answer(cli, line, code):
    assert run(cli, line).code == run(cli, f"{line} --json").code == code


def test_place_list_has_a_row_for_a_card_even_where_there_is_none(cli):
    rows = {row["place"]: row for row in run(cli, "place list --json").json["places"]}
    assert {"cpu", "gpu_pinned", "gpu:0", "sim:0", "sim:1"} <= rows.keys()
    assert all(row["available"] == (row["reason"] is None) for row in rows.values())
    assert 0 < rows["cpu"]["free_bytes"] <= rows["cpu"]["total_bytes"]


def test_a_place_that_miscalculates_is_not_available(cli, monkeypatch):
    def store(self, target, values, real=simulated.SimulatedBackend.store):
        real(self, target, values + 1)

    monkeypatch.setattr(simulated.SimulatedBackend, "store", store)
    assert "sim:0\tfalse" in run(cli, "place list --get place,available").out
    outcome = run(cli, "place require sim:0")
    assert (outcome.code, "a small mean gave [3.0, 5.0]" in outcome.err) == (2, True)


def test_the_matrix_refuses_exactly_the_strided_destinations_across_places(cli):
    body = run(cli, "copy --matrix --json").json
    places = {cell["from"] for cell in body["cells"]}
    assert len(body["cells"]) == len(places) ** 2 * 8 * 7
    assert "gpu:0" in places | {row["place"] for row in body["left_out"]}
    for cell in body["cells"]:
        refused = cell["from"] != cell["to"] and cell["to_layout"] not in ("dense", "offset")
        assert cell["verdict"] == ("refused" if refused else "ok")


def test_the_trace_leaves_out_what_is_read_back(cli):
    assert run(cli, "reduce --data '[1, 2]' --place sim:1 --trace --json").json["trace"] == [
        {"event": "alloc", "place": "sim:1", "bytes": 16},
        {"event": "transfer", "from": "cpu", "to": "sim:1", "bytes": 16},
        {"event": "alloc", "place": "sim:1", "bytes": 8},
    ]


@pytest.mark.parametrize("op", ["mean", "sum", "std", "max"])
def test_against_agrees_on_every_place(cli, place, op):
    line = f"reduce --shape 300,1001 --fill random --dtype f64 --op {op} --place sim:1"
    line += f" --against {place} --json"
    outcome = run(cli, line)
    assert (outcome.code, outcome.json["against"]["place"]) == (0, str(place))


@pytest.mark.parametrize(
    "line",
    [
        "reduce --data '[1e-9, 2e-9]'",
        "reduce --data '[1.0, 2.0]' --op min --rtol 9",
        "moveaxis --data '[[1e-9, 0]]' --source 0 --destination 1 --contiguous",
    ],
)
def test_against_catches_a_card_that_is_slightly_wrong(cli, monkeypatch, line):
    def upload(self, target, source, real=simulated.SimulatedBackend.upload):
        real(self, target, (source.view(np.float32) * np.float32(1.0001)).view(np.uint8))

    assert run(cli, f"{line} --against sim").code == 0
    monkeypatch.setattr(simulated.SimulatedBackend, "upload", upload)
    outcome = run(cli, f"{line} --against sim --json")
    assert (outcome.code, outcome.json["against"]["verdict"]) == (1, "different")


@pytest.mark.parametrize("dtype", oracles.DTYPES)
def test_output_is_what_the_formats_own_library_reads(cli, place, dtype):
    line = f"create --shape 3,4 --dtype {dtype} --layout transposed --place {place} --fill random"
    values = np.array(run(cli, f"{line} --json").json["result"]["values"]).astype(complex)
    for name, unnamed in (
        ("x.npy", "float8" in dtype or dtype == "bfloat16"),
        ("x.safetensors", dtype == "complex128"),
    ):
        outcome = run(cli, f"{line} -o {name}")
        if unnamed:
            assert (outcome.code, "has no name for" in outcome.err) == (2, True)
        elif name.endswith("npy"):
            np.testing.assert_array_equal(np.load(name).astype(complex), values)
        else:
            from safetensors import deserialize

            with open(name, "rb") as stream:
                ((_, entry),) = deserialize(stream.read())
            found = np.frombuffer(entry["data"], oracles.numpy_dtype(dtype)).reshape(entry["shape"])
            np.testing.assert_array_equal(found.astype(complex), values)


def test_a_files_tensor_keeps_its_name_and_its_strides(cli, place):
    np.save("f.npy", np.asfortranarray(np.arange(6.0).reshape(2, 3)))
    assert (
        run(cli, f"create f.npy --place {place} --dtype int8 --get strides,values").out
        == "1,2\t[[0,1,2],[3,4,5]]\n"
    )
    save_file({"w": np.ones(3, ml_dtypes.bfloat16)}, "m.safetensors")
    assert run(cli, "reduce m.safetensors::w --op sum -o s.safetensors").code == 0
    assert load_file("s.safetensors") == {"w": 3}


def test_output_is_written_only_on_exit_0_and_never_over_an_input(cli, tmp_path):
    np.save("x.npy", np.arange(3))
    (tmp_path / "link.npy").symlink_to("x.npy")
    assert run(cli, "reduce x.npy -o link.npy").code == 2
    assert run(cli, "create --shape 2 --expect shape=3 -o x.npy").code == 1
    assert run(cli, "create --shape 2 --get nonsense -o x.npy").code == 2
    refused = "copy --shape 2,2 --to sim --to-layout stepped -o x.npy"
    assert run(cli, refused).code == 1
    assert run(cli, f"{refused} --expect copy.verdict=refused").code == 2
    assert np.load("x.npy").tolist() == [0, 1, 2]
    raw = "copy --data '[[1, 2], [3, 4]]' --layout transposed --to sim --mode raw -o x.npy"
    assert (run(cli, raw).code, np.load("x.npy").tolist()) == (1, [[1, 3], [2, 4]])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.npy", "x.npy"]
