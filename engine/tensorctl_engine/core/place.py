"""Places as values: parsed from any framework's spelling, and compared without hardware."""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorctl_engine.core.errors import UsageError, suggestion

_UNNUMBERED_KINDS = ("cpu", "gpu_pinned", "meta")
_NUMBERED_KINDS = (
    *("gpu", "sim", "xpu", "npu", "mps", "ipu", "hpu", "xla", "tpu"),
    *("mlu", "mtia", "hip", "dcu", "gcu", "musa", "vulkan", "privateuseone"),
)
_KINDS = _UNNUMBERED_KINDS + _NUMBERED_KINDS
_ALIASES = {
    "cuda": "gpu",
    "pinned": "gpu_pinned",
    "cudapinned": "gpu_pinned",
    "cuda_pinned": "gpu_pinned",
    "tfrtcpu": "cpu",
}

# What frameworks print, once lower-cased and stripped of spaces, quotes and module names.
_SPELLINGS = (
    r"(?P<kind>[a-z_-]+)(?::(?P<index>[0-9]+))?",
    r"(?:place|device|customplace)\((?:type=)?(?P<kind>[a-z_]+)"
    r"(?:(?::|,|,index=)(?P<index>[0-9]+))?\)",
    r"(?P<kind>[a-z]+)(?:place|device)\((?:id=)?(?P<index>[0-9]+)?\)",
    r"<(?P<kind>cuda)device(?P<index>[0-9]+)>",
)


class _Fields(NamedTuple):
    kind: str
    number: int


class Place(_Fields):
    """Where a tensor's memory is: a `kind`, and the `number` of the card where it has one."""

    __slots__ = ()

    def __new__(cls, kind: str, number: int = 0) -> Place:
        word = kind.lower().replace("-", "_")
        kind = _ALIASES.get(word, word)
        if kind not in _KINDS:
            raise UsageError(f"unknown place '{word}'; {suggestion(word, [*_KINDS, *_ALIASES])}")
        if number < 0 or (number and kind in _UNNUMBERED_KINDS):
            raise UsageError(f"there is no place {kind}:{number}; write {Place(kind)}")
        return super().__new__(cls, kind, number)

    @classmethod
    def parse(cls, spelling: object) -> Place:
        """Read a place from text, or from a framework's device object by way of its text."""
        if isinstance(spelling, Place):
            return spelling
        text = re.sub(r"""[\s'"]""", "", str(spelling)[:200].lower())
        text = re.sub(r"^(?:[a-z_]+\.)+", "", text)
        for pattern in _SPELLINGS:
            if match := re.fullmatch(pattern, text):
                return cls(match["kind"], int(match["index"] or 0))
        guess = re.sub(r"^([a-z]+)([0-9]+)$", r"\1:\2", text)
        usual = ["cpu", "gpu:0", "gpu:1", "cuda:0", "cuda:1", "gpu_pinned", "sim:0", "sim:1"]
        raise UsageError(f"unknown place '{spelling}'; {suggestion(guess, usual)}")

    @property
    def on_host(self) -> bool:
        """Whether the CPU can address this place's memory."""
        return self.kind in ("cpu", "gpu_pinned")

    def __str__(self) -> str:
        return self.kind if self.kind in _UNNUMBERED_KINDS else f"{self.kind}:{self.number}"

    def __repr__(self) -> str:
        return f"Place({self})"


CPU = Place("cpu")
PINNED = Place("gpu_pinned")
USUAL_PLACES = (CPU, PINNED, Place("gpu"), Place("sim", 0), Place("sim", 1))
