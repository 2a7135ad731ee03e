"""Zip archives: `zipfile` lists the members, and their bytes are then read by offset."""

from __future__ import annotations

import struct
import threading
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from zlib_ng import zlib_ng

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.workspace import borrowed_workspace
from tensorctl_engine.io.sources import (
    CHUNK_BYTES,
    ByteRange,
    ByteSource,
    StreamedSource,
    open_stream,
)
from tensorctl_engine.io.validation import check_expansion, check_tensor_count, cut_off, damaged
from tensorctl_engine.runtime.checksums import defer
from tensorctl_engine.runtime.parallel import batched, imap

_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")  # signature, flags, lengths of name and extra field
# The number of members, the size and start of their directory, and the comment's length.
_END_RECORD = struct.Struct("<10xHIIH")
_ZIP64_LOCATOR_BYTES, _ZIP64_END_BYTES = 20, 56
_END_SIGNATURE = b"PK\5\6"
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_BLOCK_BYTES = 1 << 20
_HEADERS_AT_ONCE = 256
# Read with each header, since a reader looks at the start of the data next.
_DATA_HEAD_BYTES = 1200
# How far from the end of the file its directory is looked for.
_MAX_SEARCH_BYTES = 1 << 30


class Archive:
    """`members` are by name, in the order in which they were written."""

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.members: dict[str, zipfile.ZipInfo] = {}
        self._starts: dict[str, int] = {}
        end = 0
        directory = sorted(_directory(source), key=lambda info: info.header_offset)
        for info, header in _with_local_headers(source, directory):
            if info.filename in self.members:
                raise damaged(source.name, f"it has two members named '{info.filename}'")
            if info.header_offset < end:
                raise damaged(source.name, f"its member '{info.filename}' overlaps another")
            self._starts[info.filename] = start = _data_start(source, info, header)
            end = start + info.compress_size
            source.mark_tensor(start, end)
            # Folders, and what macOS adds, when someone has zipped the files up again.
            is_folder = info.filename.endswith("/") and not info.file_size
            if not is_folder and not info.filename.startswith("__MACOSX/"):
                self.members[info.filename] = info
        check_tensor_count(len(self.members), source.name)
        check_expansion(sum(i.file_size for i in self.members.values()), source.size, source.name)

    def open(self, member: str, *, verify: bool = True, sequential: bool = False) -> ByteSource:
        """`verify` is off only for an archive that was written without checksums."""
        info, start = self.members[member], self._starts[member]
        name = f"{self.source.name} (member '{member}')"
        if info.flag_bits & _ENCRYPTED:
            raise FileError(f"{name} is encrypted; save it again without a password")
        checksum = info.CRC if verify else None
        if info.compress_type == zipfile.ZIP_DEFLATED:
            packed = ByteRange(self.source, start, info.compress_size, name)
            inflate = partial(_inflate, packed, checksum)
            return StreamedSource(name, info.file_size, inflate, sequential=sequential)
        if info.compress_type != zipfile.ZIP_STORED:
            raise FileError(f"{name} is neither stored nor deflated; save it again as one of those")
        if info.file_size != info.compress_size:
            raise damaged(name, "it states two different sizes")
        return _StoredMember(self.source, start, info.file_size, name, checksum)


def _with_local_headers(
    source: ByteSource, members: list[zipfile.ZipInfo]
) -> Iterator[tuple[zipfile.ZipInfo, bytes]]:
    """Each member with the bytes in front of its data. A remote file gives many in one go."""
    for batch in batched(members, _HEADERS_AT_ONCE):
        longest = _LOCAL_HEADER.size + max(len(_stored_name(info)) for info in batch)
        offsets = [min(info.header_offset, source.size) for info in batch]
        length = min(longest + _DATA_HEAD_BYTES, source.size - offsets[-1])
        headers = memoryview(bytearray(length * len(batch)))
        source.read_runs(offsets, length, headers)
        for at, info in enumerate(batch):
            yield info, bytes(headers[at * length : (at + 1) * length])


def _stored_name(info: zipfile.ZipInfo) -> bytes:
    return info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")


def _data_start(source: ByteSource, info: zipfile.ZipInfo, header: bytes) -> int:
    """Names have no checksum, so each is compared with its copy in front of the data."""
    name = _stored_name(info)
    header = header[: _LOCAL_HEADER.size + len(name)]
    if len(header) >= _LOCAL_HEADER.size and header[_LOCAL_HEADER.size :] == name:
        signature, flags, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        start: int = info.header_offset + len(header) + extra_length
        same_encoding = name.isascii() or not (flags ^ info.flag_bits) & _UTF8_NAME
        inside = start + info.compress_size <= source.size
        if signature == b"PK\3\4" and name_length == len(name) and same_encoding and inside:
            return start
    raise damaged(source.name, f"'{info.filename}' is not where its zip directory says")


def _directory(source: ByteSource) -> list[zipfile.ZipInfo]:
    """The members, with the checks that `zipfile` omits: none is lost, and nothing is left over."""
    at = _end_record(source)
    count, *_, comment_length = _END_RECORD.unpack(source.read(at, _END_RECORD.size))
    source.check_nothing_after(at + _END_RECORD.size + comment_length)
    try:
        with zipfile.ZipFile(open_stream(source)) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error) as error:
        raise damaged(source.name, f"its zip directory cannot be read ({error})") from None
    if count not in (0xFFFF, len(members) & 0xFFFF):
        raise damaged(source.name, f"its zip directory lists {len(members)} of {count} members")
    if min((info.header_offset for info in members), default=0):
        raise damaged(source.name, "its zip directory does not cover the start of the file")
    return members


