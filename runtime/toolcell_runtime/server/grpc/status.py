"""The Status service."""

from collections.abc import Awaitable, Callable

from toolcell.v1 import status_pb2 as api
from toolcell_runtime.core.caller import Caller


class Status:
    descriptor = api.DESCRIPTOR.services_by_name["Status"]

    def __init__(self, report: Callable[[], Awaitable[api.GetStatusResponse]]) -> None:
        self._report = report

    async def GetStatus(
        self, request: api.GetStatusRequest, caller: Caller
    ) -> api.GetStatusResponse:
        return await self._report()
