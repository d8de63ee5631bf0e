"""Standard gRPC health.

"" and ToolRuntime are SERVING while calls can run, and "liveness" while the process answers. These
need no credential, since probes have none. A tool's own name needs the right to call it.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from toolcell.v1 import access_pb2
from toolcell_runtime.calls import CallRunner
from toolcell_runtime.core.errors import RequestError, not_found
from toolcell_runtime.server.grpc.dispatch import Context, RpcDispatcher, abort

SERVICE_NAME = "grpc.health.v1.Health"
_PUBLIC = ("", "liveness", "toolcell.v1.ToolRuntime")
_Reply = health_pb2.HealthCheckResponse


class Health:
    def __init__(self, pipeline: CallRunner, door: RpcDispatcher | None) -> None:
        """With no door, as on the port for probes, no tool's health is told."""
        self._pipeline = pipeline
        self._door = door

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
        pool = self._pipeline.pool.status()
        well = not (self._pipeline.draining or pool.engine_problem or self._pipeline.store.problem)
        if name not in _PUBLIC:
            if not self._door:
                return _Reply.SERVICE_UNKNOWN
            try:
                caller = self._door.admit(SERVICE_NAME, context, (access_pb2.RIGHT_CALL,))
            except RequestError as refusal:
                await abort(context, refusal)
            catalog = self._pipeline.catalog
            if not caller.may_call(name) or not (name in catalog.tools or name in catalog.problems):
                return _Reply.SERVICE_UNKNOWN
            failing = name in pool.tools and pool.tools[name].problem
            well = well and name in catalog.tools and not failing
        return _Reply.SERVING if well else _Reply.NOT_SERVING
