"""The Peer service, and the checks on the port that serves other replicas."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc

from toolcell.v1 import access_pb2, peer_pb2, record_pb2
from toolcell_runtime.calls.approvals import not_pending
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.cluster.peers import CALLER, Peers
from toolcell_runtime.cluster.router import Router
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.server.auth_failures import AuthFailures
from toolcell_runtime.server.grpc.dispatch import Context, abort
from toolcell_runtime.store import Ledger


class PeerService:
    descriptor = peer_pb2.DESCRIPTOR.services_by_name["Peer"]

    def __init__(self, ledger: Ledger, router: Router) -> None:
        self._ledger = ledger
        self._router = router

    async def ResumeCall(
        self, request: peer_pb2.ResumeCallRequest, caller: Caller
    ) -> peer_pb2.ResumeCallResponse:
        if not (stored := await self._ledger.get(request.call_id)):
            raise not_pending()
        call = await self._router.resume(stored, request.approval)
        return peer_pb2.ResumeCallResponse(call=call)

    async def EndCall(
        self, request: peer_pb2.EndCallRequest, caller: Caller
    ) -> peer_pb2.EndCallResponse:
        await self._router.cancel(request.call_id, request.reason)
        return peer_pb2.EndCallResponse()


class PeerAuthInterceptor(grpc.aio.ServerInterceptor):
    """Refuses every RPC that a live replica did not sign."""

    def __init__(self, peers: Peers, failures: AuthFailures) -> None:
        self._peers = peers
        self._failures = failures

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if await self._peers.verify(dict(handler_call_details.invocation_metadata)):
            return await continuation(handler_call_details)

        async def refuse(_: Any, context: Context) -> None:
            message = "This port serves only the runtimes that share this one's store."
            error = RequestError(ErrorCode.UNAUTHENTICATED, "NOT_A_PEER", message)
            self._failures.record(error, handler_call_details.method[1:256], context.peer())
            await abort(context, error)

        return grpc.stream_stream_rpc_method_handler(refuse)


async def forwarded_caller(live: LiveSnapshot, metadata: Mapping[str, Any]) -> Caller:
    """Whom another replica acts for. That replica has authenticated them."""
    if CALLER not in metadata:
        return Caller("peer", rights=frozenset([access_pb2.RIGHT_OPERATE]))
    return live.current.policy.caller_of(record_pb2.Intent.FromString(metadata[CALLER]))
