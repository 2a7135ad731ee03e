import ml_dtypes
import numpy as np
import pytest

from tensorctl_engine.analysis.runs.axes import axis_orders
from tensorctl_engine.analysis.runs.steps import IncomparableRunsError
from tensorctl_engine.core.tensor import share_array
from tensorctl_engine.formats.run_facts import Role
from tests.analysis.runs.made_up_runs import Tape, Transformer, compared, parted_at, times

GOOD = Transformer()()


def port(faults=(), dtype=np.float32):
    return Transformer(Tape("flax", dtype), faults, rename=lambda name: name.upper())()


def test_a_healthy_graph_and_a_healthy_port_are_followed_whole():
    for actual in (Transformer(graph=True)(), port(), port(dtype=ml_dtypes.bfloat16)):
        result = compared(actual, GOOD)
        assert result.passed
        assert len(result.followed) == len(GOOD.checkpoint().tensors)


@pytest.mark.parametrize("factor", [1.01, -3])
@pytest.mark.parametrize(
    ("fault", "module"),
    [
        ("embed", "embed"),
        ("h.1.k", "h.1.k"),
        ("h.2.q", "h.2.q"),
        ("h.0.scores", "h.0.out"),
        ("h.3.softmax", "h.3.out"),
        ("h.1.up.product", "h.1.up"),
        ("head", "head"),
        ("last", "output"),
    ],
)
def test_a_fault_is_named_at_its_module(fault, module, factor):
    faults = {fault: times(factor)}
    graph = Transformer(faults=faults, graph=True)()
    assert parted_at(graph, GOOD) == module
    assert parted_at(port(faults), GOOD) == module
    assert compared(GOOD, graph).divergence.tensors[0].name == module


def test_the_nodes_since_the_last_agreement_hold_the_fault():
    found = compared(Transformer(faults={"h.1.scores": times(2)}, graph=True)(), GOOD).divergence
    nodes = [each.facts.node for each in found.nodes]
    assert (nodes[0], nodes[-1]) == ("h.1.scores", "h.1.out")


@pytest.mark.parametrize(("fault", "input_agrees"), [("h.1.scores", False), ("h.1.out", True)])
@pytest.mark.parametrize("kind", [{}, {"graph": True}, {"rename": str.upper}])
def test_a_fault_inside_a_module_is_told_from_one_before_it(kind, fault, input_agrees):
    found = compared(Transformer(faults={fault: times(1.1)}, **kind)(), GOOD).divergence
    assert (found.tensors[1].name, found.input_agrees) == ("h.1.out", input_agrees)


def test_an_input_that_is_nothing_like_its_original_is_still_called_wrong():
    def chain(rename, factor):
        tape, random = Tape(), np.random.default_rng(0)
        x = tape.keep("input", random.normal(size=(8, 32)), Role.INPUT)
        for n in range(4):
            product = x @ random.normal(size=(32, 32)) / 5
            x = tape.keep(rename(f"fc{n}"), product, source=x, made_by="Linear")
            act = np.tanh(x) * (factor if n == 2 else 1)
            x = tape.keep(f"act{n}", act, source=x, made_by="Tanh") if rename is str else act
        y = tape.keep(rename("head"), x @ random.normal(size=(32, 5)), source=x)
        tape.keep("output", y, Role.OUTPUT, y)
        return tape

    found = compared(chain(str.upper, -3), chain(str, 1)).divergence
    assert (found.tensors[1].name, found.input_agrees) == ("fc3", False)


def test_a_nan_is_named_where_it_begins():
    assert parted_at(port({"h.2.up": times(np.nan)}), GOOD) == "h.2.up"


@pytest.mark.parametrize("name", ["h.1.k", "h.3.k"])
def test_a_fault_that_fades_into_the_noise_is_shown_up_by_the_other_layers(name):
    faded = port({name: times(1.1)}, ml_dtypes.bfloat16)
    assert compared(faded, GOOD, only=["output"]).passed
    assert parted_at(faded, GOOD) == name


def convolutional(name, *, folded=False, channels_last=False, wrong=None):
    random, tape = np.random.default_rng(0), Tape(name)

    def keep(name, values, *facts):
        tape.keep(name, values.transpose(0, 2, 3, 1) if channels_last else values, *facts)
        return values

    x = keep("input", random.normal(size=(2, 6, 6, 6)), Role.INPUT)
    for n in range(5):
        x = np.einsum("oi,nihw->nohw", random.normal(size=(6, 6)) / 2, x + np.roll(x, 1, 2))
        x *= 1.02 if n == wrong else 1
        if not folded:
            keep(f"{name}{n}.conv", x)
        x = keep(f"{name}{n}.norm", x * random.uniform(0.8, 1.2, (6, 1, 1)) + 0.1)
        x = keep(f"{name}{n}.relu", np.maximum(x, 0))
    tape.keep("output", x.mean((2, 3)), Role.OUTPUT)
    return tape


