"""A company's proxy on loopback. Whatever host it is asked for, it dials only 127.0.0.1."""

import contextlib
import socket
import socketserver
import threading
from select import select


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := self.request.recv(1)):
            head += byte
        target = head.split()[1].decode()
        self.server.heads.append(head.decode())
        self.server.targets.append(target)
        if self.server.answer is not None:
            self.request.sendall(self.server.answer)
            return
        with socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2]))) as server:
            self.request.sendall(b"HTTP/1.1 200 Connected\r\n\r\n" + self.server.greeting)
            other = {server: self.request, self.request: server}
            while other:
                for source in select(list(other), [], [])[0]:
                    if data := source.recv(65536):
                        other[source].sendall(data)
                    else:
                        other.pop(source).shutdown(socket.SHUT_WR)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def handle_error(self, *args):
        """The broker hangs up when it has what it needs."""


@contextlib.contextmanager
def company_proxy(tls=None):
    """Tunnels, unless .answer holds the bytes to answer with."""
    with _Server(("127.0.0.1", 0), _Handler) as proxy:
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        proxy.heads, proxy.targets, proxy.answer, proxy.greeting = [], [], None, b""
        proxy.host = f"127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
