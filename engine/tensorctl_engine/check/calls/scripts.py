"""The scripts for a listed call. Each gets `wanted` one way and `found` another, and compares."""

import platform
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from math import prod

from tensorctl_engine.check.calls.call_list import Argument
from tensorctl_engine.check.case import SAME_ARRAY
from tensorctl_engine.check.cases.operand import VIEW_RECIPES, Operand, numpy_dtype, operands
from tensorctl_engine.check.dialect import Dialect
from tensorctl_engine.check.framework import Target
from tensorctl_engine.core.tolerance import MASKED_BELOW

# Far above what another order of adding changes, and far below what a misplaced element does.
TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 2e-4, "complex64": 2e-4}
FINEST_TOLERANCE = 1e-8
# TF32, which a GPU may use for float32, keeps ten bits.
TF32_TOLERANCE = 1e-2
EPSILONS = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "complex64": 2**-23}
FINEST_EPSILON = 2**-52
# Results smaller than this are judged as if they were this large, since they may be all rounding.
USUAL_FLOOR = 0.01
ON_GLIBC = platform.libc_ver()[0] == "glibc"

PARTS = """\
def parts(result):
    if isinstance(result, (tuple, list, dict)):
        members = result.values() if isinstance(result, dict) else result
        return [part for member in members for part in parts(member)]
    return [] if result is None else [result]
"""


@dataclass(frozen=True)
class Form:
    """An expression over the tensors x0, x1...: a listed call, or something made of one."""

    source: str
    tensors: tuple[Argument, ...]
    written: tuple[int, ...] = ()
    """What these hold afterwards is part of its result."""
    forward: "Form | None" = None
    """What it is the backward pass of."""
    learning: tuple[int, ...] = ()
    """The tensors whose gradients it gives."""

    @property
    def is_backward(self) -> bool:
        return self.forward is not None

    @property
    def elements(self) -> int:
        """Of the tensors that the call itself takes."""
        return sum(prod(each.shape) for each in (self.forward or self).tensors)

    @cached_property
    def described(self) -> str:
        return self.describe({})

    def describe(self, remarks: Mapping[int, str]) -> str:
        """The call for a reader, with `remarks` on some tensors, by their positions."""
        shown = []
        for index, tensor in enumerate(self.tensors):
            is_input = self.forward and index < len(self.forward.tensors)
            is_frozen = is_input and tensor.inexact and index not in self.learning
            remark = remarks.get(index) or ("frozen" if is_frozen else None)
            shown.append(f"{tensor}<{remark}>" if remark else str(tensor))
        by_name = {f"x{index}": text for index, text in enumerate(shown)}
        forward = self.forward or self
        call = re.sub(r"\bx\d+\b(?!=)", lambda name: by_name.get(name[0], name[0]), forward.source)
        upstream = f", from {shown[-1]}" if len(forward.tensors) in remarks else ""
        return f"backward of {call}{upstream}" if self.forward else call

    def definition(self, name: str = "call") -> str:
        result = ", ".join([self.source, *(f"x{index}" for index in self.written)])
        return f"def {name}({names(range(len(self.tensors)))}):\n    return {result}\n"

    @cached_property
    def data(self) -> str:
        return "\n".join(["rng = np.random.default_rng(0)", *self.data_lines({})])

    def data_lines(self, variables: Mapping[int, str]) -> list[str]:
        """They make data0, data1..., with these `variables` for some of the sizes."""
        return [f"data{index} = {each.data(variables)}" for index, each in enumerate(self.tensors)]

    def backward(
        self, output: int | None, inputs: Sequence[int], upstream: Argument | None
    ) -> "Form":
        """The gradients of a result, or of the only one. That from upstream is one more tensor."""
        result = self.source if output is None else f"parts({self.source})[{output}]"
        function = f"lambda {names(inputs)}: {result}"
        last = f", x{len(self.tensors)}" if upstream else ""
        tensors = (*self.tensors, upstream) if upstream else self.tensors
        source = f"gradients({function}, [{names(inputs)}]{last})"
        return Form(source, tensors, forward=self, learning=tuple(inputs))

    def with_out(self, results: Sequence[Argument]) -> "Form":
        outs = range(len(self.tensors), len(self.tensors) + len(results))
        value = names(outs) if len(outs) == 1 else f"({names(outs)})"
        return Form(f"{self.source[:-1]}, out={value})", (*self.tensors, *results), tuple(outs))

    def reshaped(self, shapes: Iterable[tuple[int, ...]]) -> "Form":
        pairs = zip(self.tensors, shapes, strict=True)
        return replace(self, tensors=tuple(replace(each, shape=shape) for each, shape in pairs))


def names(indices: Iterable[int], stem: str = "x") -> str:
    return ", ".join(f"{stem}{index}" for index in indices)


def fill_new_memory(byte: int = 0xAA) -> str:
    """Otherwise a result that was never written may hold the right values, left by the last."""
    if not ON_GLIBC:
        return ""
    return f"ctypes.CDLL(None).mallopt(-6, {byte:#x})  # M_PERTURB, so that stray memory shows"


def tolerance(dtypes: Iterable[str]) -> float:
    return max((TOLERANCES.get(dtype, FINEST_TOLERANCE) for dtype in dtypes), default=0)


def epsilon(dtypes: Iterable[str]) -> float:
    """That of the least precise."""
    return max(EPSILONS.get(dtype, FINEST_EPSILON) for dtype in dtypes)


