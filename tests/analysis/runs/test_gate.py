"""The exit code of `diff --first`."""

import numpy as np
import pytest

from tensorctl_engine.analysis.runs.steps import IncomparableRunsError
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.formats.run_facts import Role
from tests.analysis.runs.made_up_runs import TOKENS, Tape, Transformer, compared, parted_at, times

GOOD = Transformer()()
RANDOM = np.random.default_rng(0)
LAYERS = {f"layer{n}": RANDOM.standard_normal((16, 16), np.float32) for n in range(6)}


def until(model, last):
    names = list(model.tape.values)
    for name in names[names.index(last) + 1 :]:
        del model.tape.values[name], model.tape.facts[name]
    return model


@pytest.mark.parametrize("kind", [{}, {"rename": str.upper}])
def test_a_run_that_failed_parts_at_the_first_tensor_that_it_lacks(kind):
    last = kind.get("rename", str)("h.1.up")
    crashed = until(Transformer(**kind)(), last).checkpoint(failure="died of SIGSEGV")
    for sides in ((crashed, GOOD), (GOOD, crashed)):
        found = compared(*sides).divergence
        assert (found.kind, sides[found.side]) == ("ended", crashed)
        assert found.tensors[found.side.other].name == "h.1.act"


def test_a_run_that_failed_after_its_last_step_does_not_pass_and_a_jump_comes_first():
    assert parted_at(GOOD.checkpoint(failure="exited with status 1"), GOOD) == "output"
    wrong = Transformer(faults={"h.0.up": times(2)})()
    assert parted_at(wrong.checkpoint(failure="exited with status 1"), GOOD) == "h.0.up"


def test_fewer_steps_are_an_early_end_unless_they_were_only_not_saved():
    longer = Transformer()()()
    assert parted_at(GOOD, longer) == "input.input_ids#2"
    result = compared(GOOD.checkpoint(calls_left_out=1), longer)
    assert result.passed
    assert "EXPECTED's last 1 of 2 steps" in result.notes[0]


def test_a_later_nan_on_one_side_is_a_divergence():
    late = Transformer()()
    late.tape.keep("output", np.full(3, np.nan), Role.LATE_NAN)
    assert parted_at(late, GOOD) == parted_at(GOOD, late) == "output#2"
    assert "both runs gave a NaN" in compared(late, late).notes[0]


def ending_in(*values, first=0.0):
    """A run whose later steps, one for each of `values`, were not saved."""
    model = Transformer(faults={"last": lambda x: np.where(np.arange(50) == 7, first, x)})()
    for model.tape.step, value in enumerate(values, 1):
        if not np.isfinite(value):
            model.tape.keep("output", np.array([1, value]), Role.LATE_NAN)
    return model.checkpoint(calls_left_out=len(values))


@pytest.mark.parametrize(
    ("ours", "theirs", "passes"),
    [
        ([np.inf], [0], False),
        ([-np.inf], [0], False),
        ([-np.inf], [-np.inf], True),
        ([-np.inf, np.inf], [-np.inf, 0], False),
        ([np.nan, 0], [0, np.nan], False),
    ],
)
def test_a_later_infinity_must_be_shared_in_its_kind_and_its_step(ours, theirs, passes):
    assert compared(ending_in(*ours), ending_in(*theirs)).passed == passes
    assert compared(ending_in(*theirs), ending_in(*ours)).passed == passes


def test_a_mask_that_the_saved_outputs_have_too_is_no_later_divergence():
    assert compared(ending_in(-np.inf, first=-np.inf), ending_in(first=-np.inf)).passed


def test_different_inputs_come_before_a_divergence_and_can_be_waived():
    other = Transformer()(TOKENS + 1).checkpoint(failure="exited with status 1")
    with pytest.raises(IncomparableRunsError, match="different inputs"):
        compared(other, GOOD)
    assert parted_at(other, GOOD, skip=["input.input_ids"]) == "embed"


def given(**inputs):
    tape = Tape()
    for name, values in inputs.items():
        tape.dtype = np.result_type(values, np.float16)
        tape.keep(f"input.{name}", values, Role.INPUT)
    tape.keep("output", LAYERS["layer5"], Role.OUTPUT)
    return tape


X, Y = LAYERS["layer0"][:4], LAYERS["layer1"][:4]


