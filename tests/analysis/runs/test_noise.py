import ml_dtypes
import numpy as np
import pytest

from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.runs.compare import diff_runs
from tensorctl_engine.analysis.runs.steps import IncomparableRunsError
from tensorctl_engine.formats.run_facts import RunFacts
from tensorctl_engine.record.live import checkpoint_of
from tests.analysis.runs.made_up_runs import Tape, parted_at

BF16 = ml_dtypes.bfloat16
LAYERS = 12


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x):
    return x / (1 + np.exp(-1.702 * x))


def run(dtype=np.float64, wrong=None, seed=0):
    """A residual network that rounds its weights and each result to `dtype`."""
    random, saved = np.random.default_rng(seed), {}

    def keep(name, values):
        saved[name] = values.astype(dtype)
        return saved[name].astype(np.float64)

    def weight(*shape):
        return (random.normal(size=shape) / shape[0] ** 0.5).astype(dtype).astype(np.float64)

    x = keep("input", random.normal(size=(6, 32)))
    for n in range(LAYERS):
        y = keep(f"h.{n}.norm", x / x.std(axis=1, keepdims=True))
        y = keep(f"h.{n}.up", y @ weight(32, 64))
        y = keep(f"h.{n}.act", (gelu if n == wrong else silu)(y))
        x = keep(f"h.{n}", x + keep(f"h.{n}.down", y @ weight(64, 32)))
    return saved


def compared(actual, expected, **options):
    sides = [
        checkpoint_of(side, "side", like_a_file=True) if isinstance(side, dict) else side
        for side in (actual, expected)
    ]
    return diff_runs(*sides, DiffOptions(**options))


def first(actual, expected, **options):
    found = compared(actual, expected, **options).divergence
    return found and (found.link.pair.name, found.kind)


GOOD = run()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("wrong", [None, 0, 5, LAYERS - 1])
def test_a_wrong_activation_is_named_and_noise_is_not(dtype, wrong):
    named = None if wrong is None else (f"h.{wrong}.act", "jump")
    for seed in range(3):
        assert first(run(dtype, wrong, seed), run(seed=seed), cast=True) == named


def test_two_dtypes_are_followed_even_where_their_verdict_is_dtype():
    assert first(run(BF16, 5), GOOD) == ("h.5.act", "jump")


def test_a_few_late_layers_alone_are_no_divergence():
    assert first(run(BF16), GOOD, only=["input", "h.1?"]) is None


def with_errors(errors, role="h.{}"):
    signs = np.resize([1, -1], 64)
    actual = {role.format(n): 1 + error * signs for n, error in enumerate(errors)}
    return actual, dict.fromkeys(actual, np.ones(64, BF16))


def test_an_old_spike_does_not_hide_a_fault_that_stands_out_among_its_like():
    noise = [0.01, 0.02, 0.05, *[0.01] * 40]
    assert first(*with_errors([*noise, 0.04])) is None
    assert first(*with_errors([*noise, 0.08])) == ("h.43", "jump")


def test_an_error_that_creeps_far_is_a_divergence():
    assert first(*with_errors(0.01 * 1.5 ** np.arange(12))) == ("h.8", "drift")


def test_one_wrong_element_is_a_jump():
    actual = run(BF16)
    actual["h.5.up"][2, 3] = 9
    assert first(actual, GOOD) == ("h.5.up", "jump")


@pytest.mark.parametrize(
    ("change", "kind"), [(lambda a: a + np.inf, "nonfinite"), (np.transpose, "shape")]
)
def test_a_nan_or_a_shape_comes_before_a_later_jump(change, kind):
    actual = run(wrong=5)
    assert first(actual | {"h.2": change(actual["h.2"])}, GOOD) == ("h.2", kind)


def test_infinities_on_both_sides_and_empty_tensors_are_passed_over():
    both = {"mask": np.array([0, -np.inf]), "none": np.ones(0), "nan": np.array(np.nan)}
    assert first(both | run(wrong=5), both | GOOD) == ("h.5.act", "jump")


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64])
def test_a_mask_of_each_dtypes_lowest_value_is_no_divergence_and_hides_none(dtype):
    def masked(scores, dtype, diagonal=0):
        hidden = ~np.tri(*scores.shape, diagonal, bool)
        return np.where(hidden, float(ml_dtypes.finfo(dtype).min), scores).astype(dtype)

    scores = GOOD["input"]
    expected = {"mask": masked(0 * scores, np.float32), "scores": masked(scores, np.float32)}
    actual = {"mask": masked(0 * scores, dtype), "scores": masked(scores, dtype)}
    actual["all"], expected["all"] = (masked(scores, each, -9) for each in (dtype, np.float32))
    assert first(actual, expected) is None
    assert first(actual | {"scores": masked(2 * scores, dtype)}, expected) == ("scores", "jump")
    for diagonal in (-1, 1):
        shifted = actual | {"mask": masked(0 * scores, dtype, diagonal)}
        assert first(shifted, expected) == ("mask", "jump")


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -3e38])
def test_a_mask_does_not_drown_a_fault_beside_it(dtype, fill):
    def masked(scores, dtype):
        return {"logits": np.where(np.tri(*scores.shape), scores, fill).astype(dtype)}

    expected = masked(GOOD["input"], np.float32)
    assert first(masked(GOOD["input"], dtype), expected) is None
    assert first(masked(-GOOD["input"], dtype), expected) == ("logits", "jump")


