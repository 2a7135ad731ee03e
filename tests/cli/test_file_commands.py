import shlex

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests import oracles
from tests.formats.samples import FIXTURES, TRUTH


@pytest.fixture
def run(cli):
    model = {
        name: oracles.ordinary((4, 4), "float32", seed) for seed, name in enumerate(("a.w", "b.w"))
    }
    model["step"] = np.array([100])
    save_file(model, "model.safetensors")
    np.savez("same.npz", **model)
    np.savez("nan.npz", **{**model, "b.w": np.where(np.eye(4)[::-1], np.nan, model["b.w"])})
    np.savez(
        "off.npz", **{**model, "a.w": model["a.w"] + np.float32(0.01), "step": np.array([101])}
    )
    np.savez("fewer.npz", step=model["step"], **{"a.w": model["a.w"]})
    np.savez("prefixed.npz", **{f"module.{name}": array for name, array in model.items()})
    halves = {name: a.astype(ml_dtypes.bfloat16) if a.ndim == 2 else a for name, a in model.items()}
    save_file(halves, "bf16.safetensors")
    np.save("a.npy", np.asfortranarray(model["a.w"]))
    model["a.w"].tofile("a.bin")
    np.savez("empty.npz")
    np.savez("hollow.npz", none=np.ones(0), other=np.ones(2))
    np.savez("objects.npz", fine=np.ones(2), odd=np.array([None]))
    return lambda line: cli(*shlex.split(line))


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("inspect nan.npz", 0),
        ("inspect nan.npz --expect finite", 1),
        ("inspect nan.npz --problems --expect finite", 1),
        ("inspect same.npz --problems --expect finite", 0),
        ("inspect same.npz --problems --expect dtype=float32", 1),
        ("inspect same.npz --problems --get nmae", 2),
        ("inspect nan.npz --skip 'b.*' --expect finite --expect place=CPU", 0),
        ("inspect same.npz nan.npz --expect finite", 1),
        ("inspect nan.npz --no-stats --expect finite", 2),
        ("inspect nan.npz --no-stats --problems", 2),
        ("inspect nan.npz --only 'a.*' --only 'c.*'", 2),
        ("inspect nan.npz --skip '*'", 2),
        ("inspect empty.npz", 2),
        ("inspect objects.npz", 0),
        ("inspect objects.npz --expect finite", 2),
        ("inspect objects.npz --expect finite --skip odd", 0),
        ("diff same.npz model.safetensors --exact", 0),
        ("diff a.npy model.safetensors::a.w", 0),
        ("diff a.bin a.npy --raw f32:4x4", 0),
        ("diff a.npy model.safetensors::b.w", 1),
        ("diff a.npy model.safetensors", 2),
        ("diff nan.npz same.npz --only b.w", 1),
        ("diff nan.npz nan.npz", 0),
        ("diff nan.npz nan.npz --expect finite", 1),
        ("diff off.npz same.npz --atol 0.02", 1),
        ("diff off.npz same.npz --atol 0.02 --tol step=0,1", 0),
        ("diff off.npz same.npz --tol '*=0,1' --tol 'a.*=0,0.001'", 1),
        ("diff off.npz same.npz --tol '*=0,1' --tol 'c.*=0,1'", 2),
        ("diff off.npz same.npz --exact --atol 1", 2),
        ("diff off.npz same.npz --atol inf", 2),
        ("diff off.npz same.npz --expect 'max_abs<9'", 1),
        ("diff off.npz same.npz --expect verdict!=missing", 1),
        (
            "diff off.npz same.npz --only a.w --expect verdict=different --expect why.kind=shifted",
            0,
        ),
        ("diff bf16.safetensors same.npz", 1),
        ("diff bf16.safetensors same.npz --cast", 0),
        ("diff bf16.safetensors off.npz --cast --skip step", 1),
        ("diff fewer.npz same.npz", 1),
        ("diff fewer.npz same.npz --allow-extra", 1),
        ("diff fewer.npz same.npz --allow-missing", 0),
        ("diff same.npz fewer.npz --allow-extra", 0),
        ("diff fewer.npz same.npz --allow-missing --only b.w", 2),
        ("diff prefixed.npz same.npz --allow-missing --allow-extra", 2),
        ("diff prefixed.npz same.npz --rename module.=", 0),
        ("diff same.npz prefixed.npz --rename =module.", 0),
        ("diff prefixed.npz same.npz --rename model.=", 2),
        ("diff same.npz same.npz --rename b.=a.", 2),
        ("diff objects.npz objects.npz", 2),
        ("diff objects.npz objects.npz --skip odd", 0),
        ("diff empty.npz empty.npz", 2),
        ("diff - -", 2),
        ("diff same.npz same.npz --expect why.kind=null", 0),
        ("diff same.npz same.npz --expect why.knid=null", 2),
        ("diff off.npz same.npz --expect why.kind!=shiftd", 2),
        ("diff hollow.npz same.npz --allow-missing --allow-extra --rename none=step", 2),
        ("inspect same.npz --expect shares_storage_with=[]", 0),
    ],
)
@pytest.mark.parametrize("style", ["table", "json", "csv", "markdown"])
def test_the_exit_code_is_the_answer(run, line, code, style):
    assert run(f"{line} --format {style}").code == code


