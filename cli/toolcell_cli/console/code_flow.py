"""The console's side of OIDC's authorization code flow, with PKCE and a nonce.

An ID token's signature is left to the runtime, which verifies it on every request.
"""

import base64
import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from urllib.parse import quote, urlencode

import jwt

from toolcell_runtime.credentials.issuer_client import IssuerClient, IssuerError

_USUAL_SCOPES = ("email", "profile", "groups")


class Attempt(NamedTuple):
    """The secrets of one attempt to sign in."""

    state: str
    nonce: str
    verifier: str

    @classmethod
    def new(cls) -> Self:
        return cls(*(secrets.token_urlsafe(32) for _ in cls._fields))


@dataclass(frozen=True)
class Tokens:
    id_token: str = field(repr=False)
    refresh_token: str = field(repr=False)
    subject: str
    expires: float


@dataclass(frozen=True)
class CodeFlow:
    """Gets people's tokens from one issuer, as the client that was registered there."""

    issuer: IssuerClient
    discovery: dict[str, Any]
    client_id: str
    client_secret: str = field(repr=False)
    scopes: Sequence[str]

    @classmethod
    async def discover(cls, url: str, client_id: str, secret: str, scopes: Sequence[str]) -> Self:
        """With no `scopes`, it asks for those of the usual ones that the issuer offers."""
        issuer = IssuerClient(url)
        discovery = await issuer.discover("authorization_endpoint", "token_endpoint")
        offered = discovery.get("scopes_supported") or ("email", "profile")
        scopes = scopes or [scope for scope in _USUAL_SCOPES if scope in offered]
        return cls(issuer, discovery, client_id, secret, list(dict.fromkeys(["openid", *scopes])))

    def authorization_url(self, attempt: Attempt, redirect_uri: str) -> str:
        challenge = base64.urlsafe_b64encode(hashlib.sha256(attempt.verifier.encode()).digest())
        query = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": redirect_uri,
            "scope": " ".join(self.scopes),
            "state": attempt.state,
            "nonce": attempt.nonce,
            "code_challenge": challenge.decode().rstrip("="),
            "code_challenge_method": "S256",
        }
        endpoint = self.discovery["authorization_endpoint"]
        return f"{endpoint}{'&' if '?' in endpoint else '?'}{urlencode(query)}"

    async def exchange(self, code: str, attempt: Attempt, redirect_uri: str) -> Tokens:
        """Raises IssuerError, as `refresh` does."""
        form = {"code": code, "redirect_uri": redirect_uri, "code_verifier": attempt.verifier}
        return await self._tokens("authorization_code", form, "nonce", attempt.nonce)

    async def refresh(self, old: Tokens) -> Tokens:
        form = {"refresh_token": old.refresh_token}
        return await self._tokens("refresh_token", form, "sub", old.subject)

    async def _tokens(self, grant: str, form: dict[str, str], claim: str, expected: str) -> Tokens:
        form, auth = form | {"grant_type": grant}, None
        methods = self.discovery.get("token_endpoint_auth_methods_supported")
        if not self.client_secret:
            form["client_id"] = self.client_id
        elif methods and "client_secret_basic" not in methods:
            form |= {"client_id": self.client_id, "client_secret": self.client_secret}
        else:
            auth = quote(self.client_id, safe=""), quote(self.client_secret, safe="")
        reply = await self.issuer.request(self.discovery["token_endpoint"], form, auth)
        id_token = str(reply.get("id_token"))
        try:
            claims = jwt.decode(
                id_token,
                options={
                    "verify_signature": False,
                    "verify_aud": True,
                    "verify_iss": True,
                    "verify_exp": True,
                    "require": ["sub", "exp"],
                },
                audience=self.client_id,
                issuer=self.issuer.issuer,
            )
        except jwt.PyJWTError as error:
            raise IssuerError(f"The issuer sent no ID token for this console: {error}.") from None
        if claims.get(claim) != expected or claims.get("azp", self.client_id) != self.client_id:
            raise IssuerError("The issuer sent an ID token from another sign-in.")
        refresh_token = reply.get("refresh_token") or form.get("refresh_token", "")
        return Tokens(id_token, str(refresh_token), claims["sub"], int(claims["exp"]))
