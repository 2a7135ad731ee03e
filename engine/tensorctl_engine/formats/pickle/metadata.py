"""What a pickle holds beside its tensors: numbers and strings, and blobs by size and hash."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.checkpoint import Blob, MetadataValue
from tensorctl_engine.formats.pickle.numpy_arrays import bytes_in, scalar_value
from tensorctl_engine.formats.pickle.objects import CONTAINERS, Call, Global, Payload
from tensorctl_engine.formats.settings.numbers import CLASS_LABEL, as_numbers, plain_number
from tensorctl_engine.io.validation import MAX_NAME_LENGTH, MAX_NESTING, MAX_PICKLE_STEPS

# A label of None adds nothing to the name.
Child = tuple[str | None, Any]

_MAX_LISTED = 10_000
_MAX_LIST_LENGTH = 16
_MAX_DICT_LENGTH = 1000
# PyTorch notes each module's version beside a state_dict, and Paddle the names that it made up.
_BOOKKEEPING = {
    "_metadata": "collections.OrderedDict",
    "StructuredToParameterName@@": "builtins.dict",
}


class Plain(NamedTuple):
    """An object that stands for one value."""

    value: MetadataValue
    numbers: Array | None = None  # the same in full, where it is nothing but numbers


def dotted(name: str | None, label: str | None) -> str | None:
    return name if label is None else label if name is None else f"{name}.{label}"


def plain_value(node: object, file: str) -> Plain | None:
    """A NumPy scalar, bytes as protocol 2 writes them, a set, or a long list of plain values."""
    if (number := scalar_value(node, file)) is not None:
        shown = plain_number(number)
        return Plain(str(shown) if isinstance(shown, complex) else shown, as_numbers(number))
    match node:
        case Call("_codecs.encode", (str() | Payload(), "latin1")):
            return Plain(Blob.of(bytes_in([node], file)))
        case Call("builtins.set" | "builtins.frozenset", args, elements=members):
            members = args[0] if args and isinstance(args[0], list) else members
            if _all_short(members):  # sorted, as each process has an order of its own
                texts = sorted(repr(member) for member in members)
                is_short = len(texts) <= _MAX_LIST_LENGTH
                listing = f"{{{', '.join(texts)}}}" if is_short else _digest(iter(texts))
                return Plain(listing, as_numbers(sorted(members, key=repr)))
        case list() | tuple() if len(node) > _MAX_LIST_LENGTH and _all_short(node):
            return Plain(_digest(map(repr, node)), as_numbers(node))
    return None


def gather_metadata(
    root: object, contents: Mapping[int, list[Child] | Plain], file: str
) -> dict[str, MetadataValue]:
    """Every value under its name. Past a limit, one last entry is a hash of all the others."""
    values = _Values(contents, file).under(root, None)
    metadata: dict[str, MetadataValue] = {}
    for count, (name, value) in enumerate(islice(values, _MAX_LISTED)):
        metadata[f"{name}#{count}" if name in metadata else name] = value
    if len(metadata) == _MAX_LISTED:
        metadata["..."] = _digest(map(repr, values))
    return metadata


def gather_numbers(
    root: object, contents: Mapping[int, list[Child] | Plain], file: str
) -> dict[str, Array]:
    """Each number, and each list of nothing else, under its name."""
    numbers: dict[str, Array] = {}
    for count, (name, values) in enumerate(_Values(contents, file).numbers_under(root, None)):
        numbers[f"{name}#{count}" if name in numbers else name] = values
    return numbers


class _Values:
    def __init__(self, contents: Mapping[int, list[Child] | Plain], file: str) -> None:
        self._contents = contents
        self._file = file
        self._ancestors: set[int] = set()
        self._seen: set[int] = set()
        self._blobs: dict[int, Blob] = {}
        # Objects that are reached again can grow exponentially, so they are listed only at first.
        self._repeats_left = 10 * _MAX_LISTED
        self._listed = 0

    def under(self, node: object, name: str | None) -> Iterator[tuple[str, MetadataValue]]:
        key, name = id(node), name and name[:MAX_NAME_LENGTH]
        if not isinstance(node, CONTAINERS):
            yield name or "", self._value(node)
        elif isinstance(children := self._contents.get(key), Plain):
            yield name or "", children.value
        elif children and self._may_enter(key, len(children)):
            if len(children) > _MAX_DICT_LENGTH and _all_short([child for _, child in children]):
                yield name or "", _digest(map(repr, children))
                return
            if isinstance(node, Call) and _is_module(node, children):
                yield dotted(name, CLASS_LABEL) or "", node.name.rpartition(".")[2]
            for label, child in self._inside(key, children):
                yield from self.under(child, dotted(name, label))

    def numbers_under(self, node: object, name: str | None) -> Iterator[tuple[str, Array]]:
        name, children = name and name[:MAX_NAME_LENGTH], self._contents.get(id(node))
        if (values := self._as_numbers(node)) is not None:
            yield name or "", values
            return
        if isinstance(children, Plain):  # a long list that has text or None among its numbers
            items = enumerate(node if isinstance(node, list | tuple) else ())
            children = [(str(at), item) for at, item in items if isinstance(item, int | float)]
        if children and self._may_enter(id(node), len(children)):
            for label, child in self._inside(id(node), children):
                if isinstance(child, int | float):
                    yield (dotted(name, label) or "")[:MAX_NAME_LENGTH], np.array(child)
                elif isinstance(child, CONTAINERS):
                    yield from self.numbers_under(child, dotted(name, label))

    def _as_numbers(self, node: object) -> Array | None:
        """A list of lists is left to be named row by row."""
        if isinstance(plain := self._contents.get(id(node)), Plain):
            return plain.numbers
        if not isinstance(node, list | tuple):
            return as_numbers(node)
        self._listed += len(node)
        if self._listed > MAX_PICKLE_STEPS:
            raise LimitError(f"{self._file} repeats its lists past the limit of 10 million entries")
        # NumPy's scalars are pickled as calls.
        items = [self._contents.get(id(item)) if type(item) is Call else item for item in node]
        return as_numbers([item.numbers if isinstance(item, Plain) else item for item in items])

    def _may_enter(self, key: int, entries: int) -> bool:
        if key in self._ancestors or len(self._ancestors) > MAX_NESTING:
            return False
        if key in self._seen:
            self._repeats_left -= entries
            return self._repeats_left >= 0
        self._seen.add(key)
        return True

    def _inside(self, key: int, children: list[Child]) -> Iterator[Child]:
        self._ancestors.add(key)
        for label, child in children:
            if not (isinstance(child, Call) and _BOOKKEEPING.get(label or "") == child.name):
                yield label, child
        self._ancestors.remove(key)

    def _value(self, node: Any) -> MetadataValue:
        if isinstance(node, Global):
            return node.name
        if not isinstance(node, bytes | Payload):
            value: MetadataValue = node
            return value
        if id(node) not in self._blobs:
            self._blobs[id(node)] = Blob.of([node] if isinstance(node, bytes) else node.chunks())
        return self._blobs[id(node)]


def _is_module(node: Call, children: list[Child]) -> bool:
    """PyTorch's modules, whole or scripted, all say whether they are training."""
    return node.state is not None and any(label == "training" for label, _ in children)


def _all_short(values: list[Any] | tuple[Any, ...]) -> bool:
    return set(map(type, values)) <= {type(None), bool, int, float, str, bytes}


def _digest(texts: Iterator[str]) -> Blob:
    return Blob.of(f"{text}\n".encode(errors="backslashreplace") for text in texts)
