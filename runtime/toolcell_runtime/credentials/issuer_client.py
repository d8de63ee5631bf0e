"""Reads an OIDC issuer's discovery document and keys over HTTP."""

import asyncio
import json
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from toolcell_runtime.core.addresses import check_secure_url, is_loopback
from toolcell_runtime.core.limits import MIB

REQUEST_SECONDS = 5
MAX_DOCUMENT_BYTES = MIB


class IssuerError(Exception):
    """An issuer gave no usable answer. The message names the address and the cause."""


class IssuerClient:
    """Makes requests to one issuer. It follows no redirect, which could leak a credential."""

    def __init__(self, issuer: str, ca: Path | None = None, token_file: Path | None = None) -> None:
        self.issuer = issuer
        self._ca = ca
        self._token_file = token_file

    async def discover(self, *endpoints: str) -> dict[str, Any]:
        """The discovery document, which must give a secure URL for each of `endpoints`."""
        url = f"{self.issuer.rstrip('/')}/.well-known/openid-configuration"
        document = await self.request(url)
        if (named := document.get("issuer")) != self.issuer:
            raise IssuerError(f"{url} says that the issuer is {named!a:.200}. Use exactly that.")
        for name in endpoints:
            try:
                check_secure_url(str(document.get(name)))
            except ValueError as error:
                raise IssuerError(f"{url} has no usable {name}: {error}.") from None
        return document

    async def request(
        self, url: str, form: dict[str, str] | None = None, auth: tuple[str, str] | None = None
    ) -> dict[str, Any]:
        """The JSON object that answers a GET, or a POST of `form`."""
        import httpx2  # Only now, since it would slow every start.

        try:
            tls, headers = await asyncio.to_thread(self._read_files)
            use_proxy = not is_loopback(urlsplit(url).hostname or "")
            method, body = "POST" if form else "GET", bytearray()
            async with (
                asyncio.timeout(REQUEST_SECONDS),
                httpx2.AsyncClient(verify=tls, trust_env=use_proxy, auth=auth) as client,
                client.stream(method, url, headers=headers, data=form) as response,
            ):
                async for part in response.aiter_bytes():
                    body += part
                    if len(body) > MAX_DOCUMENT_BYTES:
                        raise IssuerError(f"{url} sent more than {MAX_DOCUMENT_BYTES // MIB} MiB.")
        except (httpx2.TimeoutException, TimeoutError):
            raise IssuerError(f"{url} did not answer in {REQUEST_SECONDS} seconds.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            raise IssuerError(f"{url} could not be read: {error}") from None
        return _object_in(body, response.status_code, url)

    def _read_files(self) -> tuple[ssl.SSLContext, dict[str, str]]:
        """For each request, since Kubernetes replaces both files while a pod runs."""
        # Kubernetes serves its keys only as the second type.
        headers = {"accept": "application/json, application/jwk-set+json"}
        if self._token_file:
            token = self._token_file.read_text("utf-8-sig", errors="replace").strip()
            if not (token and token.isascii() and token.isprintable()):
                raise IssuerError(f"{self._token_file} does not hold a token.")
            headers["authorization"] = f"Bearer {token}"
        try:
            authorities = self._ca.read_text("utf-8-sig") if self._ca else None
            return ssl.create_default_context(cadata=authorities), headers
        except (ssl.SSLError, ValueError, TypeError):
            raise IssuerError(f"{self._ca} does not hold PEM certificates.") from None


def _object_in(body: bytearray, status: int, url: str) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    if status != 200:
        said = document.get("error") if isinstance(document, dict) else None
        raise IssuerError(f"{url} answered {status}" + (f", {said!a:.100}." if said else "."))
    if not isinstance(document, dict):
        raise IssuerError(f"{url} did not answer with a JSON object.")
    return document
