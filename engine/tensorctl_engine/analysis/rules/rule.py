"""A rule, and the tensors that it names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.slice_text import parse_slice

if TYPE_CHECKING:
    from tensorctl_engine.analysis.rules.operations import Operation

# `{n}` stands for a number, and `{{` for a brace.
_FIELD = re.compile(r"\{\{|\{([A-Za-z]\w*)\}")
_LAST_PART = re.compile(r"(?<![^./])[^./]*$")

End = tuple[str, str | None]  # one side's name and slice


class Rule(NamedTuple):
    """`actual[actual_slice]` should be `expected[expected_slice]`, rearranged.

    Before its slice is taken, a side has the operation applied to it, and is then reshaped.
    """

    actual: str
    expected: str
    actual_slice: str | None = None
    expected_slice: str | None = None
    rearrange: str | None = None
    sizes: tuple[tuple[str, int], ...] = ()
    # Whether it applies only where one of its two tensors is in no other rule's pair.
    if_unpaired: bool = False
    with_bias: bool = False  # whether it stands for `for_biases` too
    operation: Operation | None = None
    computed_side: Side = Side.EXPECTED  # of the tensor that `operation` works on, and its operands
    actual_shape: Shape | None = None  # one length may be -1
    expected_shape: Shape | None = None
    padded: bool = False  # whether what the slices leave of the two tensors is unused

    def __str__(self) -> str:
        sides = [self.label, self.source]
        if self.operation:
            sides[self.computed_side] += f" {self.operation}"
        text = " = ".join(sides)
        return f"{text} as {self.rearrangement}" if self.rearrange else text

    @property
    def ends(self) -> tuple[End, End]:
        return (self.actual, self.actual_slice), (self.expected, self.expected_slice)

    @property
    def label(self) -> str:
        return sliced_name(self.actual, self.actual_slice) + " +bias" * self.with_bias

    @property
    def source(self) -> str:
        return sliced_name(self.expected, self.expected_slice)

    @property
    def rearrangement(self) -> str:
        return ", ".join([self.rearrange or "", *(f"{axis}={size}" for axis, size in self.sizes)])

    def reversed(self) -> Rule:
        """The same rule, for ACTUAL and EXPECTED given the other way round."""
        sides = [side.strip() for side in (self.rearrange or "").split("->")]
        return self._replace(
            actual=self.expected,
            expected=self.actual,
            actual_slice=self.expected_slice,
            expected_slice=self.actual_slice,
            rearrange=" -> ".join(sides[::-1]) or None,
            computed_side=self.computed_side.other if self.operation else Side.EXPECTED,
            actual_shape=self.expected_shape,
            expected_shape=self.actual_shape,
        )

    def operands(self, side: Side) -> tuple[str, ...]:
        """The names of the further tensors of that side which its operation reads."""
        return self.operation.operands if self.operation and side == self.computed_side else ()

    def for_biases(self) -> Rule:
        """The rule that pairs, as they are, the biases beside its two tensors."""
        return Rule(_LAST_PART.sub("bias", self.actual), _LAST_PART.sub("bias", self.expected))

    def joins(self, actual: Collection[str], expected: Collection[str]) -> bool:
        """Whether both of its tensors are there, once its numbers are filled in."""
        return self.actual in actual and self.expected in expected

    def instances(self, actual: Collection[str], expected: Collection[str]) -> Iterator[Rule]:
        """This rule with its numbers filled in, for each tensor of either side that it names."""
        if "{" not in "".join([self.actual, self.expected, *self.operands(self.computed_side)]):
            return iter([self] if self.actual in actual or self.expected in expected else [])
        fields = fields_of(self.actual) | fields_of(self.expected)
        found: dict[Rule, None] = {}
        for template, names in ((self.actual, actual), (self.expected, expected)):
            if fields_of(template) == fields:
                found.update((self._with(numbers), None) for numbers in _matches(template, names))
        return iter(found)

    def _with(self, numbers: Mapping[str, str]) -> Rule:
        def fill(template: str) -> str:
            return _FIELD.sub(lambda field: numbers[field[1]] if field[1] else "{", template)

        return self._replace(
            actual=fill(self.actual),
            expected=fill(self.expected),
            actual_slice=self.actual_slice and fill(self.actual_slice),
            expected_slice=self.expected_slice and fill(self.expected_slice),
            operation=self.operation and self.operation.renamed(fill),
        )


class Rules(NamedTuple):
    rules: Sequence[Rule]
    leave_out: Sequence[str] = ()  # globs
    # The architecture, for built-in rules. No model of it need have use for all of them.
    builtin: str | None = None
    notes: Sequence[str] = ()  # what built-in rules had to assume


@lru_cache(1024)
def slice_key(text: str | None) -> tuple[Any, ...]:
    return () if text is None else parse_slice(text, "a slice")


def sliced_name(name: str, key: str | None) -> str:
    return name if key is None else f"{name}[{key}]"


def escaped(rule: Rule) -> Rule:
    """A rule for two actual names, with no brace in them taken for a field."""

    def escape(name: str) -> str:
        return name.replace("{", "{{")

    return rule._replace(
        actual=escape(rule.actual),
        expected=escape(rule.expected),
        operation=rule.operation and rule.operation.renamed(escape),
    )


def fields_of(template: str) -> set[str]:
    """The words in braces in a name or a slice."""
    return set(_FIELD.findall(template)) - {""}


def _matches(template: str, names: Collection[str]) -> Iterator[Mapping[str, str]]:
    if not fields_of(template):
        if template.replace("{{", "{") in names:
            yield {}
        return
    pattern, seen = "", set()
    for at, part in enumerate(_FIELD.split(template)):
        if at % 2 == 0 or part is None:
            pattern += re.escape("{" if part is None else part)
        else:
            pattern += f"(?P={part})" if part in seen else f"(?P<{part}>[0-9]++)"
            seen.add(part)
    for found in filter(None, map(re.compile(pattern).fullmatch, names)):
        yield found.groupdict()