def test_inspect_names_a_nan_and_its_index(run):
    assert run("inspect nan.npz --problems --get name,nan,first_nonfinite").out == "b.w\t4\t0,3\n"
    table = run("inspect nan.npz --hist --values").out
    assert "b.w: 4 NaN, first at [0,3]" in table
    assert table.endswith("1 with NaN or infinity\n")


def test_inspect_gives_the_saved_place_strides_and_sharing(run):
    assert run(f"inspect {FIXTURES}/torch/cuda1.pt --expect place=cpu").code == 1
    assert "gpu:1" in run(f"inspect {FIXTURES}/torch/cuda1.pt --get place").out
    rows = run(f"inspect {FIXTURES}/torch/views.pt --json").json["tensors"]
    sharing = {(row["name"], other) for row in rows for other in row["shares_storage_with"]}
    assert sharing
    assert sharing == {pair[::-1] for pair in sharing}
    alone = run(f"inspect {FIXTURES}/torch/views.pt::waves --get shares_storage_with")
    assert alone.out == "conj,conj_neg\n"
    assert not all(row["contiguous"] for row in rows)


@pytest.mark.parametrize("path", [FIXTURES / name for name in TRUTH], ids=lambda path: path.name)
def test_every_fixture_is_identical_to_itself_or_has_no_verdict(cli, path):
    rows = cli("inspect", path, "--json", "--hist", "--values").json["tensors"]
    assert cli("inspect", path, "--hist", "--values").code == 0
    undecodable = any(row["undecodable"] for row in rows)
    assert cli("diff", path, path, "--expect", "verdict=identical").code == (
        2 if undecodable else 0
    )


def test_diff_offers_the_rename_that_would_pair_the_names(run):
    outcome = run("diff prefixed.npz same.npz")
    assert (outcome.code, "try --rename module.=" in outcome.out) == (1, True)


def test_the_tolerance_that_diff_offers_passes_and_a_smaller_one_does_not(run):
    line = "diff off.npz same.npz --only a.w"
    advice = run(f"{line} --map").out.partition("would pass with ")[2].splitlines()[0]
    for option, value in map(str.split, advice.split(" or ")):
        assert run(f"{line} {option} {value}").code == 0
        assert run(f"{line} {option} {float(value) * 0.98}").code == 1


@pytest.mark.parametrize("file", ["torch/views.pt", "torch/big_endian.pt", "numpy/big_endian.npy"])
def test_values_that_are_decoded_as_they_are_read_reduce_and_copy_right(cli, file):
    for row in cli("inspect", FIXTURES / file, "--json", "--values").json["tensors"]:
        reference = f"{FIXTURES / file}::{row['name']}".removesuffix("::None")
        (total,) = cli("reduce", reference, "--op", "sum", "--get", "values").out.split()
        expected = np.array(row["values"]).astype(complex).sum()
        assert complex(total) == pytest.approx(expected, rel=1e-2, abs=1e-2), reference
        assert cli("copy", reference, "--to", "sim:0").code == 0, reference


def test_pieces_of_swapped_elements_are_read_right_from_a_large_file(cli):
    values = oracles.ordinary((1500, 1000), "complex128", 0)
    np.save("swapped.npy", values.astype(">c16"))
    assert (
        cli("reduce", "swapped.npy", "--slice", ":, 1:9", "--axis", 0, "-o", "mean.npy").code == 0
    )
    np.testing.assert_allclose(np.load("mean.npy"), values[:, 1:9].mean(0), 1e-12)
    assert cli("copy", "swapped.npy", "--slice", ":300", "--to", "sim:0").code == 0
