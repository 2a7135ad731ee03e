"""How text is split before BPE: a GGUF gives only a name, and a tokenizer.json the patterns."""

from __future__ import annotations

import tomllib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from tensorctl_engine.analysis.diff.settings.setting import Doubt, Finding, Setting, Words
from tensorctl_engine.formats.settings.pipeline import Pipeline, Step


class Splitting(NamedTuple):
    """One way in which llama.cpp splits text before BPE."""

    names: list[str]  # as tokenizer.ggml.pre gives it
    patterns: list[str]
    adding_bos: list[str]  # those of its names under which BOS is added by default


@cache
def splittings() -> list[Splitting]:
    rows = tomllib.loads(files(__package__).joinpath("splitting.toml").read_text("utf-8"))
    return [Splitting(**{"adding_bos": [], **row}) for row in rows["splitting"]]


def compare_splitting(name: str, pipeline: Pipeline) -> Finding:
    """`name` is the GGUF's tokenizer.ggml.pre."""
    patterns = [pattern for step in pipeline.splitting for pattern in _patterns(step)]
    ours = next((row for row in splittings() if name in row.names), None)
    theirs = next((row for row in splittings() if _fits(patterns, row.patterns)), None)
    if ours is None:
        return Doubt("splitting", f"tensorctl does not know how llama.cpp's '{name}' splits text")
    if theirs is None and name != "default":
        return Doubt("splitting", f"the tokenizer.json may split text otherwise than '{name}' does")
    needed = (
        name
        if ours is theirs
        else theirs.names[0]
        if theirs
        else Words("that of the tokenizer.json")
    )
    return Setting(
        "splitting", name, needed, ours is theirs, ("tokenizer.ggml.pre", "pre_tokenizer")
    )


def _patterns(step: Step) -> list[str]:
    options = step.options
    if step.type == "ByteLevel":
        return splittings()[0].patterns if options.get("use_regex", True) else []
    if step.type == "Digits":
        return [r"\p{N}" if options.get("individual_digits") else r"\p{N}+"]
    # To keep only the matches of a pattern that matches everything is to isolate them.
    manner = options.get("behavior", "Isolated"), options.get("invert", False)
    pattern = options.get("pattern")
    if isinstance(pattern, dict) and (manner[0] == "Isolated" or manner == ("Removed", True)):
        return [str(pattern.get("Regex")).replace("\r", r"\r").replace("\n", r"\n")]
    return [str(step)]


def _fits(patterns: list[str], known: list[str]) -> bool:
    return len(patterns) == len(known) and all(
        pattern.startswith(each[:-3]) if each.endswith("...") else pattern == each
        for pattern, each in zip(patterns, known, strict=True)
    )
