"""Checks an OIDC token (a signed JWT) against its issuer's settings and keys.

- The token's own `iss` and `aud` only choose among the configured issuers. Nothing in a token,
  such as `jku` or `jwk`, can supply a key or an address.
- Only public-key algorithms are accepted, so a public key can never be used as a shared secret.
- A message says why a token is refused, and never holds the token or a person's name.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jwt

from toolcell.endpoint import MAX_TOKEN_CHARACTERS
from toolcell.v1 import record_pb2
from toolcell_runtime.core.errors import RequestError, denied, unauthenticated
from toolcell_runtime.policy.callers import check_end_user
from toolcell_runtime.policy.config import IssuerConfig

ALGORITHMS = (
    *("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    *("ES256", "ES384", "ES512", "EdDSA"),
)
CLOCK_SKEW_SECONDS = 60
"""How far the issuer's clock may be ahead. An expiry gets no allowance."""

# An issuer signs other kinds with the same keys, such as logout tokens (RFC 8725, section 3.12).
_EXPLICIT_TYPES = ("at+jwt", "id_token+jwt")
_NAME_CLAIMS = ("sub", "email", "preferred_username", "upn")
_SERVICE_ACCOUNT = "system:serviceaccount:"


@dataclass(frozen=True)
class Principal:
    """Whom a verified token is for."""

    identity: record_pb2.Identity
    subject: str
    name: str
    """The end user. Empty for a workload."""
    other_names: tuple[str, ...]
    """Every name that the token gives its holder, by which a service might also know them."""
    expires: float

    def require_unexpired(self, now: float) -> None:
        if self.expires <= now:
            raise _expired()


class NoMatchingKey(Exception):
    """None of the keys signed the token. The issuer may have a newer one."""


def is_jwt(token: str) -> bool:
    return token.count(".") == 2


def signing_keys(key_set: Iterable[Any]) -> list[jwt.PyJWK]:
    """The public signing keys of a JWK Set, once for each algorithm that each may be used with."""
    return [
        key
        for entry in filter(_is_public_signing_key, key_set)
        for algorithm in ALGORITHMS
        if entry.get("alg", algorithm) == algorithm and (key := _key(entry, algorithm))
    ]


def _is_public_signing_key(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and "d" not in entry
        and entry.get("use", "sig") == "sig"
        and "verify" in _texts(entry.get("key_ops", "verify"))
    )


def _key(entry: dict[str, Any], algorithm: str) -> jwt.PyJWK | None:
    """None if the key is of another kind than the algorithm takes, is damaged, or is too short."""
    try:
        key = jwt.PyJWK(entry, algorithm)
        return None if key.Algorithm.check_key_length(key.Algorithm.prepare_key(key.key)) else key
    except jwt.PyJWTError:
        return None


class UnverifiedToken:
    """A well-formed token that claims to be from a configured issuer, for one of its audiences."""

    def __init__(self, text: str, issuers: Sequence[IssuerConfig]) -> None:
        if len(text) > MAX_TOKEN_CHARACTERS:
            raise _bad(f"is longer than {MAX_TOKEN_CHARACTERS:,} characters")
        try:
            parts = jwt.decode_complete(text, options={"verify_signature": False})
        except (jwt.PyJWTError, UnicodeError):
            raise _bad("is not a well-formed JWT") from None
        self._text, self._header = text, parts["header"]
        if (algorithm := self._header.get("alg")) not in ALGORITHMS:
            raise _bad(f"has the algorithm {algorithm!a:.20}. Use one of {', '.join(ALGORITHMS)}")
        kind = str(self._header.get("typ")).lower().removeprefix("application/")
        if kind.endswith("+jwt") and kind not in _EXPLICIT_TYPES:
            raise _bad(f"is of the type {kind!a:.50}. Send an access token or an ID token")
        self.issuer, self._audience = _issuer_for(parts["payload"], issuers)

    def verify(self, keys: Iterable[jwt.PyJWK]) -> Principal:
        """Raises NoMatchingKey, or RequestError for a token that no other key would make good."""
        algorithm, key_id = self._header["alg"], self._header.get("kid")
        for key in keys:
            if key.algorithm_name == algorithm and key_id in (None, key.key_id):
                try:
                    return _principal(self._claims(key), self.issuer, self._audience)
                except jwt.InvalidSignatureError:
                    continue
        raise NoMatchingKey

    def _claims(self, key: jwt.PyJWK) -> dict[str, Any]:
        try:
            return jwt.decode(
                self._text,
                key,
                ALGORITHMS,
                options={"require": ["exp", "sub"]},
                issuer=self.issuer.issuer,
                audience=self._audience,
                leeway=CLOCK_SKEW_SECONDS,
            )
        except jwt.InvalidSignatureError:
            raise
        except jwt.ExpiredSignatureError:
            raise _expired() from None
        except jwt.ImmatureSignatureError:
            raise _bad("is not valid yet. Check the runtime's clock and the issuer's") from None
        except jwt.PyJWTError as error:
            raise _bad(f"has a missing or malformed claim ({str(error)[:100]})") from None


