"""Write docs/reference/options.md from the commands' own declarations."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tensorctl.app import COMMANDS
from tensorctl.commands import functions_of, parameters_of
from tensorctl.options.declare import Option

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "options.md"
HEAD = """# Options

`tools/write_options.py` writes this page from the commands. Each `--help` has an example too.
"""


def _line(option: Option) -> str:
    spelled = ", ".join(f"`{flag}`" for flag in option.flags[:-1])
    last = " ".join(filter(None, [option.flags[-1], option.metavar]))
    return f"- {spelled}{', ' if spelled else ''}`{last}`: {option.settings.get('help', '')}"


def _usages() -> Iterator[tuple[str, str, list[str]]]:
    """Each command's name, how it is called, and a line for each of its options."""
    for command in COMMANDS:
        for subcommand, function in functions_of(command).items():
            name = f"{command} {subcommand or ''}".strip()
            declared = [option for _, option in parameters_of(function)]
            arguments = [str(option.metavar) for option in declared if not option.flags]
            lines = [_line(option) for option in declared if option.flags]
            yield name, " ".join(["tensorctl", name, *arguments]), lines


def page() -> str:
    """An option that several commands share stands once, under all of their names."""
    usages = list(_usages())
    takers: dict[str, list[str]] = {}
    for name, _, lines in usages:
        for line in lines:
            takers.setdefault(line, []).append(name)
    counts = Counter({line: len(names) for line, names in takers.items()})
    parts = [HEAD]
    for _, usage, lines in usages:
        own = [line for line in lines if counts[line] == 1]
        parts.append("\n".join([f"## {usage}", *([""] if own else []), *own]) + "\n")
    shared: dict[tuple[str, ...], list[str]] = {}
    for line, names in takers.items():
        if len(names) > 1:
            shared.setdefault(tuple(names), []).append(line)
    for names, lines in shared.items():
        heading = "every report" if len(names) >= len(usages) - 1 else ", ".join(names)
        parts.append("\n".join([f"## Shared by {heading}", "", *lines]) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
