"""The Statistics service: each tool's rate, errors and latency over time."""

from toolcell.v1 import statistics_pb2 as pb
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.store import Store, filing
from toolcell_runtime.store.statistics.report import tool_statistics


class Statistics:
    descriptor = pb.DESCRIPTOR.services_by_name["Statistics"]

    def __init__(self, store: Store) -> None:
        self._database = store.database

    async def GetToolStatistics(
        self, request: pb.GetToolStatisticsRequest, caller: Caller
    ) -> pb.GetToolStatisticsResponse:
        if not self._database.writer.problem:
            # So that a call that has just ended is counted.
            await filing.file_ended_calls(self._database)
        return await tool_statistics(self._database, request)
