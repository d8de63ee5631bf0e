"""Proxies one call's outbound connections, checking each against the tool's grant."""

import contextlib
from collections.abc import Callable, Mapping

from toolcell_runtime.egress.connections import Stream, relay
from toolcell_runtime.egress.http_session import HttpSession
from toolcell_runtime.egress.request_log import RequestLog
from toolcell_runtime.egress.routes import Routes
from toolcell_runtime.egress.tracing import RequestTracer
from toolcell_runtime.egress.usage import EgressError, EgressUsage

MAX_REASONS = 5


class Broker:
    """Owned by one call. `secrets` go to the tool, `connections` and `http` to the ledger, and
    `requests` to the trace."""

    def __init__(
        self,
        routes: Routes,
        usage: EgressUsage,
        secrets: Mapping[str, str],
        tracer: RequestTracer,
        http: RequestLog,
    ) -> None:
        self._routes = routes
        self._usage = usage
        self._tracer = tracer
        self.secrets = secrets
        self.http = http
        self.requests = tracer.requests
        self.connections = usage.connections

    async def serve(
        self, port: int, tunnel: Stream, log: Callable[[], RequestLog] | None = None
    ) -> None:
        """Serves a connection that the tool made to `port` on its loopback, then closes it.

        `log` chooses where each request is recorded, for a connection that may outlast its call.
        """
        routes, usage = self._routes, self._usage
        with contextlib.closing(tunnel), contextlib.suppress(EgressError, OSError):
            if port in routes.forwards:
                await relay(tunnel, await routes.dial(usage, routes.forwards[port], "tcp"))
            elif port == routes.proxy_port or port in routes.upstreams:
                upstream = routes.upstreams.get(port)
                log = log or (lambda: self.http)
                await HttpSession(routes, usage, self._tracer, log, tunnel, upstream).run()

    def refusals(self) -> str:
        """Tells a model why connections were refused or cut off. Empty if none was."""
        reasons = dict.fromkeys(record.reason for record in self.connections if record.reason)
        return " ".join(list(reasons)[:MAX_REASONS])
