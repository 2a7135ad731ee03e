"""Reading a pickle without importing, calling or hashing anything that it holds.

This builds on the standard library's Python unpickler. The C one allocates whatever a length
or memo index asks for, overflows its stack on a deeply nested key, and loads every array.
"""

from __future__ import annotations

import pickle
import re
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

from tensorctl_engine.core.errors import FileError, LimitError
from tensorctl_engine.formats.pickle.objects import DICT, SET, Call, Global, Payload, Reference
from tensorctl_engine.io.sources import ByteSource, open_stream
from tensorctl_engine.io.validation import (
    MAX_PICKLE_OBJECTS,
    MAX_PICKLE_STEPS,
    UnsupportedFormatError,
    cut_off,
    damaged,
)

# Longer bytes and text stay in the file.
_MAX_LOADED_BYTES = 4096
_STANDARD_STEPS: dict[int, Any] = pickle._Unpickler.dispatch
# What the standard library's steps raise on malformed input.
_MALFORMED = (
    *(pickle.UnpicklingError, struct.error, AttributeError),
    *(LookupError, OverflowError, TypeError, ValueError),
)


class Unpickler(pickle._Unpickler):
    """`load` reads the next pickle of a source. `references` gathers its persistent ids."""

    def __init__(self, source: ByteSource, start: int = 0) -> None:
        self.source = source
        self.stream = open_stream(source)
        self.stream.seek(start)
        super().__init__(self.stream, encoding="latin-1")  # Python 2 kept arrays in strings
        self.read = self.stream.read
        self.readline = partial(self.stream.readline, _MAX_LOADED_BYTES)
        self.references: list[Reference] = []
        self._calls = 0

    def load(self) -> Any:
        self.memo: dict[int, Any] = {}
        self.metastack: list[list[Any]] = []
        self.stack: list[Any] = []
        self.append = self.stack.append
        read, steps, stop = self.read, self._steps, pickle.STOP
        try:
            for _ in range(MAX_PICKLE_STEPS):
                if (code := read(1)) == stop:
                    return self._result()
                steps[code](self)
        except _MALFORMED:
            if (position := self.stream.tell()) >= self.source.size:
                raise self._ends_early() from None
            cause = f"its pickle makes no sense at byte {position:,}"
            raise damaged(self.source.name, cause) from None
        raise self._too_large(f"{MAX_PICKLE_STEPS:,} steps")

    def find_class(self, module: str, name: str, /) -> Global:
        if module.endswith("joblib.numpy_pickle"):  # it breaks off the pickle to write each array
            self._unsupported("a joblib file")
        # Python 2 and NumPy 1 have other names for the same modules.
        module = module.replace("__builtin__", "builtins").replace("numpy.core", "numpy._core")
        return Global(f"{module}.{name}")

    def persistent_load(self, pid: Any, /) -> Any:
        match pid:
            case ("module", Global() as module_class, *_):  # legacy PyTorch, with its source code
                return module_class
        self.references.append(Reference(pid))
        return self.references[-1]

    def _result(self) -> Any:
        if self.metastack or len(self.stack) != 1:
            raise damaged(self.source.name, "its pickle stops with objects left over")
        return self.stack[0]

    def _closed(self) -> bool:
        """Whether the file ends as a whole pickle does, so that a length in it must be wrong."""
        end = self.source.read(max(0, self.source.size - 3), 3)
        return bool(re.search(rb"(?s)(q.|[abesuR\x94])\.\Z", end))

    def _ends_early(self) -> FileError:
        if self._closed():
            return damaged(self.source.name, "its pickle asks for more bytes than it has")
        return cut_off(self.source.name, None, "inside its pickle")

    def _unsupported(self, what: str) -> NoReturn:
        raise UnsupportedFormatError(
            f"{self.source.name} is {what}, which tensorctl does not read; "
            "save its arrays with numpy.savez"
        )

    def _too_large(self, limit: str) -> LimitError:
        return LimitError(
            f"the pickle in {self.source.name} is past the limit of {limit}; "
            "save the tensors without the other objects"
        )

    def _instantiate(self, maker: object, args: Sequence[Any] = ()) -> None:
        self._calls += 1
        if self._calls > MAX_PICKLE_OBJECTS:
            raise self._too_large(f"{MAX_PICKLE_OBJECTS:,} objects")
        self.append(Call(maker, tuple(args)))

    def _call(self) -> None:
        args = self.stack.pop()
        if not isinstance(args, tuple):
            raise TypeError
        self._instantiate(self.stack.pop(), args)

    def _call_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self._call()
        self.stack[-1].append(keywords)

    def _set_state(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state  # only a Call has this slot

    def _frozen_set(self) -> None:
        _STANDARD_STEPS[pickle.LIST[0]](self)
        self._instantiate(SET, [self.stack.pop()])

    def _skip_frame_length(self) -> None:
        self.read(8)

    def _sized(self, width: int, is_text: bool) -> None:
        size = int.from_bytes(self.read(width), "little")
        if size <= _MAX_LOADED_BYTES:
            data = self.read(size)
            self.append(data.decode("utf-8", "surrogatepass") if is_text else data)
            return
        start = self.stream.tell()
        if start + size > self.source.size:
            match self.metastack:
                # A dict's key, and the array being filled.
                case [*_, [*_, str(key), Call()]] if not self._closed():
                    self.source.check_reaches(start + size, f"'{key}'")
            raise self._ends_early()
        self.stream.seek(start + size)
        self.append(Payload(self.source, start, size, is_text=is_text))

    # A step that is not listed is refused. Sets keep their members in a list, unhashed.
    _steps: ClassVar[dict[bytes, Callable[[Unpickler], None]]] = {
        **{
            getattr(pickle, name): _STANDARD_STEPS[getattr(pickle, name)[0]]
            for names in (
                "PROTO MARK POP POP_MARK BINPUT LONG_BINPUT MEMOIZE BINGET LONG_BINGET BINPERSID",
                "NONE NEWTRUE NEWFALSE INT BININT BININT1 BININT2 LONG LONG1 BINFLOAT",
                "SHORT_BINSTRING SHORT_BINBYTES SHORT_BINUNICODE GLOBAL STACK_GLOBAL OBJ",
                "EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST APPEND APPENDS SETITEM SETITEMS",
            )
            for name in names.split()
        },
        pickle.EMPTY_SET: lambda self: self._instantiate(SET),
        pickle.ADDITEMS: _STANDARD_STEPS[pickle.APPENDS[0]],
        pickle.FROZENSET: _frozen_set,
        pickle.NEXT_BUFFER: lambda self: self._unsupported("a pickle whose buffers lie elsewhere"),
        pickle.EMPTY_DICT: lambda self: self._instantiate(DICT),
        pickle.REDUCE: _call,
        pickle.NEWOBJ: _call,
        pickle.NEWOBJ_EX: _call_with_keywords,
        pickle.BUILD: _set_state,
        pickle.FRAME: _skip_frame_length,
        pickle.BINUNICODE: lambda self: self._sized(4, True),
        pickle.BINUNICODE8: lambda self: self._sized(8, True),
        pickle.BINSTRING: lambda self: self._sized(4, False),
        pickle.BINBYTES: lambda self: self._sized(4, False),
        pickle.BINBYTES8: lambda self: self._sized(8, False),
        pickle.BYTEARRAY8: lambda self: self._sized(8, False),
        pickle.LONG4: lambda self: self._sized(4, False),  # too large to be a size or a key
    }


def load_only_pickle(source: ByteSource) -> Any:
    """The object in a source that must hold one pickle and nothing more."""
    unpickler = Unpickler(source)
    root = unpickler.load()
    source.check_nothing_after(unpickler.stream.tell())
    return root
