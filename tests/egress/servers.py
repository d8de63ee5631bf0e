"""HTTP servers on loopback for the broker to reach."""

import json
import ssl
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes
    peer_port: int


def reply(body=b"", status=200, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content_Length": len(body)} | headers
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Status\r\n{lines}\r\n".encode() + body


def echo(request):
    return reply({"target": request.target, "headers": dict(request.headers)})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers and (line := self.rfile.readline()):
            body += self.rfile.read(int(line, 16) + 2)[:-2]
            if not int(line, 16):
                break
        request = Request(self.command, self.path, self.headers, body, self.client_address[1])
        self.server.requests.append(request)
        answer = self.server.routes.get(urlsplit(self.path).path, echo)
        answer = answer(request) if callable(answer) else answer
        for piece in [answer] if isinstance(answer, bytes) else answer:
            self.close_connection |= piece is None
            self.wfile.write(piece or b"")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_TRACE = answer

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *args):
        """The broker hangs up on purpose in many tests."""


def server_context(ca, *names):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert(*names).configure_cert(context)
    return context


@contextmanager
def http_server(tls=None):
    """Echoes, except at the paths in .routes: raw bytes, pieces (None hangs up), or a function."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.routes, server.requests = {}, []
        server.port = server.server_address[1]
        server.host = f"127.0.0.1:{server.port}"
        server.url = f"{'https' if tls else 'http'}://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
