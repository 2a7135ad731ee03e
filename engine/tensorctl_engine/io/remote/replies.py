"""The reply to a request for a range of bytes, believed only as far as its headers bear it out."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from tensorctl_engine.io.remote.retries import HopelessError, Pace, StatusError, TransferError

# A server that ignores ranges sends the whole file for each request.
MAX_WHOLE_BYTES = 16 << 20
# Fewer bytes than this are no headway, or a trickle could keep us for ever.
_HEADWAY_BYTES = 16 << 10
_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class Version(NamedTuple):
    """What tells one state of a file from another."""

    size: int
    tag: str | None = None  # its ETag, or else its time


class Reply(NamedTuple):
    chunks: list[bytes]  # from the first byte that was asked for; they may end early
    version: Version


def range_header(wanted: range) -> str:
    return f"bytes={wanted.start}-{wanted.stop - 1}"


async def receive(
    wanted: range,
    status: int,
    headers: Mapping[str, str],
    next_chunk: Callable[[], Awaitable[bytes]],
    pace: Pace,
) -> Reply:
    """The bytes `wanted` of a reply's body, which `next_chunk` gives. Headers are in lower case."""
    tag = headers.get("etag", "").strip('"') or headers.get("last-modified")
    if status == 416:  # the file ends before the range starts
        size = re.fullmatch(r"bytes \*/(\d+)", headers.get("content-range", ""))
        return Reply([], Version(int(size[1]) if size else 0, tag))
    if status not in (200, 206):
        raise StatusError(status, headers.get("retry-after"))
    if headers.get("content-encoding", "identity").lower() not in ("identity", "", "aws-chunked"):
        raise HopelessError("the server sends it compressed, and not by ranges; download it")
    if status == 200:
        whole = await whole_body(headers, next_chunk, pace)
        return Reply([whole[wanted.start : wanted.stop]], Version(len(whole), tag))
    stated = _RANGE.fullmatch(headers.get("content-range", ""))
    first, last, total = map(int, stated.groups()) if stated else (-1, -1, -1)
    if first != wanted.start or not first <= last < min(wanted.stop, total):
        raise HopelessError("the server sends another range than was asked for; download the file")
    count = last + 1 - first
    chunks = await _body(count, next_chunk, pace)
    if sum(map(len, chunks)) != count:
        raise TransferError("the reply is not as long as it says")
    return Reply(chunks, Version(total, tag))


async def whole_body(
    headers: Mapping[str, str], next_chunk: Callable[[], Awaitable[bytes]], pace: Pace
) -> bytes:
    if int(headers.get("content-length", 0)) <= MAX_WHOLE_BYTES:
        whole = b"".join(await _body(MAX_WHOLE_BYTES, next_chunk, pace))
        if len(whole) <= MAX_WHOLE_BYTES:
            return whole
    raise HopelessError(
        f"the server ignores ranges, and the file has over {MAX_WHOLE_BYTES >> 20} MiB; download it"
    )


async def _body(most: int, next_chunk: Callable[[], Awaitable[bytes]], pace: Pace) -> list[bytes]:
    """All of it, or as soon as it proves longer than `most`, what has come."""
    await pace.wait_for_room()
    chunks: list[bytes] = []
    count = counted = 0
    while count <= most and (chunk := await next_chunk()):
        chunks.append(chunk)
        count += len(chunk)
        if count - counted >= _HEADWAY_BYTES:
            counted = count
            pace.made_headway()
    return chunks
