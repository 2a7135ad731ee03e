"""A list of calls: imports, then a call on each line, with `dtype[shape]` for a tensor."""

import ast
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from tensorctl_engine.check.cases.operand import ALL_DTYPES, Shape, numpy_dtype
from tensorctl_engine.core.errors import FileError
from tensorctl_engine.io.stores import is_url

EXAMPLE = "as in mykernels.scale(float32[4,64], 2.0)"
DTYPE = rf"\b({'|'.join(ALL_DTYPES)})"
MOST_ELEMENTS = 2**24
MOST_BYTES = 2**24
# Source for each kind of values that can be asked for by name, from source for `random` ones.
NAMED_VALUES = {
    "sorted": "np.sort({random})",
    "spread": "({random} * 10 ** rng.uniform(-2, 2, {shape}))",
    "invertible": "({random} + 2 * {columns} * np.eye({rows}, {columns}))",
    "definite": "(lambda m: m @ m.conj().swapaxes(-1, -2) + np.eye({rows}))({random})",
}
MATRICES = ("invertible", "definite")


@dataclass(frozen=True)
class Argument:
    """A tensor in a call. Its values are random within `bounds`, unless it has `values`."""

    dtype: str
    shape: Shape
    bounds: tuple[float, float] | None = None
    values: str | None = None
    """A key of NAMED_VALUES, or source for a list."""

    @property
    def inexact(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def range(self) -> tuple[float, float]:
        # Whole numbers are often indices, and 0 and 1 are within nearly any axis.
        return self.bounds or ((-2, 2) if self.inexact else (0, 2))

    def __str__(self) -> str:
        """As a line would list it."""
        values = repr(self.values) if self.values in NAMED_VALUES else self.values
        given = f"({values})" if values else self.bounds or ""
        return f"{self.dtype}[{','.join(map(str, self.shape))}]{given}"

    def data(self, variables: Mapping[int, str] = {}) -> str:
        """Source for its ndarray, which draws on `rng`. `variables` stand in for some sizes."""
        low, high = self.range
        sizes = [variables.get(size, str(size)) for size in self.shape]
        shape = f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
        source = f"rng.{'uniform' if self.inexact else 'integers'}({low}, {high}, {shape})"
        if "complex" in self.dtype:
            source = f"({source} + 1j * {source})"
        if self.values not in (None, *NAMED_VALUES):
            source = f"np.resize({self.values}, {shape})"
        elif self.values and self.shape:
            rows, columns = ("1", *sizes)[-2:]
            template = NAMED_VALUES[self.values]
            source = template.format(random=source, shape=shape, rows=rows, columns=columns)
        return f'np.array({source}, "{numpy_dtype(self.dtype)}")'


@dataclass(frozen=True, eq=False)
class Call:
    text: str
    """As it is listed."""
    line: int
    operation: str
    digest: str
    """It tells apart the calls of one operation, wherever in the list they stand."""
    source: str
    """The call, with x0, x1... for its tensors."""
    tensors: tuple[Argument, ...]
    is_method: bool = False
    outs: tuple[int, ...] = ()
    """The tensors that are given as `out=`."""
    plain: str | None = None
    """For a call that says that it writes, the source of the form that would not."""
    reference: str | None = None
    """Source for what it should give, over the same x0, x1..."""


@dataclass(frozen=True)
class CallList:
    imports: Sequence[str]
    calls: Sequence[Call]
    folder: str = ""
    """Where the list lies."""


def read_calls(path: str | Path) -> CallList:
    if is_url(str(path)):
        raise FileError("a list of calls is code, so no URL is run; download it, and read it first")
    with open(path, "rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise FileError(f"{path} is over 16 MiB, which is no list of calls")
    try:
        listed = parse_calls(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except ValueError as error:
        raise FileError(f"{path}: {error}") from error
    return replace(listed, folder=str(Path(path).absolute().parent))


def parse_calls(text: str) -> CallList:
    imports: list[str] = []
    calls: dict[str, Call] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            # `float32[]` is the natural way to write no axes, but it is not Python.
            python = re.sub(rf"{DTYPE}\[\s*\]", r"\1[()]", line.strip())
            for statement in ast.parse(python).body:
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    imports.append(ast.unparse(statement))
                else:
                    call = _call(statement, number)
                    calls[call.text] = _merged(calls.get(call.text, call), call)
        except SyntaxError as error:
            problem = f"line {number} is not Python ({error.msg})"
            raise ValueError(f"{problem}; write each call on one line, {EXAMPLE}") from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {number}: {error}") from error
    if not calls:
        raise ValueError(f"it lists no call; write one on each line, {EXAMPLE}")
    return CallList(imports, list(calls.values()))


def _merged(first: Call, again: Call) -> Call:
    """A call that is listed twice is checked once, and no reference is dropped."""
    if first.reference and again.reference not in (None, first.reference):
        raise ValueError(f"line {first.line} gives this call another reference; keep one")
    return replace(first, reference=first.reference or again.reference)


def _call(statement: ast.stmt, line: int) -> Call:
    node = statement.value if isinstance(statement, ast.Expr) else None
    reference = None
    match node:
        case ast.Compare(left=call, ops=[ast.Eq()], comparators=[right]):
            if any(map(_is_tensor, ast.walk(right))):
                raise ValueError("a reference takes the call's own tensors; name them x0, x1...")
            node, reference = call, ast.unparse(right)
    if not isinstance(node, ast.Call) or _is_tensor(node):
        raise ValueError(f"it is neither an import nor a call, {EXAMPLE}")
    text = re.sub(
        rf"{DTYPE}\[.*?\]", lambda tensor: re.sub("[ ()]", "", tensor[0]), ast.unparse(node)
    )
    words = _words(node.func)
    is_method = words[0] == "tensor"
    name = "_".join(words if is_method else words[1:] or words)
    tensors = _Tensors()
    source = ast.unparse(tensors.visit(node))
    if not tensors.found:
        raise ValueError(f"the call takes no tensor; write one as DTYPE[SHAPE], {EXAMPLE}")
    given = " ".join(ast.unparse(each.value) for each in node.keywords if each.arg == "out")
    plain = _plain_form(node)
    return Call(
        text,
        line,
        operation=re.sub(r"[^a-z0-9_]", "_", name.lower()),
        digest=hashlib.sha256(text.encode()).hexdigest()[:8],
        source=source,
        tensors=tuple(tensors.found),
        is_method=is_method,
        outs=tuple(map(int, re.findall(r"\bx(\d+)\b", given))),
        plain=plain if plain != source else None,
        reference=reference,
    )


def _words(node: ast.expr) -> list[str]:
    """The dotted name of what is called."""
    if _is_tensor(node):
        return ["tensor"]
    if isinstance(node, ast.Attribute):
        return [*_words(node.value), node.attr]
    if isinstance(node, ast.Call | ast.Subscript):
        return _words(node.func if isinstance(node, ast.Call) else node.value)
    return [node.id if isinstance(node, ast.Name) else "call"]


def _plain_form(node: ast.Call) -> str:
    """Without a trailing underscore, `out=` and `inplace=True`."""
    name = re.sub(r"(?<=[^_])_$", "", ast.unparse(node.func))
    writing = r"out=(?!None)|inplace=True"
    kept = [each for each in node.keywords if not re.match(writing, ast.unparse(each))]
    function = node.func if name == ast.unparse(node.func) else ast.Name(name)
    return ast.unparse(ast.Call(function, node.args, kept))


def _is_tensor(node: ast.AST) -> bool:
    typed = node.func if isinstance(node, ast.Call) else node
    return isinstance(typed, ast.Subscript) and getattr(typed.value, "id", None) in ALL_DTYPES


class _Tensors(ast.NodeTransformer):
    """Takes the tensors out of a call, and leaves their names."""

    def __init__(self) -> None:
        self.found: list[Argument] = []

    def visit(self, node: ast.AST) -> ast.AST:
        if not _is_tensor(node):
            return self.generic_visit(node)
        self.found.append(_argument(node))
        return ast.Name(f"x{len(self.found) - 1}")


def _argument(node: ast.AST) -> Argument:
    text = ast.unparse(node)
    dtype, sizes, given = re.split(r"[][]", text, maxsplit=2)
    if not re.fullmatch(r"\(\)|\d+(, \d+)*,?", sizes):
        raise ValueError(f"the shape in {text} is not a list of whole numbers")
    shape = tuple(map(int, re.findall(r"\d+", sizes)))
    if prod(size or 1 for size in shape) > MOST_ELEMENTS:
        raise ValueError(f"{text} has over {MOST_ELEMENTS:,} elements; a smaller one finds as much")
    try:
        values = ast.literal_eval(given or "None")
    except (ValueError, SyntaxError):
        values = given
    match values:
        case None:
            return Argument(dtype, shape)
        case tuple([int() | float() as low, int() | float() as high]) if low < high:
            return Argument(dtype, shape, bounds=(low, high))
        case list([_, *_]):
            return Argument(dtype, shape, values=repr(values))
        case str() if values in NAMED_VALUES and len(shape) >= (2 if values in MATRICES else 1):
            return Argument(dtype, shape, values=values)
    names = ", ".join(map(repr, NAMED_VALUES))
    raise ValueError(f"the values in {text} are not (LOW, HIGH), a list, or one of {names}")
