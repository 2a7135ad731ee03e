"""Reading PaddleAPITest configs. A line is parsed into plain values, and never evaluated."""

import ast
import hashlib
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.io.stores import read_location

LONGEST_LINE = 10_000
_REDUCTION = ("x", "axis", "keepdim")
# The parameters of each API that can be checked, in Paddle's order.
PARAMETERS = {
    **dict.fromkeys(("mean", "min", "max", "amin", "amax", "any", "all"), _REDUCTION),
    **dict.fromkeys(("nanmean", "count_nonzero"), _REDUCTION),
    **dict.fromkeys(("prod", "argmin", "argmax"), (*_REDUCTION, "dtype")),
    **dict.fromkeys(("sum", "nansum"), ("x", "axis", "dtype", "keepdim")),
    **dict.fromkeys(("var", "std"), ("x", "axis", "unbiased", "keepdim")),
    "moveaxis": ("x", "source", "destination"),
}


class UncheckableError(ValueError):
    """Why a line is skipped."""


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class WrittenList(tuple[Any, ...]):
    """Values that the line gives as a list, which a framework may treat otherwise than a tuple."""


@dataclass(frozen=True)
class ConfigLine:
    number: int
    text: str
    digest: str
    """Of the text without its spaces, so that an id survives edits elsewhere in the file."""
    api: str = "other"
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def read_config(location: str) -> list[ConfigLine]:
    """The distinct lines of a config, without blanks and comments."""
    path, content = read_location(location)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    lines: dict[str, ConfigLine] = {}
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        if line and not line.startswith("#"):
            parsed = parse_line(line, number)
            lines.setdefault(parsed.digest, parsed)
    if not lines:
        raise FileError(f"{path} has no config lines; write one call on each line")
    return list(lines.values())


def parse_line(line: str, number: int) -> ConfigLine:
    digest = hashlib.sha256("".join(line.split()).encode()).hexdigest()[:12]
    try:
        return ConfigLine(number, line, digest, *_call(line))
    except UncheckableError as error:
        return ConfigLine(number, line, digest, problem=str(error))


def _call(line: str) -> tuple[str, dict[str, Any]]:
    named = re.match(r"paddle\.([\w.]+)\s*\(", line, re.ASCII)
    if not named:
        raise UncheckableError(f"{line[:40]!r} is not a call such as paddle.mean(...)")
    api = re.sub(r"^[Tt]ensor\.", "", named[1])
    if api not in PARAMETERS:
        raise UncheckableError(f"paddle.{named[1][:60]} is not a reduction or moveaxis")
    if len(line) > LONGEST_LINE:
        raise UncheckableError(f"it is longer than {LONGEST_LINE:,} characters")
    try:
        # `list[]` is no Python, so the word goes.
        call = ast.parse(re.sub(r"\blist\[", "[", line), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UncheckableError(f"it does not parse: {getattr(error, 'msg', error)}") from error
    if not isinstance(call, ast.Call) or ast.unparse(call.func) != f"paddle.{named[1]}":
        raise UncheckableError("it is more than one call")
    names = (*PARAMETERS[api], "name")
    given = [*zip(names, call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
    keys = [key for key, _ in given]
    if len(call.args) > len(names) or len(set(keys)) < len(keys) or not set(keys) <= set(names):
        raise UncheckableError(f"paddle.{api} is checked with {', '.join(names)}, once each")
    return api, {str(key): _value(node) for key, node in given if key != "name"}


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() as number)):
            return -number
        case ast.List(items):
            return WrittenList(map(_value, items))
        case ast.Tuple(items) | ast.Call(ast.Name("tuple"), items, []):
            return tuple(map(_value, items))
        case ast.Call(ast.Attribute(ast.Name("paddle"), "Size"), [sizes], []):
            return _value(sizes)
        case ast.Call(ast.Name("Tensor"), [sizes, ast.Constant(str() as dtype)], []):
            shape = _value(sizes)
            if isinstance(shape, tuple) and all(type(size) is int and size >= 0 for size in shape):
                return TensorSpec(tuple(shape), dtype)
    raise UncheckableError(f"the argument at column {node.col_offset + 1} is not a plain value")
