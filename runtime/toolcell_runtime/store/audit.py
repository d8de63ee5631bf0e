"""The Audit service."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING

from toolcell.v1 import audit_pb2 as pb
from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.core.errors import RequestError, not_found
from toolcell_runtime.core.limits import CHUNK_BYTES
from toolcell_runtime.core.paging import (
    LATEST,
    MAX_PAGE,
    Position,
    from_token,
    page_size,
    to_token,
)
from toolcell_runtime.store import records, search, walk
from toolcell_runtime.store.checkpoints import Checkpoints
from toolcell_runtime.store.database import Database
from toolcell_runtime.store.drivers import Connection, indexed
from toolcell_runtime.store.export import export
from toolcell_runtime.store.redaction import Redactor

if TYPE_CHECKING:
    from toolcell_runtime.core.caller import Caller


def _before(token: str) -> tuple[int, int]:
    return from_token(token, tuple[Position, Position]) if token else (LATEST, LATEST)


class Audit:
    descriptor = pb.DESCRIPTOR.services_by_name["Audit"]

    def __init__(self, database: Database, checkpoints: Checkpoints) -> None:
        self._database = database
        self._checkpoints = checkpoints

    async def ListRecords(
        self, request: pb.ListRecordsRequest, caller: "Caller"
    ) -> pb.ListRecordsResponse:
        count, before = page_size(request.page_size), _before(request.page_token)
        found = await self._database.read(
            lambda db: search.page(db, request.filter, before, count + 1)
        )
        return pb.ListRecordsResponse(
            records=[record for _, record in found[:count]],
            next_page_token=to_token(*found[count - 1][0]) if len(found) > count else "",
        )

    async def GetRecord(
        self, request: pb.GetRecordRequest, caller: "Caller"
    ) -> pb.GetRecordResponse:
        def read(db: Connection) -> pb.GetRecordResponse:
            if not (record := search.record(db, request.call_id)):
                raise not_found("call", request.call_id)
            keys, call_id = self._database.keys, indexed(request.call_id)
            [stored] = records.select(db, keys, "c.call_id = ?", call_id)
            ran_as = record.approval.tool_version or record.intent.tool_version
            version = records.tool_version(db, ran_as)
            answer = pb.GetRecordResponse(record=record, erased=stored.erased, tool_version=version)
            # Without the request there is no telling which values in the output are sensitive.
            if stored.body:
                redactor = Redactor(stored.body, stored.call, stored.sensitive)
                answer.request.CopyFrom(redactor.request())
                shown = answer.request.request
                answer.masked = shown.arguments_json != redactor.ordinary_arguments
                if request.unmask:
                    shown.arguments_json = redactor.ordinary_arguments
                if record.HasField("outcome") and not stored.erased:
                    answer.call.CopyFrom(redactor.call())
            return answer

        answer = await self._database.read(read)
        if request.unmask and answer.masked:
            event = "arguments.unmasked", {"call_id": request.call_id}, caller.name
            await self._database.write(lambda db: self._database.chain.append_event(db, *event))
            answer.masked = False
        return answer

    async def ListEvents(
        self, request: pb.ListEventsRequest, caller: "Caller"
    ) -> pb.ListEventsResponse:
        count, before = page_size(request.page_size), _before(request.page_token)
        rows = await self._database.read(
            lambda db: db.all(
                "SELECT event_time, id, data FROM entries WHERE event_time IS NOT NULL"
                " AND (event_time, id) < (?, ?) ORDER BY event_time DESC, id DESC LIMIT ?",
                *(*before, count + 1),
            )
        )
        return pb.ListEventsResponse(
            entries=[Entry.FromString(data) for *_, data in rows[:count]],
            next_page_token=to_token(*rows[count - 1][:2]) if len(rows) > count else "",
        )

    async def ExportLedger(
        self, request: pb.ExportLedgerRequest, caller: "Caller"
    ) -> AsyncIterator[pb.ExportLedgerResponse]:
        # An export is most needed when things are failing, so it goes ahead without this.
        with suppress(RequestError):
            await self._checkpoints.publish()
        async for text in export(self._database, self._checkpoints, request.filter, request.bodies):
            for start in range(0, len(text), CHUNK_BYTES):
                yield pb.ExportLedgerResponse(data=text[start : start + CHUNK_BYTES])

    async def CreateCheckpoint(
        self, request: pb.CreateCheckpointRequest, caller: "Caller"
    ) -> AsyncIterator[pb.CreateCheckpointResponse]:
        await self._checkpoints.publish()
        latest = [c.checkpoint for c in await self._database.read(walk.chains) if c.checkpoint]
        for start in range(0, len(latest), MAX_PAGE):
            yield pb.CreateCheckpointResponse(checkpoints=latest[start : start + MAX_PAGE])
