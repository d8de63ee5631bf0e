"""Turns a request's credentials into its caller, on any transport.

- No credential, and the local operator's token, are accepted on the private socket alone.
- A credential that is given and is bad never falls back to another identity.
- A request that acts for someone never falls back to the service's own rights.
- If an OIDC token names a person, no header can name another.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

from toolcell.endpoint import ACTING_FOR, END_USER, HOST_USER, host_user
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import denied, malformed, unauthenticated
from toolcell_runtime.core.people import SIGNED_IN, person
from toolcell_runtime.credentials.issuers import Issuers
from toolcell_runtime.policy import Policy
from toolcell_runtime.policy.access import token_hash
from toolcell_runtime.policy.callers import check_end_user
from toolcell_runtime.policy.config import LOCAL_AGENT, LOCAL_OPERATOR
from toolcell_runtime.policy.jwts import Principal, is_jwt
from toolcell_runtime.store import Store

MAX_HOST_USER_CHARACTERS = 256
IDENTITY_HEADERS = ("authorization", "toolcell-")
"""How the names begin of the headers that say who is asking."""


class Credentials(NamedTuple):
    """What a transport knows of who sent a request."""

    headers: Mapping[str, str]
    """With names in lower case."""
    peer: str
    """The sender's address, in gRPC's form, such as "ipv4:10.0.0.7:51234"."""
    private: bool
    """Whether the request came over the socket in the state folder."""
    certificate_names: Callable[[], Iterable[bytes] | None]
    """Gives the names in the client's verified certificate."""
    protocol: str = "grpc"


class _Holder(NamedTuple):
    """Whom one credential names."""

    name: str
    token_ids: tuple[str, ...] = ()
    principal: Principal | None = None


_NOBODY = _Holder("")


class Authenticator:
    """Finds the caller that a request's credentials name under the policy in force."""

    def __init__(
        self, live: LiveSnapshot, store: Store, issuers: Issuers, operator_token: str
    ) -> None:
        self._live = live
        self._store = store
        self._issuers = issuers
        self._operator_token_hash = token_hash(operator_token)

    async def authenticate(self, credentials: Credentials) -> Caller:
        """It waits for nothing, except at the first use of an OIDC token."""
        headers = credentials.headers
        service, holder = _NOBODY, await self._sender(credentials)
        if (acting_for := headers.get(ACTING_FOR)) is not None:
            if not acting_for:
                raise unauthenticated("NO_CREDENTIAL", "The service's own caller gave no token.")
            service, holder = holder, await self._token_holder(acting_for)
        caller = _caller(self._live.current.policy, holder, service, headers)
        if caller.name == LOCAL_OPERATOR:
            return replace(caller, host_user=_host_user(headers))
        # After a restore, any token or caller may be one that was revoked or disabled since.
        self._store.restores.refuse_if_holding()
        return caller

    async def _sender(self, credentials: Credentials) -> _Holder:
        if (authorization := credentials.headers.get("authorization")) is None:
            if credentials.private:
                return _Holder(LOCAL_AGENT)
            names = credentials.certificate_names() or ()
            return _certificate_holder(self._live.current.policy, names)
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise unauthenticated("BAD_CREDENTIAL", 'Send authorization as "Bearer TOKEN".')
        return await self._token_holder(token.strip(), credentials.private)

    async def _token_holder(self, token: str, may_be_operator: bool = False) -> _Holder:
        if is_jwt(token):
            principal = await self._issuers.verify(token)
            account = principal.identity.issuer, principal.subject, principal.name
            return _Holder(await self._store.people.sign_in(*account), principal=principal)
        digest = token_hash(token)
        if may_be_operator and digest == self._operator_token_hash:
            return _Holder(LOCAL_OPERATOR)
        return _issued_token_holder(self._live.current.policy, digest)


