"""How a port numbers its layers as a whole, which no one kind of tensor shows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice, pairwise, product
from typing import NamedTuple

from tensorctl_engine.analysis.match.names import (
    COUNTER,
    DIGITS,
    MOST_NUMBERS,
    indexed,
    layer_number,
    replaced,
)
from tensorctl_engine.analysis.rules.rule import Rule, sliced_name


class Place(NamedTuple):
    """The start of a name, up to one of its numbers: `stages.1.blocks.0`."""

    numbers: tuple[int, ...]
    name: str
    series: str  # the name without its numbers


class Move(NamedTuple):
    """What a pair does with the place that its tensor is in."""

    rule: Rule
    actual: Place
    expected: Place


class _Turn(NamedTuple):
    serial: int
    kind: str  # the other side's name and slice, in any layer
    layer: int
    rule: Rule


class Numbering:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._between: dict[tuple[str, str], list[Move]] = defaultdict(list)
        for rule in rules:
            for ours, theirs in product(_places(rule.actual), _places(rule.expected)):
                self._between[ours.series, theirs.series].append(Move(rule, ours, theirs))
        known = indexed({p for rule in rules for p in _places(rule.actual)}, lambda p: p.series)
        self._regrouped = [
            moves
            for (series, _), moves in self._between.items()
            if _is_regrouping(moves, len(known[series]))
        ]
        # How many of the first numbers in ACTUAL's name give its stage and its place in that.
        self.stage_numbers = {
            move.rule: len(move.actual.numbers) for moves in self._regrouped for move in moves
        }

    def departures(self) -> Iterator[tuple[Rule, str]]:
        for moves in self._regrouped:
            ours, theirs = {m.actual for m in moves}, {m.expected: m.actual for m in moves}
            # Several serial numbers may go to one place.
            places = ours if len(ours) == len(theirs) else theirs.values()
            in_order = dict(zip(sorted(theirs), sorted(places), strict=True))
            for rule, place, origin in moves:
                if (right := in_order[origin]) != place:
                    yield rule, f"it is {rule.source}, which in order belongs in {right.name}"
        lists = [moves for moves in self._between.values() if _is_list(moves)]
        for alike in indexed(lists, lambda ms: frozenset(m.expected.numbers for m in ms)).values():
            yield from self._shifted([move for moves in alike for move in moves])

    def _shifted(self, moves: Sequence[Move]) -> Iterator[tuple[Rule, str]]:
        """Lists of the same layers must be numbered alike, or one follow on from another."""
        counts = Counter(map(_offset, moves))
        usual = max(moves, key=lambda move: (_offset(move) == 0, counts[_offset(move)]))
        layers = {move.expected.numbers[0] + _offset(usual) for move in moves}
        overlapping = [m for m in moves if 0 < abs(_offset(m) - _offset(usual)) < len(layers)]
        others = set(self._rules).difference(m.rule for m in moves) if overlapping else ()
        # A list may make room for something else, such as the embedding's norm.
        making_room = {
            place.series
            for rule in others
            for place in _places(rule.actual)
            if place.numbers[0] in layers
        }
        for move in overlapping:
            if move.actual.series not in making_room:
                text = f"whereas {usual.rule.source} became {usual.rule.actual}"
                yield move.rule, f"it is {move.rule.source}, {text}"


def out_of_turn(rules: Sequence[Rule], side: int) -> Iterator[tuple[Rule, str]]:
    """Where `side` counts through the layers' tensors, all layers must take them in one order."""
    series: dict[tuple[str, int], list[_Turn]] = defaultdict(list)
    for rule in rules:
        (counted, _), (name, key) = rule.ends[side], rule.ends[1 - side]
        # In `layer2.0.conv1`, these are the block and the stage.
        for level, layer in enumerate((layer_number(name), DIGITS.search(name))):
            if layer and (serial := layer_number(counted)):
                kind = sliced_name(replaced(name, layer), key)
                turn = _Turn(int(serial[0]), kind, int(layer[0]), rule)
                series[counted[: serial.start()], level].append(turn)
    for turns in series.values():
        if len({turn.serial for turn in turns}) > len({turn.layer for turn in turns}):
            turns.sort(key=lambda turn: turn[:3])
            for early, late in chain(_unusual_steps(turns), _overlapping_ends(turns)):
                for one, word, other in ((early, "before", late), (late, "after", early)):
                    text = f"it is {one.source}, numbered {word} {other.label} = {other.source}"
                    yield one, f"{text}, unlike the rest"


