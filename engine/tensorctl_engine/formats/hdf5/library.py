"""All that calls h5py. It runs in the process that `helper.py` starts."""

from __future__ import annotations

import faulthandler
import io
import pickle
import re
import sys
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5l, h5o, h5t, h5z

from tensorctl_engine.core.blocks import BLOCK_ELEMENTS, block_shape
from tensorctl_engine.core.dtypes import BFLOAT16
from tensorctl_engine.core.errors import FileError, LimitError, TensorctlError
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.formats.checkpoint import Blob, MetadataValue, Undecodable
from tensorctl_engine.formats.hdf5.reader import Dataset, Listing
from tensorctl_engine.formats.pickle.numpy_arrays import stored_type
from tensorctl_engine.formats.settings.numbers import plain_number
from tensorctl_engine.io.sources import ByteSource, open_stream
from tensorctl_engine.io.validation import (
    MAX_NAME_LENGTH,
    MAX_NESTING,
    cut_off,
    damaged,
    stated_shape,
)

# Any other filter is a plugin.
_FILTERS = {
    *(h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_SZIP),
    *(h5z.FILTER_NBIT, h5z.FILTER_SCALEOFFSET, h5z.FILTER_LZF),
}
# The library unpacks a whole chunk at once.
_MAX_CHUNK_BYTES = 64 << 20
_MAX_ENTRIES = 1_000_000
_MAX_REPEATED_ENTRIES = 10_000
_MAX_SOFT_LINKS = 16  # in one path, as in the library
_MAX_TEXT_BYTES = 4096
# Chunks are small and lie mostly in order, and each request wakes the other process.
_READ_AHEAD_BYTES = 1 << 18


def serve() -> None:
    jobs: dict[str, Callable[..., object]] = {"listing": listing, "values": values}
    sys.stdout.buffer.write(b"!")
    sys.stdout.buffer.flush()
    while True:
        job, name, size, own, stall_seconds, arguments = pickle.load(sys.stdin.buffer)
        source = _Remote(name, size, stall_seconds)
        source.restart_clock()
        try:
            stream = open_stream(own or source)
            if job == "values" and not own:
                stream = io.BufferedReader(stream.detach(), _READ_AHEAD_BYTES)
            with h5py.File(stream, "r") as file:
                reply = "result", jobs[job](file, source, *arguments)
        except TensorctlError as error:
            reply = "error", error
        except Exception as error:  # h5py reports damage as almost any kind
            reply = "error", _refusal(name, str(error))
        _send(reply)


def _send(message: object) -> None:
    faulthandler.cancel_dump_traceback_later()
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _refusal(file: str, words: str) -> FileError:
    if ends := re.search(r"truncated file: eof = (\d+),.* stored_eof = (\d+)", words):
        return cut_off(file, int(ends[2]) - int(ends[1]), "by what its header says")
    if "filter returned failure" in words:
        return damaged(file, "a chunk fails its checksum, or cannot be unpacked")
    return damaged(file, f"the HDF5 library refuses it ({words})")


class _Remote(ByteSource):
    """The source, which the process that asked holds."""

    def __init__(self, name: str, size: int, stall_seconds: float) -> None:
        self.name = name
        self.size = size
        self._stall_seconds = stall_seconds

    def read_runs(self, offsets: Sequence[int], length: int, target: memoryview) -> None:
        for run, offset in enumerate(offsets):
            _send(("read", (offset, length)))
            target[run * length : (run + 1) * length] = pickle.load(sys.stdin.buffer)
        self.restart_clock()

    def restart_clock(self) -> None:
        """This watchdog needs no interpreter lock, which the library holds while it spins."""
        faulthandler.dump_traceback_later(self._stall_seconds, exit=True)


def values(file: Any, source: _Remote, path: bytes, box: Box) -> bytes:
    dataset = file[path]
    return np.asarray(dataset[box], dataset.dtype).tobytes()


def listing(file: Any, source: _Remote) -> Listing:
    """Depth first. An object is listed under every path to it, except those through itself."""
    found = Listing([], {}, {}, [])
    seen: set[int] = set()
    entries = repeated = 0

    def visit(node: Any, path: bytes, name: str, ancestors: tuple[int, ...]) -> None:
        nonlocal entries, repeated
        if (address := h5o.get_info(node.id).addr) in ancestors:
            return
        keys = list(node.id) if isinstance(node, h5py.Group) else []
        entries += (count := len(keys) + len(node.attrs))
        repeated += count * (address in seen)
        seen.add(address)
        for what, amount, limit in [
            ("links and attributes", entries, _MAX_ENTRIES),
            ("entries that are reached again by another path", repeated, _MAX_REPEATED_ENTRIES),
            ("levels", len(ancestors), MAX_NESTING),
            ("characters in a name", len(name), MAX_NAME_LENGTH),
        ]:
            if amount > limit:
                raise LimitError(f"{source.name} is past the limit of {limit:,} {what}")
        for key in node.attrs:
            source.restart_clock()
            label, value = f"{name}.{_text(key)}" if name else _text(key), _attribute(node, key)
            found.metadata[label] = _plain(value)
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
                found.numbers[label] = np.asarray(value, value.dtype.newbyteorder("="))
        if isinstance(node, h5py.Dataset):
            entry = _dataset(node, path, address, source.name)
            if isinstance(entry, Dataset | Undecodable):
                found.datasets.append((name, entry))
            else:
                found.metadata[name] = entry
        for key in keys:
            source.restart_clock()
            inner = f"{name}/{_text(key)}" if name else _text(key)
            match _follow(node, path, key):
                case str(other_file):
                    found.external_links.append((inner, other_file))
                case None:
                    found.datasets.append((inner, Undecodable("it is a link to nothing")))
                case (child, child_path):
                    visit(child, child_path, inner, (*ancestors, address))

    visit(file["/"], b"", "", ())
    return found


