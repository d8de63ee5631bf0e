"""The port on which other instances ask for what only this one holds."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc

from toolcell.v1 import access_pb2, peer_pb2, record_pb2
from toolcell_runtime.calls import CallRunner
from toolcell_runtime.calls.recording import no_longer_pending
from toolcell_runtime.cluster.peers import CALLER
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.server.auth_failures import AuthFailures
from toolcell_runtime.server.grpc.dispatch import Context, RpcDispatcher, abort
from toolcell_runtime.server.grpc.tool_runtime import ToolRuntime


class PeerService:
    descriptor = peer_pb2.DESCRIPTOR.services_by_name["Peer"]

    def __init__(self, pipeline: CallRunner) -> None:
        self._pipeline = pipeline

    async def ResumeCall(
        self, request: peer_pb2.ResumeCallRequest, caller: Caller
    ) -> peer_pb2.ResumeCallResponse:
        if not (stored := await self._pipeline.store.ledger.get(request.call_id)):
            raise no_longer_pending(request.call_id)
        call = await self._pipeline.resume(stored, request.approval)
        return peer_pb2.ResumeCallResponse(call=call)

    async def EndCall(
        self, request: peer_pb2.EndCallRequest, caller: Caller
    ) -> peer_pb2.EndCallResponse:
        await self._pipeline.cancel(request.call_id, request.reason)
        return peer_pb2.EndCallResponse()


class _OnlyPeers(grpc.aio.ServerInterceptor):
    def __init__(self, pipeline: CallRunner, failures: AuthFailures) -> None:
        self._peers = pipeline.peers
        self._failures = failures

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if await self._peers.verify(dict(handler_call_details.invocation_metadata)):
            return await continuation(handler_call_details)

        async def refuse(_: Any, context: Context) -> None:
            message = "This port serves only the runtimes that share this one's store."
            refusal = RequestError(ErrorCode.UNAUTHENTICATED, "NOT_A_PEER", message)
            self._failures.record(refusal, handler_call_details.method[1:256], context.peer())
            await abort(context, refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)


def peer_server(
    pipeline: CallRunner, failures: AuthFailures, options: list[tuple[str, Any]]
) -> grpc.aio.Server:
    def vouched_for(_: Context, metadata: Mapping[str, Any]) -> Caller:
        if CALLER not in metadata:
            return Caller("peer", rights=frozenset([access_pb2.RIGHT_OPERATE]))
        who = record_pb2.Intent.FromString(metadata[CALLER])
        return pipeline.policy.caller_of(who)

    server = grpc.aio.server(interceptors=[_OnlyPeers(pipeline, failures)], options=options)
    for service in (ToolRuntime(pipeline), PeerService(pipeline)):
        RpcDispatcher(vouched_for, failures).mount(server, service)
    return server
