"""Running `match` on arrays, and then `diff` with the rules that it writes."""

from tensorctl_engine.analysis.diff.checkpoints import DiffOptions, diff
from tensorctl_engine.analysis.match.matching import match
from tests.analysis.ports import checkpoint, failures, renamed


def matched(actual, expected, **options):
    """What match finds, its exceptions, and what fails under the rules that it writes."""
    sides, options = (
        (checkpoint(actual), checkpoint(expected)),
        DiffOptions(distances=False, **options),
    )
    found = match(*sides, options)
    rows = zip(found.diff.rows, found.exceptions, strict=True)
    again = diff(*sides, options._replace(rules=found.rules, cast=True))
    return found, {row.pair.label: text for row, text in rows if text}, failures(again)


def clean_rules(actual, expected, **options):
    found, exceptions, failing = matched(actual, expected, **options)
    assert (failures(found.diff), exceptions, failing, found.passed) == ({}, {}, {}, True)
    return [str(rule) for rule in found.rules.rules]


def swap(model, first, second):
    return renamed(model, {first: "\0", second: first, "\0": second})
