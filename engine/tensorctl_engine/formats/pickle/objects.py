"""The inert objects that stand for what a pickle describes.

A file decides how these nest, so none of them is ever hashed, compared or printed by value.
"""

from __future__ import annotations

from typing import Any

from tensorctl_engine.io.sources import ByteRange, ByteSource


class Global:
    """A class or function that the pickle names. It is never imported."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


class Call:
    """The result of a call that was never made, with everything that was then put into it."""

    __match_args__ = ("name", "args")
    __slots__ = ("args", "elements", "maker", "name", "pairs", "state")

    def __init__(self, maker: object, args: tuple[Any, ...] = ()) -> None:
        self.maker = maker
        self.name = maker.name if isinstance(maker, Global) else ""
        self.args = args
        self.state: Any = None
        self.pairs: list[tuple[Any, Any]] = []
        self.elements: list[Any] = []

    def __setitem__(self, key: object, value: object) -> None:
        self.pairs.append((key, value))

    def append(self, element: object) -> None:
        self.elements.append(element)

    def fields(self) -> dict[str, Any]:
        """The items whose keys are text."""
        return {key: value for key, value in self.pairs if isinstance(key, str)}


class Reference:
    """A persistent id: it points at something that is stored outside the pickle."""

    __match_args__ = __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target


class Payload(ByteRange):
    """A long run of bytes, or of UTF-8 text, that was left where it lies."""

    def __init__(self, source: ByteSource, start: int, size: int, *, is_text: bool) -> None:
        super().__init__(source, start, size)
        self.is_text = is_text


CONTAINERS = (Call, list, tuple, Reference)
DICT = Global("builtins.dict")
SET = Global("builtins.set")
