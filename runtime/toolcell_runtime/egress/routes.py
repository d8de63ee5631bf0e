"""The ports on a sandbox's loopback, and where each of them leads."""

import itertools
import re
from collections.abc import Sequence

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress.addresses import Allowlist, HostPort, parse_host_pattern
from toolcell_runtime.egress.config import EgressGrant
from toolcell_runtime.egress.connections import Connection, Dialer
from toolcell_runtime.egress.masks import Masks
from toolcell_runtime.egress.oauth import Token, TokenSource
from toolcell_runtime.egress.outbound_proxy import Traffic
from toolcell_runtime.egress.upstream import Upstream
from toolcell_runtime.egress.usage import EgressError, EgressUsage

LOOPBACK = "127.0.0.1"
FIRST_PORT = 3128


class Routes:
    """One tool's ports: the HTTP proxy, one for each upstream, and one for each exact host."""

    def __init__(
        self,
        grant: EgressGrant,
        upstreams: Sequence[Upstream],
        masks: Masks,
        dialer: Dialer,
        section: str,
    ) -> None:
        granted = tuple(map(parse_host_pattern, dict.fromkeys(grant.hosts)))
        self._masks = masks
        self._token_sources = [upstream.tokens for upstream in upstreams if upstream.tokens]
        self._dialer = dialer
        self._allowlist = Allowlist(granted, grant.networks, section)
        self._upstream_names = {upstream.endpoint: upstream.name for upstream in upstreams}
        for endpoint in self._upstream_names.keys() & granted:
            raise SetupError(
                f"{endpoint} is the upstream {self._upstream_names[endpoint]}, and a tunnel to it "
                "would bypass that upstream's rules. Remove it from hosts."
            )
        taken = {endpoint.port for endpoint in granted}
        free = (port for port in itertools.count(FIRST_PORT) if port not in taken)
        self.proxy_port = next(free)
        self.upstreams = {next(free): upstream for upstream in upstreams}
        self.forwards = {next(free): endpoint for endpoint in granted if not endpoint.wildcard}

    def upstream_at(self, endpoint: HostPort) -> Upstream | None:
        return self.upstreams.get(endpoint.port) if endpoint.host == LOOPBACK else None

    def response_masks(self, sent: Token | None) -> Masks:
        """For the credentials of all these upstreams, and the token that a request carried."""
        tokens = [token for source in self._token_sources for token in source.recent]
        return self._masks.including({token.masks for token in (*tokens, sent) if token})

    async def token(self, usage: EgressUsage, upstream: Upstream, source: TokenSource) -> Token:
        """A failure is recorded as a connection to the upstream that was not made."""
        try:
            return await source.get(self._dialer)
        except EgressError as error:
            usage.refuse(str(error), upstream.endpoint, upstream.name)
            raise

    async def dial(
        self,
        usage: EgressUsage,
        endpoint: HostPort,
        traffic: Traffic,
        upstream: Upstream | None = None,
    ) -> Connection:
        if upstream is not None:
            return await self._dialer.dial(
                usage, endpoint, upstream.allowlist, traffic, upstream.name, upstream.tls
            )
        if name := self._upstream_names.get(endpoint):
            variable = variable_name("UPSTREAM", name)
            raise usage.refuse(f"{endpoint} is reached only at the URL in {variable}.", endpoint)
        return await self._dialer.dial(usage, endpoint, self._allowlist, traffic)

    def environment(self) -> dict[str, str]:
        """The environment variables that tell a tool where these ports are."""
        proxy = f"http://{LOOPBACK}:{self.proxy_port}"
        # The sandbox's own loopback stays usable, unless the runtime's was granted by that name.
        granted = {endpoint.host for endpoint in self._allowlist.endpoints}
        direct = [host for host in ("localhost", LOOPBACK) if host not in granted]
        if LOOPBACK in granted:  # Node would ask for a tunnel to an upstream, and be refused.
            direct += [f"{LOOPBACK}:{port}" for port in self.upstreams]
        variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": ",".join(direct)}
        variables |= {name.upper(): value for name, value in variables.items()}
        variables["NODE_USE_ENV_PROXY"] = "1"  # without which Node ignores the others

        def add(kind: str, name: str, value: str) -> None:
            variable = variable_name(kind, name)
            if variables.setdefault(variable, value) != value:
                raise SetupError(f"Two hosts or upstreams of one grant would both be {variable}.")

        for port, upstream in self.upstreams.items():
            add("UPSTREAM", upstream.name, f"http://{LOOPBACK}:{port}{upstream.base_path}")
        for port, endpoint in self.forwards.items():
            add("PORT", f"{endpoint.host}_{endpoint.port}", str(port))
        return variables


def variable_name(kind: str, name: str) -> str:
    return f"TOOLCELL_{kind}_{re.sub('[^A-Z0-9]', '_', name.upper())}"
