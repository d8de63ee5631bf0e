"""The Audit service: the ledger's records, events, exports and checkpoints."""

from collections.abc import AsyncIterator

from toolcell.v1 import audit_pb2 as pb
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import overloaded
from toolcell_runtime.core.limits import CHUNK_BYTES
from toolcell_runtime.core.paging import LATEST, MAX_PAGE, Position, from_token, page_size, to_token
from toolcell_runtime.store import AuditLog
from toolcell_runtime.store.audit.events import CONFIGURATION_LOADED

MAX_FOLLOWERS = 32


class Audit:
    descriptor = pb.DESCRIPTOR.services_by_name["Audit"]

    def __init__(self, log: AuditLog) -> None:
        self._log = log
        self._followers = 0

    async def ListRecords(
        self, request: pb.ListRecordsRequest, caller: Caller
    ) -> pb.ListRecordsResponse:
        count = page_size(request.page_size)
        found = await self._log.records(request.filter, _cursor(request.page_token), count + 1)
        return pb.ListRecordsResponse(
            records=[record for _, record in found[:count]],
            next_page_token=to_token(*found[count - 1][0]) if len(found) > count else "",
        )

    async def GetRecord(self, request: pb.GetRecordRequest, caller: Caller) -> pb.GetRecordResponse:
        return await self._log.record(request.call_id, caller.actor if request.unmask else None)

    async def ReadFile(
        self, request: pb.ReadFileRequest, caller: Caller
    ) -> AsyncIterator[pb.ReadFileResponse]:
        async for data in self._log.file(request.call_id, request.path, sent=request.sent):
            yield pb.ReadFileResponse(data=data)

    async def ListEvents(
        self, request: pb.ListEventsRequest, caller: Caller
    ) -> pb.ListEventsResponse:
        count = page_size(request.page_size)
        before = min(_cursor(request.page_token), (request.until_unix_nano or LATEST, 0))
        since = min(request.since_unix_nano, LATEST)
        found = await self._log.events(before, count + 1, since, request.kind)
        loads = [at for (at, _), entry in found[:count] if entry.event.kind == CONFIGURATION_LOADED]
        changes = await self._log.configuration_changes(loads[-1], loads[0] + 1) if loads else []
        return pb.ListEventsResponse(
            entries=[entry for _, entry in found[:count]],
            configuration_changes=changes,
            next_page_token=to_token(*found[count - 1][0]) if len(found) > count else "",
        )

    async def ExportLedger(
        self, request: pb.ExportLedgerRequest, caller: Caller
    ) -> AsyncIterator[pb.ExportLedgerResponse]:
        async for text in self._log.export(request.filter, request.bodies):
            for start in range(0, len(text), CHUNK_BYTES):
                yield pb.ExportLedgerResponse(data=text[start : start + CHUNK_BYTES])

    async def FollowLedger(
        self, request: pb.FollowLedgerRequest, caller: Caller
    ) -> AsyncIterator[pb.FollowLedgerResponse]:
        if self._followers >= MAX_FOLLOWERS:
            message = f"{MAX_FOLLOWERS} streams are following the ledger here already."
            raise overloaded("TOO_MANY_FOLLOWERS", message)
        self._followers += 1
        try:
            async for batch in self._log.follow(request):
                yield batch
        finally:
            self._followers -= 1

    async def CreateCheckpoint(
        self, request: pb.CreateCheckpointRequest, caller: Caller
    ) -> AsyncIterator[pb.CreateCheckpointResponse]:
        latest = await self._log.checkpoint()
        for start in range(0, len(latest), MAX_PAGE):
            yield pb.CreateCheckpointResponse(checkpoints=latest[start : start + MAX_PAGE])


def _cursor(token: str) -> tuple[int, int]:
    return from_token(token, tuple[Position, Position]) if token else (LATEST, LATEST)
