"""s3://BUCKET/KEY, through s3fs, which finds the endpoint and the keys as AWS's own tools do."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import aiohttp
from fsspec.config import conf

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.io.remote.replies import Reply, Version, range_header, receive
from tensorctl_engine.io.remote.retries import (
    AbsentError,
    HopelessError,
    Pace,
    StatusError,
    TransferError,
    stall_seconds,
)
from tensorctl_engine.io.remote.store import MAX_REQUESTS, RemoteStore
from tensorctl_engine.io.stores import Kind

try:
    from botocore import exceptions as boto
    from s3fs import S3FileSystem
except ImportError:
    raise UsageError("s3:// takes the s3 extra; pip install 'tensorctl[s3]'") from None

_CHUNK_BYTES = 1 << 20


def connect(location: str) -> tuple[S3Store, str]:
    if not (parts := re.fullmatch(r"(?is)s3://([\w.-]+)(/.*)?", location)):
        raise UsageError("an S3 URL has no valid bucket; write s3://BUCKET/KEY")
    store = S3Store(parts[1])
    path = store.root + (parts[2] or "").rstrip("/")
    is_folder = location.endswith("/") or path == store.root
    if (is_folder or store.kind(path) is Kind.MISSING) and not store.entries(path):
        raise AbsentError(f"cannot read {path}: the bucket has nothing there; check the URL")
    return store, path


class S3Store(RemoteStore):
    access_advice = "check AWS_PROFILE or the keys, and that they may read and list the bucket"

    def __init__(self, bucket: str) -> None:
        # Retries and stalls are for `with_retries` to judge.
        stall = stall_seconds()
        config = {
            **conf.get("s3", {}).get("config_kwargs", {}),
            "retries": {"total_max_attempts": 1},
            "read_timeout": 2 * stall,
            "max_pool_connections": MAX_REQUESTS,
        }
        filesystem = S3FileSystem(config_kwargs=config, skip_instance_cache=True)
        super().__init__(f"s3://{bucket}", filesystem, stall)
        self._bucket = bucket

    async def request_entries(self, folder: str, pace: Pace) -> dict[str, Kind]:
        prefix = self._key(f"{folder}/")
        entries: dict[str, Kind] = {}
        with _errors_translated():
            client = await self.filesystem.set_session()
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix, Delimiter="/", **self.filesystem.req_kw
            )
            async for page in pages:
                pace.made_headway()
                for item in page.get("Contents", ()):
                    # Consoles make an empty object to stand for a folder.
                    if (name := item["Key"].removeprefix(prefix)) or item["Size"]:
                        entries[name] = Kind.FILE
                        self.versions.setdefault(
                            f"{folder}/{name}", Version(item["Size"], item["ETag"].strip('"'))
                        )
                for item in page.get("CommonPrefixes", ()):
                    name = item["Prefix"].removeprefix(prefix).removesuffix("/")
                    if self.versions.get(f"{folder}/{name}", Version(0)).size:
                        raise HopelessError(f"'{name}' in it is both a file and a folder")
                    entries[name] = Kind.FOLDER
        return entries

    async def request_range(self, path: str, wanted: range, pace: Pace) -> Reply:
        with _errors_translated():
            client = await self.filesystem.set_session()
            try:
                response = await client.get_object(
                    Bucket=self._bucket,
                    Key=self._key(path),
                    Range=range_header(wanted),
                    **self.filesystem.req_kw,
                )
            except boto.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 416:
                    return Reply([], Version(0))
                raise
            stated, body = response["ResponseMetadata"], response["Body"]
            async with body:
                next_chunk = partial(body.read, _CHUNK_BYTES)
                status, headers = stated["HTTPStatusCode"], stated["HTTPHeaders"]
                return await receive(wanted, status, headers, next_chunk, pace)

    def _key(self, path: str) -> str:
        return path.removeprefix(f"{self.root}/")


@contextmanager
def _errors_translated() -> Iterator[None]:
    """Of a refusal only its code is kept: S3 quotes the key and the signature in the rest."""
    try:
        yield
    except boto.ClientError as error:
        stated = error.response.get("ResponseMetadata", {})
        retry_after = stated.get("HTTPHeaders", {}).get("retry-after")
        code = error.response.get("Error", {}).get("Code", "")
        status = 408 if code == "RequestTimeout" else stated.get("HTTPStatusCode", 500)
        raise StatusError(status, retry_after, "" if code.isdigit() else code) from None
    except boto.NoCredentialsError:
        raise HopelessError(
            "no AWS keys were found; set AWS_PROFILE, or for a public bucket FSSPEC_S3_ANON=true"
        ) from None
    except boto.SSLError:
        raise HopelessError("its certificate is not trusted; set AWS_CA_BUNDLE") from None
    except boto.ConnectionError:
        raise TransferError("no connection to the S3 endpoint") from None
    except (boto.HTTPClientError, boto.IncompleteReadError, aiohttp.ClientError):
        raise TransferError("the reply broke off") from None
    except (boto.BotoCoreError, ValueError) as error:
        raise HopelessError(str(error)) from None
