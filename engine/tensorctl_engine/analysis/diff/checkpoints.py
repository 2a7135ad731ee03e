"""Comparing two checkpoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from tensorctl_engine.analysis.diff.choosing import chosen_pairs, require_something_compared
from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.pairing import (
    Pair,
    Rename,
    applied,
    by_name,
    pair_up,
    suggested_rename,
)
from tensorctl_engine.analysis.diff.settings import SettingsDiff
from tensorctl_engine.analysis.diff.sides import Sides, prepared
from tensorctl_engine.analysis.diff.twins import twin_causes
from tensorctl_engine.analysis.diff.verdict import Comparison, Verdict, Why, WhyKind
from tensorctl_engine.analysis.rules.choice import rule_notes, rules_for
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.analysis.selection import matches
from tensorctl_engine.analysis.statistics import statistics_of_each
from tensorctl_engine.core.errors import UsageError, option
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint, MetadataValue, Unread
from tensorctl_engine.formats.encodings.dequantize import could_dequantize


class DiffRow(NamedTuple):
    pair: Pair
    comparison: Comparison
    passed: bool  # also where it is missing or extra, and that is allowed


class MetadataDifference(NamedTuple):
    name: str
    actual: MetadataValue  # None also where that side lacks it
    expected: MetadataValue


class Diff(NamedTuple):
    options: DiffOptions  # with what the two sides imply
    rows: list[DiffRow]
    settings: SettingsDiff
    one_format: bool  # whether the sides are of one format, and so should have like metadata
    metadata: list[MetadataDifference]
    metadata_passed: bool
    notes: list[str]
    unread: list[Unread]
    suggested_rename: Rename | None
    suggest_match: bool
    suggest_dequantize: bool

    @property
    def passed(self) -> bool:
        return self.passed_beside_tensors and all(row.passed for row in self.rows)

    @property
    def passed_beside_tensors(self) -> bool:
        return self.metadata_passed and self.settings.passed


def diff(actual: Checkpoint, expected: Checkpoint, options: DiffOptions | None = None) -> Diff:
    """Compare two opened files or folders. Where there can be no verdict, this raises."""
    result = diff_sides(prepared(actual, expected, options or DiffOptions()))
    renamed_by_exporter = bool(actual.graphs) != bool(expected.graphs) and result.suggest_match
    if renamed_by_exporter and not result.options.rules and _only_unpaired_fail(result):
        raise UsageError(
            "there is no verdict, since ONNX exporters rename, transpose and fold weights; "
            "tensorctl match pairs them by their values, and checks each pair"
        )
    return result


def _only_unpaired_fail(result: Diff) -> bool:
    paired = (row for row in result.rows if row.pair.actual and row.pair.expected)
    return result.passed_beside_tensors and all(row.passed for row in paired)


def diff_sides(sides: Sides, judged: Mapping[Rule, Comparison] = MappingProxyType({})) -> Diff:
    """`judged` holds the comparisons that the caller has already made under these options."""
    actual, expected, options, settings = sides
    ours, theirs = by_name(actual.tensors, options.renames), by_name(expected.tensors)
    rules = rules_for(actual, expected, ours, theirs, options.rules)
    every_pair = pair_up(ours, theirs, applied(rules, ours, theirs))
    pairs, left_out = chosen_pairs(every_pair, rules, options, settings)
    unpaired = [pair for pair in pairs if not (pair.actual and pair.expected)]
    rename = suggested_rename(every_pair) if unpaired else None
    quantized = not options.dequantize and any(map(could_dequantize, (actual, expected)))
    hint = _hint(rename, quantized, options)
    require_something_compared(pairs, len(pairs) < len(every_pair), hint, options, settings)
    comparisons = _compare(pairs, options, judged)
    excused = {Verdict.MISSING: options.allow_missing, Verdict.EXTRA: options.allow_extra}
    rows = [
        DiffRow(pair, comparison, excused.get(comparison.verdict, comparison.passed))
        for pair, comparison in zip(pairs, comparisons, strict=True)
    ]
    differences = metadata_differences(actual.metadata, expected.metadata, options.skip)
    metadata = [each for each in differences if each.name not in settings.metadata]
    notes = [*actual.notes, *expected.notes, *settings.notes, *rule_notes(rules, pairs, left_out)]
    failed = not all(row.passed for row in rows)
    result = Diff(
        options=options,
        rows=rows,
        settings=settings,
        one_format=_formats(actual) == _formats(expected),
        metadata=metadata,
        metadata_passed=not (options.metadata and metadata),
        notes=list(dict.fromkeys(notes)),
        unread=list(dict.fromkeys([*actual.unread, *expected.unread])),
        suggested_rename=rename,
        suggest_match=failed and _needs_rules(rows, rename),
        suggest_dequantize=failed and quantized,
    )
    refusals = [str(settings.refusal)] if settings.refusal else []
    return _unless_in_doubt(result, [*_doubts(rows), *refusals])


def _formats(side: Checkpoint) -> set[str | None]:
    return {saved.format for saved in side.tensors}


def _doubts(rows: Sequence[DiffRow]) -> list[str]:
    names: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        if row.comparison.doubt and row.passed:
            names[row.comparison.doubt].append(row.pair.label or "the tensor")
    return [f"there is no verdict on {some(names[doubt], 1)}: {doubt}" for doubt in names]


def _unless_in_doubt(result: Diff, doubts: Sequence[str]) -> Diff:
    """A fault that was found is an answer. Without one, what nothing vouches for leaves none."""
    if doubts and result.passed:
        raise UsageError("\n".join(doubts))
    return result._replace(notes=[*result.notes, *doubts])


def _hint(rename: Rename | None, quantized: bool, options: DiffOptions) -> str:
    if quantized:
        return f"try {option('dequantize')}"
    if rename:
        return f"try {option('rename')} '{rename}'"
    return "see the names with tensorctl inspect" if options.rules else "try tensorctl match"


def _compare(
    pairs: Sequence[Pair], options: DiffOptions, judged: Mapping[Rule, Comparison]
) -> list[Comparison]:
    criteria = [options.criteria(pair) for pair in pairs]
    found: dict[int, Comparison] = {}
    jobs, extras = {}, {}
    for at, pair in enumerate(pairs):
        if pair.rule and pair.rule in judged:
            found[at] = judged[pair.rule]
        elif pair.actual and pair.expected:
            jobs[at] = pair.actual.tensor, pair.expected.tensor, criteria[at]
        elif pair.actual:
            extras[at] = pair.actual.tensor
        else:
            found[at] = Comparison(Verdict.MISSING, None, why=_partly_covered(pair))
    compared = compare_pairs(list(jobs.values()), distances=options.distances)
    for at, comparison in zip(jobs, compared, strict=True):
        found[at] = _placed(comparison, pairs[at])
        if comparison.verdict in (Verdict.SHAPE, Verdict.DTYPE):
            for side in filter(None, (pairs[at].actual, pairs[at].expected)):
                side.verify_header()
    for at, summary in zip(extras, statistics_of_each(list(extras.values())), strict=True):
        found[at] = Comparison(Verdict.EXTRA, summary.finite, why=_partly_covered(pairs[at]))
    comparisons = [found[at] for at in range(len(pairs))]
    if options.lora or any(pair.rule and pair.rule.operation for pair in pairs):
        from tensorctl_engine.analysis.lora.review import reviewed

        comparisons = reviewed(pairs, comparisons, criteria)
    for at, why in twin_causes(pairs, comparisons, criteria).items():
        comparisons[at] = comparisons[at]._replace(why=why)
    return comparisons


def _placed(found: Comparison, pair: Pair) -> Comparison:
    """A cause counts positions in what was compared, which may be only a slice of ACTUAL's."""
    key = pair.rule and pair.rule.actual_slice
    # An encoding's own cause counts the rows of the tensor as it is stored.
    encoded = any(side.encoding for side in (pair.actual, pair.expected) if side)
    placed = {WhyKind.PERMUTED, WhyKind.PART, *([] if encoded else [WhyKind.CONFINED])}
    if key and found.why and found.why.kind in placed:
        return found._replace(why=found.why._replace(within_slice=key))
    return found


