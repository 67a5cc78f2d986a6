"""A distant S3 bucket, on loopback: enough of the protocol to list and read, and a late answer.

Bodies go by `sendfile` and signatures aren't checked, so that it takes little from the readers.
"""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "benchmark"
LATENCY_SECONDS = 0.03

_ETAG = '"0"'


@contextmanager
def serving(objects: dict[str, str], latency: float = LATENCY_SECONDS) -> Iterator[str]:
    """Serve the files under their keys, and give the endpoint."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.latency = objects, latency
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024  # a connection beyond the backlog would wait a second
    objects: dict[str, str]
    latency: float


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # a reader may leave in mid-request
            super().handle()

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        time.sleep(self.server.latency)
        url = urlsplit(self.path)
        bucket, _, key = unquote(url.path).removeprefix("/").partition("/")
        if bucket == BUCKET and not key:
            self._xml(200, self._listing(dict(parse_qsl(url.query))))
        elif bucket == BUCKET and key in self.server.objects:
            self._object(self.server.objects[key])
        else:
            self._xml(404, "<Error><Code>NoSuchKey</Code></Error>")

    do_HEAD = do_GET

    def _object(self, path: str) -> None:
        size = os.path.getsize(path)
        start, stop, status = 0, size, 200
        headers = {"ETag": _ETAG, "Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"}
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            first, last = asked.groups()
            start = int(first) if first else max(0, size - int(last or 0))
            stop = min(size, int(last) + 1) if first and last else size
            if start >= stop:
                return self._xml(416, "<Error><Code>InvalidRange</Code></Error>")
            status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{size}"
        if self._begin(status, stop - start, headers):
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, stop - start)

    def _listing(self, query: dict[str, str]) -> str:
        """Keys hold no slash, so there are no folders to report."""
        entries = [
            f"<Contents><Key>{escape(key)}</Key><Size>{os.path.getsize(path)}</Size>"
            f"<ETag>{_ETAG}</ETag><LastModified>2025-01-01T00:00:00Z</LastModified></Contents>"
            for key, path in sorted(self.server.objects.items())
            if key.startswith(query.get("prefix", ""))
        ]
        return (
            f"<ListBucketResult><Name>{BUCKET}</Name><KeyCount>{len(entries)}</KeyCount>"
            f"<IsTruncated>false</IsTruncated>{''.join(entries)}</ListBucketResult>"
        )

    def _xml(self, status: int, text: str) -> None:
        body = text.encode()
        if self._begin(status, len(body), {"Content-Type": "application/xml"}):
            self.wfile.write(body)

    def _begin(self, status: int, length: int, headers: dict[str, str]) -> bool:
        """Send the headers, and say whether a body is due."""
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()
        return self.command == "GET" and length > 0
