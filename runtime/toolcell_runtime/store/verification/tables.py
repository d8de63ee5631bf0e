"""Checks a store's tables against its chains, since the runtime and its readers trust them."""

import copy
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

from toolcell.v1 import call_pb2
from toolcell.v1.audit_pb2 import RecordFilter
from toolcell.v1.record_pb2 import Entry, Intent
from toolcell_runtime.core.caller import SCRIPT_TOOL
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.people import person
from toolcell_runtime.store import retention, schema
from toolcell_runtime.store.audit import archived, lines, scan
from toolcell_runtime.store.database.chain import SEQUENCE_BITS, commitment, entry_id
from toolcell_runtime.store.drivers import Connection, Row, indexed, placeholders
from toolcell_runtime.store.keys import BodyKeys
from toolcell_runtime.store.ledger import durations, hosts, records
from toolcell_runtime.store.ledger.ledger import call_columns, request_hash
from toolcell_runtime.store.verification.archives import ArchiveChecker
from toolcell_runtime.store.verification.files import StoredFileChecker
from toolcell_runtime.store.verification.people import PeopleChecker
from toolcell_runtime.store.verification.replay import Replay
from toolcell_runtime.store.verification.report import VerificationReport
from toolcell_runtime.store.verification.verifier import Link

# With these outcomes nothing ran, so the call may have given up its request id.
_NEVER_RAN = (
    call_pb2.OUTCOME_DENIED,
    call_pb2.OUTCOME_UNKNOWN_TOOL,
    call_pb2.OUTCOME_OVERLOADED,
    call_pb2.OUTCOME_REJECTED,
)
# Tables and columns in which each value must belong to an entry.
_COUNTED = (
    *("calls", "calls.approval_entry", "calls.outcome_entry"),
    *("bodies", "tool_versions", "contract_files", "entries"),
)


class _CallRow(NamedTuple):
    entry: int
    approval_entry: int | None
    outcome_entry: int | None
    outcome: int
    instance: int
    filed: int
    request_hash: bytes | None
    columns: tuple[object, ...]
    """As `call_columns` gives them."""

    @property
    def end_user(self) -> str:
        return str(self.columns[3])

    @property
    def is_script(self) -> bool:
        """A script can pause any number of times, and go on in another instance."""
        return self.columns[4] == SCRIPT_TOOL