@pytest.mark.parametrize(
    ("inputs", "same"),
    [
        ({"x": X.astype(np.float16), "y": Y.astype(np.float16)}, True),
        ({"b": Y, "a": X}, True),
        ({"x": X.T, "y": Y.T}, True),
        ({"x": X, "y": Y, "position_ids": np.arange(4)}, True),
        ({"x": X, "y": Y * 1.0001}, False),
        ({"a": X, "b": -Y}, False),
        ({"x": Y, "y": X}, False),
        ({"x": X[:, :5] + 1, "y": Y}, False),
    ],
)
def test_inputs_may_differ_only_in_form(inputs, same):
    if same:
        assert compared(given(**inputs), given(x=X, y=Y)).passed
    else:
        with pytest.raises(IncomparableRunsError, match="different inputs"):
            compared(given(**inputs), given(x=X, y=Y))


def test_outputs_must_pair_and_a_further_one_is_only_named():
    pooled = Transformer()()
    pooled.tape.keep("output.pooled", X, Role.OUTPUT)
    assert [each.name for each in compared(GOOD, pooled).outputs_not_compared] == ["output.pooled"]
    other = until(Transformer()(), "head")
    other.tape.keep("output.pooled", X, Role.OUTPUT)
    with pytest.raises(IncomparableRunsError, match="outputs do not pair"):
        compared(other, GOOD)


@pytest.mark.parametrize(
    "asked",
    [
        {"exact": True},
        {"max_rel_l2": 1e-9},
        {"tolerance": Tolerance(1e-9)},
        {"named_tolerances": [("h.1.*", Tolerance(1e-9))]},
    ],
)
def test_a_tolerance_that_was_given_is_a_further_demand(asked):
    noisy = Transformer(faults={"h.1.k": times(1 + 2e-7)})()
    assert compared(noisy, GOOD).passed
    found = compared(noisy, GOOD, **asked).divergence
    assert (found.kind, found.tensors[0].name) == ("tolerance", "h.1.k")


@pytest.mark.parametrize("last", [0.01, 5])
@pytest.mark.parametrize("prefix", ["layer", "stage"])
def test_the_last_tensor_of_a_dump_stands_in_for_its_output(cli, prefix, last):
    np.savez("good", **LAYERS)
    port = {name.replace("layer", prefix): values for name, values in LAYERS.items()}
    np.savez("port", **port)
    assert cli("diff", "port.npz", "good.npz", "--first").code == 0
    port[f"{prefix}5"] = LAYERS["layer5"] + np.float32(last) * LAYERS["layer4"]
    np.savez("port", **port)
    done = cli("diff", "port.npz", "good.npz", "--first", "--get", "divergence.expected_name")
    assert (done.code, done.out) == (1, "layer5\n")


def test_a_dump_that_stops_short_of_a_recordings_output_gets_no_verdict():
    def dump(last):
        return until(Transformer()(), last).checkpoint()._replace(recording=None)

    assert compared(dump("head"), GOOD).passed
    with pytest.raises(IncomparableRunsError, match="outputs do not pair"):
        compared(dump("h.2"), GOOD)
    assert compared(dump("h.2"), GOOD, only=["h.[012]*"]).passed


@pytest.mark.parametrize("prefix", ["layer", "stage"])
def test_a_dump_that_stops_before_another_gets_no_verdict(cli, prefix):
    np.savez("good", **LAYERS)
    np.savez("short", **{f"{prefix}{n}": LAYERS[f"layer{n}"] for n in range(4)})
    np.savez("sparse", **{f"{prefix}{n}": LAYERS[f"layer{n}"] for n in (1, 3, 5)})
    for files in (["short.npz", "good.npz"], ["good.npz", "short.npz"]):
        done = cli("diff", *files, "--first")
        assert done.code == 2
        assert "goes on with layer4" in done.err
        assert cli("diff", *files, "--first", "--skip", "layer[45]").code == 0
    assert cli("diff", "sparse.npz", "good.npz", "--first").code == 0


def test_a_dump_must_reach_the_last_of_the_layers_that_were_chosen():
    recorded, dump = Tape(), Tape()
    for name, values in LAYERS.items():
        recorded.keep(name, values)
        if name != "layer5":
            dump.keep(name, values)
    recorded.keep("output", LAYERS["layer5"], Role.OUTPUT)
    with pytest.raises(IncomparableRunsError, match="may have stopped early"):
        compared(dump.checkpoint()._replace(recording=None), recorded, only=["layer*"])


