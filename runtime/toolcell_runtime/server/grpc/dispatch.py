"""Serves plain classes over gRPC. Each RPC is authenticated, authorised and parsed here."""

import logging
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message

from toolcell import RpcError
from toolcell.statuses import fail
from toolcell.v1 import access_pb2
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError, malformed
from toolcell_runtime.server.auth_failures import AuthFailures

log = logging.getLogger(__name__)

Context = Any  # grpc.aio.ServicerContext, whose stubs leave out much of it.


class Rpc(NamedTuple):
    method: str
    metadata: Mapping[str, str]


current_rpc: ContextVar[Rpc] = ContextVar("rpc")


@dataclass(frozen=True)
class RpcDispatcher:
    """Mounts services. A method's `rights` option in its .proto says who may call it."""

    authenticate: Callable[[Context, Mapping[str, str]], Caller]
    failures: AuthFailures

    def mount(self, server: grpc.aio.Server, service: Any) -> None:
        """`service` has a `descriptor`, and a method (request, caller) for each of its RPCs."""
        handlers = {
            method.name: self.handler(method, getattr(service, method.name), _rights(method))
            for method in service.descriptor.methods
        }
        name = service.descriptor.full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])

    def handler(
        self, method: MethodDescriptor, handle: Callable[..., Any], rights: Collection[int]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        name = f"{method.containing_service.full_name}/{method.name}"
        request_class = message_factory.GetMessageClass(method.input_type)
        streams_in = method.client_streaming

        async def parse_each(stream: Any, context: Context) -> AsyncIterator[Message]:
            async for data in stream:
                self.authorise(name, context, rights)  # A stream can outlast its credential.
                yield parse_message(request_class, data)

        def parse(data: Any, context: Context) -> Any:
            return parse_each(data, context) if streams_in else parse_message(request_class, data)

        async def reply_once(data: Any, context: Context) -> bytes:
            try:
                caller = self.authorise(name, context, rights)
                try:
                    reply: Message = await handle(parse(data, context), caller)
                except RequestError as error:  # Such as for approving one's own call.
                    self.failures.record(error, name, context.peer(), caller.name)
                    raise
                return reply.SerializeToString()
            except Exception as error:
                await abort(context, error)

        async def reply_stream(data: Any, context: Context) -> None:
            try:
                caller = self.authorise(name, context, rights)
                async with aclosing(handle(parse(data, context), caller)) as replies:
                    async for reply in replies:
                        await context.write(reply.SerializeToString())
            except grpc.aio.BaseError:
                pass  # The caller has gone.
            except Exception as error:
                await abort(context, error)

        kinds = ["stream" if each else "unary" for each in (streams_in, method.server_streaming)]
        make = getattr(grpc, f"{'_'.join(kinds)}_rpc_method_handler")
        handler: grpc.RpcMethodHandler[Any, Any] = make(
            reply_stream if method.server_streaming else reply_once
        )
        return handler

    def authorise(self, method: str, context: Context, rights: Collection[int]) -> Caller:
        metadata = dict(context.invocation_metadata())
        try:
            caller = self.authenticate(context, metadata)
        except RequestError as error:
            self.failures.record(error, method, context.peer())
            raise
        if caller.rights.isdisjoint(rights):
            wanted = " or ".join(map(access_pb2.Right.Name, rights))  # type: ignore[arg-type]
            message = f"{method} needs {wanted}, which the caller {caller.name!r} does not have."
            missing = RequestError(ErrorCode.PERMISSION_DENIED, "MISSING_RIGHT", message)
            self.failures.record(missing, method, context.peer(), caller.name)
            raise missing
        current_rpc.set(Rpc(method, metadata))
        return caller


def parse_message(message_class: type[Message], data: bytes) -> Message:
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise malformed(f"The request is not a {message_class.DESCRIPTOR.full_name}.") from None


async def abort(context: Context, error: Exception, *details: Message) -> NoReturn:
    """Fail the RPC. A fault of ours is logged, and the caller is told no more than that."""
    if not isinstance(error, RequestError):
        log.error("An RPC met a fault in the runtime", exc_info=error)
        message = "The runtime met a fault of its own. Its log has the cause."
        error = RequestError(ErrorCode.INTERNAL, "RUNTIME_FAULT", message)
    code = grpc.StatusCode[error.code.name]
    failure = RpcError(code, str(error), error.reason, error.retry_after, error.metadata)
    await fail(context, failure, *details)


def _rights(method: MethodDescriptor) -> tuple[int, ...]:
    rights = tuple(method.GetOptions().Extensions[access_pb2.rights])
    assert rights and all(rights), f"{method.full_name} names no right"
    return rights
