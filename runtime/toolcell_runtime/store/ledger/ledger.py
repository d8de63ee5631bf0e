"""Records calls: the intent is durable before a call runs, and the outcome before the reply.

Each write is durable when it returns, completes even if its awaiter is cancelled, and raises
RequestError(UNAVAILABLE) if it cannot be made. Messages are copied before the first await.
"""

import json
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

from toolcell.v1 import call_pb2
from toolcell.v1.call_pb2 import Call
from toolcell.v1.record_pb2 import (
    Approval,
    ContractFile,
    Entry,
    Event,
    HttpRequests,
    Intent,
    OutcomeBody,
    RequestBody,
    ToolVersion,
)
from toolcell_runtime.core.caller import SCRIPT_TOOL
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.inner_calls import effects
from toolcell_runtime.core.people import is_signed_in, person
from toolcell_runtime.store import people, sealed
from toolcell_runtime.store.blobs import index as blob_index
from toolcell_runtime.store.database.chain import SALT_BYTES, commitment
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, indexed, placeholders
from toolcell_runtime.store.ledger import hosts, records, search, spent
from toolcell_runtime.store.ledger.journal import Journal, StartedCall
from toolcell_runtime.store.ledger.records import PENDING, RUNNING, StoredCall
from toolcell_runtime.store.ledger.redaction import Redactor

_INSERT_CALL = (
    "INSERT INTO calls (entry, instance, outcome, outcome_entry, request_hash, filed,"
    " call_id, time, caller, end_user, tool, trace_id, conversation_id)"
    f" SELECT ?, ?, ?, ?, ?, 0, ?, ?, ?, ?, ?, ?, ? WHERE NOT {spent.IS_SPENT} AND {{}}"
    " ON CONFLICT (request_hash) WHERE request_hash IS NOT NULL DO NOTHING"
)
_END = (
    "UPDATE calls SET outcome = ?, outcome_entry = ?{}"
    f" WHERE call_id = ? AND outcome = {RUNNING} AND instance = ?"
)
_END_CALL, _END_AND_RELEASE = _END.format(""), _END.format(", request_hash = NULL")
_WAIT = (
    "SELECT outcome_entry, data, approval_entry, end_user, request_hash FROM calls"
    f" JOIN entries ON id = outcome_entry WHERE call_id = ? AND outcome = {PENDING}"
)
_LOST = (
    call_pb2.OUTCOME_UNKNOWN,
    "The runtime lost this call before its outcome was recorded. The tool may have run.",
)
_NEVER_RAN = call_pb2.OUTCOME_CANCELLED, "The ledger did not confirm the call in time. Nothing ran."
_LOST_IN_RESTORE = (
    "This call was started after the backup from which the store was restored, so its arguments "
    "and outcome are lost. The tool may have run, and will not run again for this request_id."
)


class RequestExists(Exception):
    def __init__(self, call_id: str) -> None:
        super().__init__(f"The request_id belongs to the call {call_id}.")
        self.call_id = call_id


def _require_recorded(holder: str | RequestError | None) -> None:
    if holder:
        raise RequestExists(holder) if isinstance(holder, str) else holder


def request_hash(caller: str, end_user: str, request_id: str) -> bytes:
    return sha256(json.dumps((caller, end_user, request_id)).encode()).digest()


def call_columns(intent: Intent, pseudonym: str) -> tuple[object, ...]:
    """call_id, time, caller, end_user, tool, trace_id and conversation_id, as `calls` has them."""
    texts = (intent.caller, pseudonym, intent.tool, intent.trace_id, intent.conversation_id)
    return indexed(intent.call_id), intent.time_unix_nano, *map(indexed, texts)


