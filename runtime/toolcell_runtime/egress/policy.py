"""Turns the configuration and a tool's grant into that tool's egress policy."""

import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress.broker import Broker
from toolcell_runtime.egress.config import EgressConfig, EgressGrant
from toolcell_runtime.egress.connections import Dialer, Resolver, resolve_by_system
from toolcell_runtime.egress.masks import Masker, Masks
from toolcell_runtime.egress.outbound_proxy import ProxySettings
from toolcell_runtime.egress.request_log import RequestLog
from toolcell_runtime.egress.routes import Routes, variable_name
from toolcell_runtime.egress.secrets import read_secret
from toolcell_runtime.egress.tracing import RequestTracer
from toolcell_runtime.egress.upstream import Upstream
from toolcell_runtime.egress.usage import EgressUsage


class EgressPolicy:
    """What one tool may connect to. `ports`, `environment` and `description` hold no secret."""

    def __init__(
        self, grant: EgressGrant, routes: Routes, secrets: Mapping[str, str], masks: Masks
    ) -> None:
        self._grant = grant
        self._routes = routes
        self._secrets = secrets
        self._masks = masks
        self.ports = (routes.proxy_port, *routes.upstreams, *routes.forwards)
        self.environment = tuple(routes.environment().items())
        self.description = grant.model_dump(mode="json", include=set(EgressGrant.model_fields))
        self.description["upstreams"] = {
            upstream.name: upstream.describe() for upstream in routes.upstreams.values()
        }

    def open(self, traceparent: str = "", tracestate: str = "") -> Broker:
        """Creates the broker for one call, whose trace its upstream requests will continue."""
        usage = EgressUsage(self._grant, self._masks.mask)
        tracer = RequestTracer(traceparent, tracestate)
        return Broker(self._routes, usage, self._secrets, tracer, RequestLog(self._masks.mask))

    def mask(self, data: bytes) -> bytes:
        """Masks this tool's own secrets. Masking others' would let it test guesses at them."""
        return self._masks.mask(data)

    def masker(self) -> Masker:
        return Masker(self._masks)

    @property
    def masked_secrets(self) -> frozenset[str]:
        return self._masks.secrets

    def also_masking(self, earlier: Iterable[str]) -> "EgressPolicy":
        """This policy, for a sandbox that may still hold the earlier values of its secrets."""
        secrets = self._masks.secrets.union(earlier)
        if secrets == self._masks.secrets:
            return self
        return EgressPolicy(self._grant, self._routes, self._secrets, Masks(secrets))


class Egress:
    """Loads one configuration's secrets and upstreams, and makes policies. Raises SetupError."""

    def __init__(self, config: EgressConfig, resolve: Resolver = resolve_by_system) -> None:
        self._config = config
        self._proxies = ProxySettings(os.environ, config.proxy)
        self._dialer = Dialer(resolve, self._proxies)
        self._secrets = {name: read_secret(name, source) for name, source in config.secrets.items()}
        self._upstreams = {
            name: Upstream(name, upstream, self._secrets)
            for name, upstream in config.upstreams.items()
        }
        self._masks_for = functools.cache(Masks)
        self._masks = self._masks_for(frozenset({*self._secrets.values(), *self._proxies.secrets}))

    def watched_files(self) -> list[Path]:
        files = [source.file for source in self._config.secrets.values()]
        for upstream in self._config.upstreams.values():
            files += [upstream.ca, upstream.certificate, upstream.key]
            files += [upstream.oauth.ca] if upstream.oauth else []
        return [file for file in files if file]

    def policy_for(self, grant: EgressGrant, section: str = "") -> EgressPolicy:
        """`section` is the grant's table in toolcell.toml, which refusals name."""
        self._check(grant)
        upstreams = [self._upstreams[name] for name in dict.fromkeys(grant.upstreams)]
        secrets = {name: self._secrets[name] for name in grant.secrets}
        masks = self._masks_for(frozenset(secrets.values()))
        credentials = frozenset(value for upstream in upstreams for value in upstream.credentials)
        routes = Routes(grant, upstreams, self._masks_for(credentials), self._dialer, section)
        return EgressPolicy(grant, routes, secrets, masks)

    def mask(self, data: bytes) -> bytes:
        """Masks every secret. For logs, which no tool reads."""
        return self._masks.mask(data)

    def _check(self, grant: EgressGrant) -> None:
        """Raises SetupError for a grant that would not do what it says."""
        if self._proxies.problem and (grant.hosts or grant.upstreams):
            raise SetupError(self._proxies.problem)
        if grant.networks and not grant.hosts:
            raise SetupError(
                "The grant has networks but no hosts, so they would do nothing. Add "
                'hosts = ["name:port"], or move networks under the [upstreams.NAME] that needs it.'
            )
        for section, names, defined in (
            ("secrets", grant.secrets, self._secrets),
            ("upstreams", grant.upstreams, self._upstreams),
        ):
            for name in names:
                if name not in defined:
                    raise SetupError(f"The grant names {name}, but there is no [{section}.{name}].")
        variables: dict[str, str] = {}
        for name in grant.secrets:
            variable = variable_name("SECRET", name)
            if (other := variables.setdefault(variable, name)) != name:
                raise SetupError(f"The secrets {other} and {name} would both be {variable}.")
            # By value, since two names can lead to one variable or file.
            for upstream in grant.upstreams:
                if self._secrets[name] in self._upstreams[upstream].credentials:
                    raise SetupError(
                        f"The upstream {upstream} keeps the secret {name} out of the sandbox, but "
                        "the grant also hands it to the tool. Remove it from the grant's secrets."
                    )
