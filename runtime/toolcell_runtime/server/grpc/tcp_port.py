"""The TCP port, and its certificates, which can change while it serves."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import grpc

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.credentials.expiry import Expiry
from toolcell_runtime.policy.config import Server, split_address

if TYPE_CHECKING:
    from cryptography import x509

T = TypeVar("T")


class _Certificates(NamedTuple):
    for_grpc: grpc.ServerCertificateConfiguration
    expiries: list[Expiry]


class TcpPort:
    """The port of `[server]`. A reload can replace its certificates, but not its address."""

    def __init__(self, config: Server) -> None:
        self._config = config
        self._certificates = _load(config)
        self._open = False

    def prepare(self, config: Server) -> Callable[[], None]:
        if self._open and _fixed(config) != _fixed(self._config):
            raise SetupError(
                "[server]: a change of address, or turning TLS or `client_ca` on or off, "
                "needs a restart."
            )
        certificates = _load(config)

        def apply() -> None:
            self._config, self._certificates = config, certificates

        return apply

    def files(self) -> list[Path]:
        config = self._config
        return [path for path in (config.certificate, config.key, config.client_ca) if path]

    def expiries(self) -> list[Expiry]:
        return self._certificates.expiries if self._certificates else []

    def open(self, server: grpc.aio.Server) -> str | None:
        self._open = True
        config = self._config
        if config.listen is None:
            return None
        host, port = split_address(config.listen)
        try:
            if self._certificates is None:
                port = server.add_insecure_port(_join(host, port))
            else:
                credentials = grpc.dynamic_ssl_server_credentials(
                    self._fetch(), self._fetch, config.client_ca is not None
                )
                port = server.add_secure_port(_join(host, port), credentials)
        except RuntimeError:
            raise SetupError(
                f"[server]: cannot listen on {config.listen}. The port is in use, or the "
                "address is not one of this host's."
            ) from None
        return _join(host, port)

    def _fetch(self) -> grpc.ServerCertificateConfiguration:
        """gRPC asks before each handshake, on a thread of its own."""
        assert self._certificates is not None
        return self._certificates.for_grpc


def _fixed(config: Server) -> tuple[object, ...]:
    return config.listen, config.certificate is None, config.client_ca is None


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _load(config: Server) -> _Certificates | None:
    """Parsed here, since gRPC would only fail each handshake, and not say why."""
    if config.certificate is None or config.key is None:
        return None
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization

    pem = serialization.Encoding.PEM
    chain = _parse(config.certificate, "PEM certificates", x509.load_pem_x509_certificates)
    key = _parse(
        config.key,
        "a PEM private key with no password",
        lambda data: serialization.load_pem_private_key(data, None),
    )
    if key.public_key() != chain[0].public_key():
        raise SetupError(f"[server]: {config.key} is not the key of {config.certificate}.")
    roots, expiries = None, [_first_expiry("certificate", config.certificate, chain)]
    if config.client_ca:
        authorities = _parse(config.client_ca, "PEM certificates", x509.load_pem_x509_certificates)
        roots = b"".join(authority.public_bytes(pem) for authority in authorities)
        # A renewed authority is often listed beside its old certificate, which no client needs.
        by_age = sorted(authorities, key=lambda each: each.not_valid_after_utc)
        latest = {authority.subject: authority for authority in by_age}
        expiries.append(_first_expiry("client_ca", config.client_ca, list(latest.values())))
    pair = (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        b"".join(certificate.public_bytes(pem) for certificate in chain),
    )
    return _Certificates(grpc.ssl_server_certificate_configuration([pair], roots), expiries)


def _first_expiry(setting: str, path: Path, certificates: list["x509.Certificate"]) -> Expiry:
    first = min(certificates, key=lambda each: each.not_valid_after_utc)
    return Expiry(
        label=setting,
        description=f"The certificate {first.subject.rfc4514_string()!r} in {path}",
        remedy="Replace the file. That needs no restart.",
        issued=first.not_valid_before_utc.timestamp(),
        expires=first.not_valid_after_utc.timestamp(),
    )


def _parse(path: Path, wanted: str, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(path.read_text("utf-8-sig").encode())
    except OSError as error:
        raise SetupError(f"[server]: cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError):
        raise SetupError(f"[server]: {path} does not hold {wanted}.") from None
