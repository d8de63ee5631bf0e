"""Where a server listens, from its --listen, --certificate and --key options."""

import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from toolcell import ConfigError
from toolcell.endpoint import is_loopback


@dataclass(frozen=True)
class ListenAddress:
    """A host and port that is safe to send tokens to: it is loopback, or it has TLS."""

    host: str
    port: int
    certificate: Path | None
    key: Path | None

    @classmethod
    def parse(cls, listen: str | None, certificate: Path | None, key: Path | None) -> Self | None:
        if listen is None:
            if certificate or key:
                raise ConfigError("--certificate and --key need --listen.")
            return None
        try:
            parts = urlsplit(f"//{listen.strip()}")
            if not parts.hostname or parts.port is None or parts.path:
                raise ValueError
        except ValueError:
            raise ConfigError(f"--listen takes HOST:PORT, not {listen!r}.") from None
        parsed = cls(parts.hostname, parts.port, certificate, key)
        if bool(certificate) != bool(key):
            raise ConfigError("TLS needs both --certificate and --key.")
        if certificate:
            # Loaded here, since gRPC would only fail each handshake, and not say why.
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, "")
            except OSError as error:
                raise ConfigError(
                    f"{certificate} and {key} must be a PEM certificate and its key, with no "
                    f"password: {error}"
                ) from None
        elif not is_loopback(parsed.address()):
            raise ConfigError(
                f"Tokens sent to {listen} would cross the network in the clear. Give "
                "--certificate and --key, or listen on 127.0.0.1."
            )
        return parsed

    def address(self, bound: int | None = None) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{bound or self.port}"

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family, backlog=2048)
        except OSError:
            raise self.bind_error() from None

    def origin(self, listener: socket.socket) -> str:
        scheme = "https" if self.certificate else "http"
        return f"{scheme}://{self.address(listener.getsockname()[1])}"

    async def serve_http(self, app: Any, listener: socket.socket, drain_seconds: int) -> None:
        """Serves an ASGI app until a signal comes."""
        import uvicorn

        config = uvicorn.Config(
            app,
            ssl_certfile=self.certificate,
            ssl_keyfile=self.key,
            log_config=None,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=drain_seconds,
        )
        await uvicorn.Server(config).serve([listener])

    def bind_error(self) -> ConfigError:
        return ConfigError(
            f"Cannot listen on {self.address()}. The port is in use, or the address is not one "
            "of this host's."
        )
