"""A web server on the loopback that serves a folder, with faults and latency on request.

It answers as a plain server under /, as the hub does under /api and /ORG/NAME/resolve, and as S3
does for the objects of a bucket.
"""

import html
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit


class Request(NamedTuple):
    path: str
    query: str
    headers: Message


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency = 0
        # Called with the handler of each request. If it returns true, it has answered.
        self.fault = lambda handler: False
        self.requests = []
        self.sent = []  # the length of each body
        self.revisions = {}  # for the hub: each branch's commit, which is a folder in `folder`
        self.closing = threading.Event()

    def handle_error(self, request, client_address):
        """Clients hang up on what they fetched ahead."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        self.name, self.query = unquote(url.path), url.query
        self.server.requests.append(Request(self.name, url.query, self.headers))
        time.sleep(self.server.latency)
        if not self.server.fault(self):
            (self.as_hub if self.server.revisions else self.as_folder)()

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.start(status, len(body), **headers)
        if self.command == "GET":
            self.wfile.write(body)
        return True

    def start(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def as_folder(self):
        path = self.server.folder / self.name.lstrip("/")
        if "list-type" in self.query:
            return self.send_bucket(path)
        if not path.is_dir():
            return self.send_file(path)
        if not self.name.endswith("/"):
            return self.answer(301, Location=quote(self.name) + "/")
        names = ["../", *(quote(p.name) + "/" * p.is_dir() for p in path.iterdir())]
        page = "".join(f'<a href="{name}">a</a>' for name in ["?C=N;O=D", *names])
        return self.answer(200, f"<html>{page}</html>".encode(), Content_Type="text/html")

    def send_bucket(self, bucket):
        prefix = parse_qs(self.query).get("prefix", [""])[0]
        rows = [
            f"<CommonPrefixes><Prefix>{html.escape(prefix + p.name)}/</Prefix></CommonPrefixes>"
            if p.is_dir()
            else f"<Contents><Key>{html.escape(prefix + p.name)}</Key>"
            f"<Size>{p.stat().st_size}</Size><ETag>{etag(p)}</ETag></Contents>"
            for p in (bucket / prefix).glob("*")
        ]
        return self.answer(200, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())

    def as_hub(self):
        revisions = self.server.revisions
        if asked := re.fullmatch(r"/api/models/org/name/revision/(.+)", self.name):
            commit = revisions.get(asked[1], asked[1])
            if commit not in revisions.values():
                return self.answer(404, X_Error_Code="RevisionNotFound")
            return self.answer(200, json.dumps({"id": "org/name", "sha": commit}).encode())
        if asked := re.fullmatch(r"/api/models/org/name/tree/(\w+)/?(.*)", self.name):
            root = self.server.folder / asked[1]
            if not (root / asked[2]).is_dir():
                return self.answer(404, X_Error_Code="EntryNotFound")
            rows = [
                {
                    "type": "directory" if path.is_dir() else "file",
                    "path": path.relative_to(root).as_posix(),
                    "size": path.stat().st_size,
                    "oid": "0",
                }
                for path in (root / asked[2]).iterdir()
            ]
            return self.answer(200, json.dumps(rows).encode())
        if asked := re.fullmatch(r"/org/name/resolve/(\w+)/(.+)", self.name):
            commit = revisions.get(asked[1], asked[1])
            return self.send_file(self.server.folder / commit / asked[2], X_Repo_Commit=commit)
        return self.answer(401, X_Error_Code="RepoNotFound")

    def wanted(self, size):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        return asked and range(int(asked[1]), min(int(asked[2] or size) + 1, size))

    def send_file(self, path, *, ranges=True, most=None, stop_after=None, **headers):
        """`most` caps a range, and says so. `stop_after` ends the body early, and does not."""
        if not path.is_file():
            return self.answer(404)
        size = path.stat().st_size
        headers = {"ETag": etag(path), **headers}
        wanted = self.wanted(size) if ranges else None
        if wanted is None:
            self.start(200, len(wanted := range(size)), **headers)
        elif not wanted:
            return self.answer(416, Content_Range=f"bytes */{size}")
        else:
            wanted = wanted[:most]
            stated = f"bytes {wanted.start}-{wanted.stop - 1}/{size}"
            self.start(206, len(wanted), **{"Content_Range": stated, **headers})
        if self.command == "GET" and (wanted := wanted[:stop_after]):
            self.server.sent.append(len(wanted))
            with path.open("rb") as file, suppress(OSError):
                self.connection.sendfile(file, wanted.start, len(wanted))
        self.close_connection = stop_after is not None
        return True


def etag(path):
    return f'"{path.stat().st_mtime_ns:x}"'


@contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
