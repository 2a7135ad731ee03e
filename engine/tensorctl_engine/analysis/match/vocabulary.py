"""What the words in tensors' names mean, so that `wq`, `query` and `q_proj` are one thing."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tensorctl_engine.analysis.match.names import words_of

# Each meaning, and the ways to spell it. They apply in this order, to words parted by spaces.
_SPELLINGS = {
    "norm": r"(layer|rms|batch|group) ?norm(alization)?|normalization|layrnorm|ln|bn",
    "attn": r"(self )?(attention|attn)|att|mha|sa",
    "cross attn": r"(enc dec|encoder) attn|crossattention|xattn",
    "ffn": r"dense relu dense|feed ?forward|mlp|ffw|ff",
    "q k v headwise": r"query key value|linear qkv",
    "q k v": r"w?qkv|c attn|w pack|(?<=attn )in proj",
    "k v": r"kv",
    "q": r"query|wq",
    "k": r"key|wk",
    "v": r"value|wv",
    "loradown": r"lora (a|down)",
    "loraup": r"lora (b|up)",
    "gate": r"wi 0",
    "up": r"wi 1",
    "head": r"lm head|embed out|unembed|classifier|logits|^proj out|^(\w+ )?output(?= weight$|$)",
    "out": r"o|wo|output",
    "embed": r"embeddings?|embedder|embd|emb",
    "token embed": r"wte|^(model )?shared(?= weight$| embed$|$)",
    "position embed": r"wpe",
    "token": r"tokens|tok|words?",
    "position": r"positions|positional|pos",
    "final norm": r"norm f|norm final",
    "encoder": r"enc",
    "decoder": r"dec",
    "recurrent": r"hh",
    "weight": r"kernel|gamma|scale|vars 0|w( 0)?$",
    "bias": r"beta|vars 1|b( 0)?$",
    "variance": r"vars 3|var|exp avg sq|nu|moment 2",
    "mean": r"vars 2|exp avg|mu|moment 1",
}
_PATTERNS = [
    (re.compile(rf"(?<!\S)(?:{spellings})(?!\S)"), meaning)
    for meaning, spellings in _SPELLINGS.items()
]
# The meanings that say what a tensor does. Other words, such as "dense", can agree by chance.
ROLES = frozenset(
    {"q", "k", "v", "gate", "up", "down", "attn", "ffn", "cross", "encoder", "decoder"}
    | {"embed", "token", "position", "head", "weight", "bias", "mean", "variance"}
    | {"recurrent", "loradown", "loraup"}
)
_FUSED_ROLES = ("q", "k", "v", "gate", "up")
_PLURAL = re.compile(r"\b(q|k|v|out|gate|up|down|norm|attn|attention|mlp|ffn)s\b")
_NUMBERED_NORM = re.compile(r"# norm ([0-9]+)")


class Vocabulary:
    """The meanings of one side's names, some of which depend on its other names.

    `kinds` has each name with `#` for the numbers of its layers.
    """

    def __init__(self, kinds: Iterable[str]) -> None:
        self._spelled = {kind: _spelled(kind) for kind in set(kinds)}
        norms = [text for text in self._spelled.values() if "norm" in text]
        self._respellings = _norm_respellings(norms)
        if any(" w 3" in text for text in self._spelled.values()):
            # Models differ in which of w2 and w3 projects down, so those mean only themselves.
            self._respellings |= {" w 1": " gate", " w 2": " wtwo", " w 3": " wthree"}
        self._meanings: dict[str, tuple[str, ...]] = {}

    def meanings(self, kind: str, part: int = 0, parts: int = 1) -> frozenset[str]:
        """The meanings of a kind of tensor, or of one of the `parts` that it is sliced into."""
        if kind not in self._meanings:
            text = self._spelled[kind]
            for old, new in self._respellings.items():
                text = text.replace(old, new)
            self._meanings[kind] = tuple(filter(str.isalpha, text.split()))
        words = self._meanings[kind]
        fused = [word for word in words if word in _FUSED_ROLES]
        if len(fused) == parts > 1:
            return frozenset(words).difference(fused) | {fused[part]}
        return frozenset(words)


def _spelled(kind: str) -> str:
    text = _PLURAL.sub(r"\1", " ".join(words_of(kind)))
    for pattern, meaning in _PATTERNS:
        text = pattern.sub(meaning, text)
    return text


def _norm_respellings(norms: list[str]) -> dict[str, str]:
    """A layer's two norms are named for what they serve: its attention, or its MLP."""
    respellings = {
        "# input norm": "# input attn norm",
        "# norm before": "# attn norm",
        "# norm after": "# ffn norm",
        "# final norm": "# ffn norm",
    }
    has_first = any("input norm" in text or "pre attn" in text for text in norms)
    if has_first and not any("ffn" in text for text in norms):
        respellings["post attn norm"] = "post ffn norm"
    numbers = sorted({int(number) for text in norms for number in _NUMBERED_NORM.findall(text)})
    if len(numbers) == 2:
        respellings[f"# norm {numbers[0]}"] = "# attn norm"
        respellings[f"# norm {numbers[1]}"] = "# ffn norm"
    return respellings


def comes_first(meanings: frozenset[str]) -> bool:
    """Whether a tensor outside the layers, with these meanings, is used before them."""
    early = {"embed", "stem", "patch", "first", "init", "input", "in", "pre"}
    return not meanings.isdisjoint(early)


def comes_last(meanings: frozenset[str]) -> bool:
    """Whether a tensor outside the layers, with these meanings, is used after them."""
    late = {"head", "pooler", "final", "last", "post", "out", "norm"}
    return not comes_first(meanings) and not meanings.isdisjoint(late)


def is_fused(meanings: frozenset[str]) -> bool:
    """Whether a tensor holds several others one after another, as `gate_up_proj` does."""
    return len(meanings.intersection(_FUSED_ROLES)) > 1 and "headwise" not in meanings


def is_table(meanings: frozenset[str]) -> bool:
    """Whether a matrix is looked up and not multiplied by, and so has one layout everywhere."""
    tables = {"embed", "position", "table", "mask", "relative"}
    products = {"proj", "projection", "linear", "dense", "fc", "ffn"}
    return not meanings.isdisjoint(tables) and meanings.isdisjoint(products)
