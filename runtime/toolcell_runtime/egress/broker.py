"""One call's way out."""

from collections.abc import Mapping
from typing import Protocol

from toolcell.v1 import call_pb2


class Tunnel(Protocol):
    def close(self) -> None: ...


class Broker:
    def __init__(self) -> None:
        self.secrets: Mapping[str, str] = {}
        self.connections: list[call_pb2.Connection] = []

    async def serve(self, port: int, tunnel: Tunnel) -> None:
        self.connections.append(call_pb2.Connection(port=port, reason="No host is granted."))
        tunnel.close()

    def refusals(self) -> str:
        return " ".join({connection.reason for connection in self.connections})
