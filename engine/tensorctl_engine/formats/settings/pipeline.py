"""What a tokenizer.json does to text before and after its vocabulary, under one spelling each."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

_LONGEST_OPTION = 400
# Older files leave these out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ByteLevel": {"use_regex": True},
    "Metaspace": {"replacement": "▁", "prepend_scheme": "always", "split": True},
    "Split": {"behavior": "Isolated", "invert": False},
    "BertNormalizer": {"clean_text": True, "handle_chinese_chars": True},
}
# They change offsets into the text, or nothing, but never an id.
_IRRELEVANT = ("type", "trim_offsets", "str_rep")


class Step(NamedTuple):
    type: str
    options: dict[str, Any]  # but for those that are at their defaults

    def __str__(self) -> str:
        def text(value: Any) -> str:
            whole = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            return whole if len(whole) <= _LONGEST_OPTION else f"{len(whole):,} characters"

        options = ", ".join(f"{key}={text(value)}" for key, value in self.options.items())
        return f"{self.type}({options})" if options else self.type


class Slot(NamedTuple):
    """One place in the sequence of ids that a text, or a pair of texts, becomes."""

    content: int | str  # a special token's id, or "A" or "B" for a text
    segment: int = 0


class Pipeline(NamedTuple):
    normalising: list[Step]
    splitting: list[Step]
    decoding: list[Step]
    single: list[Slot]
    pair: list[Slot]
    lookup: dict[str, Any]  # how the vocabulary is applied, such as `byte_fallback`
    limits: dict[str, Any]  # how it pads and cuts a text, in the words of tokenizer_config.json

    @property
    def steps(self) -> list[Step]:
        return [*self.normalising, *self.splitting]

    @property
    def is_byte_level(self) -> bool:
        return any(step.type == "ByteLevel" for step in self.steps)

    def flags(self) -> dict[str, bool]:
        """What it comes to, in the words of tokenizer_config.json."""
        types = [step.type for step in self.steps]

        def has(option: str) -> bool:
            return any(step.options.get(option) is True for step in self.steps)

        marks_start = (
            step.type == "Metaspace" and step.options.get("prepend_scheme") != "never"
            for step in self.splitting
        )
        return {
            "add_bos_token": self.single[0].content != "A",
            "add_eos_token": self.single[-1].content != "A",
            "add_prefix_space": has("add_prefix_space") or "Prepend" in types or any(marks_start),
            "do_lower_case": has("lowercase") or "Lowercase" in types,
            "strip_accents": has("strip_accents") or "StripAccents" in types,
        }


def pipeline_of(fields: dict[str, Any]) -> Pipeline:
    """`fields` is a tokenizer.json. One of the wrong form raises one of Python's own errors."""
    normalising = list(_steps(fields.get("normalizer")))
    splitting = list(_steps(fields.get("pre_tokenizer")))
    if Step("Replace", {"content": "▁", "pattern": {"String": " "}}) in normalising:
        splitting = [s for s in splitting if s.options.get("pattern") != {"String": " "}]
    decoding = [
        Step(step.type, {}) if step.type == "ByteLevel" else step
        for step in _steps(fields.get("decoder"))
    ]
    single, pair = [Slot("A")], [Slot("A"), Slot("B", 1)]
    for step in _steps(fields.get("post_processor")):
        if step.type != "ByteLevel":
            single, pair = _templates(step)
    model = fields["model"]
    lookup = {key: model[key] for key in sorted(model) if key not in ("type", "vocab", "merges")}
    lookup = {key: value for key, value in lookup.items() if value or key == "unk_id"}
    pipeline = Pipeline(normalising, splitting, decoding, single, pair, lookup, _limits(fields))
    for key in ("unk_token", "fuse_unk") if pipeline.is_byte_level else ():
        lookup.pop(key, None)  # every byte has a token
    return pipeline


def _limits(fields: dict[str, Any]) -> dict[str, Any]:
    padding, cutting = fields.get("padding") or {}, fields.get("truncation") or {}
    stated = {
        "padding_side": padding.get("direction", "").lower(),
        "truncation_side": cutting.get("direction", "").lower(),
        "model_max_length": cutting.get("max_length"),
    }
    return {key: value for key, value in stated.items() if value}


def _steps(stated: dict[str, Any] | None) -> Iterator[Step]:
    if stated is None:
        return
    kind = str(stated["type"])
    options = {key: stated[key] for key in sorted(stated) if key not in _IRRELEVANT}
    if kind == "Sequence":
        (members,) = options.values()
        for member in members:
            yield from _steps(member)
        return
    if kind == "Metaspace" and options.pop("add_prefix_space", True) is False:
        options["prepend_scheme"] = "never"
    if kind == "BertNormalizer" and options.get("strip_accents") is None:
        options["strip_accents"] = options.get("lowercase", True)
    defaults = _DEFAULTS.get(kind, {})
    yield Step(kind, {k: v for k, v in options.items() if v != defaults.get(k, False)})


def _templates(step: Step) -> tuple[list[Slot], list[Slot]]:
    if step.type == "TemplateProcessing":
        single, pair = (_slots(step.options, which) for which in ("single", "pair"))
        return single or [Slot("A")], pair
    first, last = Slot(step.options["cls"][1]), Slot(step.options["sep"][1])
    single = [first, Slot("A"), last]
    if step.type == "RobertaProcessing":
        return single, [*single, last, Slot("B"), last]
    return single, [*single, Slot("B", 1), last._replace(segment=1)]


def _slots(options: dict[str, Any], which: str) -> list[Slot]:
    slots = []
    for piece in options[which]:
        ((kind, stated),) = piece.items()
        is_text = kind == "Sequence"
        contents = [stated["id"]] if is_text else options["special_tokens"][stated["id"]]["ids"]
        slots += [Slot(content, stated["type_id"]) for content in contents]
    return slots
