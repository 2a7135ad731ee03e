"""What this engine guarantees beyond what is asked of other frameworks."""

from collections.abc import Iterator
from itertools import product

from tensorctl_engine.check.case import EQUAL, Case, case_id, close
from tensorctl_engine.check.cases.operand import FLOAT8_DTYPES, SIZES, Operand, operands
from tensorctl_engine.check.cases.reductions import REDUCTION_ORACLES, axis_name
from tensorctl_engine.check.framework import Target

# Each named layout of shape (2, 3, 4): the strides that it has.
NAMED_LAYOUTS = {
    "dense": (12, 4, 1),
    "transposed": (1, 2, 6),
    "stepped": (24, 8, 2),
    "padded": (15, 5, 1),
    "reversed": (-12, 4, 1),
    "offset": (12, 4, 1),
    "broadcast": (0, 4, 1),
    "channels-last": (12, 1, 3),
}
EXACT_RESULTS = {
    "mean-huge_float32": ('np.full(4, 2.0**127, "float32")', "2.0**127"),
    "mean-huge_float64": ("np.full(4, 2.0**1023)", "2.0**1023"),
    "mean-subnormal": ('np.full(4, 2.0**-140, "float32")', "2.0**-140"),
    "std-far_from_zero": ("np.array([2**60, 2**60 + 2])", "1.0"),
}
MANY_CHUNKS = (2053, 1031)  # 16 MiB as float64: several staging buffers
MANY_TASKS = (2053, 2063)  # more blocks than one thread takes at a time


def cases(target: Target) -> Iterator[Case]:
    yield from named_layouts(target)
    yield from wide_sums(target)
    yield from every_float8(target)
    yield from sums_of_many_blocks(target)
    if target.place.kind != "cpu":
        yield from placement(target)
        yield from strict_copies(target)


def named_layouts(target: Target) -> Iterator[Case]:
    for layout, strides in NAMED_LAYOUTS.items():
        name = layout.replace("-", "_")
        values = "np.arange(24) % 12" if layout == "broadcast" else "np.arange(24)"
        steps = [
            f'x = te.create([2, 3, 4], layout="{layout}", place={target.place_code})',
            f"data = ({values}).reshape(2, 3, 4)",
        ]
        described = ["got = x.strides, x.tolist()", f"expected = {strides}, data.tolist()"]
        yield Case(case_id("create", "layout", name), [*steps, *described], EQUAL)
        summed = REDUCTION_ORACLES["sum"].compare(target, "data", "float32", (0, 2))
        yield Case(case_id("reduce", "sum", "layout", name), [*steps, *summed], close(0))
    steps = [
        f"got = te.create({SIZES['large']}, place={target.place_code}).numpy()",
        f"expected = {Operand(size='large').data(start=0)}",
    ]
    yield Case("create/arange-large", steps)


def wide_sums(target: Target) -> Iterator[Case]:
    """Beside 2^30 a float32 drops every 1, in whatever order it adds them."""
    views = [*operands(target, ("dense", "transposed")), *operands(target, ["dense"], "large")]
    for name, operand, axis in product(("sum", "mean"), views, (None, 1)):
        view = operand.view("data")
        steps = [
            f"data = {operand.data('np.ones({n})')}",
            f"{view}[:, 0], {view}[:, -1] = 2**30, -(2**30)",
            f"x = {operand.tensor(target)}",
            *REDUCTION_ORACLES[name].compare(target, view, "float32", axis),
        ]
        yield Case(case_id("reduce", name, "float64", operand, axis_name(axis)), steps, close(1e-7))
    for name, (data, result) in EXACT_RESULTS.items():
        call = REDUCTION_ORACLES[name.partition("-")[0]].call(target, None, x=target.tensor(data))
        yield Case(f"reduce/{name}", [f"got = {call}.tolist()", f"expected = {result}"], EQUAL)


def every_float8(target: Target) -> Iterator[Case]:
    """All 256 values, NaN and subnormals among them, widened and then summed by themselves."""
    for dtype in (*FLOAT8_DTYPES, "float8_e8m0fnu"):
        steps = [
            f'data = np.arange(256, dtype="uint8").view("{dtype}")',
            f"x = {target.tensor('data')}",
            'expected = data.astype("float32")',
        ]
        results = {
            ("create", "widen"): f'te.new_tensor(x, dtype="float32", place={target.place_code})',
            ("reduce", "sum"): REDUCTION_ORACLES["sum"].call(target, 0, x="x[None]"),
        }
        for (family, name), y in results.items():
            yield Case(case_id(family, name, dtype, "every_value"), [*steps, f"got = {y}.numpy()"])


def sums_of_many_blocks(target: Target) -> Iterator[Case]:
    for axis in (None, 0, 1):
        steps = [
            f"data = np.ones({MANY_TASKS}, 'int8')",
            *REDUCTION_ORACLES["sum"].compare_data(target, "int8", axis),
        ]
        yield Case(case_id("reduce", "sum", "many_blocks", axis_name(axis)), steps, close(0))


def placement(target: Target) -> Iterator[Case]:
    steps = [f"got = str(te.new_tensor({target.tensor('[1.0]')}).place)", 'expected = "cpu"']
    yield Case("create/default_place-tensor", steps, EQUAL, cards=target.cards())
    steps = [
        "with trace.recording() as events:",
        f'    te.create([2, 3], "ones", place={target.place_code})',
        'got = [(event["event"], str(event.get("place"))) for event in events]',
        f'expected = [("alloc", "{target.place}")]',
    ]
    preamble = ["from tensorctl_engine.runtime import trace"]
    yield Case("create/allocates_directly", steps, EQUAL, preamble, cards=target.cards())


def strict_copies(target: Target) -> Iterator[Case]:
    host = target.on_host()
    for way, origin, into in (("from", host, target), ("to", target, host)):
        big = Operand("transposed", "float64", "huge", MANY_CHUNKS)
        for source in (*operands(target, ("dense", "transposed", "stepped", "reversed")), big):
            blank = f'np.zeros(source.shape, "{source.dtype}")'
            steps = [
                f"data = {source.data()}",
                f"source = {source.tensor(origin)}",
                f"x = {into.tensor(blank)}",
                "te.copy(source, x)",
                f"got = x.strides, str(x.place), np.array_equal(x.numpy(), {source.view('data')})",
                f'expected = source.strides, "{into.place}", True',
            ]
            name = case_id("copy", "strict_takes_strides", source, way, "cpu")
            yield Case(name, steps, EQUAL, cards=target.cards())
        for destination in operands(target, ("transposed", "stepped", "padded", "reversed")):
            steps = [
                *destination.steps_with_base(into),
                "with np.testing.assert_raises(te.CopyRefusedError):",
                f"    te.copy({origin.tensor(Operand().data(start=101))}, x)",
                "got = base.numpy()",
            ]
            name = case_id("copy", "strict_refuses", destination, way, "cpu")
            yield Case(name, steps, cards=target.cards())