class TableChecker:
    """Gives each chain's links, with what is wrong in the rows that belong to each entry.

    Once every chain has been read, `check_remaining_rows` finds the rows that belong to none. The
    connection must see one snapshot of the store throughout.
    """

    def __init__(
        self,
        db: Connection,
        keys: BodyKeys | None,
        wanted: RecordFilter,
        report: VerificationReport,
        files: StoredFileChecker,
        state: archived.Archived,
    ) -> None:
        self._archived = state
        self._archives = ArchiveChecker(db, state)
        self._files = files
        self._db = db
        self._keys = keys
        self._revision = db.value(f"SELECT version_num FROM {schema.VERSION_TABLE}")
        self._wanted = copy.deepcopy(wanted)
        self._people = PeopleChecker(db, self._revision)
        if not self._people.has_pseudonyms:
            # It cannot be searched by pseudonym, so every end user's calls are checked.
            self._wanted.ClearField("end_user")
        self._has_hosts = self._revision >= hosts.FIRST_REVISION
        if not self._has_hosts:
            self._wanted.ClearField("host")
        self._has_durations = self._revision >= durations.FIRST_REVISION
        self._report = report
        self._replay = Replay()
        self._accounted_for: Counter[str] = Counter()

    def links(self, chain: scan.StoredChain) -> Iterator[Link]:
        done, (length, head) = 0, (cut := self._archived.cut(chain.number))
        while page := scan.page(self._db, chain.number, done, self._wanted, cut=cut.sequence):
            calls = self._calls(page)
            flaws = self._people.reveal([stored.entry or Entry() for stored in page])
            span = page[0].id, page[-1].id
            host_rows = hosts.rows_between(self._db, *span) if self._has_hosts else None
            entries = [call.entry for call in calls.values() if self._has_durations]
            duration_rows = durations.rows_of(self._db, entries)
            for stored, unopened in zip(page, flaws, strict=True):
                entry = stored.entry or Entry()
                self._replay.add(entry)
                self._archives.note(entry)
                # Checked for every entry, as this is what the filter itself relies on.
                call = calls.get(indexed(scan.call_id(entry)))
                flaw = self._row_flaw(stored, entry, call)
                flaw = unopened or flaw
                if call and host_rows is not None:
                    hosts_flaw = self._hosts_flaw(entry, call, host_rows[stored.id])
                    flaw = flaw or hosts_flaw
                elif host_rows is not None and self._outlasts_its_call(entry):
                    self._accounted_for["call_hosts"] += len(host_rows[stored.id])
                if call and self._has_durations and call.outcome_entry == stored.id:
                    duration_flaw = self._duration_flaw(entry, call, duration_rows.get(call.entry))
                    flaw = flaw or duration_flaw
                if stored.wanted:
                    flaw = self._body_flaw(stored, entry, call) or flaw
                place = chain.id, stored.sequence, stored.hash
                yield Link(*place, sha256(stored.data).digest(), entry, flaw, stored.wanted)
            if (done := page[-1].sequence) > cut.sequence:
                length, head = done, page[-1].hash
        self._check_instance(chain, length, head)

    def check_remaining_rows(self) -> None:
        number = -1
        while first := self._db.value(
            "SELECT min(id) FROM entries WHERE id >= ?", entry_id(number + 1, 0)
        ):
            number = first >> SEQUENCE_BITS
            if not self._db.one("SELECT 1 FROM instances WHERE number = ?", number):
                self._report.add(f"the entries from id {first} on belong to no known chain")
        for problem in (*self._replay.differences(self._db), *self._people.differences()):
            self._report.add(problem)
        for problem in self._archives.differences():
            self._report.add(problem)
        newer = ["call_hosts"] * self._has_hosts + ["call_durations"] * self._has_durations
        for name in (*_COUNTED, *newer):
            table, _, column = name.partition(".")
            found = self._db.value(f"SELECT count({column or '*'}) FROM {table}")
            if (surplus := found - self._accounted_for[name]) > 0 and not self._archived.finished:
                self._report.undeleted_rows += 0 if column else surplus
            elif surplus > 0:
                self._report.add(f"{name} has rows that no entry accounts for: {surplus:,}")

    def _check_instance(self, chain: scan.StoredChain, length: int, head: bytes) -> None:
        """Exports and checkpoints of dead instances trust this row, so it must match the chain."""
        checkpoint = lines.parse(chain.checkpoint) if chain.checkpoint else None
        signed = (chain.id, 0)
        if isinstance(checkpoint, lines.Checkpoint):
            signed = checkpoint.chain, checkpoint.sequence
        if isinstance(chain.length, int) and length < chain.length:
            reason = f"the chain is cut off: the store counts {chain.length} entries"
            self._report.add(reason, chain.id, length + 1)
        elif (length, head, *signed) != (chain.length, chain.head, chain.id, chain.checkpointed):
            self._report.add("the table instances does not agree with its chain", chain.id, length)

    def _calls(self, page: list[scan.StoredEntry]) -> dict[str, _CallRow]:
        ids = [indexed(scan.call_id(stored.entry)) for stored in page]
        request = "request_key" if self._revision == "0001" else "request_hash"
        rows = self._db.all(
            f"SELECT entry, approval_entry, outcome_entry, outcome, instance, filed, {request},"
            " call_id, time, caller, end_user, tool, trace_id, conversation_id"
            f" FROM calls WHERE call_id IN ({placeholders(ids)})",
            *ids,
        )
        return {row[7]: _CallRow._make((*row[:7], row[7:])) for row in rows}

    def _row_flaw(self, stored: scan.StoredEntry, entry: Entry, call: _CallRow | None) -> str:
        self._accounted_for["entries"] += 1
        self._accounted_for["bodies"] += stored.has_body and bool(entry.commitment)
        subject = entry.WhichOneof("subject")
        if stored.event_time != (entry.time_unix_nano if subject == "event" else None):
            return "the list of events does not agree with it"
        if stored.body_time not in (None, entry.time_unix_nano):
            return "its body's time, by which retention erases it, has been changed"
        if subject == "tool_version":
            return self._definition_flaw(stored, "tool_versions", entry.tool_version.version)
        if subject == "contract_file":
            return self._definition_flaw(stored, "contract_files", entry.contract_file.digest)
        if subject not in ("intent", "approval", "outcome"):
            return ""
        if call is None:
            missing = "its call is missing from the table of calls"
            return "" if self._outlasts_its_call(entry) else missing
        agrees = self._call_agrees(stored.id, entry, call)
        return "" if agrees else "the table of calls does not agree with it"

    def _outlasts_its_call(self, entry: Entry) -> bool:
        """A late outcome can arrive while its call is being archived."""
        return entry.outcome.late and self._archived.summary is not None

    def _hosts_flaw(self, entry: Entry, call: _CallRow, rows: set[Row]) -> str:
        """A missing row would hide the call from a search by host."""
        expected = {(host, call.columns[1], call.entry) for host in hosts.named_by(entry.outcome)}
        self._accounted_for["call_hosts"] += len(expected)
        return "" if rows == expected else "the table call_hosts does not agree with it"

    def _duration_flaw(self, entry: Entry, call: _CallRow, row: Row | None) -> str:
        key = call.entry, call.columns[4], call.columns[1]
        expected = durations.columns(key, entry.outcome) if call.filed else None
        self._accounted_for["call_durations"] += row is not None
        return "" if row == expected else "the table call_durations does not agree with it"

    def _definition_flaw(self, stored: scan.StoredEntry, table: str, key: str) -> str:
        """A changed row would make `audit show` give another version's grant or contract."""
        self._accounted_for[table] += 1
        listed = self._db.value(f"SELECT entry FROM {table} WHERE id = ?", indexed(key))
        return "" if listed == stored.id else f"the table {table} does not agree with it"

    def _call_agrees(self, position: int, entry: Entry, call: _CallRow) -> bool:
        runs_here = call.instance == position >> SEQUENCE_BITS
        if entry.HasField("intent"):
            self._accounted_for["calls"] += 1
            is_open = call.outcome in (records.RUNNING, records.PENDING)
            return (
                call.entry == position
                and self._columns_agree(entry.intent, call)
                and (call.outcome_entry is None) == (call.outcome == records.RUNNING)
                and (runs_here or call.approval_entry is not None or call.is_script)
                and call.filed in ((0,) if is_open else (0, 1))
                and self._holds_request_id(entry.intent, call)
            )
        if entry.HasField("approval"):
            self._accounted_for["calls.approval_entry"] += 1
            still_waits = call.outcome == records.PENDING
            if call.is_script:
                return call.approval_entry == position and call.outcome_entry != call.entry + 1
            return call.approval_entry == position and runs_here and not still_waits
        current = (call.outcome_entry, call.outcome) == (position, entry.outcome.outcome)
        self._accounted_for["calls.outcome_entry"] += current
        paused = call.is_script and entry.outcome.attempts > 0
        was_decided = paused or call.approval_entry is not None
        waited = entry.outcome.outcome == records.PENDING and was_decided
        return current or waited or entry.outcome.late

    def _columns_agree(self, intent: Intent, call: _CallRow) -> bool:
        expected = call_columns(intent, self._people.column_for(intent, call.end_user))
        if self._people.is_erased(call.end_user):  # Erasure clears the conversation's id.
            return call.columns[:-1] == expected[:-1]
        return call.columns == expected

    def _holds_request_id(self, intent: Intent, call: _CallRow) -> bool:
        """A call that may have run must keep its request id, or a repeat would run again."""
        if self._people.is_erased(call.end_user):
            return True  # It has moved to spent_requests, where nothing ties it to this call.
        if not intent.request_id:
            return call.request_hash is None
        if call.request_hash is not None:
            names = intent.end_user, person(intent.end_user)
            scope = self._people.request_scope(intent.caller)
            return scope is None or any(
                call.request_hash == request_hash(scope, name, intent.request_id) for name in names
            )
        if call.outcome == call_pb2.OUTCOME_CANCELLED:
            data = self._db.value("SELECT data FROM entries WHERE id = ?", call.outcome_entry)
            ending = scan.parse(data) if isinstance(data, bytes) else None
            return ending is not None and not ending.outcome.attempts
        return call.outcome in _NEVER_RAN

    def _body_flaw(self, stored: scan.StoredEntry, entry: Entry, call: _CallRow | None) -> str:
        if not entry.commitment:
            return ""
        if not stored.has_body:
            with_person = call and self._people.is_erased(call.end_user)
            if not with_person and entry.time_unix_nano >= self._erased_before:
                return "its body is missing, and no recorded erasure accounts for that"
            self._report.erased_bodies += 1
            return ""
        salted = None
        if self._keys:
            if not (sealed := stored.sealed_body(self._db)):
                return "its body is empty"
            try:
                salted = self._keys.open(sealed, entry.commitment)
            except (RequestError, TypeError, AttributeError):
                return "its body has been changed, or its body key is not among the keys given"
        if salted is None:
            self._report.unchecked_bodies += 1
            return ""
        self._report.bodies += 1
        if commitment(salted) != entry.commitment:
            return "its body is not the one that it commits to"
        return self._files.flaw(stored.id, records.parse_body(entry, salted))

    @cached_property
    def _erased_before(self) -> int:
        return retention.erased_before(self._db)
