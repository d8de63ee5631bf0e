"""Drives a broker as a sandbox would, with no sandbox."""

import asyncio
import http.client
import io
from ipaddress import ip_address
from types import SimpleNamespace

from toolcell_runtime.egress import Egress, EgressConfig, EgressGrant


class Tunnel:
    """Gives the broker these pieces, then the end of the stream, and keeps what comes back."""

    def __init__(self, *pieces, stay_open=False):
        self.pieces = [piece for piece in pieces if piece]
        self.stay_open = stay_open
        self.writes = []
        self.closed = False

    async def read(self):
        if not self.pieces and self.stay_open:
            await asyncio.Future()
        return self.pieces.pop(0) if self.pieces else b""

    async def write(self, data):
        self.writes.append(data)

    def write_eof(self):
        pass

    def close(self):
        self.closed = True


def policy_for(config=None, lookups=None, **grant):
    """Every name leads to loopback, and is noted in `lookups`."""

    async def resolve(host):
        if lookups is not None:
            lookups.append(host)
        return [ip_address("127.0.0.1")]

    return Egress(EgressConfig.model_validate(config or {}), resolve).policy_for(
        EgressGrant(**grant)
    )


async def talk(broker, port, *pieces):
    tunnel = Tunnel(*(piece.encode() if isinstance(piece, str) else piece for piece in pieces))
    await broker.serve(port, tunnel)
    assert tunnel.closed
    assert all(connection.end_unix_nano for connection in broker.connections)
    return b"".join(tunnel.writes)


def request(target, *headers, method="GET", body=""):
    return "\r\n".join([f"{method} {target} HTTP/1.1", "Host: tool", *headers, "", body])


def parse(raw):
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(raw)))
    response.begin()
    return response
