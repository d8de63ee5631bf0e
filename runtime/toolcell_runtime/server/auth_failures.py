"""Counts and logs the requests that are refused for their credential or their rights."""

import asyncio
import contextvars
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from urllib.parse import unquote

from toolcell_runtime.core.errors import ErrorCode, RequestError

log = logging.getLogger(__name__)

WINDOW_SECONDS = 60
MAX_HOSTS_PER_REASON = 10
REASONS = (
    *("NO_CREDENTIAL", "BAD_CREDENTIAL", "EXPIRED_CREDENTIAL", "NOT_A_PEER"),
    *("CALLER_DISABLED", "MISSING_RIGHT", "NOT_AN_AGENT", "OWN_CALL"),
    *("WRONG_ISSUER", "WRONG_AUDIENCE", "NO_ROLE", "END_USER_MISMATCH"),
    *("FOREIGN_HOST", "FOREIGN_ORIGIN"),
)

_CODES = (ErrorCode.UNAUTHENTICATED, ErrorCode.PERMISSION_DENIED)
_OTHER_HOSTS = "other hosts"


class AuthFailures:
    """Counts every failure, and logs few enough of them that a stranger cannot flood the log.

    In each window, a host's first failure for a reason gets a line. The rest are summed in one
    line for each reason when the window ends. No line holds a token.
    """

    def __init__(self, count: Callable[[int, dict[str, str]], None]) -> None:
        self._count = count
        self._unlogged: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By reason, then by host."""
        self._window: asyncio.TimerHandle | None = None
        # Prometheus sees no increase in a series that first appears with its failures counted.
        for reason in REASONS:
            count(0, {"reason": reason})

    def record(self, error: RequestError, method: str, peer: str, caller: str = "") -> None:
        """`peer` is as gRPC gives it. An error of any other kind is ignored."""
        if error.code not in _CODES:
            return
        self._count(1, {"reason": error.reason})
        if self._window is None:
            self._window = asyncio.get_running_loop().call_later(
                WINDOW_SECONDS, self.flush, context=contextvars.Context()
            )
        peer = unquote(peer)
        host, hosts = peer.rpartition(":")[0], self._unlogged[error.reason]
        if host in hosts:
            hosts[host] += 1
        elif len(hosts) >= MAX_HOSTS_PER_REASON:
            hosts[_OTHER_HOSTS] += 1
        else:
            hosts[host] = 0
            fields = {"reason": error.reason, "peer": peer, "method": method, "caller": caller}
            log.warning("A request was refused: %s", error, extra={"fields": fields})

    def flush(self) -> None:
        """End the window, and log how many failures got no line of their own."""
        for reason, hosts in self._unlogged.items():
            if total := hosts.total():
                peers = ", ".join(f"{host} ({count})" for host, count in (+hosts).most_common())
                fields = {"reason": reason, "count": total, "peers": peers}
                log.warning("%d more requests were refused.", total, extra={"fields": fields})
        self._unlogged.clear()
        if self._window:
            self._window.cancel()
            self._window = None
