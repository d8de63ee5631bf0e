"""Standard gRPC health.

"" and ToolRuntime are SERVING while calls can run, and "liveness" while the process answers. These
need no credential, since probes have none. A tool's own name needs the right to call it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from toolcell.v1 import access_pb2
from toolcell_runtime.core.errors import RequestError, not_found
from toolcell_runtime.server.grpc.dispatch import Context, Rpc, RpcDispatcher, abort

SERVICE_NAME = "grpc.health.v1.Health"
_PUBLIC = ("", "liveness", "toolcell.v1.ToolRuntime")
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
        health_pb2_grpc.add_HealthServicer_to_server(self, server)  # type: ignore[arg-type]

    async def Check(self, request: Any, context: Context) -> Any:
        status = await self._status(request.service, context)
        if status == _Reply.SERVICE_UNKNOWN:
            await abort(context, not_found("service", request.service))
        return _Reply(status=status)

    async def List(self, request: Any, context: Context) -> Any:
        statuses = {name: _Reply(status=await self._status(name, context)) for name in _PUBLIC}
        return health_pb2.HealthListResponse(statuses=statuses)  # type: ignore[attr-defined]

    async def Watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        told = None
        while True:
            if (status := await self._status(request.service, context)) != told:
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
