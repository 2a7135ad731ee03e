"""The reductions that cases are written for, each with its oracle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorctl_engine.check.case import close
from tensorctl_engine.check.cases.operand import FLOAT8_DTYPES
from tensorctl_engine.check.framework import Target

Axis = int | tuple[int, ...] | None

# Sums of digits and products of signs are exact in any order, and ranks have no ties.
DIGITS = "np.random.default_rng(0).integers(1, 10, {n})"
SIGNS = "np.random.default_rng(0).choice([-1, 1], {n})"
RANKS = "(np.random.default_rng(0).permutation({n}) - {n} // 2)"
ONE_SET = "(np.arange({n}) == {n} - 2)"
ONE_CLEAR = "(np.arange({n}) != {n} - 2)"

# For one rounding of the result, and a few of intermediate values.
RTOL = {"float16": 4e-3, "bfloat16": 3e-2, "float64": 1e-12, "complex128": 1e-12}
FLOAT32_RTOL = 1e-5
KIND_NAMES = {"f": "a float", "iu": "an integer", "b": "bool"}
REALS = ("float16", "bfloat16", "float32", "float64", *FLOAT8_DTYPES)
NUMBERS = (*REALS, "int8", "int32", "int64")


@dataclass(frozen=True)
class Reduction:
    name: str
    values: str
    dtypes: Sequence[str]
    """The dtypes for which it has one plain meaning."""
    oracle: str = "np.{name}({x}, axis={axis}{keep})"
    rounds: bool = False
    """Its result is not exact, even on these values."""
    selects: bool = False
    """It picks an element, so there is no answer for an empty axis."""
    gives_index: bool = False
    kinds: str | None = None
    """NumPy's kinds of dtype that its result may have, whatever the input's."""

    def call(self, target: Target, axis: Axis, keepdims: bool = False, x: str = "x") -> str:
        whole = f"reduce_all:{self.name}"
        key = whole if axis is None and target.offers(whole) else f"reduce:{self.name}"
        return target.code(key, x=x, axis=axis, keep=target.code("keepdims") if keepdims else "")

    def compare(
        self, target: Target, ndarray: str, dtype: str, axis: Axis, keepdims: bool = False
    ) -> list[str]:
        """Steps that reduce `x` into `got`, and `ndarray`, widened, into `expected`."""
        if _is_inexact(dtype):
            ndarray += '.astype("complex128")' if "complex" in dtype else '.astype("float64")'
        keep = ", keepdims=True" if keepdims else ""
        oracle = self.oracle.format(name=self.name, x=ndarray, axis=axis, keep=keep)
        if self.cuts_to(target, dtype):
            oracle += f'.astype("{dtype}")'
        # Only a result that is itself bfloat16 needs the way out through float32.
        read = target.read("y", "" if self.kinds else dtype)
        if kinds := self._result_kinds(target, dtype):
            wrong, right = f'got.dtype.kind not in "{kinds}"', KIND_NAMES[kinds]
        else:
            wrong, right = "y.dtype != x.dtype", dtype
        return [
            f"expected = {oracle}",
            f"y = {self.call(target, axis, keepdims)}",
            f"got = {read}",
            # No verdict's assertion, so that what excuses a wrong value does not excuse this.
            f"if {wrong}:",
            f'    raise AssertionError(f"the result is {{y.dtype}}, not {right}")',
        ]

    def compare_data(self, target: Target, dtype: str, axis: Axis) -> list[str]:
        """As `compare`, with a dense `x` that is made from the script's `data`."""
        return [f"x = {target.tensor('data')}", *self.compare(target, "data", dtype, axis)]

    def cuts_to(self, target: Target, dtype: str) -> bool:
        """Whether the framework gives this dtype, although the answer has a fraction."""
        return self.rounds and target.framework.mean_keeps_integers and not _is_inexact(dtype)

    def _result_kinds(self, target: Target, dtype: str) -> str | None:
        """None where the result has the input's very dtype. Frameworks widen as they like."""
        if self.kinds or self.selects or self.cuts_to(target, dtype):
            return self.kinds
        if _is_inexact(dtype):
            return "f" if dtype in FLOAT8_DTYPES else None
        return "f" if self.rounds else "iu"

    def left_open(self, length: int) -> str | None:
        """Why another answer than NumPy's is fair, for an axis of this length."""
        undefined = self.name.endswith("_unbiased") and length == 1
        return "one value has no unbiased variance, and the docs do not say" if undefined else None

    def verdict(self, dtype: str) -> tuple[str, ...]:
        return close(RTOL.get(dtype, FLOAT32_RTOL) if self.rounds else 0)


REDUCTION_ORACLES = {
    reduction.name: reduction
    for reduction in (
        Reduction("mean", DIGITS, (*NUMBERS, "bool", "complex64"), rounds=True),
        Reduction("sum", DIGITS, (*NUMBERS, "bool", "uint8", "complex64")),
        Reduction("prod", SIGNS, (*NUMBERS, "complex64")),
        Reduction("var", DIGITS, REALS, rounds=True),
        Reduction("std", DIGITS, REALS, rounds=True),
        Reduction(
            "var_unbiased", DIGITS, REALS, "np.var({x}, axis={axis}, ddof=1{keep})", rounds=True
        ),
        Reduction(
            "std_unbiased", DIGITS, REALS, "np.std({x}, axis={axis}, ddof=1{keep})", rounds=True
        ),
        Reduction("min", RANKS, NUMBERS, selects=True),
        Reduction("max", RANKS, NUMBERS, selects=True),
        Reduction("amin", RANKS, NUMBERS, selects=True),
        Reduction("amax", RANKS, NUMBERS, selects=True),
        Reduction("argmin", RANKS, NUMBERS, selects=True, gives_index=True, kinds="iu"),
        Reduction("argmax", RANKS, NUMBERS, selects=True, gives_index=True, kinds="iu"),
        Reduction("any", ONE_SET, ("float32", "int32", "bool"), kinds="b"),
        Reduction("all", ONE_CLEAR, ("float32", "int32", "bool"), kinds="b"),
        Reduction("nansum", DIGITS, ("float32", "float64")),
        Reduction("nanmean", DIGITS, ("float32", "float64"), rounds=True),
        Reduction("count_nonzero", ONE_CLEAR, ("float32", "int32", "bool"), kinds="iu"),
        Reduction(
            "nonfinite",
            DIGITS,
            ("float32",),
            "np.sum(~np.isfinite({x}), axis={axis}{keep})",
            kinds="iu",
        ),
    )
}


def _is_inexact(dtype: str) -> bool:
    return dtype in REALS or dtype.startswith("complex")


def offered(target: Target, *names: str) -> Iterator[Reduction]:
    """These reductions, or all of them, as far as the framework spells them."""
    return (
        REDUCTION_ORACLES[name]
        for name in names or REDUCTION_ORACLES
        if target.offers(f"reduce:{name}")
    )


def reduced_axes(axis: Axis, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    return axis if isinstance(axis, tuple) else (axis,)


def axis_name(axis: Axis) -> str:
    """`all`, `axis0`, `axis0_2`; `axism1` for -1, since hyphens separate the parts of an id."""
    if axis is None:
        return "all"
    return "axis" + "_".join(str(each).replace("-", "m") for each in reduced_axes(axis, 0))
