"""Which pairs are to be judged, and refusing a choice that leaves nothing to judge."""

from __future__ import annotations

from collections.abc import Sequence

from tensorctl_engine.analysis.diff.options import DiffOptions, named_by, names_of
from tensorctl_engine.analysis.diff.pairing import (
    Pair,
)
from tensorctl_engine.analysis.diff.settings import SettingsDiff
from tensorctl_engine.analysis.rules.rule import Rules
from tensorctl_engine.analysis.selection import require_match
from tensorctl_engine.core.errors import UsageError, option
from tensorctl_engine.core.side import Side


def chosen_pairs(
    pairs: Sequence[Pair], rules: Rules, options: DiffOptions, settings: SettingsDiff | None = None
) -> tuple[list[Pair], list[Pair]]:
    """The pairs to judge, with their views, and those that the rules leave out.

    There may be none to judge only where some of `settings` were compared.
    """
    settings = settings or SettingsDiff()
    every_name = [name for pair in pairs for name in names_of(pair)] if rules.leave_out else []
    pairs = [pair for pair in pairs if not _is_a_setting(pair, settings)]
    names = [name for pair in pairs for name in names_of(pair)]
    for glob in options.only:
        require_match([*names, *settings.names], glob, option("only"))
    for glob in () if rules.builtin else rules.leave_out:
        require_match(every_name, glob, "leave_out")
    chosen, left_out = [], []
    for pair in pairs:
        if named_by(pair, options.skip) or (options.only and not named_by(pair, options.only)):
            continue
        if named_by(pair, rules.leave_out):
            left_out.append(pair)
        else:
            chosen.append(pair.viewed())
    if not chosen and not settings.rows:
        cause = "leave_out" if left_out else option("skip")
        raise UsageError(f"{cause} leaves no tensor to look at" if pairs else "there is no tensor")
    return chosen, left_out


def _is_a_setting(pair: Pair, settings: SettingsDiff) -> bool:
    if pair.actual and pair.expected:
        return False
    alone = pair.actual or pair.expected
    side = Side.ACTUAL if pair.actual else Side.EXPECTED
    return alone is not None and alone.name in settings.unpaired[side]


def require_something_compared(
    pairs: Sequence[Pair], narrowed: bool, hint: str, options: DiffOptions, settings: SettingsDiff
) -> None:
    """`narrowed` says that `pairs` are not all that there were; `hint` is what to try instead."""
    both = [(pair, pair.actual.tensor) for pair in pairs if pair.actual and pair.expected]
    excusing = len(both) < len(pairs) and (options.allow_missing or options.allow_extra)
    if pairs and not both and (excusing or options.renames or options.only):
        raise UsageError(f"no name is on both sides, so there is nothing to compare; {hint}")
    if both and (excusing or narrowed) and not any(tensor.size for _, tensor in both):
        raise UsageError(
            "the tensors on both sides have no elements, so there is nothing to compare"
        )
    for glob, _ in options.named_tolerances:
        names = [name for pair, _ in both for name in names_of(pair)]
        require_match([*names, *settings.names], glob, option("tol"))
