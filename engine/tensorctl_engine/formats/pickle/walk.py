"""Finding the tensors in a pickle's objects, and the values beside them, under dotted names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from tensorctl_engine.core.errors import LimitError
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.pickle.metadata import (
    Child,
    Plain,
    dotted,
    gather_metadata,
    gather_numbers,
    plain_value,
)
from tensorctl_engine.formats.pickle.numpy_arrays import objects_in
from tensorctl_engine.formats.pickle.objects import CONTAINERS, DICT, Call
from tensorctl_engine.io.validation import (
    MAX_NAME_LENGTH,
    MAX_NESTING,
    MAX_PICKLE_OBJECTS,
    MAX_REVISITED_ENTRIES,
    check_expansion,
    check_tensor_count,
)

# A nameless tensor, and the objects that hold its attributes.
Decoded = tuple[SavedTensor, list[Any]]
Decoder = Callable[[Any], Decoded | None]

_FEW_ENTRIES = 16
# Left out of names, so that a whole module reads like its state_dict.
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def read_objects(root: object, file: str, decode: Decoder) -> Checkpoint:
    walk = _Walk(file, decode)
    walk.visit(root, None)
    found = walk.found
    users = Counter(saved.storage_key for _, saved in found)
    stored: dict[object, int] = {}
    viewed = 0
    tensors = []
    for name, saved in found:
        if isinstance(saved.content, Tensor):
            stored[saved.storage_key] = saved.content.storage.nbytes
            viewed += saved.content.nbytes
        if name is None and len(found) > 1:  # a bare tensor, with others as its attributes
            name = "data"
        shared = saved.storage_key if users[saved.storage_key] > 1 else None
        tensors.append(saved._replace(name=name, storage_key=shared))
    check_expansion(viewed, sum(stored.values()), file)
    metadata = gather_metadata(root, walk.contents, file)
    return Checkpoint(tensors, metadata, numbers=gather_numbers(root, walk.contents, file))


class _Walk:
    """Depth first. An object is followed by every path to it, except those through itself."""

    def __init__(self, file: str, decode: Decoder) -> None:
        self.found: list[tuple[str | None, SavedTensor]] = []
        # By id: all that each object holds, where that is no tensor.
        self.contents: dict[int, list[Child] | Plain] = {}
        self._file = file
        self._decode = decode
        self._ancestors: set[int] = set()
        # By id, which is safe since the root keeps every object alive.
        self._seen: dict[int, tuple[SavedTensor | None, list[Child]]] = {}
        self._revisited = 0
        self._objects = 0
        self._absorbed: set[int] = set()

    def visit(self, node: object, name: str | None) -> bool:
        """Whether the object leads to a tensor, or back to an ancestor that might."""
        key = id(node)
        if key in self._ancestors:
            return True
        if key in self._seen:
            saved, children = self._seen[key]
            self._revisited += len(children)
        elif decoded := self._decode(node):
            saved, children = decoded[0], [(None, holder) for holder in decoded[1]]
        elif plain := plain_value(node, self._file):
            saved, children = None, []
            self.contents[key] = plain
        else:
            saved, children = None, list(islice(_children(node), MAX_PICKLE_OBJECTS + 1))
            self.contents[key] = children
            self._objects += len(children)
            self._count_shared_parts(node)
        self._seen[key] = saved, children
        if saved:
            self.found.append((name, saved))
        self._check_limits(name if saved else None)
        self._ancestors.add(key)
        fruitful = []
        for label, child in children:
            if isinstance(child, CONTAINERS) and self.visit(child, dotted(name, label)):
                fruitful.append((label, child))
        self._ancestors.remove(key)
        self._seen[key] = saved, fruitful
        return bool(saved or fruitful)

    def _count_shared_parts(self, node: object) -> None:
        """A call's arguments and state are searched as part of it, so once for each user."""
        if not isinstance(node, Call):
            return
        inner = node.state[:2] if isinstance(node.state, list | tuple) else ()
        for part in (node.args, node.state, *inner, *node.args[:1]):
            entries = part.pairs if isinstance(part, Call) else part
            if isinstance(entries, list | tuple) and len(entries) > _FEW_ENTRIES:
                self._revisited += len(entries) * (id(entries) in self._absorbed)
                self._absorbed.add(id(entries))

    def _check_limits(self, name: str | None) -> None:
        check_tensor_count(len(self.found), self._file)
        if len(self._ancestors) > MAX_NESTING:
            fault = f"nests its objects past the limit of {MAX_NESTING} levels"
        elif self._objects > MAX_PICKLE_OBJECTS:
            fault = f"is past the limit of {MAX_PICKLE_OBJECTS:,} objects"
        elif self._revisited > MAX_REVISITED_ENTRIES:
            fault = f"repeats its objects past the limit of {MAX_REVISITED_ENTRIES:,} entries"
        elif name and len(name) > MAX_NAME_LENGTH:
            fault = f"names a tensor past the limit of {MAX_NAME_LENGTH:,} characters"
        else:
            return
        raise LimitError(f"{self._file} {fault}; save a flat dict of the tensors")


