"""Comparing two checkpoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.pairing import (
    Named,
    Pair,
    Rename,
    applied,
    by_name,
    pair_up,
    suggested_rename,
)
from tensorctl_engine.analysis.diff.twins import twin_causes
from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria, Verdict, Why, WhyKind
from tensorctl_engine.analysis.rules.choice import rule_notes, rules_for
from tensorctl_engine.analysis.rules.file import builtin_rules
from tensorctl_engine.analysis.rules.rule import Rule, Rules
from tensorctl_engine.analysis.selection import matches, require_match
from tensorctl_engine.analysis.statistics import statistics_of_each
from tensorctl_engine.core.errors import UsageError, option
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint, MetadataValue, Unread
from tensorctl_engine.formats.encodings.dequantize import could_dequantize, decoded_sides


class DiffOptions(NamedTuple):
    tolerance: Tolerance | None = None  # for floats
    named_tolerances: Sequence[tuple[str, Tolerance]] = ()  # by glob; the last match wins
    exact: bool = False
    cast: bool = False
    renames: Sequence[Rename] = ()
    only: Sequence[str] = ()
    skip: Sequence[str] = ()  # tensors, unread files and metadata
    allow_missing: bool = False
    allow_extra: bool = False
    max_rel_l2: float | None = None
    rules: Rules | None = None
    metadata: bool = False  # whether metadata that differs is a failure
    dequantize: bool = False  # whether the sides were opened so
    lora: Checkpoint | None = None  # an adapter that ACTUAL should have merged into EXPECTED
    distances: bool = True  # whether pairs that pass need them; a verdict alone is faster

    def criteria(self, pair: Pair) -> Criteria:
        for glob, tolerance in reversed(self.named_tolerances):
            if _named_by(pair, [glob]):
                return Criteria(tolerance, self.exact, self.cast, self.max_rel_l2)
        inexact = any(side.tensor.dtype.inexact for side in (pair.actual, pair.expected) if side)
        return Criteria(self.tolerance if inexact else None, self.exact, self.cast, self.max_rel_l2)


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
        return self.metadata_passed


def diff(
    actual: Checkpoint,
    expected: Checkpoint,
    options: DiffOptions | None = None,
    judged: Mapping[Rule, Comparison] = MappingProxyType({}),
) -> Diff:
    """Compare two opened files or folders. Where there can be no verdict, this raises.

    judged: the comparisons that the caller has already made under these options
    """
    actual, expected = decoded_sides(actual, expected)
    if options and options.lora:
        from tensorctl_engine.analysis.lora.merge import with_adapter

        expected = with_adapter(expected, options.lora, actual)
    options = checked_options(actual, expected, options or DiffOptions())
    ours, theirs = by_name(actual.tensors, options.renames), by_name(expected.tensors)
    rules = rules_for(actual, expected, ours, theirs, options.rules)
    every_pair = pair_up(ours, theirs, applied(rules, ours, theirs))
    pairs, left_out = chosen_pairs(every_pair, rules, options)
    unpaired = [pair for pair in pairs if not (pair.actual and pair.expected)]
    rename = suggested_rename(every_pair) if unpaired else None
    quantized = not options.dequantize and any(map(could_dequantize, (actual, expected)))
    hint = _hint(rename, quantized, options)
    _require_something_compared(pairs, len(pairs) < len(every_pair), hint, options)
    comparisons = _compare(pairs, options, judged)
    excused = {Verdict.MISSING: options.allow_missing, Verdict.EXTRA: options.allow_extra}
    rows = [
        DiffRow(pair, comparison, excused.get(comparison.verdict, comparison.passed))
        for pair, comparison in zip(pairs, comparisons, strict=True)
    ]
    metadata = list(metadata_differences(actual.metadata, expected.metadata, options.skip))
    notes = [*actual.notes, *expected.notes, *rule_notes(rules, pairs, left_out)]
    failed = not all(row.passed for row in rows)
    result = Diff(
        options=options,
        rows=rows,
        metadata=metadata,
        metadata_passed=not (options.metadata and metadata),
        notes=list(dict.fromkeys(notes)),
        unread=list(dict.fromkeys([*actual.unread, *expected.unread])),
        suggested_rename=rename,
        suggest_match=failed and _needs_rules(rows, rename),
        suggest_dequantize=failed and quantized,
    )
    return _unless_in_doubt(result, _doubts(rows))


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


def checked_options(actual: Checkpoint, expected: Checkpoint, options: DiffOptions) -> DiffOptions:
    """The options with what the two sides imply, once it is known that there can be a verdict."""
    lenient = options.tolerance or options.named_tolerances or options.max_rel_l2 is not None
    if options.exact and lenient:
        raise UsageError(f"{option('exact')} allows no tolerance; give one or the other")
    Checkpoint((), unread=[*actual.unread, *expected.unread]).require_all_read(options.skip)
    entries = (*actual.tensors, *expected.tensors)
    converted = any(entry.format == "gguf" or entry.encoding for entry in entries)
    return options._replace(cast=options.cast or options.dequantize or converted)


def _is_gguf(side: Checkpoint) -> bool:
    return any(entry.format == "gguf" for entry in side.tensors)


def builtin_rules_between(
    actual: Checkpoint, expected: Checkpoint, ours: Named, theirs: Named
) -> Rules:
    """Those for the one side that is a GGUF, if they join any two tensors."""
    ggufs = [side for side in (actual, expected) if _is_gguf(side)]
    if len(ggufs) == 1 and (rules := builtin_rules(ggufs[0].metadata)):
        if ggufs[0] is expected:
            rules = rules._replace(rules=[rule.reversed() for rule in rules.rules])
        if any(rule.joins(ours, theirs) for rule in applied(rules, ours, theirs)):
            return rules
    return Rules(())


def _named_by(pair: Pair, globs: Sequence[str]) -> bool:
    return any(matches(name, glob) for glob in globs for name in _names(pair))


def _names(pair: Pair) -> tuple[str | None, ...]:
    return (pair.name, pair.rule.expected) if pair.rule else (pair.name,)


def chosen_pairs(
    pairs: Sequence[Pair], rules: Rules, options: DiffOptions
) -> tuple[list[Pair], list[Pair]]:
    """The pairs to judge, with their views, and those that the rules leave out."""
    names = [name for pair in pairs for name in _names(pair)]
    for glob in options.only:
        require_match(names, glob, option("only"))
    for glob in () if rules.builtin else rules.leave_out:
        require_match(names, glob, "leave_out")
    chosen, left_out = [], []
    for pair in pairs:
        if _named_by(pair, options.skip) or (options.only and not _named_by(pair, options.only)):
            continue
        if _named_by(pair, rules.leave_out):
            left_out.append(pair)
        else:
            chosen.append(pair.viewed())
    if not chosen:
        cause = "leave_out" if left_out else option("skip")
        raise UsageError(f"{cause} leaves no tensor to look at" if pairs else "there is no tensor")
    return chosen, left_out


def _hint(rename: Rename | None, quantized: bool, options: DiffOptions) -> str:
    if quantized:
        return f"try {option('dequantize')}"
    if rename:
        return f"try {option('rename')} '{rename}'"
    return "see the names with tensorctl inspect" if options.rules else "try tensorctl match"


def _require_something_compared(
    pairs: Sequence[Pair], narrowed: bool, hint: str, options: DiffOptions
) -> None:
    both = [(pair, pair.actual.tensor) for pair in pairs if pair.actual and pair.expected]
    excusing = len(both) < len(pairs) and (options.allow_missing or options.allow_extra)
    if not both and (excusing or options.renames or options.only):
        raise UsageError(f"no name is on both sides, so there is nothing to compare; {hint}")
    if both and (excusing or narrowed) and not any(tensor.size for _, tensor in both):
        raise UsageError(
            "the tensors on both sides have no elements, so there is nothing to compare"
        )
    for glob, _ in options.named_tolerances:
        require_match([name for pair, _ in both for name in _names(pair)], glob, option("tol"))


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
