"""Reads who sent an HTTP request, and refuses requests that web pages make."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from aiohttp import web

from toolcell_runtime.core.addresses import is_loopback
from toolcell_runtime.core.errors import (
    denied,
    malformed,
)
from toolcell_runtime.server.authentication import IDENTITY_HEADERS, Credentials

_READ_HEADERS = (*IDENTITY_HEADERS, "idempotency-key", "traceparent", "tracestate")


def credentials_of(request: web.BaseRequest) -> Credentials:
    """No HTTP request is private: any user of the host can connect, even on loopback."""
    return Credentials(
        _headers(request),
        peer_of(request),
        private=False,
        certificate_names=lambda: _certificate_names(request),
        protocol="http",
    )


def peer_of(request: web.BaseRequest) -> str:
    host, port, *_ = request.get_extra_info("peername") or ("", 0)
    return f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"


def refuse_web_pages(request: web.BaseRequest) -> None:
    """A browser would add the user's client certificate to a request from any page.

    A page whose own name has been pointed at this host (DNS rebinding) counts as the same origin.
    With TLS it fails the check of the server's certificate. Without, its Host header shows it.
    """
    host = request.headers.get("Host", "localhost")
    if not request.secure and not _names_loopback(host):
        message = (
            "Without TLS, the Host header must be localhost or a loopback address. "
            "If a proxy sent this, have it set that header."
        )
        raise denied("FOREIGN_HOST", message)
    own = f"{request.scheme}://{host}".lower()
    site = request.headers.get("Sec-Fetch-Site")
    if request.headers.get("Origin", own).lower() != own or site in ("cross-site", "same-site"):
        message = "Web pages from other origins may not call the runtime. Call it from a server."
        raise denied("FOREIGN_ORIGIN", message)


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _headers(request: web.BaseRequest) -> dict[str, str]:
    """Those that the runtime acts on. Like gRPC's metadata, they are printable ASCII."""
    headers: dict[str, str] = {}
    for written, value in request.headers.items():
        if not (name := written.lower()).startswith(_READ_HEADERS):
            continue
        if not (value.isascii() and value.isprintable()):
            hint = " Percent-encode the name." if name == "toolcell-end-user" else ""
            raise malformed(f"The header {written} must be printable ASCII.{hint}")
        # A proxy that adds its own end user must not be overruled by the client's.
        if name in headers and name != "tracestate":
            raise malformed(f"The header {written} is given twice.")
        headers[name] = f"{headers[name]},{value}" if name in headers else value.strip()
    return headers


def _certificate_names(request: web.BaseRequest) -> Iterator[bytes]:
    """As in gRPC: the subject alternative names, or the common name if there are none."""
    certificate = request.get_extra_info("peercert") or {}
    if alternatives := certificate.get("subjectAltName"):
        kinds = ("DNS", "URI", "email", "IP Address")
        return (name.encode() for kind, name in alternatives if kind in kinds)
    subject = (pair for part in certificate.get("subject", ()) for pair in part)
    return (name.encode() for kind, name in subject if kind == "commonName")
