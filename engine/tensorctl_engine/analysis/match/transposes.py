"""Matrices that a port leaves untransposed, which no shape shows and every layer may share."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from tensorctl_engine.analysis.diff.pairing import Named, sliced
from tensorctl_engine.analysis.match.names import words_of
from tensorctl_engine.analysis.match.pattern import Departure, would_differ
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.core.wording import some

_TRANSPOSE = "a b -> b a"
_RESHAPES = ("(a b) c -> a (b c)", "a (b c) -> (a b) c")
_TABLE_WORDS = {
    *("emb", "embed", "embedding", "embeddings", "wte", "wpe"),
    *("pos", "position", "positions", "positional", "table", "mask"),
}


class Transposes:
    """What the pairs of matrices do. The oblong ones show whether the port transposes."""

    def __init__(self, rules: Sequence[Rule], actual: Named, expected: Named) -> None:
        self._actual, self._expected = actual, expected
        self._turned: list[Rule] = []
        self._square: list[Rule] = []  # and left as they are
        self._poured: list[Rule] = []  # reshaped to the shape of their transpose
        oblong_turned = oblong_kept = 0
        for rule in rules:
            shape = sliced(expected[rule.expected], rule.expected_slice).tensor.shape
            if self._is_table(rule):
                continue
            if self._only_splits_heads(rule):
                self._poured.append(rule)
                continue
            if len(shape) != 2 or 1 in shape:
                continue
            if rule.rearrange == _TRANSPOSE:
                self._turned.append(rule)
                oblong_turned += shape[0] != shape[1]
            elif sliced(actual[rule.actual], rule.actual_slice).tensor.shape != shape[::-1]:
                oblong_kept += not rule.rearrange
            elif rule.rearrange in _RESHAPES:
                self._poured.append(rule)
            elif not rule.rearrange and would_differ(rule, _transposed(rule), expected, True):
                self._square.append(rule)
        most = len(self._turned) > len(self._square) + oblong_kept
        self._usual = most or oblong_turned > oblong_kept

    def departures(self) -> Iterator[tuple[Rule, Departure]]:
        for rule in [*self._square, *self._poured] if self._usual else ():
            # ONNX's Gemm takes a weight either way round.
            formats = self._actual[rule.actual].format, self._expected[rule.expected].format
            if rule.rearrange or "onnx" not in formats:
                what = "reshaped" if rule.rearrange else "not rearranged"
                text = f"it is {what}, whereas {some([r.actual for r in self._turned], 1)} "
                text += f"{'are' if len(self._turned) > 1 else 'is'} transposed"
                is_matrix = rule.rearrange in (None, *_RESHAPES)
                yield rule, Departure(text, _transposed(rule) if is_matrix else None)

    def doubts(self, exceptions: Collection[Rule]) -> Iterator[str]:
        """Notes on those that are not exceptions."""
        poured = [rule for rule in self._poured if rule.rearrange in _RESHAPES]
        for rules, text in (
            (self._square * self._usual, "most matrices are transposed, but not the square"),
            (poured, "reshaped to the shape of a transpose, but not transposed:"),
        ):
            if names := [rule.actual for rule in rules if rule not in exceptions]:
                yield f"{text} {some(names, 1)}"

    def _only_splits_heads(self, rule: Rule) -> bool:
        """Whether a matrix is only reshaped to or from three axes that its transpose has too."""
        before, _, after = (rule.rearrange or "").partition("->")
        if not before or words_of(before) != words_of(after):
            return False
        sides = [
            (sliced(side[name], key).tensor.shape, Rule(name, name, key, key), side)
            for (name, key), side in zip(rule.ends, (self._actual, self._expected), strict=True)
        ]
        (matrix, plain, side), (split, *_) = sorted(sides, key=lambda each: len(each[0]))
        return (
            (len(matrix), len(split)) == (2, 3)
            and 1 not in (*matrix, *split)
            and (matrix[1] == split[0] or matrix[0] == split[2])
            and would_differ(plain, _transposed(plain), side, True)
        )

    def _is_table(self, rule: Rule) -> bool:
        """An embedding has one layout in every framework, and no bias."""
        named = not _TABLE_WORDS.isdisjoint(words_of(rule.actual) + words_of(rule.expected))
        return named and not rule.for_biases().joins(self._actual, self._expected)


def _transposed(rule: Rule) -> Rule:
    return rule._replace(rearrange=_TRANSPOSE, sizes=())
