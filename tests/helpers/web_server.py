"""An HTTP server on loopback, which can lack what real ones lack, and fail as they do."""

import hashlib
import re
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Answer(NamedTuple):
    status: int
    body: bytes = b""
    headers: dict | None = None
    cut: bool = False  # the connection breaks in the middle of the body


class Logged(NamedTuple):
    method: str
    path: str
    status: int
    sent: int


class WebServer(ThreadingHTTPServer):
    """It serves `files`. `intercept(request, answer)` may return another answer."""

    request_queue_size = 128
    ranges = says_ranges = head = sized = tagged = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.log, self.intercept = {}, [], None
        self.origin = f"http://127.0.0.1:{self.server_port}"

    @property
    def sent(self):
        return sum(entry.sent for entry in self.log)

    def handle_error(self, request, address):
        """Clients hang up on answers that they don't need."""

    def answer(self, request):
        data = self.files.get(request.name + "?" + request.query, self.files.get(request.name))
        if request.command == "HEAD" and not self.head:
            return Answer(405)
        return Answer(404) if data is None else self.answer_with(data, request)

    def answer_with(self, data, request):
        headers = {"ETag": f'"{hashlib.md5(data[-999:]).hexdigest()}"'} if self.tagged else {}
        if self.says_ranges:
            headers["Accept-Ranges"] = "bytes"
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if not (asked and self.ranges):
            return Answer(200, data, headers)
        first, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
        if first > last:
            return Answer(416, b"", headers | {"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return Answer(206, data[first : last + 1], headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        self.name, self.query = unquote(url.path).lstrip("/"), url.query
        answer = server.answer(self)
        answer = (server.intercept and server.intercept(self, answer)) or answer
        body = b"" if self.command == "HEAD" else answer.body
        server.log.append(Logged(self.command, self.name, answer.status, len(body)))
        self.send_response(answer.status)
        for name, value in (answer.headers or {}).items():
            self.send_header(name, value)
        if server.sized:
            self.send_header("Content-Length", len(answer.body))
        else:
            self.send_header("Transfer-Encoding", "chunked")
            if self.command != "HEAD":
                body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        self.end_headers()
        self.close_connection = answer.cut
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if answer.cut else body)

    do_HEAD = do_GET


@contextmanager
def serving(certificate=None):
    with WebServer() as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
            server.origin = server.origin.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def self_signed(folder):
    """The files of a certificate for 127.0.0.1, and of its key."""
    from datetime import datetime, timedelta
    from ipaddress import ip_address

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name, now, day = x509.Name.from_rfc4514_string("CN=test"), datetime.now(), timedelta(2)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    certificate = builder.add_extension(hosts, False).sign(key, hashes.SHA256())
    (folder / "certificate.pem").write_bytes(certificate.public_bytes(pem))
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "key.pem").write_bytes(private)
    return str(folder / "certificate.pem"), str(folder / "key.pem")