def test_integers_may_be_tipped_by_noise_but_not_before_it():
    ids = np.arange(200)
    tipped = np.where(ids == 7, 0, ids)
    assert first({"ids": tipped} | run(BF16), {"ids": ids} | GOOD) == ("ids", "integers")
    assert first(run(BF16) | {"ids": tipped}, GOOD | {"ids": ids}) is None
    assert first(run(BF16) | {"ids": ids + 1}, GOOD | {"ids": ids}) == ("ids", "integers")


def test_a_gradient_may_turn_a_corner_but_not_double():
    gradient = np.random.default_rng(0).normal(size=10_000)
    cornered = np.where(np.arange(gradient.size) == 5, 0, gradient)
    noisy, expected = run(np.float32), GOOD | {"h.0.grad": gradient}
    assert first(noisy | {"h.0.grad": cornered}, expected) is None
    assert first(noisy | {"h.0.grad": 2 * gradient}, expected) == ("h.0.grad", "jump")
    assert first(GOOD | {"h.0.grad": cornered}, expected) == ("h.0.grad", "jump")


def test_tensors_on_one_side_are_counted_and_never_taken_for_agreement():
    actual = run(wrong=5)
    del actual["h.5.act"]
    assert first(actual, GOOD) == ("h.5.down", "jump")
    assert len(compared(actual, GOOD).unfollowed) == 1
    with pytest.raises(IncomparableRunsError, match="no run to follow"):
        compared({"a": np.ones(2), "b": np.ones(2)}, GOOD)


def test_the_order_is_that_of_the_side_that_was_recorded():
    expected = checkpoint_of(GOOD, "good", like_a_file=True)
    backwards = dict(reversed(run(wrong=5).items()))
    assert first(backwards, expected._replace(recording=RunFacts({}))) == ("h.5.act", "jump")


@pytest.fixture
def dumps(cli):
    for folder, tensors in {
        "good": GOOD,
        "bad": run(np.float32, 5),
        "fine": run(np.float32),
    }.items():
        np.savez(folder, **tensors)
    return cli


def test_the_divergence_leads_the_report_and_no_tolerance_excuses_it(dumps):
    arguments = ["diff", "bad.npz", "good.npz", "--cast", "--first"]
    done = dumps(*arguments, "--max-rel-l2", "9", "--json")
    found, (actual, expected) = done.json["divergence"], (run(wrong=5)["h.5.act"], GOOD["h.5.act"])
    assert (done.code, found["name"], found["before_name"]) == (1, "h.5.act", "h.5.up")
    assert found["rel_l2"] == pytest.approx(
        np.linalg.norm(actual - expected) / np.linalg.norm(expected), 1e-4
    )
    assert 0 < found["before"] < 1e-6
    lines = dumps(*arguments).out.splitlines()
    assert lines[0] == "the runs part at h.5.act"
    # The bars are tall from the marked column on, and not before it.
    foot = next(at for at, line in enumerate(lines) if "^" in line)
    column = lines[foot].index("^")
    assert [lines[foot - 5][column - 1], lines[foot - 5][column]] == [" ", "█"]
    assert max(map(len, lines[: foot + 2])) <= 80


def test_a_choice_that_noise_tipped_is_offered_as_the_cause(cli):
    experts = np.arange(200)
    np.savez("good", **GOOD, experts=experts, routed=np.ones((12, 4)))
    for choices in (experts, np.where(experts == 7, 0, experts)):
        np.savez("half", **run(np.float16), experts=choices, routed=np.ones((13, 4)))
        report = cli("diff", "half.npz", "good.npz", "--cast", "--first").out
        assert report.startswith("the runs part at routed")
        assert ("earlier, experts differs in 1 element" in report) == (choices is not experts)


def test_a_healthy_run_has_a_null_divergence(dumps):
    arguments = ["diff", "fine.npz", "good.npz", "--cast", "--first"]
    assert dumps(*arguments, "--json").json["divergence"] is None
    assert dumps(*arguments).out.startswith("no divergence in 61 tensors")


def test_an_activation_that_is_mostly_off_may_enlarge_a_relative_error():
    def run(error, factor=1):
        tape, random = Tape(), np.random.default_rng(0)
        for n in range(5):
            x = random.normal(-10, 0.5, (8, 256)) * (1 + error * random.choice([-1, 1], (8, 256)))
            x = tape.keep(f"fc{n}", x)
        tape.keep("act", factor * x / (1 + np.exp(-x)), made_by="SiLU", source=x)
        return tape

    assert parted_at(run(4e-7), run(0)) is None
    assert parted_at(run(4e-7, 1.001), run(0)) == "act"
