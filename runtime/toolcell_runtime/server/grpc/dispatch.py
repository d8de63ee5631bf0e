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
from toolcell_runtime.calls.memory import MemoryBudget
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.server.authentication import IDENTITY_HEADERS, Credentials
from toolcell_runtime.server.authorization import Authorizer, name_of, rights_of
from toolcell_runtime.server.faults import for_caller

Context = Any  # grpc.aio.ServicerContext, whose stubs leave out much of it.


@dataclass(frozen=True)
class RpcDispatcher:
    """Mounts services. A method's `rights` option in its .proto says who may call it."""

    authorizer: Authorizer
    memory: MemoryBudget

    def mount(self, server: grpc.aio.Server, service: Any) -> None:
        """`service` has a `descriptor`, and a method (request, caller) for each of its RPCs.

        It lists in `call_methods` those that hand their request to the runner.
        """
        calls = getattr(service, "call_methods", ())
        handlers = {
            each.name: self.handler(
                each, getattr(service, each.name), rights_of(each), is_call=each.name in calls
            )
            for each in service.descriptor.methods
        }
        name = service.descriptor.full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])

    def handler(
        self,
        method: MethodDescriptor,
        handle: Callable[..., Any],
        rights: Collection[int],
        *,
        is_call: bool = False,
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        """The runner counts a call's memory, and ends the call if its credential is revoked.

        Any other request is counted here until its RPC ends, and authorised before each reply.
        """
        name = name_of(method)
        request_class = message_factory.GetMessageClass(method.input_type)

        async def each_request(first: Message, rest: Any, rpc: Rpc) -> AsyncIterator[Message]:
            yield first
            del first  # It can be large, and the stream long.
            async for data in rest:
                await rpc.authorise()  # A stream can outlast its credential.
                yield parse_message(request_class, data)

        async def begin(stream: Any, rpc: Rpc) -> tuple[Caller, Any]:
            """Returns the caller, and the coroutine or generator that answers."""
            caller, data = await rpc.read_request(count_memory=not is_call)
            first = parse_message(request_class, data)
            request = each_request(first, stream, rpc) if method.client_streaming else first
            return caller, handle(request, caller)

        async def reply_once(stream: Any, context: Context) -> bytes:
            try:
                caller, answering = await begin(stream, rpc := Rpc(self, name, rights, context))
                with self.authorizer.counting_refusals(caller, rpc.credentials.peer):
                    reply: Message = await answering
                return reply.SerializeToString()
            except Exception as error:
                await abort(context, error)

        async def reply_stream(stream: Any, context: Context) -> None:
            try:
                _, replies = await begin(stream, rpc := Rpc(self, name, rights, context))
                async with aclosing(replies):
                    async for reply in replies:
                        if not is_call:
                            await rpc.authorise()
                        await context.write(reply.SerializeToString())
            except grpc.aio.BaseError:
                pass  # The caller has gone.
            except Exception as error:
                await abort(context, error)

        # gRPC holds a sender back until its request is read only if the handler takes a stream.
        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(reply_stream)
        return grpc.stream_unary_rpc_method_handler(reply_once)


class Rpc:
    """One RPC that has arrived, whose sender needs one of `rights`."""

    def __init__(
        self, dispatcher: RpcDispatcher, method: str, rights: Collection[int], context: Context
    ) -> None:
        self._dispatcher = dispatcher
        self._method = method
        self._rights = rights
        self._context = context
        headers, peer = _headers(context), context.peer()
        private = peer.startswith("unix:")
        self.credentials = Credentials(headers, peer, private, context.peer_identities)

    async def authorise(self) -> Caller:
        authorizer = self._dispatcher.authorizer
        return await authorizer.authorise(self._method, self._rights, self.credentials)

    async def read_request(self, *, count_memory: bool) -> tuple[Caller, bytes]:
        """Reads the first message, in the sender's turn. Nothing is read from a stranger."""
        memory, sender = self._dispatcher.memory, (await self.authorise()).name
        end_turn = await memory.turn_to_receive(sender)
        try:
            if not isinstance(data := await self._context.read(), bytes):
                raise malformed("The request has no message.")
            if count_memory:
                await memory.turn_to_reply(sender, len(data))
        finally:
            end_turn()
        return await self.authorise(), data  # A slow request can outlast its credential.


def _headers(context: Context) -> dict[str, Any]:
    """A proxy that adds its own token or end user must not be overruled by the client's."""
    headers: dict[str, Any] = {}
    for name, value in context.invocation_metadata():
        if headers.get(name, value) != value and name.startswith(IDENTITY_HEADERS):
            raise malformed(f"The metadata {name[:100]} is given twice.")
        headers[name] = value
    return headers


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
