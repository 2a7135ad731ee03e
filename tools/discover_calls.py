"""Write the shipped lists of calls for a sweep, from the candidates in call_candidates.txt.

    python tools/discover_calls.py torch --python /path/to/an/interpreter/with/torch

Only a name that is written in the candidates is ever called. Nothing is taken from a namespace,
where `paddle.async_save` lies beside `paddle.add`. Each name is tried in each of the framework's
namespaces, then as a method and in place, and the calls that run are kept. Read the difference that
this makes to the list, run the sweep, and read each new failure against the framework's docs.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from tensorctl_engine.check.calls.call_list import CallList, parse_calls
from tensorctl_engine.check.calls.plan import LISTS, CallPlan
from tensorctl_engine.check.calls.scripts import Writer
from tensorctl_engine.check.calls.survey import try_ordinary
from tensorctl_engine.check.framework import Target
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.check.runner.interpreter import Interpreter
from tensorctl_engine.check.runner.isolation import Workers
from tensorctl_engine.core.place import CPU

CANDIDATES = Path(__file__).with_name("call_candidates.txt")
TENSOR = r"\w+\[[\d,]*\](?:\((?:[^()]*)\))?"
EXISTING = """{}
got = " ".join(f"{{s}}.{{n}}" for s in {} for n in {} if callable(getattr(eval(s), n, None)))"""
# Tried in turn on a call whose results are not all finite, as outside the domain of log or acosh.
BOUNDS = ("", "(0.1, 0.9)", "(1.1, 3)")


# In place, these change a tensor's shape, dtype or history, and write no cell.
NOT_IN_PLACE = {
    *("cast", "detach", "flatten", "reshape", "squeeze", "swapaxes", "swapdims", "t", "transpose"),
    "unsqueeze",
}


SURFACES = {
    name: framework.dialect.surface
    for name, framework in FRAMEWORKS.items()
    if framework.dialect and framework.dialect.surface
}


def candidates(framework: str) -> Iterator[tuple[str, str]]:
    """Each name with each list of arguments in its paragraph."""
    for paragraph in CANDIDATES.read_text().split("\n\n"):
        lines = [line for line in paragraph.splitlines() if not line.startswith("#")]
        words = " ".join(line for line in lines if not line.startswith(" ")).split()
        only = [word[:-1] for word in words if word.endswith(":")]
        for name in words if not only or framework in only else ():
            for arguments in (line.strip() for line in lines if line.startswith(" ")):
                for ours, theirs in SURFACES[framework].keywords.items():
                    arguments = re.sub(rf"\b{ours}", theirs, arguments)
                if not name.endswith(":"):
                    yield name, arguments


class Discovery:
    def __init__(self, framework: str, python: str) -> None:
        self.surface = SURFACES[framework]
        sweep = CallPlan.of(FRAMEWORKS[framework], CallList([self.surface.imports], [], "."))
        self.listed = [call.text for call in CallPlan.of(FRAMEWORKS[framework]).calls]
        self.writer = Writer(Target(sweep.framework, CPU), sweep.dialect)
        self.workers = Workers(Interpreter(python, sweep.framework, 20, sweep.setup))

    def existing(self, spaces: Iterable[str], names: Iterable[str]) -> set[str]:
        """The dotted names that are there. They are looked up, and not called."""
        script = EXISTING.format(self.surface.imports, list(spaces), sorted(names))
        (outcome,) = self.workers.ask("names", [script])
        return set((outcome.got or "").split())

    def working(self, lines: list[str]) -> list[str]:
        """Those that run, and give the same twice: with finite results, if any bounds do that."""
        listed = set(self.listed)
        spellings = ((line, _bounded(line, bounds)) for line in lines for bounds in BOUNDS)
        kept = {line: spelled for line, spelled in spellings if spelled in listed}
        waiting = [line for line in dict.fromkeys(lines) if line not in kept]
        for bounds in BOUNDS:
            bounded = [_bounded(line, bounds) for line in waiting]
            calls = [parse_calls(line).calls[0] for line in bounded]
            subjects = try_ordinary(self.writer, calls, partial(self.workers.ask, "calls"))
            tried, waiting = list(zip(waiting, bounded, subjects, strict=True)), []
            for line, spelled, subject in tried:
                died = not subject.runs and not subject.error
                if died:
                    print(f"dies; leave it out unless it is valid: {spelled}", file=sys.stderr)
                if died or (subject.runs and not subject.varies and subject.finite):
                    kept[line] = spelled
                elif subject.runs and not subject.varies:
                    kept.setdefault(line, spelled)
                    waiting.append(line)
        return [kept[line] for line in dict.fromkeys(lines) if line in kept]

    def calls(self, pairs: list[tuple[str, str]]) -> list[str]:
        surface, names = self.surface, {name for name, _ in pairs}
        spaces = surface.namespaces
        there = self.existing(spaces, names)
        if "bfloat16" not in self.writer.target.framework.dtypes:
            pairs = [(name, arguments.replace("bfloat16", "float16")) for name, arguments in pairs]
        lines = [f"{s}.{n}({a})" for n, a in pairs for s in spaces if f"{s}.{n}" in there]
        functions = _first(self.working(lines), surface.most_calls)
        tensor_type = self.writer.dialect.tensor_type
        if not surface.has_methods:
            return functions
        methods = self.existing(
            [tensor_type], names | {f"{name}_" for name in names - NOT_IN_PLACE}
        )
        with_function = {name.rpartition(".")[2] for name in there}
        split = (re.fullmatch(r"[\w.]+\.(\w+)\((.*)\)", line) for line in functions)
        own = [(name, arguments) for name, arguments in pairs if name not in with_function]
        borrowed = [(match[1], match[2]) for match in split if match]
        found = []
        # A method shares its function's kernel, so one call of it is enough; one in place may not.
        for ending, source, most in (
            ("", borrowed, 1),
            ("_", borrowed, 2),
            ("", own, 9),
            ("_", own, 9),
        ):
            lines = [
                f"{match[1]}.{name}{ending}({match[2] or ''})"
                for name, arguments in source
                if f"{tensor_type}.{name}{ending}" in methods
                and name + ending != "where_"  # it writes its second tensor
                and (match := re.fullmatch(rf"({TENSOR})(?:, (.*))?", arguments))
            ]
            found += _first(self.working(_first(lines, most + 2)), most)
        return functions + found


def _bounded(line: str, bounds: str) -> str:
    """With these bounds on each float tensor that has no values of its own."""
    return re.sub(r"(float\d+\[[\d,]*\])(?!\()", rf"\1{bounds}", line)


def _operation(line: str) -> str:
    return parse_calls(line).calls[0].operation


def _first(lines: Iterable[str], most: int) -> list[str]:
    """The first few calls of each operation."""
    seen: Counter[str] = Counter()
    kept = []
    for line in lines:
        seen[operation := _operation(line)] += 1
        if seen[operation] <= most:
            kept.append(line)
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("framework", choices=SURFACES)
    parser.add_argument("--python", default=sys.executable)
    options = parser.parse_args()
    pairs = list(candidates(options.framework))
    discovery = Discovery(options.framework, options.python)
    with closing(discovery.workers):
        found = discovery.calls(pairs)
    # A listed call stays, since baselines name its cases.
    lines = sorted(dict.fromkeys([*discovery.listed, *found]), key=_operation)
    header = ["# Written by tools/discover_calls.py.", discovery.surface.imports]
    Path(LISTS, f"{options.framework}.txt").write_text("\n".join([*header, *lines, ""]))
    operations = set(map(_operation, lines))
    print(f"{len(lines)} calls of {len(operations)} operations")


if __name__ == "__main__":
    main()
