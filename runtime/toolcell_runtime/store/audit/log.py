"""Reads the ledger for auditors: search, single records, events and exports."""

from collections.abc import AsyncIterator
from functools import partial

from toolcell.v1.audit_pb2 import GetRecordResponse, Record, RecordFilter
from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.core.errors import not_found
from toolcell_runtime.store.audit import scan
from toolcell_runtime.store.audit.checkpoints import Checkpoints
from toolcell_runtime.store.audit.export import export
from toolcell_runtime.store.blobs.blob_store import BlobStore
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, indexed
from toolcell_runtime.store.ledger import records, search
from toolcell_runtime.store.ledger.redaction import Redactor

Cursor = tuple[int, int]
"""An entry's time and id, which place it in a list that runs from newest to oldest."""


class AuditLog:
    """The auditor's view of the ledger, owned by the Store. Sensitive values are redacted."""

    def __init__(self, database: Database, checkpoints: Checkpoints, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._database = database
        self._checkpoints = checkpoints

    async def records(
        self, wanted: RecordFilter, before: Cursor, count: int
    ) -> list[tuple[Cursor, Record]]:
        return await self._database.read(lambda db: search.page(db, wanted, before, count))

    async def events(self, before: Cursor, count: int) -> list[tuple[Cursor, Entry]]:
        sql = (
            "SELECT event_time, id, data FROM entries WHERE event_time IS NOT NULL"
            " AND (event_time, id) < (?, ?) ORDER BY event_time DESC, id DESC LIMIT ?"
        )
        rows = await self._database.query(sql, *before, count)
        return [((time, id_), Entry.FromString(data)) for time, id_, data in rows]

    async def record(self, call_id: str, unmasker: str | None = None) -> GetRecordResponse:
        """`unmasker` names a caller who is shown masked arguments, once that is recorded."""
        unmask = unmasker is not None
        answer = await self._database.read(partial(self._read_record, call_id, unmask))
        if unmasker is not None and answer.masked:
            await self._database.record_event("arguments.unmasked", unmasker, {"call_id": call_id})
            answer.masked = False
        return answer

    def export(self, wanted: RecordFilter, bodies: bool) -> AsyncIterator[bytes]:
        return export(self._database, self._checkpoints, self._blobs, wanted, bodies)

    async def checkpoint(self) -> list[str]:
        """Publishes checkpoints now, and returns the latest of each chain."""
        await self._checkpoints.publish()
        return [c.checkpoint for c in await self._database.read(scan.chains) if c.checkpoint]

    def _read_record(self, call_id: str, unmask: bool, db: Connection) -> GetRecordResponse:
        if not (record := search.record(db, call_id)):
            raise not_found("call", call_id)
        [stored] = records.select(db, self._database.keys, "c.call_id = ?", indexed(call_id))
        ran_as = record.approval.tool_version or record.intent.tool_version
        version = records.tool_version(db, ran_as)
        answer = GetRecordResponse(record=record, erased=stored.erased, tool_version=version)
        # Without the request there is no telling which values in the output are sensitive.
        if stored.body:
            redactor = Redactor(stored.body, stored.call, stored.sensitive)
            answer.request.CopyFrom(redactor.request())
            shown = answer.request.request
            answer.masked = shown.arguments_json != redactor.ordinary_arguments
            if unmask:
                shown.arguments_json = redactor.ordinary_arguments
            if record.HasField("outcome") and not stored.erased:
                answer.call.CopyFrom(redactor.call())
        return answer
