"""Comparing what lies beside the tensors and changes what a model computes.

Each kind of setting has a module, which yields findings. It is imported only if a side has that
kind. `compare_settings` chooses among the findings, and is the one judge of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from tensorctl_engine.analysis.diff.settings.setting import (
    Doubt,
    Finding,
    Note,
    Setting,
    SettingsOptions,
    TensorNames,
    Words,
)
from tensorctl_engine.analysis.selection import matches
from tensorctl_engine.core.errors import FileError, LimitError, TensorctlError, UsageError, option
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.numbers import CLASS_LABEL

__all__ = ["Setting", "SettingsDiff", "SettingsOptions", "Words", "compare_settings"]


class SettingsDiff(NamedTuple):
    rows: Sequence[Setting] = ()
    notes: Sequence[str] = ()
    names: Sequence[str] = ()  # all by which a setting can be chosen
    skipped: int = 0
    # ACTUAL's and EXPECTED's tensors that are settings, and so are not to be paired.
    tensors: tuple[Set[str], Set[str]] = (frozenset(), frozenset())
    # Those that are settings if nothing pairs with them, and so are never `extra` or `missing`.
    unpaired: tuple[Set[str], Set[str]] = (frozenset(), frozenset())
    metadata: Set[str] = frozenset()  # the names of the metadata that only repeats a setting
    refusal: TensorctlError | None = None  # why there can be no pass, even if all else agrees

    @property
    def passed(self) -> bool:
        return all(row.agrees for row in self.rows)


def compare_settings(
    actual: Checkpoint, expected: Checkpoint, options: SettingsOptions
) -> SettingsDiff:
    """The settings of two sides, of any formats. A damaged config or tokenizer raises."""
    taken = TensorNames(always=(set(), set()), if_unpaired=(set(), set()))
    chosen: list[Finding] = []
    names: dict[str, None] = {}
    skipped = 0
    for group, findings in _groups(actual, expected, options, taken):
        for finding in () if group in options.skip else _explained(findings, group):
            own = (finding.name, *getattr(finding, "keys", ()))
            names |= dict.fromkeys((group, *own))
            if _any_match(own, options.skip):
                skipped += not isinstance(finding, Note)
            elif not options.only or _any_match((group, *own), options.only):
                chosen.append(finding)
    doubts = [finding for finding in chosen if isinstance(finding, Doubt)]
    if voiding := [doubt for doubt in doubts if doubt.voids_tensors]:
        raise UsageError(voiding[0].text)
    rows = [finding for finding in chosen if isinstance(finding, Setting)]
    return SettingsDiff(
        rows,
        [finding.text for finding in chosen if isinstance(finding, Note)],
        list(names),
        skipped,
        taken.always,
        taken.if_unpaired,
        _covered_metadata(actual, expected, rows),
        _refusal(doubts[0]) if doubts else None,
    )


def _groups(
    actual: Checkpoint,
    expected: Checkpoint,
    options: SettingsOptions,
    taken: TensorNames,
) -> Iterator[tuple[str, Iterator[Finding]]]:
    """Each group of settings under its name. No file is read until its findings are asked for."""
    if options.lora and expected.side_files:
        from tensorctl_engine.analysis.diff.settings.merged import as_merging_leaves

        expected = as_merging_leaves(expected, options.lora, actual)
    sides = actual, expected
    if any(side.numbers for side in sides):
        from tensorctl_engine.analysis.diff.settings.numbers import compare_numbers

        yield "numbers", compare_numbers(actual, expected, options, taken)
    if any(side.gguf_keys for side in sides):
        from tensorctl_engine.analysis.diff.settings import gguf

        gguf.note_tables(actual, expected, taken)
        yield "config", gguf.compare_keys(actual, expected)
        yield "tokenizer", gguf.compare_tokenizer(actual, expected)
    elif actual.side_files and expected.side_files:
        from tensorctl_engine.analysis.diff.settings.configs import compare_configs
        from tensorctl_engine.analysis.diff.settings.other_files import compare_other_files
        from tensorctl_engine.analysis.diff.settings.quantization import compare_quantization
        from tensorctl_engine.analysis.diff.settings.tokenizers import compare_tokenizers

        yield "config", compare_configs(actual, expected)
        yield "config", compare_quantization(actual, expected)
        yield "tokenizer", compare_tokenizers(actual.side_files, expected.side_files)
        yield "config", compare_other_files(actual.side_files, expected.side_files)
    if all(side.side_files or side.code or side.metadata for side in sides):
        from tensorctl_engine.analysis.diff.settings.code import compare_code

        yield "code", compare_code(actual, expected)
    if any(side.graphs for side in sides):
        from tensorctl_engine.analysis.diff.settings.onnx import compare_graphs, note_constants

        note_constants(actual, expected, options, taken)
        yield "graph", compare_graphs(actual, expected, options)
    if any(saved.encoding for side in sides for saved in side.tensors):
        from tensorctl_engine.analysis.diff.settings.activations import compare_activation_scales

        yield "activations", compare_activation_scales(actual, expected, options, taken)


def _explained(findings: Iterator[Finding], group: str) -> Iterator[Finding]:
    way_on = f"or compare all else with {option('skip')} {group}"
    try:
        yield from findings
    except RecursionError:
        raise LimitError(f"the {group} is nested too deeply; flatten it, {way_on}") from None
    except FileError as error:
        if group not in ("config", "tokenizer", "code"):
            raise
        raise FileError(f"{error}, {way_on}") from None


def _any_match(names: Sequence[str], globs: Sequence[str]) -> bool:
    return any(matches(name, glob) for glob in globs for name in names)


def _refusal(doubt: Doubt) -> UsageError:
    way_on = f"check that yourself, then give {option('skip')} '{doubt.name}'"
    return UsageError(f"there is no verdict, as {doubt.text}; {way_on}")


def _covered_metadata(
    actual: Checkpoint, expected: Checkpoint, rows: Sequence[Setting]
) -> frozenset[str]:
    """The metadata that only repeats a setting, or one item of it."""
    names = {name for row in rows for name in (row.name, *row.keys)}
    every = {**actual.metadata, **expected.metadata}
    covered = {name for name in every if name in names or name.rpartition(".")[0] in names}
    return frozenset(covered | {name for name in every if name.endswith(CLASS_LABEL)})