@pytest.mark.parametrize("wrong", [None, 0, 2, 4])
@pytest.mark.parametrize("channels_last", [False, True])
def test_folded_norms_and_channels_last_are_no_fault_and_hide_none(channels_last, wrong):
    graph = convolutional("onnxruntime", folded=True, channels_last=channels_last, wrong=wrong)
    named = None if wrong is None else f"torch{wrong}.norm"
    assert parted_at(graph, convolutional("torch")) == named


def test_a_square_output_that_is_transposed_is_a_fault():
    tapes, square = (Tape("flax"), Tape()), np.random.default_rng(0).normal(size=(8, 8))
    for tape, output in zip(tapes, (square.T, square), strict=True):
        tape.keep(tape.framework, square)
        tape.keep("output", output, Role.OUTPUT)
    assert parted_at(*tapes) == "output"


def test_an_output_in_another_order_passes_only_as_the_convention_of_a_whole_run():
    def turned(model, names):
        for name in names:
            model.tape.values[name] = model.tape.values[name].swapaxes(1, 2).copy()
        return model

    last_ones = turned(Transformer()(), ["h.3", "head", "output"])
    assert compared(last_ones, GOOD).divergence.kind == "shape"
    floats = [name for name in GOOD.tape.values if not name.startswith("input")]
    assert compared(turned(Transformer()(), floats), GOOD).passed


@pytest.mark.parametrize("named", [None, "head"])
def test_the_same_labels_do_not_excuse_other_logits(named):
    sides = port({named: times(1.1)}), Transformer()()
    for side in sides:
        side.tape.values["output"] = side.tape.values["output"].argmax(-1)
    assert parted_at(*sides) == named


def test_one_more_member_of_a_sequential_does_not_shift_the_pairs():
    x = np.random.default_rng(0).normal(size=(8, 8))
    layers = [("Linear", x), ("Tanh", np.tanh(x)), ("Linear", np.tanh(x) @ x)]
    tapes = Tape(), Tape()
    for tape, run in zip(tapes, ([layers[0], ("Dropout", x), *layers[1:]], layers), strict=True):
        for at, (kind, values) in enumerate(run):
            tape.keep(str(at), values, made_by=kind)
        tape.keep("output", values, Role.OUTPUT)
    assert compared(*tapes).passed


@pytest.mark.parametrize(("factor", "named"), [(1, None), (2, "h.1.up.weight.grad")])
def test_the_gradients_of_a_port_follow_their_layers(factor, named):
    gradient = np.random.default_rng(0).normal(size=(64, 32))
    actual, expected = port(), Transformer()()
    actual.tape.keep("H.1.UP.weight.grad", gradient.T * factor, Role.GRADIENT, module="H.1.UP")
    expected.tape.keep("h.1.up.weight.grad", gradient, Role.GRADIENT, module="h.1.up")
    assert parted_at(actual, expected) == named


def test_runs_that_share_only_their_ends_get_no_verdict():
    actual = port()
    for name, facts in actual.tape.facts.items():
        if facts.role in (Role.LAYER, Role.LAYER_INPUT):
            actual.tape.values[name] = actual.tape.values[name][..., 1:].copy()
    with pytest.raises(IncomparableRunsError, match="no run to follow"):
        compared(actual, GOOD)


@pytest.mark.parametrize(
    ("own", "split", "order", "other"),
    [
        ((2, 3, 4, 5), (2, 3, 4, 5), (0, 2, 3, 1), (2, 4, 5, 3)),
        ((2, 3, 4, 5), (2, 3, 4, 5), (0, 2, 3, 1), (2, 20, 3)),
        ((1, 7, 12), (1, 7, 3, 4), (0, 2, 1, 3), (1, 3, 7, 4)),
        ((2, 7, 12), (2, 7, 3, 4), (0, 2, 1, 3), (6, 7, 4)),
        ((2, 3, 7, 4), (2, 3, 7, 4), (0, 2, 1, 3), (2, 7, 12)),
    ],
)
def test_an_order_of_the_axes_is_found_and_undone(own, split, order, other):
    values = np.arange(np.prod(own)).reshape(own)
    moved = values.reshape(split).transpose(order).reshape(other)
    positions = np.arange(values.size)
    ways = [
        way
        for way in axis_orders(own, other)
        if (way.own_positions(positions) == moved.ravel()).all()
    ]
    assert np.array_equal(ways[0].undone(share_array(moved), own).numpy(), values)