def _needs_rules(rows: Sequence[DiffRow], rename: Rename | None) -> bool:
    """Whether some tensors differ in name or layout, in a way that the rename would not mend."""
    extra = {row.pair.name or "" for row in rows if not row.pair.expected}
    missing = {row.pair.name or "" for row in rows if not row.pair.actual}
    extra = set(map(rename.apply, extra)) if rename else extra
    layouts = (WhyKind.TRANSPOSED, WhyKind.RESHAPED, WhyKind.PERMUTED)
    unruled = (row.comparison.why for row in rows if not row.pair.rule)
    rearranged = sum(why.kind in layouts for why in unruled if why)
    return bool(extra - missing and missing - extra) or rearranged > 1


def _partly_covered(pair: Pair) -> Why | None:
    if pair.uncovered is None:
        return None
    where = ",".join(map(str, pair.uncovered))
    return Why(WhyKind.PART, f"the rules' slices cover only part of it, and not [{where}]")


def metadata_differences(
    actual: Mapping[str, MetadataValue], expected: Mapping[str, MetadataValue], skip: Sequence[str]
) -> Iterator[MetadataDifference]:
    """The entries that differ, but for those whose names a glob in `skip` matches."""
    for name in {**actual, **expected}:
        ours, theirs = actual.get(name), expected.get(name)
        # NaN is the same as NaN, and True is not the same as 1.
        same = ours == theirs or (ours != ours and theirs != theirs)
        same = same and isinstance(ours, bool) == isinstance(theirs, bool)
        same = same and (name in actual) == (name in expected)
        if not (same or any(matches(name, glob) for glob in skip)):
            yield MetadataDifference(name, ours, theirs)
