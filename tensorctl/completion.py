"""Answering a shell's request for completions: `tensorctl __complete WORD... CURRENT`.

The first line of the answer is `files` where the shell should offer file names too, and `words`
otherwise. Each further line is a whole word. Typer's own scripts would break words at colons,
which places and FILE::NAME have.
"""

import glob
import os
from collections.abc import Collection, Iterable, Sequence

from tensorctl.commands import fields_of, functions_of, parameters_of
from tensorctl.options.declare import Option
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.core.dtypes import DTYPES
from tensorctl_engine.core.errors import TensorctlError
from tensorctl_engine.core.named_layouts import LAYOUTS
from tensorctl_engine.core.place import USUAL_PLACES
from tensorctl_engine.formats import ReadOptions, open_checkpoint


def complete(words: Sequence[str], commands: Collection[str]) -> list[str]:
    *before, current = words or [""]
    if not before:
        return _answer(["--help", "--version"] if current.startswith("-") else commands, current)
    if before[0] not in commands:
        return _answer([], current)
    if "--" in before:
        return ["files"]
    functions = functions_of(before[0])
    function = functions.get(None) or functions.get("".join(before[1:2]))
    if function is None:
        return _answer(map(str, functions), current)
    if before[-1] in ("--sort", "--get", "--expect"):
        return _answer(fields_of(before[0]), current)
    declared = [option for _, option in parameters_of(function)]
    options = {flag: option for option in declared for flag in option.flags}
    name, equals, value = current.partition("=")
    reading = ReadOptions(dequantize="--dequantize" in before)
    if before[-1] in options and options[before[-1]].metavar:
        return _values(options[before[-1]], current, reading)
    if equals and name in options:
        kind, *found = _values(options[name], value, reading)
        return [kind, *(f"{name}={word}" for word in found)]
    arguments = [option for option in declared if not option.flags]
    if current.startswith("-") or not arguments:
        return _answer([*options, "--help"], current)
    return _values(arguments[0], current, reading)


def _answer(candidates: Iterable[str], current: str) -> list[str]:
    return ["words", *(word for word in candidates if word.startswith(current))]


def _values(option: Option, current: str, reading: ReadOptions) -> list[str]:
    match (option.metavar or "").strip("[]."):
        case "INPUT" | "FILE" | "ACTUAL" | "EXPECTED" | "PATH" | "DIR" | "COMMAND":
            return (
                _answer(_names_in_file(current, reading), current) if "::" in current else ["files"]
            )
        case "FRAMEWORK":
            return _answer(FRAMEWORKS, current)
        case "PLACE":
            return _answer(_places(), current)
        case "DTYPE" | "DTYPE[:SHAPE":
            return _answer(DTYPES, current)
        case "DTYPE=DTYPE":
            stated = "".join(current.rpartition("=")[:2])
            return _answer((stated + name for name in DTYPES), current)
        case "LAYOUT":
            return _answer(LAYOUTS, current)
        case choices:
            return _answer((word for word in choices.split("|") if word.islower()), current)


def _names_in_file(current: str, reading: ReadOptions) -> list[str]:
    file = current.partition("::")[0]
    path = os.path.expanduser(file)
    # A pipe would be used up, or would never answer.
    if not (os.path.isfile(path) or os.path.isdir(path)):
        return []
    try:
        names = [entry.name for entry in open_checkpoint(path, reading).tensors]
    except TensorctlError:
        return []
    return [f"{file}::{name}" for name in names if name and name.isprintable()]


def _places() -> list[str]:
    """Cards are counted from their device files, since asking the driver takes far longer."""
    cards = max(1, len(glob.glob("/dev/nvidia[0-9]*")))
    others = [f"{kind}:{number}" for kind in ("gpu", "cuda") for number in range(cards)]
    return list(dict.fromkeys([*map(str, USUAL_PLACES), *others]))