def _children(node: object) -> Iterator[Child]:
    if isinstance(node, list | tuple):
        yield from _numbered(node)
    elif objects := objects_in(node):
        yield None, objects
    elif isinstance(node, Call):
        yield from _contents(node)


def _numbered(values: list[Any] | tuple[Any, ...], prefix: str = "") -> Iterator[Child]:
    for position, value in enumerate(values):
        yield f"{prefix}{position}", value


def _contents(call: Call) -> Iterator[Child]:
    items, args, state = call.pairs, call.args, call.state
    match call:
        case Call("collections.OrderedDict", (list(rows),)) if all(map(_is_pair, rows)):
            items, args = [*rows, *items], ()  # as Python 2 saved it
        case Call("torch.jit._pickle.restore_type_tag", (value, str())):  # a TorchScript dict
            args = (value,)
    match state:
        case (None | Call(), Call()):  # __dict__ and __slots__
            attributes = [pair for part in state if part for pair in part.pairs]
            if all(_is_dict(part) for part in state if part):
                items, state = [*attributes, *items], None
        case Call() if _is_dict(state):
            items, state = [*state.pairs, *items], None
    # A dict with attribute access saves each value twice, and a model's output three times.
    listed: set[tuple[str | None, int]] = set()
    for position, (key, value) in enumerate(items):
        label = _label(key, position)
        if (label, id(value)) not in listed:
            listed.add((label, id(value)))
            yield label, value
        if isinstance(key, CONTAINERS):
            yield f"keys.{position}", key
    yield from _numbered(call.elements)
    if len(args) == 1 and not items and not call.elements and state is None:
        yield None, args[0]
    else:
        named = {identity for _, identity in listed}
        numbered = _numbered(args, "args." if items or call.elements or state else "")
        yield from (child for child in numbered if id(child[1]) not in named)
    if state is not None:
        yield None, state
    if isinstance(call.maker, CONTAINERS):
        yield "maker", call.maker


def _is_dict(node: object) -> bool:
    return isinstance(node, Call) and node.maker is DICT


def _is_pair(row: object) -> bool:
    return isinstance(row, list | tuple) and len(row) == 2


def _label(key: object, position: int) -> str | None:
    """A key as part of a name. One with no text of its own, such as a tensor, gives its place."""
    match key:
        case str() if key in _MODULE_TABLES:
            return None
        case str() | int() | float() | None:
            return str(key)
        case bytes():
            return key.decode("utf-8", "backslashreplace")
        case Call(_, (str() | int() as value,)) | Call("_codecs.encode", (str(value), _)):
            return str(value)  # a member of an enum, or bytes under protocol 2
        case tuple() if len(key) <= _FEW_ENTRIES and all(
            isinstance(part, str | int | float) for part in key
        ):
            return ".".join(map(str, key))
    return str(position)
