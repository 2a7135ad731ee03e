"""Requests over HTTP, on the session of fsspec's file system.

Its own `cat_file` will not do: it takes any reply for the range that it asked for.
"""

from __future__ import annotations

import os
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from tensorctl_engine.io.remote.replies import Reply, range_header, receive
from tensorctl_engine.io.remote.retries import HopelessError, Pace, StatusError, TransferError
from tensorctl_engine.io.remote.store import RemoteStore

_MAX_REDIRECTS = 10
_REDIRECTS = {301, 302, 303, 307, 308}


class HttpStore(RemoteStore):
    """A store whose files each have a URL."""

    def __init__(self, root: str, origin: URL, headers: Mapping[str, str], stall: float) -> None:
        """`headers`, which may hold credentials, go to `origin` and nowhere else."""
        # Stalls are for `with_retries` to judge. The environment's .netrc would go to any host.
        session = {"timeout": aiohttp.ClientTimeout(), "auto_decompress": False, "trust_env": False}
        filesystem = HTTPFileSystem(client_kwargs=session, skip_instance_cache=True)
        super().__init__(root, filesystem, stall)
        self._origin = _origin_of(origin)
        self._headers = headers
        self._proxies = urllib.request.getproxies()
        self._redirected: dict[URL, URL] = {}

    async def range_of(self, url: URL, wanted: range, pace: Pace) -> Reply:
        """Later ranges go straight to where `url` led, for as long as that holds good."""
        if known := self._redirected.get(url):
            with suppress(_ExpiredError):
                return await self._range_of(url, known, wanted, pace)
        return await self._range_of(url, url, wanted, pace)

    async def _range_of(self, url: URL, asked: URL, wanted: range, pace: Pace) -> Reply:
        async with self.get(asked, {"Range": range_header(wanted)}) as response:
            if asked != url and response.status in (400, 401, 403, 404, 410):
                raise _ExpiredError
            self.check_is_file(response)
            reply = await receive(
                wanted, response.status, response.headers, response.content.readany, pace
            )
            if response.url != url:
                self._redirected[url] = response.url
            return reply

    def check_is_file(self, response: aiohttp.ClientResponse) -> None:
        """Raise where the reply to a request for a file shows that it is something else."""

    @asynccontextmanager
    async def get(
        self, url: URL, headers: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The reply at the end of any redirects."""
        session = await self.filesystem.set_session()
        try:
            for _ in range(_MAX_REDIRECTS):
                own = self._headers if _origin_of(url) == self._origin else {}
                async with session.get(
                    url,
                    headers={**own, **headers, "Accept-Encoding": "identity"},
                    allow_redirects=False,
                    proxy=self._proxy_for(url),
                ) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        yield response
                        return
                    url = _redirect_target(url, response.headers["Location"])
        except aiohttp.ClientSSLError:
            raise HopelessError(
                f"{url.host} has no certificate that is trusted; SSL_CERT_FILE can name others"
            ) from None
        except aiohttp.ClientHttpProxyError as error:
            raise StatusError(error.status, detail="from the proxy") from None
        except aiohttp.ClientConnectorError as error:
            number = error.errno or 0
            cause = os.strerror(number) if number > 0 else error.strerror
            raise TransferError(f"no connection to {error.host} ({cause})") from None
        except (aiohttp.InvalidURL, ValueError):
            raise HopelessError("it leads to something that is no valid URL") from None
        except aiohttp.ClientError:
            raise TransferError("the reply broke off") from None
        raise HopelessError("the server redirects it without end")

    def _proxy_for(self, url: URL) -> str | None:
        proxy = self._proxies.get(url.scheme)
        return proxy if proxy and not urllib.request.proxy_bypass(url.host or "") else None


class _ExpiredError(Exception):
    """The signed URL that a file was redirected to is good no longer."""


def _origin_of(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.host, url.port


def _redirect_target(url: URL, location: str) -> URL:
    # As it was sent: quoting it anew could break its signature.
    target = url.join(URL(location.replace(" ", "%20"), encoded=location.isascii()))
    if target.scheme not in ("https", url.scheme):
        raise HopelessError(f"the server redirects it from {url.scheme}: to {target.scheme}:")
    return target.with_user(None).with_fragment(None)
