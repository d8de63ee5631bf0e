"""Records one call's connection attempts, and enforces its connection and traffic limits."""

import time
from collections.abc import Callable

from toolcell.v1 import call_pb2
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.egress.addresses import HostPort
from toolcell_runtime.egress.config import EgressGrant


class EgressError(Exception):
    """A connection was refused or cut off. The message goes to the model and the ledger.

    It never quotes a request or a response, which may hold secrets or sensitive arguments.
    """

    def __init__(self, reason: str, status: int = 403) -> None:
        super().__init__(reason)
        self.status = status


class EgressUsage:
    """Owned by one call's broker. The tool's secrets are masked in every record."""

    def __init__(self, grant: EgressGrant, mask: Callable[[bytes], bytes]) -> None:
        self.connections: list[call_pb2.Connection] = []
        self._grant = grant
        self._mask = mask
        self._attempts = self._bytes = 0

    def begin(self, endpoint: HostPort, upstream: str = "") -> call_pb2.Connection:
        """Records an attempt, which end() must follow, or raises EgressError at the cap."""
        cap = self._grant.max_connections
        self._attempts += 1
        if self._attempts <= cap + 1:
            self.connections.append(
                call_pb2.Connection(
                    host=self._masked(endpoint.host),
                    port=endpoint.port,
                    upstream=upstream,
                    start_unix_nano=time.time_ns(),
                )
            )
        record = self.connections[-1]
        if self._attempts <= cap:
            return record
        # One record stands for all of these, so that a tool cannot flood the ledger.
        reason = f"max_connections ({cap}) was reached; {self._attempts - cap} more refused."
        self.end(record, reason)
        raise EgressError(reason)

    def end(self, record: call_pb2.Connection, reason: str = "") -> None:
        record.reason = self._masked(reason)
        record.end_unix_nano = time.time_ns()

    def refuse(self, reason: str, endpoint: HostPort, upstream: str = "") -> EgressError:
        self.end(self.begin(endpoint, upstream), reason)
        return EgressError(reason)

    def count_bytes(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._grant.max_traffic_mib * MIB:
            raise EgressError(f"max_traffic_mib ({self._grant.max_traffic_mib}) was reached.")

    def _masked(self, text: str) -> str:
        return self._mask(text.encode()).decode()
