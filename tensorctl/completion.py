"""Answering a shell's request for completions: `tensorctl __complete WORD... CURRENT`.

The first line of the answer is `files` where the shell should offer file names too, and `words`
otherwise. Each further line is a whole word.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorctl_engine.core.errors import TensorctlError

_FILE_METAVARS = ("INPUT", "FILE", "ACTUAL", "EXPECTED", "PATH", "DIR")


def complete(
    words: Sequence[str], commands: Iterable[str], load_command: Callable[[str | None], Any]
) -> list[str]:
    *before, current = words or [""]
    if not before:
        return _answer(["--help", "--version"] if current.startswith("-") else commands, current)
    if before[0] not in commands:
        return _answer([], current)
    command = load_command(before[0])
    if subcommands := getattr(command, "commands", None):
        if len(before) == 1 or before[1] not in subcommands:
            return _answer(subcommands, current)
        command = subcommands[before[1]]
    options = {name: each for each in command.params for name in each.opts if name[0] == "-"}
    name, equals, value = current.partition("=")
    if before[-1] in options and not options[before[-1]].is_flag:
        return _values(options[before[-1]], current)
    if equals and name in options:
        kind, *found = _values(options[name], value)
        return [kind, *(f"{name}={word}" for word in found)]
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    if current.startswith("-") or not arguments:
        return _answer([*options, "--help"], current)
    return _values(arguments[0], current)


def _answer(candidates: Iterable[str], current: str) -> list[str]:
    return ["words", *(word for word in candidates if word.startswith(current))]


def _values(parameter: Any, current: str) -> list[str]:
    metavar = (parameter.metavar or "").strip("[].")
    if metavar in _FILE_METAVARS:
        return _answer(_names_in_file(current), current) if "::" in current else ["files"]
    if metavar in _VOCABULARIES:
        return _answer(_VOCABULARIES[metavar](), current)
    return _answer((word for word in metavar.split("|") if word.islower()), current)


def _names_in_file(current: str) -> list[str]:
    from tensorctl_engine.formats import open_tensors

    file = current.partition("::")[0]
    path = os.path.expanduser(file)
    # A pipe would be used up, or would never answer.
    if not (os.path.isfile(path) or os.path.isdir(path)):
        return []
    try:
        names = [entry.name for entry in open_tensors(path)]
    except TensorctlError:
        return []
    return [f"{file}::{name}" for name in names if name and name.isprintable()]


def _places() -> list[str]:
    """Cards are counted from their device files, since asking the driver takes far longer."""
    from tensorctl_engine.core.place import USUAL_PLACES

    cards = 1
    while os.path.exists(f"/dev/nvidia{cards}"):
        cards += 1
    others = [f"{kind}:{number}" for kind in ("gpu", "cuda") for number in range(cards)]
    return list(dict.fromkeys([*map(str, USUAL_PLACES), *others]))


def _frameworks() -> Iterable[str]:
    from tensorctl_engine.check.frameworks import FRAMEWORKS

    return FRAMEWORKS


def _dtypes() -> Iterable[str]:
    from tensorctl_engine.core.dtypes import DTYPES

    return DTYPES


def _layouts() -> Iterable[str]:
    from tensorctl_engine.core.named_layouts import LAYOUTS

    return LAYOUTS


_VOCABULARIES: dict[str, Callable[[], Iterable[str]]] = {
    "FRAMEWORK": _frameworks,
    "PLACE": _places,
    "DTYPE": _dtypes,
    "DTYPE[:SHAPE": _dtypes,
    "LAYOUT": _layouts,
}
