"""Turns the configuration and a grant into what a tool can reach."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress.broker import Broker
from toolcell_runtime.egress.config import EgressConfig, EgressGrant
from toolcell_runtime.egress.link import Dialer, Resolver, resolve_by_system
from toolcell_runtime.egress.masking import Masker, Masks
from toolcell_runtime.egress.outbound_proxy import ProxySettings
from toolcell_runtime.egress.routes import Routes, variable_name
from toolcell_runtime.egress.secrets import read_secret
from toolcell_runtime.egress.upstream import Upstream


class EgressPolicy:
    """One tool's reach. Its ports, environment and description hold no secret value."""

    def __init__(
        self, reach: EgressGrant, routes: Routes, held: Mapping[str, str], masks: Masks
    ) -> None:
        self._reach = reach
        self._routes = routes
        self._held = held
        self._masks = masks
        self.ports = (routes.proxy_port, *routes.upstreams, *routes.forwards)
        self.environment = tuple(routes.environment().items())
        self.description: dict[str, Any] = reach.model_dump(
            mode="json", include=set(EgressGrant.model_fields)
        )
        self.description["upstreams"] = {
            upstream.name: {
                **upstream.config.model_dump(
                    mode="json", include={"url", "methods", "paths", "networks"}
                ),
                "secrets": sorted(upstream.config.secrets),
            }
            for upstream in routes.upstreams.values()
        }

    def open(self) -> Broker:
        return Broker(self._routes, self._reach, self._held, self._masks)

    def mask(self, data: bytes) -> bytes:
        """Masks only what the tool may hold, or it could test guesses of other tools' secrets."""
        return self._masks.mask(data)

    def masker(self) -> Masker:
        return Masker(self._masks)


class Egress:
    """The secrets and upstreams of one configuration. Raises SetupError."""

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
        return [file for file in files if file]

    def plan(self, reach: EgressGrant) -> EgressPolicy:
        self._check(reach)
        upstreams = [self._upstreams[name] for name in dict.fromkeys(reach.upstreams)]
        held = {name: self._secrets[name] for name in reach.secrets}
        masks = self._masks_for(frozenset(held.values()))
        brokered = frozenset(value for upstream in upstreams for value in upstream.credentials)
        routes = Routes(reach, upstreams, self._masks_for(brokered), self._dialer)
        return EgressPolicy(reach, routes, held, masks)

    def mask(self, data: bytes) -> bytes:
        """Masks every secret. For logs, which no tool reads."""
        return self._masks.mask(data)

    def _check(self, reach: EgressGrant) -> None:
        """Raises SetupError for a grant that would not do what it says."""
        if self._proxies.problem and (reach.hosts or reach.upstreams):
            raise SetupError(self._proxies.problem)
        if reach.networks and not reach.hosts:
            raise SetupError(
                "The grant has networks but no hosts, so they would do nothing. Add "
                'hosts = ["name:port"], or move networks under the [upstreams.NAME] that needs it.'
            )
        for section, names, defined in (
            ("secrets", reach.secrets, self._secrets),
            ("upstreams", reach.upstreams, self._upstreams),
        ):
            for name in names:
                if name not in defined:
                    raise SetupError(f"The grant names {name}, but there is no [{section}.{name}].")
        variables: dict[str, str] = {}
        for name in reach.secrets:
            variable = variable_name("SECRET", name)
            if (other := variables.setdefault(variable, name)) != name:
                raise SetupError(f"The secrets {other} and {name} would both be {variable}.")
            # By value, since two names can lead to one variable or file.
            for upstream in reach.upstreams:
                if self._secrets[name] in self._upstreams[upstream].credentials:
                    raise SetupError(
                        f"The upstream {upstream} keeps the secret {name} out of the sandbox, but "
                        "the grant also hands it to the tool. Remove it from the grant's secrets."
                    )
