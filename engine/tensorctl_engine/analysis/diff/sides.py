"""Making two opened checkpoints ready to be paired, by `diff` and by `match` alike."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.settings import SettingsDiff, SettingsOptions, compare_settings
from tensorctl_engine.core.errors import UsageError, option
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.encodings.dequantize import decoded_sides


class Sides(NamedTuple):
    """Decoded, with any adapter merged, and without the tensors that are settings."""

    actual: Checkpoint
    expected: Checkpoint
    options: DiffOptions  # with what the two sides imply
    settings: SettingsDiff


def prepared(actual: Checkpoint, expected: Checkpoint, options: DiffOptions) -> Sides:
    """This compares the settings, and raises where there can be no verdict."""
    actual, expected = decoded_sides(actual, expected)
    if options.lora:
        from tensorctl_engine.analysis.lora.merge import with_adapter

        expected = with_adapter(expected, options.lora, actual)
    options = checked_options(actual, expected, options)
    ours, theirs = set[str](), set[str]()  # the names that need no partner
    if actual.side_files or expected.side_files:
        from tensorctl_engine.analysis.diff.loaded import as_loaded

        (actual, ours), (expected, theirs) = (
            as_loaded(actual, expected),
            as_loaded(expected, actual),
        )
    settings = compare_settings(actual, expected, _for_settings(options))
    ours.update(settings.unpaired[Side.ACTUAL])
    theirs.update(settings.unpaired[Side.EXPECTED])
    return Sides(
        _without(actual, settings.tensors[Side.ACTUAL]),
        _without(expected, settings.tensors[Side.EXPECTED]),
        options,
        settings._replace(unpaired=(ours, theirs)),
    )


def checked_options(actual: Checkpoint, expected: Checkpoint, options: DiffOptions) -> DiffOptions:
    """The options with what the two sides imply, once it is known that there can be a verdict."""
    lenient = options.tolerance or options.named_tolerances or options.max_rel_l2 is not None
    if options.exact and lenient:
        raise UsageError(f"{option('exact')} allows no tolerance; give one or the other")
    Checkpoint((), unread=[*actual.unread, *expected.unread]).require_all_read(options.skip)
    entries = (*actual.tensors, *expected.tensors)
    converted = any(entry.format == "gguf" or entry.encoding for entry in entries)
    return options._replace(cast=options.cast or options.dequantize or converted)


def _for_settings(options: DiffOptions) -> SettingsOptions:
    return SettingsOptions(
        only=options.only,
        skip=options.skip,
        renames=[rename.apply for rename in options.renames],
        cast=options.cast,
        exact=options.exact,
        tolerance_of=options.tolerance_for,
        max_rel_l2=options.max_rel_l2,
        allow_missing=options.allow_missing,
        lora=options.lora,
    )


def _without(side: Checkpoint, names: Set[str]) -> Checkpoint:
    return side._replace(tensors=[saved for saved in side.tensors if saved.name not in names])
