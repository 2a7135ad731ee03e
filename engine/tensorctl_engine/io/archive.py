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
    ByteSource,
    StreamedSource,
    open_stream,
)
from tensorctl_engine.io.validation import (
    check_expansion,
    check_tensor_count,
    cut_off,
    damaged,
    spare_bytes,
)
from tensorctl_engine.runtime.parallel import imap

_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")  # signature, flags, lengths of name and extra field
_END_RECORD = struct.Struct("<10xH8xH")  # the number of members, and the comment's length
_END_SIGNATURE = b"PK\5\6"
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_CHECKSUM_BLOCK_BYTES = 1 << 20


class Archive:
    """`members` are by name, in the order in which they were written."""

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.members: dict[str, zipfile.ZipInfo] = {}
        self._starts: dict[str, int] = {}
        end = 0
        for info in sorted(_directory(source), key=lambda info: info.header_offset):
            if info.filename in self.members:
                raise damaged(source.name, f"it has two members named '{info.filename}'")
            if info.header_offset < end:
                raise damaged(source.name, f"its member '{info.filename}' overlaps another")
            self._starts[info.filename] = start = _data_start(source, info)
            end = start + info.compress_size
            # Folders, and what macOS adds, when someone has zipped the files up again.
            is_folder = info.filename.endswith("/") and not info.file_size
            if not is_folder and not info.filename.startswith("__MACOSX/"):
                self.members[info.filename] = info
        check_tensor_count(len(self.members), source.name)
        check_expansion(sum(i.file_size for i in self.members.values()), source.size, source.name)

    def open(self, member: str, *, verify: bool = True, sequential: bool = False) -> ByteSource:
        """A deflated member's checksum is always checked; a stored one's only with `verify`."""
        info, start = self.members[member], self._starts[member]
        name = f"{self.source.name} (member '{member}')"
        if info.flag_bits & _ENCRYPTED:
            raise FileError(f"{name} is encrypted; save it again without a password")
        if info.compress_type == zipfile.ZIP_DEFLATED:
            inflate = partial(_inflate, self.source, start, info, name)
            return StreamedSource(name, info.file_size, inflate, sequential=sequential)
        if info.compress_type != zipfile.ZIP_STORED:
            raise FileError(f"{name} is neither stored nor deflated; save it again as one of those")
        if info.file_size != info.compress_size:
            raise damaged(name, "it states two different sizes")
        return _StoredMember(self.source, start, info.file_size, name, info.CRC if verify else None)


def _data_start(source: ByteSource, info: zipfile.ZipInfo) -> int:
    """Names have no checksum, so each is compared with its copy in front of the data."""
    name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
    header = source.read(info.header_offset, _LOCAL_HEADER.size + len(name))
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
    tail = source.read(max(0, source.size - (1 << 17)), 1 << 17)
    at = tail.rfind(_END_SIGNATURE, 0, max(0, len(tail) - _END_RECORD.size + len(_END_SIGNATURE)))
    if at < 0:
        raise cut_off(source.name, None, "without the directory that closes a zip archive")
    count, comment_length = _END_RECORD.unpack_from(tail, at)
    if (spare := len(tail) - at - _END_RECORD.size - comment_length) > 0:
        raise spare_bytes(source.name, spare)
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


def _inflate(source: ByteSource, start: int, info: zipfile.ZipInfo, name: str) -> Iterator[bytes]:
    inflater, checksum = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS), 0
    pieces = source.chunks(start, info.compress_size, first=1024)
    while not inflater.eof:
        piece = inflater.unconsumed_tail or next(pieces, b"")
        try:
            chunk = inflater.decompress(piece, CHUNK_BYTES)
        except zlib_ng.error:  # type: ignore[misc]  # its stubs declare an instance
            chunk = piece = b""
        if not (chunk or piece):
            raise damaged(name, "its compressed data cannot be inflated")
        checksum = zlib_ng.crc32(chunk, checksum)
        yield chunk
    _check_checksum(checksum, info.CRC, name)


def _check_checksum(found: int, stated: int, name: str) -> None:
    if found != stated:
        raise damaged(name, "its bytes do not match their CRC checksum")


class _StoredMember(ByteSource):
    """A range of the archive. Its checksum, if one is given, is checked before the first read."""

    def __init__(
        self, source: ByteSource, start: int, size: int, name: str, checksum: int | None
    ) -> None:
        self.name = name
        self.size = size
        self._source = source
        self._start = start
        self._unverified = checksum
        self._lock = threading.Lock()

    def head(self, count: int) -> bytes:
        return self._source.read(self._start, min(count, self.size))

    def read_runs(self, offsets: Sequence[int], length: int, target: memoryview) -> None:
        with self._lock:
            if self._unverified is not None:
                _check_checksum(self._checksum(), self._unverified, self.name)
                self._unverified = None
        self._source.read_runs([self._start + offset for offset in offsets], length, target)

    def _checksum(self) -> int:
        if self.size <= _CHECKSUM_BLOCK_BYTES:
            return self._checksum_block(0)[0]
        checksum = 0
        for block in imap(self._checksum_block, range(0, self.size, _CHECKSUM_BLOCK_BYTES)):
            checksum = zlib_ng.crc32_combine(checksum, *block)
        return checksum

    def _checksum_block(self, offset: int) -> tuple[int, int]:
        length = min(_CHECKSUM_BLOCK_BYTES, self.size - offset)
        with borrowed_workspace() as workspace:
            block = workspace.take((length,), np.uint8).data
            self._source.read_runs([self._start + offset], length, block)
            return zlib_ng.crc32(block), length