def _caller(
    policy: Policy, holder: _Holder, service: _Holder, headers: Mapping[str, str]
) -> Caller:
    principal = holder.principal
    caller = policy.callers.caller(
        holder.name,
        service=service.name,
        end_user=_end_user(headers, principal),
        token_ids=service.token_ids + holder.token_ids,
        identity=principal.identity if principal else None,
        service_identity=service.principal.identity if service.principal else None,
    )
    if caller is None and service.name:
        raise denied("NOT_AN_AGENT", f"{service.name} cannot call tools, so it acts for nobody.")
    if caller is None:  # A reload took the role away while the token was being verified.
        raise denied("NO_ROLE", "The token no longer gives a role.")
    for name in (holder.name, service.name):
        if name in policy.access.disabled_callers:
            raise denied("CALLER_DISABLED", f"An operator has disabled the caller {name}.")
    return replace(caller, other_names=principal.other_names) if principal else caller


def _issued_token_holder(policy: Policy, digest: str) -> _Holder:
    record = policy.access.tokens_by_hash.get(digest)
    if record is None or record["caller"] not in policy.config.callers:
        message = (
            "The token is unknown or revoked, or its caller is gone from toolcell.toml. "
            "An operator makes one with `toolcell tokens create CALLER`."
        )
        if policy.config.oidc:
            message += (
                " An OIDC token must be a JWT: if the issuer's access tokens are opaque, send the "
                "ID token."
            )
        raise unauthenticated("BAD_CREDENTIAL", message)
    if "suspend_unix_nano" in record:
        raise unauthenticated(
            "BAD_CREDENTIAL",
            "The token was suspended when its caller was removed from toolcell.toml. To undo "
            f"that, an operator runs `toolcell tokens reinstate {record['token_id']}`.",
        )
    if 0 < record["expire_unix_nano"] <= time.time_ns():
        remedy = f"An operator replaces it with `toolcell tokens rotate {record['token_id']}`."
        if successor := record.get("replaced_by"):
            remedy = f"It was rotated: use the token {successor}."
        message = f"The token {record['token_id']} of {record['caller']} has expired. {remedy}"
        raise unauthenticated("EXPIRED_CREDENTIAL", message)
    return _Holder(record["caller"], (record["token_id"],))


def _certificate_holder(policy: Policy, names: Iterable[bytes]) -> _Holder:
    known = policy.callers.by_certificate_name
    callers = {known[name] for name in names if name in known}
    if len(callers) > 1:
        raise unauthenticated(
            "BAD_CREDENTIAL", "The client certificate bears the names of several callers."
        )
    if not callers:
        raise unauthenticated(
            "NO_CREDENTIAL",
            "Over TCP, give a token (TOOLCELL_TOKEN), or a client certificate that "
            "toolcell.toml names.",
        )
    return _Holder(callers.pop())


def _end_user(headers: Mapping[str, str], principal: Principal | None) -> str:
    encoded = headers.get(END_USER)
    named = check_end_user(unquote(encoded, errors="surrogateescape")) if encoded else ""
    if not (principal and principal.name):
        return named
    # Were the header ignored, a service would believe that it kept its users' data apart.
    if named and person(named) != person(principal.name):
        raise denied(
            "END_USER_MISMATCH",
            f"The token names the end user, so {END_USER} cannot name another. For a service that "
            "acts for people, an operator sets `workloads = true` in its [[oidc]] entry.",
        )
    return principal.name


def _host_user(headers: Mapping[str, str]) -> str:
    """A client that names nobody runs as the runtime's own user, who alone has the socket."""
    user = unquote(headers.get(HOST_USER, "")) or host_user()
    if not user.isprintable() or len(user) > MAX_HOST_USER_CHARACTERS:
        raise malformed(
            f"{HOST_USER} is printable text of at most {MAX_HOST_USER_CHARACTERS} characters."
        )
    if SIGNED_IN in user:  # "operator (oidc:…)" would be read as that person.
        raise malformed(f"{HOST_USER} cannot hold the id of someone who signs in.")
    return user
