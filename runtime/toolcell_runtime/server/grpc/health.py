"""Standard gRPC health.

"" and ToolRuntime are SERVING while calls can run, and "liveness" while the process answers. These
need no credential, since probes have none. A tool's own name needs the right to call it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from operator import methodcaller
from typing import Any

import grpc
from grpc_health.v1 import health_pb2

from toolcell.v1 import access_pb2
from toolcell_runtime.core.errors import RequestError, malformed, not_found
from toolcell_runtime.server.grpc.dispatch import Context, Rpc, RpcDispatcher, abort, parse_message

SERVICE_NAME = "grpc.health.v1.Health"
_PUBLIC = ("", "liveness", "toolcell.v1.ToolRuntime")
_MAX_REQUEST_BYTES = 1024
_READ_SECONDS = 5
_Reply = health_pb2.HealthCheckResponse
_STATUSES = {True: _Reply.SERVING, False: _Reply.NOT_SERVING, None: _Reply.SERVICE_UNKNOWN}


class Health:
    """`is_well` is given a tool's name, or "" for the runtime. It gives None for an unknown tool.

    With no dispatcher, as on the port for probes, no tool's health is told.
    """

    def __init__(
        self, is_well: Callable[[str], bool | None], dispatcher: RpcDispatcher | None
    ) -> None:
        self._is_well = is_well
        self._dispatcher = dispatcher

    def mount(self, server: grpc.aio.Server) -> None:
        # They take streams, since gRPC would otherwise wait for, and keep, a request of any size.
        encode = methodcaller("SerializeToString")
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Check": grpc.stream_unary_rpc_method_handler(self.Check, None, encode),
            "List": grpc.stream_unary_rpc_method_handler(self.List, None, encode),
            "Watch": grpc.stream_stream_rpc_method_handler(self.Watch, None, encode),
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )

    async def Check(self, _: Any, context: Context) -> Any:
        name = await _read_name(context)
        if (status := await self._status(name, context)) == _Reply.SERVICE_UNKNOWN:
            await abort(context, not_found("service", name))
        return _Reply(status=status)

    async def List(self, _: Any, context: Context) -> Any:
        await _read_name(context)
        statuses = {name: _Reply(status=await self._status(name, context)) for name in _PUBLIC}
        return health_pb2.HealthListResponse(statuses=statuses)  # type: ignore[attr-defined]

    async def Watch(self, _: Any, context: Context) -> AsyncIterator[Any]:
        name, told = await _read_name(context), None
        while True:
            if (status := await self._status(name, context)) != told:
                yield _Reply(status=(told := status))
            await asyncio.sleep(0.5)

    async def _status(self, name: str, context: Context) -> Any:
        if name == "liveness":
            return _Reply.SERVING
        if name in _PUBLIC:
            return _STATUSES[self._is_well("")]
        if not self._dispatcher:
            return _Reply.SERVICE_UNKNOWN
        try:
            rpc = Rpc(self._dispatcher, SERVICE_NAME, (access_pb2.RIGHT_CALL,), context)
            caller = await rpc.authorise()
        except RequestError as error:
            await abort(context, error)
        return _STATUSES[self._is_well(name) if caller.may_call(name) else None]


async def _read_name(context: Context) -> str:
    """Anyone may send the request, so it is held only briefly. No sender waits for another."""
    try:
        return _name_in(await asyncio.wait_for(context.read(), _READ_SECONDS))
    except TimeoutError:
        await abort(context, malformed(f"The request did not arrive within {_READ_SECONDS} s."))
    except RequestError as error:
        await abort(context, error)


def _name_in(data: object) -> str:
    if not isinstance(data, bytes) or len(data) > _MAX_REQUEST_BYTES:
        raise malformed(f"Send one request of at most {_MAX_REQUEST_BYTES:,} bytes.")
    request: Any = parse_message(health_pb2.HealthCheckRequest, data)
    return str(request.service)