def _follow(node: Any, path: bytes, key: bytes) -> tuple[Any, bytes] | str | None:
    """The object and its own path, or the other file that it is in.

    A step at a time, since the library would follow a soft link on through an external one.
    """
    steps, soft_links = [key], 0
    while steps:
        step = steps.pop()
        if not isinstance(node, h5py.Group) or not node.id.links.exists(step):
            return None
        kind = node.id.links.get_info(step).type
        if kind == h5l.TYPE_HARD:
            node, path = node[step], path + b"/" + step
        elif kind == h5l.TYPE_EXTERNAL:
            return _text(node.id.links.get_val(step)[0])
        elif (soft_links := soft_links + 1) > _MAX_SOFT_LINKS:
            return None
        else:
            target = node.id.links.get_val(step)
            steps += [part for part in reversed(target.split(b"/")) if part not in (b"", b".")]
            if target.startswith(b"/"):
                node, path = node.file["/"], b""
    return node, path


def _dataset(
    node: Any, path: bytes, address: int, file: str
) -> Dataset | Undecodable | MetadataValue:
    properties = node.id.get_create_plist()
    # Before all else, since even the shape of a virtual dataset can come from other files.
    if properties.get_layout() == h5d.VIRTUAL or properties.get_external_count():
        return Undecodable("its values are in other files, which are not read; store them in it")
    if node.shape is None:
        return None
    shape = stated_shape(node.shape, file, f"'{_text(path)}'")
    try:
        code = node.dtype.str
    except (TypeError, ValueError):
        return Undecodable("NumPy has no dtype for it", None, shape)
    if not shape and h5py.check_string_dtype(node.dtype):
        return _plain(node[()])
    if code == "|V2" and "dtype" in node.attrs and _plain(_attribute(node, "dtype")) == "bfloat16":
        dtype, swapped = BFLOAT16, sys.byteorder == "big"  # as Keras marks it
    elif node.dtype.kind == "V":
        return Undecodable("record and opaque arrays are not tensors", "record", shape)
    elif isinstance(stored := stored_type(code, shape), Undecodable):
        return stored
    else:
        dtype, swapped = stored.dtype, stored.swapped
    filters = {properties.get_filter(at)[0] for at in range(properties.get_nfilters())}
    if plugins := filters - _FILTERS:
        reason = f"it needs the plugin for filter {min(plugins)}; save it with gzip or plain"
        return Undecodable(reason, dtype.name, shape)
    chunk = node.chunks
    if not chunk or (not filters and prod(chunk) > BLOCK_ELEMENTS):
        chunk = block_shape([Layout.dense([length or 1 for length in shape])], BLOCK_ELEMENTS)
    if prod(chunk) * dtype.itemsize > _MAX_CHUNK_BYTES:
        reason = "its chunks are past the limit of 64 MiB; save it with smaller ones"
        return Undecodable(reason, dtype.name, shape)
    # The library widens a type that NumPy lacks, such as an integer of 12 bits.
    as_numpy = node.id.get_type().equal(h5t.py_create(node.dtype, logical=True))
    written = node.id.get_storage_size() == prod(shape) * dtype.itemsize
    start = node.id.get_offset() if as_numpy and written and prod(shape) else None
    return Dataset(path, address, dtype, shape, swapped, start, chunk)


def _attribute(node: Any, key: str | bytes) -> Any:
    stored = h5a.open(node.id, key.encode() if isinstance(key, str) else key).get_type()
    if stored.detect_class(h5t.REFERENCE):
        return "a reference to an object"
    try:
        return node.attrs[key]
    except TypeError:
        return "a value that NumPy has no dtype for"


def _plain(value: Any) -> MetadataValue:
    if isinstance(value, h5py.Empty):
        return None
    if isinstance(value, str | bytes):
        data = value.encode(errors="surrogateescape") if isinstance(value, str) else bytes(value)
        return _text(data) if len(data) <= _MAX_TEXT_BYTES else Blob.of([data])
    array = np.asarray(value)
    if not array.shape and array.dtype.kind in "biuf":
        number: float = plain_number(array[()])
        return number
    if array.nbytes > _MAX_TEXT_BYTES and not array.dtype.hasobject:
        return Blob.of([array.tobytes()])
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return _plain(repr(array.tolist()))


def _text(name: str | bytes) -> str:
    return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name
