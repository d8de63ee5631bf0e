"""Reads the ledger for auditors: search, single records, events and exports."""

from collections.abc import AsyncIterator
from functools import partial
from itertools import islice

from toolcell.v1.audit_pb2 import (
    FollowLedgerRequest,
    FollowLedgerResponse,
    GetRecordResponse,
    Record,
    RecordFilter,
)
from toolcell.v1.record_pb2 import Entry, ToolVersion
from toolcell.v1.statistics_pb2 import ConfigurationChange
from toolcell_runtime.core.errors import ErrorCode, RequestError, not_found
from toolcell_runtime.core.limits import CHUNK_BYTES
from toolcell_runtime.store import sealed
from toolcell_runtime.store.audit import scan
from toolcell_runtime.store.audit.checkpoints import Checkpoints
from toolcell_runtime.store.audit.events import Cursor, configuration_changes, newest_first
from toolcell_runtime.store.audit.export import export
from toolcell_runtime.store.audit.follow import follow
from toolcell_runtime.store.blobs.blob_store import BlobStore
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, indexed
from toolcell_runtime.store.ledger import records, search
from toolcell_runtime.store.ledger.records import StoredCall
from toolcell_runtime.store.ledger.redaction import Redactor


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

    async def events(
        self, before: Cursor, count: int, since: int = 0, kind: str = ""
    ) -> list[tuple[Cursor, Entry]]:
        def read(db: Connection) -> list[tuple[Cursor, Entry]]:
            found = list(islice(newest_first(db, before, since, kind), count))
            sealed.reveal(db, [entry for _, entry in found])
            return found

        return await self._database.read(read)

    async def configuration_changes(self, since: int, until: int) -> list[ConfigurationChange]:
        return await self._database.read(lambda db: configuration_changes(db, since, until))

    async def record(self, call_id: str, unmasker: str | None = None) -> GetRecordResponse:
        """`unmasker` names a caller who is shown masked arguments, once that is recorded."""
        unmask = unmasker is not None
        answer = await self._database.read(partial(self._read_record, call_id, unmask))
        if unmasker is not None and answer.masked:
            await self._database.record_event("arguments.unmasked", unmasker, {"call_id": call_id})
            answer.masked = False
        return answer

    async def file(self, call_id: str, path: str, *, sent: bool) -> AsyncIterator[bytes]:
        """A file that the call was sent or returned, in pieces.

        As in an export, the files of a call with sensitive values are withheld.
        """
        stored = await self._database.read(partial(self._read_call, call_id))
        if not stored.body or stored.erased:
            raise not_found("file", path)
        require_no_sensitive_values(stored)
        files = stored.body.request.files if sent else stored.call.files
        blob_id = stored.body.blob_id if sent else stored.blob_id
        if not (wanted := next((file for file in files if file.path == path), None)):
            raise not_found("file", path)
        if wanted.content or not wanted.size:  # Release 0.1.0 kept some contents in the body.
            for start in range(0, wanted.size or 1, CHUNK_BYTES):
                yield wanted.content[start : start + CHUNK_BYTES]
            return
        left = wanted.size
        if blob_id:
            async for file, data in self._blobs.read(blob_id, files):
                if file.path == path:
                    yield data
                    if not (left := left - len(data)):
                        return
        raise not_found("file", path)

    def export(self, wanted: RecordFilter, bodies: bool) -> AsyncIterator[bytes]:
        return export(self._database, self._checkpoints, self._blobs, wanted, bodies)

    def follow(self, request: FollowLedgerRequest) -> AsyncIterator[FollowLedgerResponse]:
        return follow(self._database, request)

    async def checkpoint(self) -> list[str]:
        """Publishes checkpoints now, and returns the latest of each chain."""
        await self._checkpoints.publish()
        return [c.checkpoint for c in await self._database.read(scan.chains) if c.checkpoint]

    def _read_call(self, call_id: str, db: Connection) -> StoredCall:
        found = records.select(db, self._database.keys, "c.call_id = ?", indexed(call_id))
        if not found:
            raise not_found("call", call_id)
        return found[0]

    def _read_record(self, call_id: str, unmask: bool, db: Connection) -> GetRecordResponse:
        if not (record := search.record(db, call_id)):
            raise not_found("call", call_id)
        stored = self._read_call(call_id, db)
        ran_as = record.approval.tool_version or record.intent.tool_version
        version = records.tool_version(db, ran_as)
        return full_record(record, stored, version, unmask=unmask)


def full_record(
    record: Record, stored: StoredCall, version: ToolVersion | None, *, unmask: bool
) -> GetRecordResponse:
    answer = GetRecordResponse(
        record=record, erased=stored.erased, tool_version=version, http=stored.http
    )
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


def require_no_sensitive_values(stored: StoredCall) -> None:
    if (stored.body and stored.body.sensitive) or stored.sensitive:
        message = "This call has sensitive values, so the contents of its files are withheld."
        raise RequestError(ErrorCode.FAILED_PRECONDITION, "SENSITIVE", message)
