"""A name server that gives every name the same addresses, as a headless Service's name has."""

import socket
import threading
from contextlib import contextmanager
from socketserver import BaseRequestHandler, UDPServer

_TYPE_A = b"\0\1"


class _Handler(BaseRequestHandler):
    def handle(self):
        query, sender = self.request
        end = query.index(b"\0", 12) + 5
        addresses = self.server.addresses if query[end - 4 : end - 2] == _TYPE_A else []
        header = query[:2] + b"\x85\x80\0\1" + len(addresses).to_bytes(2) + bytes(4)
        records = (b"\xc0\x0c\0\1\0\1\0\0\0\x1e\0\4" + socket.inet_aton(each) for each in addresses)
        sender.sendto(header + query[12:end] + b"".join(records), self.client_address)


@contextmanager
def name_server(addresses):
    """Yields its own address."""
    with UDPServer(("127.0.0.1", 0), _Handler) as server:
        server.addresses = addresses
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield "{}:{}".format(*server.server_address)
        finally:
            server.shutdown()