def _unusual_steps(turns: Sequence[_Turn]) -> Iterator[tuple[Rule, Rule]]:
    """Two pairs that follow each other, where their like in the other layers go the other way."""
    layers = {turn.layer for turn in turns}
    # A tensor that is in several pairs has no one turn.
    uses = indexed(turns, lambda turn: (turn.kind, turn.layer))
    turn_of = {key: own[0] for key, own in uses.items() if len(own) == 1}
    steps = [(a, b) for a, b in pairwise(turn_of.values()) if a.serial != b.serial]
    layer_by_layer = any(a.layer == b.layer for a, b in steps)
    for first, second, gap in dict.fromkeys((a.kind, b.kind, b.layer - a.layer) for a, b in steps):
        ends = ((turn_of.get((first, n)), turn_of.get((second, n + gap))) for n in layers)
        pairs = [(a, b) for a, b in ends if a and b and a.serial != b.serial]
        kept = [(a.rule, b.rule) for a, b in pairs if a.serial < b.serial]
        # With two layers or stages, a step back has no like to be compared with.
        one_list = _list_of(first) == _list_of(second)
        lone_step_back = len(pairs) == 1 and gap == -1 and one_list and layer_by_layer
        if lone_step_back or 2 * len(kept) <= len(pairs):
            yield from kept


def _overlapping_ends(turns: Sequence[_Turn]) -> Iterator[tuple[Rule, Rule]]:
    """Where one list follows another, but for its first layer, which precedes the other's last."""
    runs = [list(run) for _, run in groupby(turns, lambda turn: _list_of(turn.kind))]
    for four in zip(runs, runs[1:], runs[2:], runs[3:], strict=False):
        lists = [_list_of(run[0].kind) for run in four]
        is_long = [len({turn.layer for turn in run}) > 1 for run in four]
        if lists[:2] == lists[2:] and is_long == [True, False, False, True]:
            yield four[1][-1].rule, four[2][0].rule


def _list_of(kind: str) -> str:
    return kind.partition("#")[0]


def _places(name: str) -> Iterator[Place]:
    numbers: tuple[int, ...] = ()
    for number in islice(DIGITS.finditer(name), MOST_NUMBERS):
        numbers += (int(number[0]),)
        start = name[: number.end()]
        yield Place(numbers, start, DIGITS.sub("#", start))


def _is_regrouping(moves: Sequence[Move], places_in_series: int) -> bool:
    """Whether one side's run of layers is cut into stages on the other, each counted anew."""
    ours, theirs = ({m.actual.numbers for m in moves}, {m.expected.numbers for m in moves})
    stages, old_stages = (len({numbers[:-1] for numbers in side}) for side in (ours, theirs))
    if old_stages == 1:
        # A series of which these are the lesser part counts modules, as in fc1 and fc2.
        return 1 < stages < len(ours) <= len(theirs) and 2 * len(ours) > places_in_series
    # Serial numbers need not follow a number that only names a module, as in w1, w3, w2.
    name = moves[0].expected.name
    is_counted = any(number.end() == len(name) for number in COUNTER.finditer(name))
    return stages == 1 and old_stages < len(theirs) == len(ours) and is_counted


def _is_list(moves: Sequence[Move]) -> bool:
    """Whether these are indices, as in `norms.3`, that follow a run of EXPECTED's layers.

    Keras and Paddle count each class of layer by itself, as in `dense_3`, from any number on.
    """
    layers = {move.expected.numbers[0] for move in moves}
    return (
        len(moves[0].actual.numbers) == len(moves[0].expected.numbers) == 1
        and moves[0].actual.series.endswith((".#", "/#"))
        and len(set(map(_offset, moves))) == 1
        and len(layers) == max(layers) - min(layers) + 1
    )


def _offset(move: Move) -> int:
    return move.actual.numbers[0] - move.expected.numbers[0]
