"""Turns a request's credentials into its caller.

- No credential, and the local operator's token, are accepted on the private socket alone.
- A credential that is given and is bad never falls back to another identity.
- A request that acts for someone never falls back to the service's own rights.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from urllib.parse import unquote

from toolcell.endpoint import HOST_USER, host_user
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError, malformed
from toolcell_runtime.policy.access import token_hash
from toolcell_runtime.policy.config import LOCAL_AGENT, LOCAL_OPERATOR
from toolcell_runtime.policy.policy import Policy

MAX_END_USER_BYTES = 256
MAX_HOST_USER_CHARACTERS = 256


@dataclass(frozen=True)
class Authenticator:
    """Finds the caller that a request's credentials name under one policy, or refuses them."""

    policy: Policy
    operator_token_hash: str

    def authenticate(
        self,
        metadata: Mapping[str, str],
        *,
        private: bool,
        certificate_names: Callable[[], Iterable[bytes] | None],
    ) -> Caller:
        token_ids: tuple[str, ...] = ()
        if (authorization := metadata.get("authorization")) is not None:
            name, token_ids = self._bearer(authorization, private)
        elif private:
            name = LOCAL_AGENT
        else:
            name = self._certificate_owner(certificate_names() or ())
        service = ""
        if (acting_for := metadata.get("toolcell-acting-for")) is not None:
            if not acting_for:
                raise _unauthenticated("NO_CREDENTIAL", "The service's own caller gave no token.")
            service = name
            name, theirs = self._token_owner(token_hash(acting_for))
            token_ids += theirs
        caller = self.policy.callers.caller(
            name, service=service, end_user=_end_user(metadata), token_ids=token_ids
        )
        if caller is None:
            raise _denied("NOT_AN_AGENT", f"{service} cannot call tools, so it acts for nobody.")
        if self.policy.access.is_disabled(name, service):
            disabled = name if name in self.policy.access.disabled_callers else service
            raise _denied("CALLER_DISABLED", f"An operator has disabled the caller {disabled}.")
        if name == LOCAL_OPERATOR:
            return replace(caller, host_user=_host_user(metadata))
        return caller

    def _bearer(self, authorization: str, private: bool) -> tuple[str, tuple[str, ...]]:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise _unauthenticated("BAD_CREDENTIAL", 'Send authorization as "Bearer TOKEN".')
        digest = token_hash(token.strip())
        if private and digest == self.operator_token_hash:
            return LOCAL_OPERATOR, ()
        return self._token_owner(digest)

    def _token_owner(self, digest: str) -> tuple[str, tuple[str, ...]]:
        record = self.policy.access.tokens_by_hash.get(digest)
        if record is None or record["caller"] not in self.policy.callers.roles:
            raise _unauthenticated(
                "BAD_CREDENTIAL",
                "The token is unknown or revoked, or its caller is gone from toolcell.toml. "
                "An operator makes one with `toolcell tokens create CALLER`.",
            )
        if "suspend_unix_nano" in record:
            raise _unauthenticated(
                "BAD_CREDENTIAL",
                "The token was suspended when its caller was removed from toolcell.toml. To undo "
                f"that, an operator runs `toolcell tokens reinstate {record['token_id']}`.",
            )
        if 0 < record["expire_unix_nano"] <= time.time_ns():
            remedy = f"An operator replaces it with `toolcell tokens rotate {record['token_id']}`."
            if successor := record.get("replaced_by"):
                remedy = f"It was rotated: use the token {successor}."
            message = f"The token {record['token_id']} of {record['caller']} has expired. {remedy}"
            raise _unauthenticated("EXPIRED_CREDENTIAL", message)
        return record["caller"], (record["token_id"],)

    def _certificate_owner(self, names: Iterable[bytes]) -> str:
        known = self.policy.callers.by_certificate_name
        callers = {known[name] for name in names if name in known}
        if len(callers) > 1:
            raise _unauthenticated(
                "BAD_CREDENTIAL", "The client certificate bears the names of several callers."
            )
        if not callers:
            raise _unauthenticated(
                "NO_CREDENTIAL",
                "Over TCP, give a token (TOOLCELL_TOKEN), or a client certificate that "
                "toolcell.toml names.",
            )
        return callers.pop()


def check_end_user(end_user: str) -> str:
    if (
        not end_user.isprintable()
        or end_user != end_user.strip()
        or len(end_user.encode()) > MAX_END_USER_BYTES
    ):
        raise malformed(
            f"An end user is printable UTF-8 of at most {MAX_END_USER_BYTES} bytes, with no "
            "space at either end."
        )
    return end_user


def _end_user(metadata: Mapping[str, str]) -> str:
    encoded = metadata.get("toolcell-end-user")
    return check_end_user(unquote(encoded, errors="surrogateescape")) if encoded else ""


def _host_user(metadata: Mapping[str, str]) -> str:
    """A client that names nobody runs as the runtime's own user, who alone has the socket."""
    user = unquote(metadata.get(HOST_USER, "")) or host_user()
    if not user.isprintable() or len(user) > MAX_HOST_USER_CHARACTERS:
        raise malformed(
            f"{HOST_USER} is printable text of at most {MAX_HOST_USER_CHARACTERS} characters."
        )
    return user


def _unauthenticated(reason: str, message: str) -> RequestError:
    return RequestError(ErrorCode.UNAUTHENTICATED, reason, message)


def _denied(reason: str, message: str) -> RequestError:
    return RequestError(ErrorCode.PERMISSION_DENIED, reason, message)
