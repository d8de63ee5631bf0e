"""The settings of the gRPC and HTTP ports, whose certificates can change while they serve."""

import ssl
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import grpc

from toolcell_runtime.core.addresses import join_address, split_address
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.credentials.expiry import Expiry
from toolcell_runtime.policy.config import Server

if TYPE_CHECKING:
    from cryptography import x509

T = TypeVar("T")


class _Certificates(NamedTuple):
    for_grpc: grpc.ServerCertificateConfiguration
    for_http: ssl.SSLContext | None
    expiries: list[Expiry]


class Ports:
    """The ports of `[server]`. A reload can replace their certificates, but not their addresses."""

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

    @property
    def http_address(self) -> str | None:
        return self._config.http

    def http_tls(self) -> ssl.SSLContext | None:
        """For the next HTTP connection."""
        return self._certificates.for_http if self._certificates else None

    def open_grpc(self, server: grpc.aio.Server) -> str | None:
        self._open = True
        config = self._config
        if config.listen is None:
            return None
        host, port = split_address(config.listen)
        try:
            if self._certificates is None:
                port = server.add_insecure_port(join_address(host, port))
            else:
                credentials = grpc.dynamic_ssl_server_credentials(
                    self._fetch(), self._fetch, config.client_ca is not None
                )
                port = server.add_secure_port(join_address(host, port), credentials)
        except RuntimeError:
            raise SetupError(
                f"[server]: cannot listen on {config.listen}. The port is in use, or the "
                "address is not one of this host's."
            ) from None
        return join_address(host, port)

    def _fetch(self) -> grpc.ServerCertificateConfiguration:
        """gRPC asks before each handshake, on a thread of its own."""
        assert self._certificates is not None
        return self._certificates.for_grpc


def _fixed(config: Server) -> tuple[object, ...]:
    return config.listen, config.http, config.certificate is None, config.client_ca is None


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
    for_grpc = grpc.ssl_server_certificate_configuration([pair], roots)
    for_http = _ssl_context(config.certificate, config.key, roots) if config.http else None
    return _Certificates(for_grpc, for_http, expiries)


def _ssl_context(certificate: Path, key: Path, roots: bytes | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 or later, and no default roots.
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, password="")
        if roots:
            context.load_verify_locations(cadata=roots.decode())
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise SetupError(f"[server]: cannot serve HTTPS with {certificate}: {error}") from None
    return context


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
