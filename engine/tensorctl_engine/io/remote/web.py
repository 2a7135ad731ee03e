"""https:// and http://: a file on any web server, or a folder that the server has a page for."""

from __future__ import annotations

import base64
import netrc
import os
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
from yarl import URL

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.io.remote.http import HttpStore
from tensorctl_engine.io.remote.replies import Reply, whole_body
from tensorctl_engine.io.remote.retries import Pace, StatusError, stall_seconds
from tensorctl_engine.io.stores import AccessError, Kind

# What a URL may have as it is. With "%", what the user has quoted is not quoted again.
_AS_TYPED = "%/?:@!$&'()*+,;=[]"


class _IsFolderError(AccessError):
    """The server answers for a file with a folder's page."""


def connect(location: str) -> tuple[WebStore, str]:
    try:
        parts = urlsplit(location)
        origin = URL.build(scheme=parts.scheme, host=parts.hostname or "", port=parts.port)
        if not origin.host:
            raise ValueError
    except ValueError:
        raise UsageError("a URL has no valid host or port; write https://HOST/PATH") from None
    folder, _, name = quote(parts.path.rstrip("/"), _AS_TYPED).rpartition("/")
    root = str(origin).rstrip("/") + folder
    path = root
    if name:
        path += "/" + (name if "%2f" in name.lower() else unquote(name))
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    headers = _authorization(login or _netrc_login(origin.host))
    store = WebStore(root, origin, headers, quote(parts.query, _AS_TYPED))
    store.named, store.named_url = path, f"{root}/{name}".rstrip("/")
    if parts.path.endswith("/") or not name:
        store.entries(path)
    else:
        try:
            store.open(path)
        except _IsFolderError:
            store.entries(path)
    return store, path


class WebStore(HttpStore):
    """The folder of what was named. The `query` goes with each file, as a folder's token must."""

    access_advice = "check its signature, or give the login in ~/.netrc"
    # The path of what was named, and its URL as it was typed, less any login or query.
    named = named_url = ""

    def __init__(self, root: str, origin: URL, headers: dict[str, str], query: str) -> None:
        super().__init__(root, origin, headers, stall_seconds())
        self._query = f"?{query}" if query else ""

    async def request_range(self, path: str, wanted: range, pace: Pace) -> Reply:
        return await self.range_of(self._url(path), wanted, pace)

    def check_is_file(self, response: aiohttp.ClientResponse) -> None:
        if response.ok and response.url.path.endswith("/") and "html" in response.content_type:
            raise _IsFolderError(f"{response.url.path} on {response.url.host} is a folder")

    def kind(self, path: str) -> Kind:
        # A page may leave files out, as many do hidden ones, so the server has the last word.
        if (kind := super().kind(path)) is Kind.MISSING and path not in self._absent:
            with suppress(AccessError):
                self.open(path)
                return Kind.FILE
        return kind

    async def request_entries(self, folder: str, pace: Pace) -> dict[str, Kind]:
        async with self.get(self._url(folder, "/"), {}) as response:
            if response.status not in (200, 403, 404):
                raise StatusError(response.status, response.headers.get("Retry-After"))
            entries = {}
            if response.ok and "html" in response.content_type:
                page = await whole_body(response.headers, response.content.readany, pace)
                entries = _linked_entries(page.decode(errors="replace"), str(response.url))
            if not entries and (folder == self.named or not response.ok):
                raise AccessError(
                    f"{folder} cannot be listed: the server has no page of its files "
                    f"(HTTP {response.status}); name a file or an index of shards"
                )
            return entries

    def _url(self, path: str, ending: str = "") -> URL:
        is_within_named = f"{path}/".startswith(f"{self.named}/")
        start, url = (self.named, self.named_url) if is_within_named else (self.root, self.root)
        rest = quote(path.removeprefix(start), errors="surrogateescape")
        return URL(url + rest + ending + self._query, encoded=True)


def _linked_entries(page: str, page_url: str) -> dict[str, Kind]:
    """What a folder's page links to directly within that folder."""
    links = _Links()
    links.feed(page)
    here = urlsplit(page_url)
    entries = {}
    for link in links.targets:
        with suppress(ValueError):
            there = urlsplit(urljoin(page_url, link))
            folder, _, name = unquote(there.path).removesuffix("/").rpartition("/")
            is_inside = there.netloc == here.netloc and f"{folder}/" == unquote(here.path)
            if is_inside and name not in ("", ".", ".."):
                entries[name] = Kind.FOLDER if there.path.endswith("/") else Kind.FILE
    return entries


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def _netrc_login(host: str) -> tuple[str, str] | None:
    """Only an entry for this very host: a `default` one would go to any server."""
    with suppress(OSError, netrc.NetrcParseError, UnicodeError):
        if entry := netrc.netrc(os.environ.get("NETRC")).hosts.get(host):
            user, _, password = entry
            return user, password or ""
    return None


def _authorization(login: tuple[str, str] | None) -> dict[str, str]:
    if not login:
        return {}
    return {"Authorization": "Basic " + base64.b64encode(":".join(login).encode()).decode()}
