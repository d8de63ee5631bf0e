"""Reads a call back from its entries and bodies."""

from collections.abc import Sequence
from dataclasses import dataclass

from toolcell.v1 import call_pb2
from toolcell.v1.call_pb2 import Call
from toolcell.v1.record_pb2 import (
    Approval,
    CallOutcome,
    Entry,
    HttpRequests,
    Intent,
    OutcomeBody,
    RequestBody,
    ToolVersion,
)
from toolcell_runtime.store.database.chain import SALT_BYTES
from toolcell_runtime.store.drivers import Connection, Row, indexed
from toolcell_runtime.store.keys import BodyKeys
from toolcell_runtime.store.sealed import reveal

RUNNING = call_pb2.OUTCOME_UNSPECIFIED
PENDING = call_pb2.OUTCOME_PENDING_APPROVAL
IS_OPEN = f"filed = 0 AND outcome IN ({RUNNING}, {PENDING})"
"""SQL about a row of `calls`: it runs or waits."""

ENTRY_COLUMNS = "i.data, a.data, o.data"
ENTRY_JOINS = (
    "JOIN entries i ON i.id = c.entry LEFT JOIN entries a ON a.id = c.approval_entry"
    " LEFT JOIN entries o ON o.id = c.outcome_entry"
)
_INSTANCE = "(SELECT id FROM instances WHERE number = c.instance)"
_WITHOUT_BODIES = f"SELECT {ENTRY_COLUMNS}, {_INSTANCE} FROM calls c {ENTRY_JOINS} WHERE "
_WITH_BODIES = (
    f"SELECT {ENTRY_COLUMNS}, {_INSTANCE}, ib.data, ob.data FROM calls c {ENTRY_JOINS}"
    " LEFT JOIN bodies ib ON ib.entry = c.entry"
    " LEFT JOIN bodies ob ON ob.entry = c.outcome_entry WHERE "
)
_ERASED = "The result and output of this call have been erased."


@dataclass(frozen=True, slots=True)
class StoredCall:
    """A call as the ledger has it."""

    intent: Intent
    body: RequestBody | None
    """None once retention has erased it."""
    call: Call
    """Its outcome is unspecified while it runs."""
    approval: Approval | None
    instance_id: str
    """The instance that runs it, or ran it."""
    sensitive: tuple[str, ...] = ()
    """JSON pointers into call.result_json."""
    erased: bool = False
    blob_id: str = ""
    """The blob that holds the contents of call.files."""
    http: HttpRequests | None = None

    @property
    def is_paused(self) -> bool:
        """Whether it is a script that has run, and now waits for the approval of its calls."""
        return self.call.outcome == PENDING and self.call.attempts > 0


def outcome_of(call: Call) -> CallOutcome:
    outcome = CallOutcome(
        call_id=call.call_id,
        outcome=call.outcome,
        limit=call.limit,
        sandbox_id=call.sandbox_id,
        attempts=call.attempts,
    )
    if call.HasField("exit_code"):
        outcome.exit_code = call.exit_code
    if call.HasField("usage"):
        outcome.usage.CopyFrom(call.usage)
    if call.connections:
        outcome.connections.MergeFrom(call.connections)
    return outcome


def bare_call(intent: Intent) -> Call:
    return Call(
        call_id=intent.call_id,
        tool=intent.tool,
        trace_id=intent.trace_id,
        fallback_for=intent.fallback_for,
    )


def open_body(keys: BodyKeys, entry: Entry, sealed: bytes | None) -> bytes | None:
    """Without its salt. None if it has been erased."""
    salted = None if sealed is None else keys.open(sealed, entry.commitment)
    return None if salted is None else salted[SALT_BYTES:]


def parse_body(entry: Entry, salted: bytes) -> RequestBody | OutcomeBody:
    body = RequestBody() if entry.HasField("intent") else OutcomeBody()
    body.ParseFromString(salted[SALT_BYTES:])
    return body


def files_of(body: RequestBody | OutcomeBody) -> Sequence[call_pb2.File]:
    return body.request.files if isinstance(body, RequestBody) else body.call.files


def select(db: Connection, keys: BodyKeys | None, where: str, *values: object) -> list[StoredCall]:
    """`where` is SQL about the row `c` of calls. Without keys, bodies are left unread."""
    sql = _WITH_BODIES if keys else _WITHOUT_BODIES
    rows = db.all(sql + where, *values)
    return [stored_call(keys, *each) for each in zip(entries_in(db, rows), rows, strict=True)]


def entries_in(db: Connection, rows: Sequence[Row]) -> list[list[Entry]]:
    """The intent, approval and outcome of rows that begin with ENTRY_COLUMNS, with names shown."""
    found = [[Entry.FromString(data or b"") for data in row[:3]] for row in rows]
    reveal(db, [entry for entries in found for entry in entries if entry.sealed])
    return found


def tool_version(db: Connection, version: str) -> ToolVersion | None:
    """With the sources of its files."""

    def listed(table: str, key: str) -> Entry:
        sql = f"SELECT data FROM {table} t JOIN entries e ON e.id = t.entry WHERE t.id = ?"
        return Entry.FromString(db.value(sql, indexed(key)) or b"")

    if not (entry := listed("tool_versions", version)).HasField("tool_version"):
        return None
    for digest in entry.tool_version.files:
        if (file := listed("contract_files", digest).contract_file).source:
            entry.tool_version.sources[file.name] = file.source
    return entry.tool_version


def stored_call(keys: BodyKeys | None, entries: Sequence[Entry], row: Row) -> StoredCall:
    _, approval_data, outcome_data, instance_id, *sealed = row
    first, decided, last = entries
    request = open_body(keys, first, sealed[0]) if keys else None
    erased = keys is not None and request is None
    outcome = OutcomeBody(call=bare_call(first.intent))
    if outcome_data:
        if keys and (data := open_body(keys, last, sealed[1])) is not None:
            outcome.ParseFromString(data)
        else:
            erased = keys is not None
            kept = {field.name: value for field, value in last.outcome.ListFields()}
            kept.pop("other_hosts", None)
            outcome.call.MergeFrom(Call(error=_ERASED if erased else "", **kept))
    return StoredCall(
        intent=first.intent,
        body=None if request is None else RequestBody.FromString(request),
        call=outcome.call,
        approval=decided.approval if approval_data else None,
        instance_id=instance_id,
        sensitive=tuple(outcome.sensitive),
        erased=erased,
        blob_id=outcome.blob_id,
        http=outcome.http if outcome.HasField("http") else None,
    )