def _end_record(source: ByteSource) -> int:
    """Where the record that closes the archive starts; or else the true reason why none does."""
    last = source.size - _END_RECORD.size
    if last >= 0 and source.read(last, 4) == _END_SIGNATURE:
        return last
    for stop in range(last + 4, max(0, last - _MAX_SEARCH_BYTES), -_BLOCK_BYTES):
        start = max(0, stop - _BLOCK_BYTES - 3)
        block = source.read(start, stop - start)
        at = len(block)
        while (at := block.rfind(_END_SIGNATURE, 0, at)) >= 0:
            if _follows_directory(source, start + at):
                return start + at
    if last > 0 and _follows_directory(source, last):
        raise damaged(source.name, "the record that closes its zip archive is garbled")
    if last > 0 and not any(source.read(max(0, source.size - 4096), 4096)):
        fault = "it was cut off, padded or never filled"
        raise damaged(source.name, f"it ends in zeros, not in a zip directory, so {fault}")
    if last > _MAX_SEARCH_BYTES:
        raise damaged(source.name, "its last GiB has no zip directory, so it is probably cut off")
    raise cut_off(source.name, None, "without the directory that closes a zip archive")


def _follows_directory(source: ByteSource, at: int) -> bool:
    """Whether an end record here would agree with what lies before it, as chance bytes do not."""
    _, size, start, _ = _END_RECORD.unpack(source.read(at, _END_RECORD.size))
    locator = at - _ZIP64_LOCATOR_BYTES
    zip64 = struct.pack("<4s4xq", b"PK\6\7", locator - _ZIP64_END_BYTES)
    return size + start == at or source.read(max(0, locator), len(zip64)) == zip64


def _inflate(packed: ByteSource, stated: int | None) -> Iterator[bytes]:
    inflater, checksum = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS), 0
    pieces = packed.chunks(first=1024)
    while not inflater.eof:
        piece = inflater.unconsumed_tail or next(pieces, b"")
        try:
            chunk = inflater.decompress(piece, CHUNK_BYTES)
        except zlib_ng.error:  # type: ignore[misc]  # its stubs declare an instance
            chunk = piece = b""
        if not (chunk or piece):
            raise damaged(packed.name, "its compressed data cannot be inflated")
        checksum = zlib_ng.crc32(chunk, checksum)
        yield chunk
    _check_checksum(checksum, stated, packed.name)


def _check_checksum(found: int, stated: int | None, name: str) -> None:
    if stated not in (None, found):
        raise damaged(name, "its bytes do not match their CRC checksum")


class _StoredMember(ByteRange):
    """The checksums of the runs that are read, in any order, are joined into the member's own."""

    def __init__(
        self, source: ByteSource, start: int, size: int, name: str, checksum: int | None
    ) -> None:
        super().__init__(source, start, size, name)
        self._unverified = checksum
        self._runs: dict[int, tuple[int, int]] = {}  # by offset: the length and the checksum
        self._head = b""  # kept, so that the checksum need not go back for it
        self._lock = threading.Lock()

    def head(self, count: int) -> bytes:
        self._head = self.source.read(self.start, min(count, self.size))
        return self._head

    def read_runs(self, offsets: Sequence[int], length: int, target: memoryview) -> None:
        super().read_runs(offsets, length, target)
        if self._unverified is None:
            return
        if len(offsets) == 1 and length >= min(self.size, 4096) and offsets[0] not in self._runs:
            self._runs[offsets[0]] = length, zlib_ng.crc32(target[:length])
        if length == self.size or not defer(self.verify):
            self.verify()

    def verify(self) -> None:
        with self._lock:
            if self._unverified is None:
                return
            # Runs that do not overlap, and blocks that are yet to be read in the gaps between.
            parts: list[tuple[int, int, int | None]] = []
            at = checksum = 0
            for offset, (length, known) in sorted({**self._runs, self.size: (0, 0)}.items()):
                if offset >= at:
                    for start in range(at, offset, _BLOCK_BYTES):
                        parts.append((start, min(_BLOCK_BYTES, offset - start), None))
                    parts.append((offset, length, known))
                    at = offset + length
            gaps = [part[:2] for part in parts if part[2] is None]
            fresh = (imap if len(gaps) > 2 else map)(self._checksum, gaps)
            for _, length, found in parts:
                found = next(fresh) if found is None else found
                checksum = zlib_ng.crc32_combine(checksum, found, length)
            _check_checksum(checksum, self._unverified, self.name)
            self._unverified = None
            self._runs.clear()

    def _checksum(self, gap: tuple[int, int]) -> int:
        start, length = gap
        if start + length <= len(self._head):
            return zlib_ng.crc32(self._head[start : start + length])
        with borrowed_workspace() as workspace:
            block = workspace.take((length,), np.uint8).data
            super().read_runs([start], length, block)
            return zlib_ng.crc32(block)
