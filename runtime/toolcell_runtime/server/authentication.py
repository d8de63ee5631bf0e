"""Authenticates a request on any transport, against the policy that is in force."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.policy.access import token_hash
from toolcell_runtime.policy.authentication import Authenticator
from toolcell_runtime.policy.config import LOCAL_OPERATOR
from toolcell_runtime.store import Store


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


class RequestAuthenticator:
    def __init__(self, live: LiveSnapshot, store: Store, operator_token: str) -> None:
        self._live = live
        self._restores = store.restores
        self._operator_token_hash = token_hash(operator_token)

    def authenticate(self, credentials: Credentials) -> Caller:
        headers, _, private, certificate_names, _ = credentials
        caller = Authenticator(self._live.current.policy, self._operator_token_hash).authenticate(
            headers, private=private, certificate_names=certificate_names
        )
        # After a restore, any token or caller may be one that was revoked or disabled since.
        if caller.name != LOCAL_OPERATOR:
            self._restores.refuse_if_holding()
        return caller
