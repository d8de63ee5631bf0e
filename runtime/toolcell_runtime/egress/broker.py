"""One call's way out."""

import contextlib
from collections.abc import Mapping

from toolcell_runtime.egress.config import EgressGrant
from toolcell_runtime.egress.connections import Stream, relay
from toolcell_runtime.egress.http_session import HttpSession
from toolcell_runtime.egress.masks import Masks
from toolcell_runtime.egress.routes import Routes
from toolcell_runtime.egress.usage import EgressError, EgressUsage

MAX_REASONS = 5


class Broker:
    def __init__(
        self, routes: Routes, grant: EgressGrant, secrets: Mapping[str, str], masks: Masks
    ) -> None:
        self._routes = routes
        self._usage = EgressUsage(grant, masks.mask)
        self.secrets = secrets
        self.connections = self._usage.connections

    async def serve(self, port: int, tunnel: Stream) -> None:
        """Serves a connection that the tool made to `port` on its loopback, then closes it."""
        routes, usage = self._routes, self._usage
        with contextlib.closing(tunnel), contextlib.suppress(EgressError, OSError):
            if port in routes.forwards:
                await relay(tunnel, await routes.dial(usage, routes.forwards[port], "tcp"))
            elif port == routes.proxy_port or port in routes.upstreams:
                await HttpSession(routes, usage, tunnel, routes.upstreams.get(port)).run()

    def refusals(self) -> str:
        """Why connections were refused or cut, for a model. Empty if none was."""
        if not self.connections:
            return ""
        reasons = dict.fromkeys(record.reason for record in self.connections if record.reason)
        return " ".join(list(reasons)[:MAX_REASONS])
