"""A new tensor holds the values that it was given, on the place that was named."""

from collections.abc import Iterator

from tensorctl_engine.check.case import EQUAL, Case, case_id
from tensorctl_engine.check.cases.operand import (
    ALL_DTYPES,
    FLOAT8_DTYPES,
    Operand,
    ndarray_operands,
)
from tensorctl_engine.check.cases.view import listed
from tensorctl_engine.check.framework import Target

# Values that do not survive a detour through a narrower type, or through a float.
HARD_VALUES = {
    "int64": {"odd53": "2**53 + 1", "max": "2**63 - 1", "min": "-2**63"},
    "uint64": {"max": "2**64 - 1"},
    "int32": {"odd24": "2**24 + 1", "max": "2**31 - 1", "min": "-2**31"},
    "uint8": {"max": "255"},
    "float64": {"tenth": "0.1", "huge": "1e300", "subnormal": "5e-324"},
    "float32": {
        "inf": 'float("inf")',
        "nan": 'float("nan")',
        "minus_zero": "-0.0",
        "subnormal": "2.0**-140",
    },
    "complex128": {"tenth": "0.1 + 0.2j"},
    "complex64": {"half": "0.5 - 2j"},
}
LITERALS = {
    "bool": ("True", "bool"),
    "int": ("2**31 + 1", "int64"),
    "float": ("1.5", "float32"),
    "complex": ("1 + 2j", "complex64"),
}
# Arrays that NumPy reads without fuss, but whose bytes are not what they seem.
AWKWARD_ARRAYS = {
    "big_endian": 'np.arange(1, 7, dtype=">f4")',
    "unaligned": 'np.frombuffer(b"." + np.arange(6, dtype="f4").tobytes(), "f4", offset=1)',
    "record_field": 'np.array([(1, 2.5), (3, 4.5), (5, 6.5)], dtype="u1,f4")["f1"]',
}


def cases(target: Target) -> Iterator[Case]:
    yield from from_ndarrays(target)
    yield from from_python(target)
    yield from read_back(target)
    if target.offers("place_of") and target.place_code:
        yield from on_named_place(target)
    if target.on_card and target.offers("card_used"):
        yield from leaving_the_card_alone(target)


def from_ndarrays(target: Target) -> Iterator[Case]:
    for operand in ndarray_operands(target):
        steps = [
            f"expected = {operand.view(operand.data())}",
            f"got = {target.read(target.tensor('expected', operand.dtype), operand.dtype)}",
        ]
        yield Case(case_id("create", "ndarray", operand), steps)
    for name, array in AWKWARD_ARRAYS.items():
        steps = [
            f"data = {array}",
            f"got = {target.read(target.tensor('data'))}.tolist()",
            "expected = data.tolist()",
        ]
        reason = "an array with such bytes may be refused"
        yield Case(case_id("create", "ndarray", name), steps, EQUAL, may_refuse=reason)
    steps = [
        *Operand().steps(target),
        "expected = data.copy()",
        "data[...] = 0",
        f"got = {target.read('x')}",
    ]
    yield Case("create/ndarray-is_copied", steps)


def from_python(target: Target) -> Iterator[Case]:
    for way, operation in target.group("typed").items():
        for dtype in target.dtypes(*HARD_VALUES):
            for name, value in HARD_VALUES[dtype].items():
                x = target.code(operation, value=value, dtype=dtype)
                steps = [f"got = {target.read(x)}.tolist()", f"expected = [{value}]"]
                yield Case(case_id("create", way, dtype, name), steps, EQUAL)
    for kind, (value, dtype) in LITERALS.items():
        if not target.dtypes(dtype):
            continue
        for form, data in {"scalar": value, "list": f"[[{value}], [{value}]]"}.items():
            steps = [
                f"expected = {data}",
                f"got = {target.read(target.tensor('expected'))}.tolist()",
            ]
            yield Case(case_id("create", "literal", kind, form), steps, EQUAL)
    if target.dtypes("int64"):
        steps = [f"got = str({target.read(target.tensor('1'))}.dtype)", 'expected = "int64"']
        yield Case("create/literal-int-is_int64", steps, EQUAL)


def read_back(target: Target) -> Iterator[Case]:
    """The reader can be what is broken, so each dtype leaves by every route."""
    for reader, operation in target.group("list").items():
        for dtype in target.dtypes(*ALL_DTYPES, *FLOAT8_DTYPES):
            yield listed(target, case_id("create", reader, dtype), Operand(dtype=dtype), operation)


def ways(target: Target) -> dict[str, str]:
    """Source for a tensor on the target's place, made in each way that there is."""
    array = 'np.ones(3, "float32")'
    made = {
        "scalar": target.tensor("1.5"),
        "int_scalar": target.tensor("1"),
        "list": target.tensor("[1.5, 2.5]"),
        "ndarray": target.tensor(array),
        "tensor": target.tensor(target.tensor(array)),
    }
    return made | {way: target.code(key, data=array) for way, key in target.group("make").items()}


def on_named_place(target: Target) -> Iterator[Case]:
    # Compared as text, so that broken equality is the finding of the place family alone.
    named = {"named_place": (target, target.cards())}
    if other := target.neighbours().get("card"):
        named["named_card"] = (other, target.cards(other))
    for name, (wanted, cards) in named.items():
        for way, x in ways(wanted).items():
            found = target.code("place_of", x=x)
            steps = [f"got = str({found})", f"expected = str({wanted.place_code})"]
            yield Case(case_id("create", name, way), steps, EQUAL, cards=cards)


def leaving_the_card_alone(target: Target) -> Iterator[Case]:
    for way, x in ways(target.on_host()).items():
        steps = [f"x = {x}", f"got = {target.code('card_used')}", "expected = False"]
        yield Case(case_id("create", "cpu_spares_card", way), steps, EQUAL, alone=True, cards=1)