def _scaling(masks: bool) -> str:
    """The elements that say how large a result is. A mask's would excuse any error in the rest."""
    return f"expected[np.isfinite(expected){f' & (expected.real > {MASKED_BELOW})' * masks}]"


@cache
def agreement(
    rtol: float, floor: float = 0, masks: bool = False, dtypes: bool = True
) -> tuple[str, ...]:
    """The verdict: `found` is `wanted`, but for rounding."""
    kind = "({0}.shape, {0}.dtype)" if dtypes else "{0}.shape"
    return (
        'got, expected = f"{len(found)} results", f"{len(wanted)} results"',
        "np.testing.assert_equal(got, expected)",
        "for got, expected in zip(found, wanted):",
        f"    np.testing.assert_equal(str({kind.format('got')}), str({kind.format('expected')}))",
        f'    rtol = {rtol:g} if expected.dtype.kind in "fc" else 0',
        f"    scale = np.abs({_scaling(masks)} + 0j).max(initial={floor:g})",
        "    if not np.array_equal(got, expected):",
        "        np.testing.assert_allclose(got, expected, rtol, atol=rtol * scale)",
    )


@cache
def one_agrees(rtol: float, floor: float, masks: bool) -> tuple[str, ...]:
    """`agreement`, in fewer words, for a single array. No `rtol` asks for equal values."""
    scale = f"np.abs({_scaling(masks)}).max(initial={floor:g})"
    return (
        "(got,), (expected,) = found, wanted",
        SAME_ARRAY[0],
        f"np.testing.assert_allclose(got, expected, {rtol:g}, atol={rtol:g} * {scale})"
        if rtol
        else SAME_ARRAY[1],
    )


@dataclass(frozen=True)
class Writer:
    """Writes the pieces of scripts for one framework on one place."""

    target: Target
    dialect: Dialect
    simple: bool = False
    """The call returns one tensor, and NumPy has all its dtypes, so the scripts can be shorter."""
    altered: Mapping[str, str] = field(default_factory=dict)
    """Data of these dtypes goes through the script's `altered`, and comes out in those."""

    @cached_property
    def helpers(self) -> str:
        array = self.target.read("x")
        if self.simple:
            return (
                "import ctypes\n\ndef read(result):\n"
                "    tensors = result if isinstance(result, (tuple, list)) else [result]\n"
                f"    return [np.array({array}) for x in tensors if x is not None]\n"
            )
        if self.target.offers("to_float32"):  # NumPy has no bfloat16 and no 8-bit floats
            narrow = '"bfloat" in str(x.dtype) or "float8" in str(x.dtype)'
            wide = self.target.code("to_float32", x="x")
            array = self.target.read(f"({wide} if {narrow} else x)")
        return (
            f"import ctypes\n\n{PARTS}\n"
            f"def values(x):\n    return {array}\n\n"
            f"def read(result):\n    return [np.array(values(x) if {self.is_tensor('x')} else x) "
            "for x in parts(result)]\n"
        )

    def is_tensor(self, name: str) -> str:
        return f"isinstance({name}, {self.dialect.tensor_type})"

    def preamble(self, form: Form, **others: Form) -> tuple[str, ...]:
        """The helpers, `form` as the function `call`, and each other form under its keyword."""
        backward = [self.dialect.gradients] if form.is_backward else []
        definitions = [other.definition(name) for name, other in others.items()]
        return (self.helpers, *backward, *definitions, form.definition().rstrip())

    def ndarray(self, data: str, dtype: str) -> str:
        new = self.altered.get(dtype)
        return f'altered({data}, "{numpy_dtype(new)}")' if new else data

    def tensor(self, data: str, dtype: str) -> str:
        return self.target.tensor(self.ndarray(data, dtype), self.altered.get(dtype, dtype))

    def tensors(self, form: Form, data: str = "data{}", **given: str) -> str:
        """Source for new dense tensors of the form's data, but for those given by name."""
        return ", ".join(
            given.get(f"x{index}") or self.tensor(data.format(index), each.dtype)
            for index, each in enumerate(form.tensors)
        )

    def views(
        self, tensor: Argument, layouts: Iterable[str], writable: bool = False
    ) -> Iterator[Operand]:
        """Those of the layouts that the framework has, and that this tensor can take."""
        rank = len(tensor.shape)
        has_values = writable or all(tensor.shape)  # a write to no cells can still go astray
        fits = {
            "transposed": rank > 1,
            "padded": rank > 1,
            "channels_last": rank > 3,
            # It repeats a row, which chosen values may not allow.
            "broadcast": rank > 0 and tensor.values is None and tensor.shape[0] > 1,
            "conjugated": "complex" in tensor.dtype,
        }
        for operand in operands(self.target, layouts, writable=writable):
            if self.dialect.has_views and has_values and fits.get(operand.layout, rank > 0):
                yield Operand(operand.layout, tensor.dtype, given_shape=tensor.shape)

    def view(self, operand: Operand, index: int) -> list[str]:
        """Leave in `view` the values of a tensor's data, in `base` its base, in `cells` theirs."""
        data = f"data{index}"
        shape = VIEW_RECIPES[operand.layout].base_shape(operand.shape)
        cells = {
            "broadcast": [f"cells = {data}[:1]", f"{data}[...] = cells"],
            "conjugated": [f"cells = {data}.conj()"],
        }.get(operand.layout) or [
            f"cells = np.ones({shape}, {data}.dtype)",
            f"{operand.view('cells')}[...] = {data}",
        ]
        return [
            *cells,
            f"base = {self.tensor('cells', operand.dtype)}",
            f"view = {operand.view('base', self.target.framework.calls)}",
        ]
