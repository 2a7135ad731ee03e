"""Reading option values as people type and paste them."""

import ast
import math
import re
from collections.abc import Sequence
from typing import Any

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import Shape, checked_shape
from tensorctl_engine.core.named_layouts import LayoutSpec

_CONSTANTS = {
    "nan": math.nan,
    "inf": math.inf,
    "infinity": math.inf,
    "nanj": complex(0, math.nan),
    "infj": complex(0, math.inf),
    "true": True,
    "false": False,
}
_SYNTAX_ERRORS = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError)


def _tidy(text: str) -> str:
    """Text pasted from a document can have a typographic minus or times sign."""
    return text.strip().replace("\N{MINUS SIGN}", "-").replace("\N{MULTIPLICATION SIGN}", "x")


def parse_integers(text: str, option: str) -> tuple[int, ...]:
    """`2,3`, `2x3`, `2 3`, `[2, 3]`, `(2, 3,)` or `torch.Size([2, 3])`."""
    inner = re.sub(r"^[\w.]*[(\[]+(.*?)[)\]]+$", r"\1", _tidy(text)).strip()
    if not inner and text.strip():
        return ()
    words = re.split(r"\s*[,xX]\s*|\s+", inner.removesuffix(",").strip())
    # A leading zero is refused because `1,024` would otherwise be read as 1 and 24.
    if not all(re.fullmatch(r"[+-]?(0|[1-9](_?[0-9]){0,30})", word) for word in words):
        raise UsageError(
            f"{option} takes whole numbers with commas between them, and no thousands "
            f"separators, as in 2,1024; got '{text}'"
        )
    return tuple(map(int, words))


def parse_axes(texts: Sequence[str], option: str) -> tuple[int, ...]:
    return tuple(axis for text in texts for axis in parse_integers(text, option))


def parse_shape(text: str, option: str = "--shape") -> Shape:
    return checked_shape(parse_integers(text, option))


def parse_layout(text: str | None, option: str) -> LayoutSpec | None:
    if text is None or not re.search(r"[0-9(\[]", text):
        return text
    return parse_integers(text, option)


def parse_raw(text: str | None) -> tuple[DType, Shape | None] | None:
    if text is None:
        return None
    dtype, colon, shape = text.partition(":")
    return DType.parse(dtype), parse_shape(shape, "--raw") if colon else None


def parse_reinterpretation(text: str) -> tuple[DType, DType]:
    stated, equals, true = text.partition("=")
    if not equals:
        raise UsageError(f"--reinterpret takes STATED=TRUE, as in uint16=bfloat16; got '{text}'")
    return DType.parse(stated), DType.parse(true)


def parse_tolerance(text: str | None, option: str) -> float | None:
    if text is None:
        return None
    try:
        value = float(_tidy(text))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise UsageError(f"{option} takes a finite number, 0 or more, such as 1e-5; got '{text}'")
    return value


def parse_named_tolerance(text: str) -> tuple[str, tuple[float, float]]:
    glob, equals, numbers = text.rpartition("=")
    parts = numbers.strip().removesuffix(",").split(",")
    if not equals or len(parts) != 2:
        raise UsageError(f"--tol takes GLOB=RTOL,ATOL, as in '*.bias=1e-3,1e-5'; got '{text}'")
    rtol, atol = (parse_tolerance(part, "--tol") or 0.0 for part in parts)
    return glob.strip(), (rtol, atol)


def parse_rename(text: str) -> tuple[str, str]:
    old, equals, new = (part.strip() for part in text.partition("="))
    if not equals or old == new:
        raise UsageError(f"--rename takes OLD=NEW, as in 'module.=' or '=model.'; got '{text}'")
    return old, new


def parse_literal(text: str, option: str) -> Any:
    """A number or nested lists of numbers, in Python's or JSON's notation. Nothing is evaluated."""
    try:
        return _literal(ast.parse(_tidy(text), mode="eval").body)
    except _SYNTAX_ERRORS as error:
        shown = text if len(text) < 60 else f"{text[:57]}..."
        if isinstance(error, OverflowError):
            raise UsageError(f"{option} has a number too large for any dtype: '{shown}'") from None
        raise UsageError(
            f"{option} takes a number, or lists of numbers with commas between them, "
            f"as in [[1, 2.5], [nan, 1+2j]]; got '{shown}'"
        ) from None


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.List(items) | ast.Tuple(items):
            return [_literal(item) for item in items]
        case ast.Constant(int() | float() | complex() as number):
            if abs(number) == math.inf:
                raise OverflowError
            return number
        case ast.Constant(str() as word):
            # This is how our own JSON writes NaN, infinity and complex numbers.
            return complex(word) if "j" in word else _named_constant(word)
        case ast.Name(word) | ast.Attribute(ast.Name("np" | "numpy" | "math" | "torch"), word):
            return _named_constant(word)
        case ast.UnaryOp(ast.USub(), operand):
            return -_literal(operand)
        case ast.UnaryOp(ast.UAdd(), operand):
            return +_literal(operand)
        case ast.BinOp(left, ast.Add() | ast.Sub() as sign, right):
            real, imaginary = _literal(left), _literal(right)
            if isinstance(imaginary, complex) and not isinstance(real, complex):
                return complex(real, -imaginary.imag if type(sign) is ast.Sub else imaginary.imag)
    raise ValueError


def _named_constant(word: str) -> Any:
    if word.lower() == "-inf":
        return -math.inf
    if word.lower() not in _CONSTANTS:
        raise ValueError
    return _CONSTANTS[word.lower()]
