"""Reading a list of calls, and the lists that are shipped."""

import numpy as np
import pytest

from tensorctl_engine.check.calls.call_list import parse_calls, read_calls
from tensorctl_engine.check.calls.plan import CallPlan
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.core.errors import FileError
from tests.check.running import having, run

CLEAN = "import k\nk.norm(float32[4,64], float32[], eps=1e-06)\n"


def call(text):
    (only,) = parse_calls(text).calls
    return only


def data(text):
    return eval(call(f"f({text})").tensors[0].data(), {"np": np, "rng": np.random.default_rng(0)})


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "# mine\n\n  import k \n\tk.norm( float32[4, 64], float32[ ], eps = 1e-6, );  # why",
        CLEAN * 2,
    ],
)
def test_a_file_as_people_save_it_gives_the_same_calls(saved, tmp_path):
    (tmp_path / "calls.txt").write_bytes(saved.encode())
    listed = read_calls(tmp_path / "calls.txt")
    assert set(listed.imports) == {"import k"}
    assert [(each.text, each.digest) for each in listed.calls] == [
        (CLEAN.splitlines()[1], call(CLEAN).digest)
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("k.f(float32[3],", "line 2 is not Python"),
        ("x = float32[3]", "line 2: it is neither an import nor a call"),
        ("k.f(3)", "line 2: the call takes no tensor"),
        ("k.f(float[3])", "line 2: the call takes no tensor"),
        ("k.f(float32[n])", "line 2: the shape in"),
        ("k.f(float32[-1])", "line 2: the shape in"),
        ("k.f(float32[100000,100000])", "line 2: .* has over"),
        ("k.f(float32[3](2, 1))", "line 2: the values in"),
        ("k.f(float32[3]('definite'))", "line 2: the values in"),
        ("k.f(float32[3]) == k.g(float32[3])", "line 2: a reference takes the call's own"),
        ("k.f(float32[3]) != x0", "line 2: it is neither an import nor a call"),
        ("k.f(float32[3]) == x0\nk.f(float32[3]) == -x0", "line 3: line 2 gives this call another"),
        ("# nothing", "it lists no call"),
    ],
)
def test_a_bad_line_is_named(line, cause, tmp_path):
    (tmp_path / "calls.txt").write_text(f"import k\n{line}\n")
    with pytest.raises(FileError, match=f"calls.txt: {cause}"):
        read_calls(tmp_path / "calls.txt")


@pytest.mark.parametrize(
    ("text", "operation", "plain"),
    [
        (
            "torch.nn.functional.relu(float32[3], inplace=True)",
            "nn_functional_relu",
            "torch.nn.functional.relu(x0)",
        ),
        ("float32[3](0, 1).add_(float32[3])", "tensor_add_", "x0.add(x1)"),
        ("float32[3].__getitem__(int64[2])", "tensor___getitem__", None),
        ("k.Norm(64)(float32[4,64])", "norm", None),
        ("scale(float32[3], out=float32[3])", "scale", "scale(x0)"),
    ],
)
def test_the_operation_and_its_plain_form(text, operation, plain):
    assert (call(text).operation, call(text).plain) == (operation, plain)


def test_a_reference_changes_no_id_and_survives_a_repeated_line():
    with_reference = call("k.f(float32[3])\nk.f(float32[3]) == k.g(x0, -1)\nk.f(float32[3])")
    assert with_reference.reference == "k.g(x0, -1)"
    assert with_reference.digest == call("k.f(float32[3])").digest


def test_values_are_as_asked():
    assert data("float16[2,3]").dtype == np.float16
    assert data("int64[]").shape == ()
    assert set(data("int32[99](3, 6)")) == {3, 4, 5}
    assert data("int64[2,2]([3, 1])").tolist() == [[3, 1], [3, 1]]
    assert (np.diff(data("float32[9]('sorted')")) > 0).all()
    assert np.linalg.cond(data("float32[9,9]('invertible')")) < 10
    definite = data("complex128[2,4,4]('definite')")
    np.testing.assert_allclose(definite, definite.conj().swapaxes(1, 2))
    assert np.linalg.eigvalsh(definite).min() > 0


@pytest.mark.parametrize(
    ("name", "least"),
    [("torch", 900), ("paddle", 600), ("numpy", 300), ("cupy", 300), ("jax", 300)],
)
def test_a_shipped_list_covers_the_surface(name, least):
    calls = CallPlan.of(FRAMEWORKS[name]).calls
    assert len({each.operation for each in calls}) >= least
    assert any("float16" in each.text for each in calls)
    assert len({each.digest for each in calls}) == len(calls)


def test_a_sweep_adds_its_rules_to_the_families():
    checks = run(FRAMEWORKS["numpy"], "*/dot-*", "empty/mean-*", shipped_calls=True)
    families = {check.family for check in checks.values()}
    assert families == {"empty", "strided", "out", "inplace", "degenerate", "precision"}
    assert not having("fail", checks)
    assert "out has to be C-contiguous" in {check.reason for check in checks.values()}
