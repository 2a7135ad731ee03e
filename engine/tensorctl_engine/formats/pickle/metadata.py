"""What a pickle holds beside its tensors: numbers and strings, and blobs by size and hash."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from tensorctl_engine.formats.checkpoint import Blob, MetadataValue
from tensorctl_engine.formats.pickle.numpy_arrays import bytes_in, scalar_value
from tensorctl_engine.formats.pickle.objects import CONTAINERS, Call, Global, Payload
from tensorctl_engine.io.validation import MAX_NAME_LENGTH, MAX_NESTING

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


def dotted(name: str | None, label: str | None) -> str | None:
    return name if label is None else label if name is None else f"{name}.{label}"


def plain_value(node: object, file: str) -> Plain | None:
    """A NumPy scalar, bytes as protocol 2 writes them, a set, or a long list of plain values."""
    if (number := scalar_value(node, file)) is not None:
        return Plain(str(number) if isinstance(number, complex) else number)
    match node:
        case Call("_codecs.encode", (str() | Payload(), "latin1")):
            return Plain(Blob.of(bytes_in([node], file)))
        case Call("builtins.set" | "builtins.frozenset", args, elements=members):
            members = args[0] if args and isinstance(args[0], list) else members
            if _all_short(members):  # sorted, as each process has an order of its own
                texts = sorted(repr(member) for member in members)
                is_short = len(texts) <= _MAX_LIST_LENGTH
                return Plain(f"{{{', '.join(texts)}}}" if is_short else _digest(iter(texts)))
        case list() | tuple() if len(node) > _MAX_LIST_LENGTH and _all_short(node):
            return Plain(_digest(map(repr, node)))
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


class _Values:
    def __init__(self, contents: Mapping[int, list[Child] | Plain], file: str) -> None:
        self._contents = contents
        self._file = file
        self._ancestors: set[int] = set()
        self._seen: set[int] = set()
        self._blobs: dict[int, Blob] = {}
        # Objects that are reached again can grow exponentially, so they are listed only at first.
        self._repeats_left = 10 * _MAX_LISTED

    def under(self, node: object, name: str | None) -> Iterator[tuple[str, MetadataValue]]:
        key, name = id(node), name and name[:MAX_NAME_LENGTH]
        if not isinstance(node, CONTAINERS):
            yield name or "", self._value(node)
        elif isinstance(children := self._contents.get(key), Plain):
            yield name or "", children.value
        elif children and key not in self._ancestors and len(self._ancestors) <= MAX_NESTING:
            if key in self._seen:
                self._repeats_left -= len(children)
                if self._repeats_left < 0:
                    return
            self._seen.add(key)
            if len(children) > _MAX_DICT_LENGTH and _all_short([child for _, child in children]):
                yield name or "", _digest(map(repr, children))
                return
            self._ancestors.add(key)
            for label, child in children:
                if not (isinstance(child, Call) and _BOOKKEEPING.get(label or "") == child.name):
                    yield from self.under(child, dotted(name, label))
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


def _all_short(values: list[Any] | tuple[Any, ...]) -> bool:
    return set(map(type, values)) <= {type(None), bool, int, float, str, bytes}


def _digest(texts: Iterator[str]) -> Blob:
    return Blob.of(f"{text}\n".encode(errors="backslashreplace") for text in texts)
