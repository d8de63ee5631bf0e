"""A web server that counts requests by path: a witness, outside Toolcell, of what really ran."""

import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with self.server.lock:
            self.server.seen[self.path[1:]] += 1
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def counter():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.seen, server.lock, server.port = Counter(), threading.Lock(), server.server_port
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
