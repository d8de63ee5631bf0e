"""Decides who may call a method, on any transport. The method's `rights` option says who."""

from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from google.protobuf.descriptor import MethodDescriptor

from toolcell.v1 import access_pb2
from toolcell_runtime.core.caller import Caller, Origin
from toolcell_runtime.core.errors import (
    RequestError,
    denied,
)
from toolcell_runtime.server.auth_failures import AuthFailures
from toolcell_runtime.server.authentication import Credentials

_TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(frozen=True)
class Authorizer:
    """Turns a request's credentials into a caller with the needed right, and counts refusals."""

    authenticate: Callable[[Credentials], Awaitable[Caller]]
    failures: AuthFailures

    async def authorise(
        self, method: str, rights: Collection[int], credentials: Credentials
    ) -> Caller:
        """The caller must have at least one of `rights`."""
        try:
            caller = await self.authenticate(credentials)
        except RequestError as error:
            self.failures.record(error, method, credentials.peer)
            raise
        if caller.rights.isdisjoint(rights):
            wanted = " or ".join(map(access_pb2.Right.Name, rights))  # type: ignore[arg-type]
            message = f"{method} needs {wanted}, which the caller {caller.name!r} does not have."
            missing = denied("MISSING_RIGHT", message)
            self.failures.record(missing, method, credentials.peer, caller.name)
            raise missing
        headers = credentials.headers
        trace = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        return replace(caller, origin=Origin(method, trace, credentials.protocol))

    @contextmanager
    def counting_refusals(self, caller: Caller, peer: str) -> Iterator[None]:
        """Counts what a method itself refuses for want of a right, such as self-approval."""
        try:
            yield
        except RequestError as error:
            self.failures.record(error, caller.origin.method, peer, caller.name)
            raise


def name_of(method: MethodDescriptor) -> str:
    return f"{method.containing_service.full_name}/{method.name}"


def rights_of(method: MethodDescriptor) -> tuple[int, ...]:
    rights = tuple(method.GetOptions().Extensions[access_pb2.rights])
    assert rights and all(rights), f"{method.full_name} names no right"
    return rights
