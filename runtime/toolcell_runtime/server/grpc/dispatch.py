"""Serves plain classes over gRPC. Each RPC is authenticated, authorised and parsed here."""

import traceback
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message

from toolcell import RpcError
from toolcell.statuses import fail
from toolcell.v1.access_pb2 import RIGHT_AUDIT
from toolcell.v1.runtime_pb2 import ExecuteRequest, ExecuteStreamRequest, NeedsApprovalRequest
from toolcell_runtime.calls.memory import MemoryBudget
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.server.authentication import Credentials
from toolcell_runtime.server.authorization import Authorizer, name_of, rights_of
from toolcell_runtime.server.faults import for_caller

Context = Any  # grpc.aio.ServicerContext, whose stubs leave out much of it.


@dataclass(frozen=True)
class RpcDispatcher:
    """Mounts services. A method's `rights` option in its .proto says who may call it."""

    authorizer: Authorizer
    memory: MemoryBudget

    def mount(self, server: grpc.aio.Server, service: Any) -> None:
        """`service` has a `descriptor`, and a method (request, caller) for each of its RPCs."""
        handlers = {
            method.name: self.handler(method, getattr(service, method.name), rights_of(method))
            for method in service.descriptor.methods
        }
        name = service.descriptor.full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])

    def handler(
        self, method: MethodDescriptor, handle: Callable[..., Any], rights: Collection[int]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        name = name_of(method)
        request_class = message_factory.GetMessageClass(method.input_type)
        streams_in = method.client_streaming
        is_read_in_turn = not (streams_in or method.server_streaming)
        is_a_call = request_class in (ExecuteRequest, NeedsApprovalRequest)

        async def parse_each(stream: Any, context: Context) -> AsyncIterator[Message]:
            if request_class is ExecuteStreamRequest:  # Its first message holds the arguments.
                yield await parse_part(await self.read_in_turn(name, context, rights), context)
            async for data in stream:
                yield await parse_part(data, context)

        async def parse_part(data: bytes, context: Context) -> Message:
            await self.authorise(name, context, rights)  # A stream can outlast its credential.
            return parse_message(request_class, data)

        def parse(data: Any, context: Context) -> Any:
            return parse_each(data, context) if streams_in else parse_message(request_class, data)

        async def reply_once(data: Any, context: Context) -> bytes:
            try:
                if is_read_in_turn:
                    data = await self.read_in_turn(name, context, rights, is_a_call=is_a_call)
                caller = await self.authorise(name, context, rights)
                with self.authorizer.counting_refusals(caller, context.peer()):
                    answering = handle(parse(data, context), caller)
                    del data  # It can be large, and the call long.
                    reply: Message = await answering
                return reply.SerializeToString()
            except Exception as error:
                await abort(context, error)

        async def reply_stream(data: Any, context: Context) -> None:
            try:
                caller = await self.authorise(name, context, rights)
                async with aclosing(handle(parse(data, context), caller)) as replies:
                    async for reply in replies:
                        if RIGHT_AUDIT in rights:  # Following the ledger can outlast a credential.
                            await self.authorise(name, context, rights)
                        await context.write(reply.SerializeToString())
            except grpc.aio.BaseError:
                pass  # The caller has gone.
            except Exception as error:
                await abort(context, error)

        streams = streams_in or is_read_in_turn, method.server_streaming
        kinds = ["stream" if each else "unary" for each in streams]
        make = getattr(grpc, f"{'_'.join(kinds)}_rpc_method_handler")
        handler: grpc.RpcMethodHandler[Any, Any] = make(
            reply_stream if method.server_streaming else reply_once
        )
        return handler

    async def read_in_turn(
        self, method: str, context: Context, rights: Collection[int], *, is_a_call: bool = True
    ) -> bytes:
        """Reads nothing from a stranger. Authorise again afterwards, since this can take long.

        gRPC holds a sender back until its request is read, but only for a handler that is mounted
        as one that takes a stream. A call counts its own memory from then on. Any other request
        is counted here, until its RPC ends.
        """
        caller = await self.authorise(method, context, rights)
        end_turn = await self.memory.turn_to_receive(caller.name)
        try:
            if not isinstance(data := await context.read(), bytes):
                raise malformed("The request has no message.")
            if not is_a_call:
                await self.memory.turn_to_reply(caller.name, len(data))
        finally:
            end_turn()
        return data

    async def authorise(self, method: str, context: Context, rights: Collection[int]) -> Caller:
        headers, peer = dict(context.invocation_metadata()), context.peer()
        credentials = Credentials(headers, peer, peer.startswith("unix:"), context.peer_identities)
        return await self.authorizer.authorise(method, rights, credentials)


def parse_message(message_class: type[Message], data: bytes) -> Message:
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise malformed(f"The request is not a {message_class.DESCRIPTOR.full_name}.") from None


async def abort(context: Context, error: Exception, *details: Message) -> NoReturn:
    # gRPC keeps the error until the next collection, and its frames may hold a large request.
    traceback.clear_frames(error.__traceback__)
    error = for_caller(error)
    code = grpc.StatusCode[error.code.name]
    failure = RpcError(code, str(error), error.reason, error.retry_after, error.metadata)
    await fail(context, failure, *details)