def _issuer_for(
    claims: Mapping[str, Any], issuers: Sequence[IssuerConfig]
) -> tuple[IssuerConfig, str]:
    named, audiences = claims.get("iss"), _texts(claims.get("aud"))
    if not (same_issuer := [each for each in issuers if each.issuer == named]):
        message = f"The token's issuer, {named!a:.200}, is not an `issuer` under [[oidc]]."
        raise unauthenticated("WRONG_ISSUER", message)
    for issuer in same_issuer:
        for audience in issuer.audiences:
            if audience in audiences:
                return issuer, audience
    message = f"The token is for {audiences!a:.200}, which is not an `audience` under [[oidc]]."
    raise unauthenticated("WRONG_AUDIENCE", message)


def _principal(claims: Mapping[str, Any], issuer: IssuerConfig, audience: str) -> Principal:
    subject = _name(claims, "sub")
    name = "" if issuer.workloads else _name(claims, issuer.name_claim)
    if name and issuer.name_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise _bad("has an email address that its issuer has not verified")
    groups = _groups(claims, issuer.groups_claim)
    if not (listed := [group for group in issuer.roles if group in groups]):
        why = "names no group that has a role" if groups else "is missing or empty"
        message = f"The token's claim {issuer.groups_claim!r} {why}, so [[oidc]] gives it no role."
        raise denied("NO_ROLE", message)
    identity = record_pb2.Identity(issuer=issuer.issuer, audience=audience, groups=listed)
    if issuer.workloads:
        identity.workload = subject
    names = [name, *(text for claim in _NAME_CLAIMS for text in _texts(claims.get(claim)))]
    return Principal(identity, subject, name, tuple(filter(None, names)), int(claims["exp"]))


def _name(claims: Mapping[str, Any], claim: str) -> str:
    if not (isinstance(name := _claim(claims, claim), str) and name):
        raise _bad(f"has no text in its claim {claim!r}, which names its holder")
    try:
        return check_end_user(name)
    except RequestError as error:
        raise _bad(f"has no usable name in its claim {claim!r}. {error}".rstrip(".")) from None


def _groups(claims: Mapping[str, Any], claim: str) -> set[str]:
    """A service account's token lists none, so it gets those that Kubernetes gives the account."""
    groups, subject = set(_texts(_claim(claims, claim))), claims["sub"]
    if "kubernetes.io" in claims and subject.startswith(_SERVICE_ACCOUNT):
        namespace = subject.removeprefix(_SERVICE_ACCOUNT).partition(":")[0]
        groups |= {subject, f"system:serviceaccounts:{namespace}", "system:serviceaccounts"}
    return groups


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """The claim of that name, else the one at that dotted path."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for step in name.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _texts(claim: Any) -> list[str]:
    values = claim if isinstance(claim, list) else [claim]
    return [value for value in values if isinstance(value, str)]


def _bad(fault: str) -> RequestError:
    return unauthenticated("BAD_CREDENTIAL", f"The token {fault}.")


def _expired() -> RequestError:
    return unauthenticated("EXPIRED_CREDENTIAL", "The token has expired. Get a new one.")