@pytest.mark.parametrize("rename", [str, str.upper])
@pytest.mark.parametrize("only", ["h.3", "h.3.*", "h.3.v", "h.[23]*"])
def test_chosen_layers_that_a_dump_lacks_are_not_blamed_on_others(rename, only):
    dump = until(Transformer(rename=rename)(), rename("h.2")).checkpoint()
    with pytest.raises(IncomparableRunsError):
        compared(dump._replace(recording=None), GOOD, only=[only])


def test_a_chosen_layer_that_a_port_leaves_out_is_no_pass():
    port = Transformer(rename=str.upper)()
    port.tape.values["H.3.ACT"] = port.tape.values["H.3.UP"]
    with pytest.raises(IncomparableRunsError, match=r"h\.3\.act"):
        compared(port, GOOD, only=["h.*.act"])


def trained(*parameters, rename=str, gradient=X, dtype=np.float32):
    tape = Tape(dtype=dtype)
    for name, values in LAYERS.items():
        tape.keep(rename(name), values, module=rename(name))
    tape.keep("output", LAYERS["layer5"], Role.OUTPUT)
    tape.keep("output.grad", LAYERS["layer4"], Role.GRADIENT)
    for name, values in (("layer5.weight", Y), *((each, gradient) for each in parameters)):
        name = rename(name)
        tape.keep(f"{name}.grad", values, Role.GRADIENT, module=name.rpartition(".")[0])
    return tape


@pytest.mark.parametrize("rename", [str, str.upper])
@pytest.mark.parametrize("name", ["layer0.weight", "layer5.bias", "positions"])
def test_a_gradient_that_only_one_run_has_gets_no_verdict(name, rename):
    sides = trained(rename=rename), trained(name)
    for ordered in (sides, sides[::-1]):
        with pytest.raises(IncomparableRunsError, match=f"has .*{name}.grad .* a detach"):
            compared(*ordered)
        assert compared(*ordered, skip=["*.grad*"]).passed
    assert compared(trained(name, rename=rename), trained(name)).passed
    assert parted_at(trained(name, rename=rename, gradient=-X), trained(name)) == f"{name}.grad"


def test_a_run_with_no_backward_pass_gets_no_verdict_unless_it_can_have_none():
    forward = trained()
    for name in ("output.grad", "layer5.weight.grad"):
        del forward.values[name], forward.facts[name]
    for sides in ((forward, trained()), (trained(), forward)):
        with pytest.raises(IncomparableRunsError, match="no backward pass"):
            compared(*sides)
    forward.framework = "flax"
    assert compared(forward, trained()).passed


def test_the_gradient_of_a_bias_that_has_no_effect_is_judged_by_its_terms():
    terms = LAYERS["layer4"].astype(np.float64)
    terms -= terms.mean(0)
    single, double = (
        trained("layer0.bias", gradient=terms.astype(dtype).sum(0), dtype=dtype)
        for dtype in (np.float32, np.float64)
    )
    assert compared(single, double).passed
    assert parted_at(single, double, exact=True, only=["*.bias.grad"]) == "layer0.bias.grad"
    assert parted_at(trained("layer0.bias", gradient=terms[0] / 100), double) == "layer0.bias.grad"


def test_parameters_that_a_module_keeps_in_another_way_are_only_not_followed():
    assert compared(trained("layer0.in_proj_weight"), trained("layer0.q.weight")).passed


def test_a_folder_has_no_order_to_excuse_a_departure_by(cli, tmp_path):
    for folder, wrong in (("good", 1), ("port", 1.1)):
        (tmp_path / folder).mkdir()
        for name, values in LAYERS.items():
            np.save(f"{folder}/{folder}_{name}", values * (wrong if name == "layer0" else 1))
    done = cli("diff", "port", "good", "--first", "--get", "divergence.name")
    assert (done.code, done.out) == (1, "port_layer0\n")


def test_what_made_the_runs_is_listed_where_it_differs():
    sides = [GOOD.checkpoint(made_with={"torch": "2.13", "threads": n}) for n in "18"]
    assert compared(*sides).setup == [("threads", "1", "8")]


def test_a_right_output_in_a_dump_does_not_excuse_a_wrong_one_before_it():
    recorded, dump = Tape(), Tape()
    for n, (name, values) in enumerate(LAYERS.items()):
        recorded.keep(name, values, Role.OUTPUT if n > 3 else Role.LAYER)
        dump.keep(f"stage{n}", values * (1.1 if n == 4 else 1))
    assert parted_at(dump.checkpoint()._replace(recording=None), recorded) == "layer4"
