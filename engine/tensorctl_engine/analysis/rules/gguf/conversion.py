"""The rules that take an original's tensors to those of its GGUF."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorctl_engine.analysis.diff.pairing import Named, seen_by
from tensorctl_engine.analysis.rules.gguf.architectures import (
    ARCHITECTURES,
    FUSED,
    UNUSED_EVERYWHERE,
    Convention,
)
from tensorctl_engine.analysis.rules.gguf.names import Destination, destination
from tensorctl_engine.analysis.rules.gguf.sizes import Sizes
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.formats.checkpoint import Undecodable

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
_FUSED_INTO = {part: fused for fused, parts in FUSED.items() for part in parts}


class Source(NamedTuple):
    """A tensor of the original side."""

    name: str
    weight: str  # its own name, or for an adapter's factor that of the weight which it changes
    lora_factor: str | None = None  # "a" or "b"
    transposed: bool = False


# The rules that fill one tensor of the GGUF, or one expert of it, from one source, end to end.
Pieces = list[Rule]


class Conversion:
    """`in_gguf` and `original` are the two sides' tensors. The GGUF is each rule's ACTUAL."""

    def __init__(self, in_gguf: Named, original: Named, sizes: Sizes) -> None:
        self._in_gguf, self._original, self._sizes = in_gguf, original, sizes
        self._architecture = ARCHITECTURES[sizes.architecture]
        layers = sizes.config.get("num_hidden_layers")
        self._layers = layers if type(layers) is int else None
        self._blocks = {name.split(".")[1] for name in in_gguf if name.startswith("blk.")}
        self._planned: dict[tuple[str, int | None], list[Pieces]] = defaultdict(list)
        self.unused: list[str] = []  # the original's tensors that no runtime needs
        self.notes: list[str] = []

    def add(self, source: Source) -> None:
        """Plan where one tensor of the original goes, or note that it is unused."""
        goes_to = destination(self._sizes.architecture, source.weight, self._layers)
        if self._is_unused(goes_to):
            self.unused.append(source.name)
            return
        if source.name in self._in_gguf:  # the original has a GGUF's names, and so its conventions
            return
        by_target: dict[str, Pieces] = defaultdict(list)
        for convention in self._conventions(source, goes_to):
            target = goes_to.name
            if convention.target:
                target = f"blk.{goes_to.layer}.{convention.target}"
            if target and source.lora_factor:
                target += f".lora_{source.lora_factor}"
            if target and self._holder_of(target):
                by_target[target].append(self._rule(source, target, convention, goes_to))
        for target, pieces in by_target.items():
            self._planned[target, goes_to.expert].append(pieces)

    def rules(self, count_tokens: Callable[[], int | None]) -> list[Rule]:
        """Each joins two tensors. `count_tokens` reads the original's tokenizer, if it has one."""
        rules = [
            rule
            for (target, expert), sources in self._planned.items()
            for pieces in sources
            for rule in self._placed(target, expert, pieces)
        ]
        rules = [*(rule for rule in rules if rule.actual in self._in_gguf), *self._ties(rules)]
        if self._architecture.trims_vocabulary:
            return [self._trimmed(rule, count_tokens) for rule in rules]
        return rules

    def _is_unused(self, goes_to: Destination) -> bool:
        if goes_to.respelled.startswith("pooler.") and "classifier.weight" in self._original:
            self.notes.append("the classifier reads the pooler's output, so a GGUF needs it too")
            return False
        patterns = (*UNUSED_EVERYWHERE, *self._architecture.unused)
        # Blocks past the last layer predict further tokens, and a runtime can do without them.
        is_spare_block = (
            goes_to.respelled.startswith("model.layers.")
            and self._layers is not None
            and goes_to.layer is not None
            and goes_to.layer >= self._layers
            and str(goes_to.layer) not in self._blocks
        )
        return is_spare_block or any(re.search(each, goes_to.respelled) for each in patterns)

    def _conventions(self, source: Source, goes_to: Destination) -> list[Convention]:
        found = [
            convention
            for convention in self._architecture.conventions
            if re.search(convention.of, goes_to.respelled)
            and source.lora_factor in (None, convention.lora_factor)
        ]
        as_it_is = Convention(of="", rearrange="a b -> b a" if source.transposed else None)
        return found or [as_it_is]

    def _holder_of(self, target: str) -> str | None:
        """The tensor that holds `target`: itself, or one that it is fused into."""
        if target in self._in_gguf or target in (_EMBEDDING, _OUTPUT):
            return target
        fused = _with_kind(target, _FUSED_INTO.get(_kind(target), ""))
        return fused if fused in self._in_gguf else None

    def _rule(
        self, source: Source, target: str, convention: Convention, goes_to: Destination
    ) -> Rule:
        operations = self._architecture.operations
        operation = next((op for of, op in operations if re.search(of, goes_to.respelled)), None)
        sizes, take = self._sizes, convention.take
        if take:
            rows = self._shape(source.name)[-2:-1] or (0,)
            take = take.replace("{middle}", str(rows[0] // 2)).format_map(sizes)
        shape = [sizes[each] if isinstance(each, str) else each for each in convention.shape or ()]
        return Rule(
            actual=target,
            expected=source.name,
            expected_slice=None if take == "0:" else take,
            rearrange=convention.rearrange,
            sizes=tuple((axis, sizes[axis]) for axis in convention.sizes),
            operation=operation,
            expected_shape=tuple(shape) or None,
            # Positions before the first are never looked up.
            padded=target == "position_embd.weight" and take not in (None, "0:"),
        )

    def _placed(self, target: str, expert: int | None, pieces: Pieces) -> Iterator[Rule]:
        """The pieces, each with the slice of the GGUF's tensor that it fills."""
        holder = self._holder_of(target)
        assert holder is not None
        if expert is not None and expert >= self._rows(holder, in_gguf=True):
            return
        before = [] if expert is None else [str(expert)]
        if holder == target and len(pieces) == 1:
            yield pieces[0]._replace(actual_slice=", ".join(before) or None)
            return
        # The rows of a stack of experts are its second axis.
        axis = int(expert is None and _kind(target).endswith("_exps"))
        before += [":"] * axis
        start = 0
        if holder != target:
            parts = FUSED[_kind(holder)]
            for part in parts[: parts.index(_kind(target))]:
                if not (earlier := self._planned.get((_with_kind(target, part), expert))):
                    return
                start += sum(self._length(rule, axis) for rule in earlier[0])
        for rule in pieces:
            stop = start + self._length(rule, axis)
            yield rule._replace(actual=holder, actual_slice=", ".join([*before, f"{start}:{stop}"]))
            start = stop

    def _length(self, rule: Rule, axis: int) -> int:
        try:
            return seen_by(rule, self._original[rule.expected]).tensor.shape[axis]
        except (UsageError, IndexError) as error:
            raise UsageError(f"{rule.expected} does not fit its model's sizes: {error}") from None

    def _ties(self, rules: list[Rule]) -> Iterator[Rule]:
        """A side that has no output matrix uses its embedding for one."""
        embeddings = [rule for rule in rules if rule.actual == _EMBEDDING]
        outputs = [rule for rule in rules if rule.actual == _OUTPUT]
        if _OUTPUT not in self._in_gguf and _EMBEDDING in self._in_gguf:
            yield from (rule._replace(actual=_EMBEDDING, if_unpaired=True) for rule in outputs)
        elif _OUTPUT in self._in_gguf and embeddings and not (outputs or _OUTPUT in self._original):
            yield embeddings[0]._replace(actual=_OUTPUT, if_unpaired=True)

    def _trimmed(self, rule: Rule, count_tokens: Callable[[], int | None]) -> Rule:
        if rule.actual not in (_EMBEDDING, _OUTPUT):
            return rule
        kept, rows = self._rows(rule.actual, in_gguf=True), self._rows(rule.expected)
        if 0 < kept < rows and kept >= (count_tokens() or rows):
            return rule._replace(expected_slice=f":{kept}", padded=True)
        return rule

    def _rows(self, name: str, *, in_gguf: bool = False) -> int:
        return next(iter(self._shape(name, in_gguf=in_gguf)), 0)

    def _shape(self, name: str, *, in_gguf: bool = False) -> tuple[int, ...]:
        content = (self._in_gguf if in_gguf else self._original)[name].content
        return (content.shape or ()) if isinstance(content, Undecodable) else content.shape


def _kind(name: str) -> str:
    """Such as attn_q, for blk.3.attn_q.weight."""
    found = re.fullmatch(r"blk\.[0-9]+\.(\w+)\.(?:weight|bias)", name)
    return found[1] if found else ""


def _with_kind(name: str, kind: str) -> str:
    return name.replace(f".{_kind(name)}.", f".{kind}.")
