"""HTTP/1.1 over a stream. Messages are parsed and serialised again, never forwarded as bytes."""

from collections.abc import Awaitable, Callable

import h11

from toolcell_runtime.egress.connections import Stream

MAX_HEAD_BYTES = 64 * 1024

Headers = list[tuple[bytes, bytes]]

HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"content-length",
        b"expect",
        b"host",
        b"http2-settings",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)


def header_key(name: bytes) -> bytes:
    """Normalises a header's name, since CGI-style servers read X_Key and X.Key as X-Key."""
    return name.lower().replace(b"_", b"-").replace(b".", b"-")


def header_values(message: h11.Request | h11.Response, name: bytes) -> list[bytes]:
    """The comma-separated values of a header, in lower case."""
    values = b",".join(value for key, value in message.headers if key == name)
    return list(filter(None, map(bytes.strip, values.lower().split(b","))))


def end_to_end(message: h11.Request | h11.Response, without: frozenset[bytes]) -> Headers:
    """The headers to forward: all but those in `without` and those that Connection names."""
    dropped = without.union(header_values(message, b"connection"))
    return [item for item in message.headers.raw_items() if header_key(item[0]) not in dropped]


def framing(message: h11.Request | h11.Response) -> Headers:
    """The one header, if any, that says where the body ends, as h11 read it."""
    if header_values(message, b"transfer-encoding"):
        return [(b"Transfer-Encoding", b"chunked")]
    return [
        (b"Content-Length", b"%d" % int(size)) for size in header_values(message, b"content-length")
    ]


class HttpPeer:
    """The tool's or the server's end. Buffers until flush(), so a small message is one write."""

    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], stream: Stream) -> None:
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
        self.stream = stream
        self._unsent: list[bytes] = []

    async def receive(self, before_waiting: Callable[[], Awaitable[None]] | None = None) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if before_waiting is not None:
                await before_waiting()
            self.http.receive_data(await self.stream.read())
        return event

    async def final_response(self) -> h11.Response:
        """The head of a server's response, after any informational ones."""
        while not isinstance(response := await self.receive(), h11.Response):
            if not isinstance(response, h11.InformationalResponse):
                raise ConnectionResetError
        return response

    def send(self, event: h11.Event) -> None:
        self._unsent += self.http.send_with_data_passthrough(event) or ()

    def send_data(self, data: bytes) -> None:
        if data:
            self.send(h11.Data(data=data))

    async def flush(self) -> None:
        if self._unsent:
            data, self._unsent = b"".join(self._unsent), []
            await self.stream.write(data)

    def start_next(self) -> bool:
        """Prepares for another exchange, if the connection can carry one."""
        if self.http.our_state is h11.DONE and self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
            return True
        return False
