"""The manual's examples run, and it leaves out no command or option.

A `sh` block must exit 0. A `console` block must print what it shows. A `python` block must run.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tensorctl_engine
from tensorctl.app import COMMANDS
from tensorctl.commands import functions_of
from tools import write_options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCKS = [
    pytest.param(language, text, id=f"{page.parent.name}/{page.name}-{number}")
    for page in PAGES
    for number, (language, text) in enumerate(
        re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    )
    if language in ("sh", "console", "python")
]


def leaf_commands():
    for name in COMMANDS:
        for sub_name, function in functions_of(name).items():
            words = f"{name} {sub_name or ''}".strip()
            yield pytest.param(f"tensorctl {words}", function, id=words)


@pytest.fixture
def bash(tmp_path, path_with_tensorctl):
    """Runs a script among the example files, which it also finds as in a clone."""
    if sys.platform == "win32":
        pytest.skip("the examples are for bash")
    for folder in (tmp_path, tmp_path / "examples"):
        shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)

    def run(script):
        return subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=tmp_path,
            env=os.environ | {"PATH": path_with_tensorctl},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return run


@pytest.mark.parametrize(("language", "text"), BLOCKS)
def test_each_example_runs(bash, tmp_path, language, text):
    if language == "console":
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
            printed = bash(command.removeprefix("uv run ")).stdout
            assert (
                re.sub(r"[\d.]+ ms", "", printed).strip() == re.sub(r"[\d.]+ ms", "", shown).strip()
            )
        return
    if language == "python":
        (tmp_path / "example.py").write_text(text, encoding="utf-8")
        text = f'"{sys.executable}" example.py'
    done = bash(text)
    assert done.returncode == 0, done.stdout


def test_the_page_of_options_is_what_the_commands_declare():
    assert write_options.PAGE.read_text(encoding="utf-8") == write_options.page()


@pytest.mark.parametrize(("name", "command"), list(leaf_commands()))
def test_each_help_has_an_example_that_runs(bash, name, command):
    example = re.search(r"Examples?:\n\s*(.*tensorctl .*)", bash(f"{name} --help").stdout)[1]
    if name.split()[1] not in ("check", "record", "watch", "audit"):  # these need a framework
        done = bash(example)
        assert done.returncode == 0, done.stdout


def test_each_public_name_is_documented():
    page = (ROOT / "docs" / "reference" / "api.md").read_text(encoding="utf-8")
    for name in dir(tensorctl_engine):
        assert getattr(tensorctl_engine, name).__name__ == name
        assert re.search(rf"`{name}\b", page), name


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), (path, anchor)
