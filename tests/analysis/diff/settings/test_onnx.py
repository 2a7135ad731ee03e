"""Two ONNX graphs. tests/real has those that the real tools write."""

import numpy as np
import pytest

from tensorctl.commands.diff.settings import settings_lines
from tensorctl_engine.analysis.diff.settings import SettingsOptions, compare_settings
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.settings.graph import Graph, Node, Port
from tensorctl_engine.ops.foreign import values_of

WEIGHTS = {name: np.full((2, 2), at, np.float32) for at, name in enumerate(("w", "v"))}


def node(line, **attributes):
    """From "y = Add a b"."""
    outputs, _, call = line.partition(" = ")
    kind, *inputs = call.split()
    return Node("", kind, "", tuple(inputs), tuple(outputs.split()), attributes)


def graph(*nodes, output="y", port=("float32", (1, 2)), **constants):
    arrays = {name: np.asarray(each) for name, each in constants.items()}
    saved = {name: SavedTensor("m", name, values_of(each)) for name, each in arrays.items()}
    nodes = [node(each) if isinstance(each, str) else each for each in nodes]
    return Graph(nodes, [Port("x", *port)] if port else [], [Port(output)], saved, {"": 17})


def differences(actual, expected, **options):
    sides = (Checkpoint([*g.constants.values()], graphs={"": g}) for g in (actual, expected))
    found = compare_settings(*sides, SettingsOptions(**options))
    return [line.text for line in settings_lines(found, in_full=False)][:-1]


def branch(line):
    return graph(line, output="out", port=None)


def choice(then):
    return graph(node("y = If x", then_branch=branch(then), else_branch=branch("out = Neg x")))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (
            graph("b = Exp x", "a = Neg x", "c = Identity a", "y = Sub c b", "unused = Abs x"),
            graph("p = Neg x", "q = Exp x", "y = Sub p q"),
        ),
        (graph(node("y = LeakyRelu x", alpha=0.01)), graph("y = LeakyRelu x")),
        (graph("y = Mul x c", c=np.float32(0.5)), graph("y = Mul x half", half=np.float32(0.5))),
        (
            graph("y = Neg x", port=("float32", ("n", 2))),
            graph("y = Neg x", port=("float32", ("b", 2))),
        ),
        (choice("out = Abs x"), choice("out = Abs x")),
    ],
)
def test_names_order_and_defaults_do_not_matter(actual, expected):
    assert differences(actual, expected) == []