class Ledger:
    """The Store's record of calls. A request_id belongs to one call, across all replicas."""

    def __init__(self, database: Database, journal: Journal) -> None:
        self._database = database
        self._journal = journal
        self._chain = database.chain
        self._running: dict[str, RequestBody | None] = {}
        """The calls that run in this process, with the request if it has sensitive values."""
        self._deciding: list[str] = []
        self._on_lost: list[Callable[[str], object]] = []

    async def begin(self, intent: Intent, body: RequestBody) -> None:
        """Records the call as running here. Raises RequestExists if its request_id is taken."""
        work = self._insertion(intent, body, None, claim=True)
        self._running[intent.call_id] = body if body.sensitive else None
        try:
            _require_recorded(await self._database.write(work))
        except Exception:
            del self._running[intent.call_id]
            raise

    async def settle(
        self, intent: Intent, body: RequestBody, call: Call, *, claim: bool = True
    ) -> None:
        """Records a call that does not run now: one that is refused, or waits for approval."""
        work = self._insertion(intent, body, call, claim)
        _require_recorded(await self._database.write(work))

    async def settle_unless_erased(
        self, pseudonym: str, intent: Intent, call: Call, http: HttpRequests
    ) -> None:
        """Records a call that the runtime made itself, unless its end user has been erased."""
        insert = self._insertion(intent, RequestBody(), call, False, http)
        await self._database.write(lambda db: people.is_current(db, pseudonym) and insert(db))

    async def finish(
        self,
        call: Call,
        *,
        sensitive: Sequence[str] = (),
        release: bool = False,
        blob_id: str = "",
        http: HttpRequests | None = None,
        on_stored: Callable[[int], None] = lambda size: None,
    ) -> bool:
        """Records the outcome. Safe to repeat. `release` frees the request_id, as nothing ran.

        False if the call was marked UNKNOWN while this instance had lost its lease. That outcome
        is kept, since a caller may have seen it, and this one is recorded as late.
        """
        call_id = indexed(call.call_id)
        entry, data = self._outcome(call, self._running.get(call.call_id), sensitive, blob_id, http)
        outcome, end = call.outcome, _END_AND_RELEASE if release else _END_CALL

        def work(db: Connection) -> bool:
            in_time = db.run(end, outcome, self._chain.next_id, call_id, self._chain.number) > 0
            if not in_time:
                found = db.one("SELECT outcome, end_user FROM calls WHERE call_id = ?", call_id)
                if not found or found[0] == outcome:
                    return found is not None
                if not people.is_current(db, found[1]):  # They were erased, so it gets no body.
                    entry.outcome.late, entry.commitment = True, b""
                    hosts.add(db, self._chain.append(db, entry), entry.outcome)
                    return False
            entry.outcome.late = not in_time
            self._append(db, entry, data, blob_id)
            return in_time

        recorded = await self._database.write(work)
        self._running.pop(call.call_id, None)
        on_stored(len(data))
        return recorded

    async def decide(
        self, call_id: str, approval: Approval, call: Call | None, runs: int = 0
    ) -> bool:
        """Ends a pending call as `call`, or with None makes it run here. False if not pending.

        A script can wait many times, so `runs` says which wait is meant: the one after that many
        runs. No person decides such a pause, so its end is recorded as an event.
        """
        decided = Entry(approval=approval)
        decided.approval.call_id = call_id
        if runs:
            details = json.dumps({"call_id": call_id, "tool_version": approval.tool_version})
            kind = "script.resumed" if call is None else "script.ended"
            decided = Entry(event=Event(kind=kind, details_json=details))
        ending = None if call is None else self._outcome(call, None, ())
        outcome = RUNNING if call is None else call.outcome

        def work(db: Connection) -> list[StoredCall]:
            position, wait = self._chain.next_id, db.one(_WAIT, indexed(call_id))
            if not wait or Entry.FromString(wait[1]).outcome.attempts != runs:
                return []
            if not db.run(
                "UPDATE calls SET outcome = ?, instance = ?, approval_entry = ?, outcome_entry = ?"
                f" WHERE call_id = ? AND outcome = {PENDING} AND outcome_entry = ?",
                *(outcome, self._chain.number, wait[2] if runs else position),
                *(ending and position + 1, indexed(call_id), wait[0]),
            ):
                return []
            self._chain.append(db, sealed.seal_actor(db, decided, wait[3]))
            if ending:
                self._append(db, *ending)
            keys = None if ending else self._database.keys
            [stored] = records.select(db, keys, "c.call_id = ?", indexed(call_id))
            if stored.body and stored.intent.request_id:  # Only a call that runs has its body read.
                self._journal.append(stored.intent, stored.body.fingerprint, wait[4])
            return [stored]

        self._deciding.append(call_id)
        try:
            found = await self._database.write(work)
        finally:
            self._deciding.remove(call_id)
        if found and call is None:
            self._running[call_id] = (
                found[0].body if found[0].body and found[0].body.sensitive else None
            )
        return bool(found)

    async def record_forgotten(self, calls: Sequence[StartedCall], erased: Sequence[bytes]) -> bool:
        """Records as UNKNOWN each call that the store lacks, unless its request_id is taken.

        `erased` are the hashes of request ids of which nothing more is known.
        False if this must be repeated, because a running call has one of the ids and may free it.
        """

        def work(db: Connection) -> bool:
            spent.add(db, erased)
            if not calls:
                return True
            complete = True
            ids = [indexed(each.intent.call_id) for each in calls]
            known = db.all(
                f"SELECT call_id FROM calls WHERE call_id IN ({placeholders(ids)})", *ids
            )
            missing = set(ids) - {call_id for (call_id,) in known}
            for intent, fingerprint, key in calls:
                if indexed(intent.call_id) not in missing:
                    continue
                call = records.bare_call(intent)
                call.outcome, call.error = call_pb2.OUTCOME_UNKNOWN, _LOST_IN_RESTORE
                # Marked as withheld, so that the record does not claim that it had no arguments.
                body = RequestBody(fingerprint=fingerprint, sensitive=[""])
                body.request.tool, body.request.request_id = intent.tool, intent.request_id
                holder = self._insertion(intent, body, call, claim=True)(db)
                if is_signed_in(intent.caller) and not people.load(db, [intent.caller]):
                    spent.add(db, [key])  # Its account is forgotten too, and will get a new name.
                if isinstance(holder, str):
                    sql = "SELECT outcome FROM calls WHERE call_id = ? AND request_hash IS NOT NULL"
                    complete &= db.value(sql, holder) not in (None, RUNNING)
            return complete

        return await self._database.write(work)

    async def get(self, call_id: str, bodies: bool = True) -> StoredCall | None:
        found = await self._select("c.call_id = ?", indexed(call_id), bodies=bodies)
        return next(iter(found), None)

    async def body_bytes(self, call_id: str) -> int:
        """The size of a call's bodies, found without reading them."""
        sql = (
            "SELECT sum(length(b.data)) FROM calls c"
            " JOIN bodies b ON b.entry IN (c.entry, c.outcome_entry) WHERE c.call_id = ?"
        )
        return int(await self._database.read(lambda db: db.value(sql, indexed(call_id))) or 0)

    async def find_request(self, caller: str, end_user: str, request_id: str) -> StoredCall | None:
        """The call that used this request id for this person, in any spelling of the name.

        In format 0001, two spellings could each use the id. Each of those finds its own call.
        """

        def read(db: Connection) -> StoredCall | None:
            scope = self._database.people.request_scope(db, caller)
            for name in dict.fromkeys((end_user, person(end_user))):
                key = request_hash(scope, name, request_id)
                if found := records.select(db, self._database.keys, "c.request_hash = ?", key):
                    return found[0]
            return None

        return await self._database.read(read)

    async def list_open(
        self, pending: bool, after: str = "", limit: int = 100, bodies: bool = True
    ) -> list[StoredCall]:
        """Pending or running calls, oldest first, that follow the call whose id is `after`."""
        # The inner query chooses the page, so that only its bodies are read.
        outcome = PENDING if pending else RUNNING
        page = f"SELECT entry FROM calls WHERE filed = 0 AND outcome = {outcome}"
        if after:
            page += " AND (time, entry) > (SELECT time, entry FROM calls WHERE call_id = ?)"
        where = f"c.entry IN ({page} ORDER BY time, entry LIMIT ?) ORDER BY c.time, c.entry"
        return await self._select(where, *([indexed(after)] if after else []), limit, bodies=bodies)

    async def count_pending(self, caller: str | None = None) -> int:
        sql = f"SELECT count(*) FROM calls WHERE filed = 0 AND outcome = {PENDING}"
        values = [] if caller is None else [indexed(caller)]
        sql += " AND caller = ?" * len(values)
        return await self._database.read(lambda db: int(db.value(sql, *values)))

    async def record_versions(
        self, versions: Sequence[ToolVersion], files: Iterable[ContractFile] = ()
    ) -> None:
        """Records the versions and contract files that the ledger does not have yet."""
        entries = {("tool_versions", each.version): Entry(tool_version=each) for each in versions}
        distinct = {file.digest: file for file in files}
        entries |= {("contract_files", key): Entry(contract_file=f) for key, f in distinct.items()}

        def work(db: Connection) -> None:
            # In one order, or two replicas that start together would deadlock.
            for table, key in sorted(entries):
                sql = f"INSERT INTO {table} (id, entry) VALUES (?, ?) ON CONFLICT DO NOTHING"
                if db.run(sql, indexed(key), self._chain.next_id):
                    self._chain.append(db, entries[table, key])

        await self._database.write(work)

    async def tool_version(self, version: str) -> ToolVersion | None:
        return await self._database.read(lambda db: records.tool_version(db, version))

    async def record_event(self, kind: str, actor: str, details: Mapping[str, Any]) -> None:
        await self._database.record_event(kind, actor, details)

    def on_lost(self, callback: Callable[[str], object]) -> None:
        """Called with the id of each call here that another instance has marked UNKNOWN."""
        self._on_lost.append(callback)

    async def recover(self, *, closing: bool = False) -> None:
        """Ends each call that is recorded as running, but that no live instance is running.

        A revoked instance's calls may have run, and so may ours when we are closing. Otherwise one
        of ours is here because its start was committed after being reported as failed.
        """
        # Writes run in order, so what begins after this snapshot is not yet in the database.
        running = set(self._running)
        ours = {indexed(call_id) for call_id in (*running, *self._deciding)}

        def work(db: Connection) -> set[str]:
            rows = db.all(
                "SELECT call_id, instance, live FROM calls JOIN instances ON number = instance"
                f" WHERE filed = 0 AND outcome = {RUNNING} AND (live = 0 OR instance = ?)"
                " ORDER BY entry",
                self._chain.number,
            )
            for call_id, owner, live in rows:
                if closing or not live or call_id not in ours:
                    # After a restore, one of ours may be back although it has run and ended.
                    may_have_run = closing or not live or self._chain.divergences > 0
                    self._abandon(db, call_id, owner, may_have_run)
            return {call_id for call_id, _, live in rows if live}

        still_running = await self._database.write(work)
        for call_id in running & self._running.keys():
            if indexed(call_id) not in still_running:
                for callback in self._on_lost:
                    callback(call_id)

    def _abandon(self, db: Connection, call_id: str, owner: int, may_have_run: bool) -> None:
        [stored] = records.select(db, None, "c.call_id = ?", call_id)
        call = records.bare_call(stored.intent)
        may_have_run |= stored.intent.tool == SCRIPT_TOOL  # It may have run before a pause.
        call.outcome, call.error = _LOST if may_have_run else _NEVER_RAN
        if stored.intent.tool == SCRIPT_TOOL:
            call.inner_calls.extend(search.calls_of_script(db, stored.intent))
            call.error = f"{call.error}\n{effects(call.inner_calls)}".strip()
        end = _END_CALL if may_have_run or stored.approval else _END_AND_RELEASE
        if db.run(end, call.outcome, self._chain.next_id, call_id, owner):
            self._append(db, *self._outcome(call, None, ()))

    def _insertion(
        self,
        intent: Intent,
        body: RequestBody,
        call: Call | None,
        claim: bool,
        http: HttpRequests | None = None,
    ) -> Callable[[Connection], str | RequestError | None]:
        """Builds the write of a new call. It returns the request_id's call or refusal, if any."""
        asked, data = Entry(intent=intent).intent, body.SerializeToString()
        asked.time_unix_nano = intent.time_unix_nano or time.time_ns()
        ending = None if call is None else self._outcome(call, body, (), http=http)
        outcome = RUNNING if call is None else call.outcome
        fingerprint, blob_id, known = body.fingerprint, body.blob_id, self._database.people

        def work(db: Connection) -> str | RequestError | None:
            position, key = self._chain.next_id, None
            if claim and asked.request_id:
                scope = known.request_scope(db, asked.caller)
                key = request_hash(scope, person(asked.end_user), asked.request_id)
            row = (position, self._chain.number, outcome, ending and position + 1, key)
            spent_hash = key and key[: spent.HASH_BYTES]
            who = known.cached(asked.end_user) or known.enrolled(db, asked.end_user)
            sql = _INSERT_CALL.format(people.current_sql(db, who.pseudonym))
            while not db.run(
                sql, *row, *call_columns(asked, who.pseudonym), spent_hash, who.pseudonym
            ):
                # Another replica may release the request_id between these two statements.
                if holder := db.value("SELECT call_id FROM calls WHERE request_hash = ?", key):
                    return str(holder)
                if refusal := spent.refusal(db, spent_hash):
                    return refusal
                who = known.enrolled(db, asked.end_user)
            self._append(db, sealed.intent_entry(asked, who), data, blob_id)
            if ending:
                self._append(db, *ending)
            elif key:
                # Before the commit, so that a failure here leaves the call unrecorded and unrun.
                # After a rollback the journal has a record too many, which runs nothing.
                self._journal.append(asked, fingerprint, key)
            return None

        return work

    def _outcome(
        self,
        call: Call,
        request: RequestBody | None,
        sensitive: Sequence[str],
        blob_id: str = "",
        http: HttpRequests | None = None,
    ) -> tuple[Entry, bytes]:
        entry = Entry(outcome=records.outcome_of(call))
        if call.connections and (sensitive or (request and request.sensitive)):
            # Entries are not encrypted, and a tool chooses the hosts that it asks for.
            redactor = Redactor(request or RequestBody(), call, sensitive)
            redactor.redact_connections(entry.outcome.connections)
        if http:
            connected = {"", *(each.host for each in entry.outcome.connections)}
            entry.outcome.other_hosts[:] = sorted({each.host for each in http.requests} - connected)
        return entry, OutcomeBody(
            call=call, sensitive=sensitive, blob_id=blob_id, http=http
        ).SerializeToString()

    def _append(self, db: Connection, entry: Entry, body: bytes, blob_id: str = "") -> None:
        salted = secrets.token_bytes(SALT_BYTES) + body
        entry.commitment = committed = commitment(salted)
        position = self._chain.append(db, entry)
        db.run(
            "INSERT INTO bodies (entry, time, data) VALUES (?, ?, ?)",
            *(position, entry.time_unix_nano, self._database.keys.seal(salted, committed)),
        )
        hosts.add(db, position, entry.outcome)
        if blob_id:
            blob_index.keep(db, blob_id, position)

    async def _select(self, where: str, *values: object, bodies: bool = True) -> list[StoredCall]:
        keys = self._database.keys if bodies else None
        return await self._database.read(lambda db: records.select(db, keys, where, *values))
