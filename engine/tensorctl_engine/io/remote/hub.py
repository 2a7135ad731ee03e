"""hf://ORG/NAME[@REVISION][/PATH]: a repository of the Hugging Face hub, pinned to one commit.

huggingface_hub finds the endpoint and the token, and lists the files. Their bytes come by HTTP.
"""

from __future__ import annotations

import asyncio
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar
from urllib.parse import unquote

from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from yarl import URL

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.io.remote.http import HttpStore
from tensorctl_engine.io.remote.replies import Reply, Version
from tensorctl_engine.io.remote.retries import (
    AbsentError,
    HopelessError,
    Pace,
    StatusError,
    TransferError,
    stall_seconds,
)
from tensorctl_engine.io.stores import Kind

Result = TypeVar("Result")

_LOCATION = re.compile(
    r"hf://(?P<repository>((?P<type>model|dataset|space)s/)?(?P<name>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/(pr|convert)/[\w.-]+|[^/]+))?)(?P<path>/.*)?",
    re.IGNORECASE,
)


def connect(location: str) -> tuple[HubStore, str]:
    parts = _LOCATION.fullmatch(location.rstrip("/"))
    if not parts or {".", ".."} & set(location.split("/")):
        raise UsageError(
            "a URL names no repository of the hub; write hf://ORG/NAME[@REVISION][/PATH]"
        )
    root = f"hf://{parts['repository']}"
    store = HubStore(root, parts["name"], parts["type"], unquote(parts["revision"] or "main"))
    if store.kind(path := root + (parts["path"] or "")) is Kind.MISSING:
        raise AbsentError(f"cannot read {path}: the repository has no such file; check the path")
    return store, path


class HubStore(HttpStore):
    access_advice = "check the name; a private or gated model takes 'hf auth login' or HF_TOKEN"

    def __init__(self, root: str, name: str, repository_type: str | None, revision: str) -> None:
        stall = stall_seconds(constants.HF_HUB_DOWNLOAD_TIMEOUT)
        # The library reads the variable only as it is imported.
        self._api = HfApi(os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/"))
        super().__init__(root, URL(self._api.endpoint), build_hf_headers(), stall)
        self._name = name
        self._type = repository_type

        def find_commit() -> str | None:
            return self._api.repo_info(name, revision=revision, repo_type=repository_type).sha

        self._commit = self.ask(lambda pace: _in_thread(find_commit), root)

    def kind(self, path: str) -> Kind:
        if path == self.root:
            return Kind.FOLDER
        folder, name = os.path.split(path)
        try:
            return self.entries(folder).get(name, Kind.MISSING)
        except AbsentError:
            return Kind.MISSING

    async def request_entries(self, folder: str, pace: Pace) -> dict[str, Kind]:
        def list_folder() -> dict[str, Kind]:
            entries = {}
            for entry in self._api.list_repo_tree(
                self._name, self._within(folder), revision=self._commit, repo_type=self._type
            ):
                name = entry.path.rpartition("/")[2]
                entries[name] = Kind.FILE if isinstance(entry, RepoFile) else Kind.FOLDER
                if isinstance(entry, RepoFile):
                    self.versions[f"{folder}/{name}"] = Version(entry.size)
            return entries

        return await _in_thread(list_folder)

    async def request_range(self, path: str, wanted: range, pace: Pace) -> Reply:
        url = hf_hub_url(
            self._name,
            self._within(path),
            repo_type=self._type,
            revision=self._commit,
            endpoint=self._api.endpoint,
        )
        chunks, version = await self.range_of(URL(url, encoded=True), wanted, pace)
        # The commit pins the bytes, and each of the hub's caches has an ETag of its own.
        return Reply(chunks, Version(version.size))

    def _within(self, path: str) -> str:
        return path.removeprefix(self.root).removeprefix("/")


async def _in_thread(call: Callable[[], Result]) -> Result:
    """The library's calls block, with no timeout. A daemon thread can be left to one that hangs."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(_translated(error))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


def _translated(error: Exception) -> Exception:
    if isinstance(error, OfflineModeIsEnabled):
        return HopelessError("HF_HUB_OFFLINE is set; unset it, or name the model's folder")
    if isinstance(error, HFValidationError):
        return HopelessError("that is no valid name of a repository")
    if (response := getattr(error, "response", None)) is not None:
        headers = response.headers
        detail = headers.get("X-Error-Code", "")
        return StatusError(response.status_code, headers.get("Retry-After"), detail)
    return TransferError(f"no answer from the hub ({type(error).__name__})")