@pytest.mark.parametrize(
    ("actual", "expected", "line"),
    [
        (
            graph("y = LeakyRelu x"),
            graph(node("y = LeakyRelu x", alpha=0.1)),
            "node y: alpha 0.01, expected 0.1",
        ),
        (graph("y = Relu x"), graph("y = Tanh x"), "node y: type Relu, expected Tanh"),
        (
            graph("y = Mul x c", c=np.float32(1e-12)),
            graph("y = Mul x c", c=np.float32(1e-8)),
            "node y: input 1 1e-12, expected 1e-08",
        ),
        (
            graph("y = Reshape x s", s=[2, 1]),
            graph("y = Reshape x s", s=[1, 2]),
            "node y: input 1 [2, 1], expected [1, 2]",
        ),
        (
            graph("y = Gather x s", s=[*range(99), 0]),
            graph("y = Gather x s", s=[*range(100)]),
            "node y: input 1 0 at 99, expected 99",
        ),
        (
            graph("a = MatMul x v", "y = MatMul a w", **WEIGHTS),
            graph("a = MatMul x w", "y = MatMul a v", **WEIGHTS),
            'node a: input 1 "v", expected "w"',
        ),
        (
            graph("a = Neg x", "b = Exp a", "y = Add b x"),
            graph("a = Neg x", "b = Exp a", "y = Add b a"),
            'node y: input 1 "x", expected "a"',
        ),
        (
            graph("a = Neg x", "b = Exp a", "y = Abs a"),
            graph("a = Neg x", "b = Exp a", "y = Abs b"),
            'node y: input 0 "a", expected "b"',
        ),
        (choice("out = Exp x"), choice("out = Abs x"), "node out: type Exp, expected Abs"),
        (
            graph("y = Neg x"),
            graph("y = Neg x", port=("float32", ("batch", 2))),
            "input x: float32 [1,2], expected float32 [batch,2]",
        ),
        (graph("z = Neg x", output="z"), graph("y = Neg x"), 'outputs: ["z"], expected ["y"]'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("cast", [False, True])
def test_what_differs_is_named(actual, expected, line, cast):
    assert differences(actual, expected, cast=cast)[0] == line


def test_a_function_is_compared():
    def calling(body):
        return graph("y = F x")._replace(functions={("", "F"): graph(body)})

    assert differences(calling("y = Neg x"), calling("y = Neg x")) == []
    assert differences(calling("y = Abs x"), calling("y = Neg x"))
    assert differences(graph("y = F x"), calling("y = Neg x"))


@pytest.mark.parametrize(
    ("ours", "theirs", "agrees"),
    [
        (0.1, 0.1, True),
        (1e-7, 1e-12, True),
        (-1e4, -3e38, True),
        (1e4, 2e4, False),
        (0.1, 0.101, False),
    ],
)
def test_a_constant_in_float16(ours, theirs, agrees):
    half = graph(node("h = Cast x", to=10), "y = Add h c", c=np.float16(ours))
    assert (
        differences(half, graph("y = Add x c", c=np.float32(theirs)), cast=True) == []
    ) == agrees


@pytest.mark.parametrize(("zero", "is_absorbed"), [(0, True), (128, False)])
def test_a_quantiser_may_drop_a_relu_only_if_its_range_starts_at_0(zero, is_absorbed):
    nodes = "a = Neg x", "q = QuantizeLinear a s z", "y = DequantizeLinear q s z"
    sides = graph(*nodes, s=np.float32(0.1), z=np.uint8(zero)), graph("a = Neg x", "y = Relu a")
    if is_absorbed:
        assert differences(*sides, cast=True) == []
    else:
        with pytest.raises(UsageError, match="1 fewer Relu"):
            differences(*sides, cast=True)


def test_a_product_of_codes_stands_for_one_of_floats_only_if_it_is_cast_to_floats():
    def dynamic(to):
        start = "q xs xz = DynamicQuantizeLinear x", "sum = MatMulInteger q w xz z"
        end = "scales = Mul xs s", "y = Mul wide scales"
        codes = {"w": np.zeros((2, 2), np.int8), "s": np.float32(0.1), "z": np.int8(0)}
        return graph(*start, node("wide = Cast sum", to=to), *end, **codes)

    float32, int8 = 1, 3
    expected = graph("y = MatMul x w", **WEIGHTS)
    assert differences(dynamic(float32), expected, cast=True) == []
    with pytest.raises(UsageError, match="MatMulInteger"):
        differences(dynamic(int8), expected, cast=True)


def test_a_rewritten_graph_has_no_verdict_unless_it_is_skipped():
    sides = graph("y = Gemm x w v", **WEIGHTS), graph("a = MatMul x w", "y = Add a v", **WEIGHTS)
    with pytest.raises(UsageError, match="1 more Gemm, 1 fewer MatMul"):
        differences(*sides)
    assert differences(*sides, skip=["graph"]) == []


def test_a_softmax_of_another_opset_has_no_verdict():
    expected = graph(node("y = Softmax x", axis=1))
    with pytest.raises(UsageError, match="opset 11"):
        differences(expected._replace(opsets={"": 11}), expected)


def test_a_cycle_ends():
    looping = graph("a = Identity b", "b = Identity a", "c = Add c a", "y = Neg c")
    assert differences(looping, looping) == []
