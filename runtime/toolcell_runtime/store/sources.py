"""Verifies a store or an export file, with no runtime."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from hashlib import sha256
from itertools import chain as joined
from pathlib import Path

from google.protobuf.message import DecodeError, Message

from toolcell.v1.audit_pb2 import RecordFilter
from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.errors import Refusal, SetupError
from toolcell_runtime.store import lines, records, retention, schema, walk
from toolcell_runtime.store.chain import SEQUENCE_BITS, commitment, entry_id
from toolcell_runtime.store.drivers import Connection, Driver, Row, indexed, marks
from toolcell_runtime.store.keys import BodyKeys
from toolcell_runtime.store.ledger import call_columns
from toolcell_runtime.store.verification import Link, PublicKeys, Report, Verifier, signature_flaw


@contextmanager
def _verifier(
    keys: PublicKeys, store_id: str, outside: Sequence[Path], as_of: int | None
) -> Iterator[Verifier]:
    with closing(Verifier(keys)) as verifier:
        verifier.report.store = store_id
        for path in outside:
            for where, line in lines.read(path):
                if not (as_of and isinstance(line, lines.Checkpoint) and line.time >= as_of):
                    verifier.add_checkpoint(where, line, outside=True)
        yield verifier


def verify_export(
    path: Path, keys: PublicKeys, outside: Sequence[Path] = (), as_of: int | None = None
) -> Report:
    """`as_of`, in Unix seconds, leaves out the outside checkpoints signed from then on."""
    digest = sha256()
    found = lines.read(path, digest.update)
    _, header = next(found, ("", "it is empty"))
    if not isinstance(header, lines.Header):
        why = header if isinstance(header, str) else "it has no header"
        raise SetupError(f"{path} is not a ledger export in UTF-8: {why}.")
    if header.format not in (lines.UNSIGNED_FORMAT, lines.FORMAT):
        raise SetupError(f"{path} is in format {header.format}. Upgrade Toolcell to verify it.")
    with _verifier(keys, header.store, outside, as_of) as verifier:
        rest: Iterator[tuple[str, lines.Line | str]] = found
        for where, line in found:
            if not isinstance(line, lines.Checkpoint):
                rest = joined([(where, line)], found)
                break
            verifier.add_checkpoint(where, line, outside=False)
        source = _ExportSource(verifier.report)
        verifier.check(source.links(rest))
        source.check_signature(header, keys, digest.digest())
        return verifier.report


class _ExportSource:
    """Besides the chains, checks what readers trust: the views, the bodies and the signature."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._end: lines.End | None = None
        self._redacted = 0

    def links(self, found: Iterator[tuple[str, lines.Line | str]]) -> Iterator[Link]:
        for where, line in found:
            if self._end or isinstance(line, str | lines.Header | lines.Checkpoint):
                what = f"malformed: {line}" if isinstance(line, str) else "misplaced"
                self._report.add(f"{where} is {what}")
            elif isinstance(line, lines.End):
                self._end = line
            elif isinstance(line, lines.Withheld):
                digest = bytes.fromhex(line.digest)
                yield Link(line.chain, line.sequence, bytes.fromhex(line.hash), digest, None)
            else:
                entry = walk.parse(line.data) or Entry()
                digest, flaw = sha256(line.data).digest(), self._flaw(line, entry)
                yield Link(line.chain, line.sequence, bytes.fromhex(line.hash), digest, entry, flaw)

    def check_signature(self, header: lines.Header, keys: PublicKeys, digest: bytes) -> None:
        report, end = self._report, self._end
        if end is None:
            report.add("the export is cut short: it has no end line")
        elif end.key and end.signature and end.time:
            if flaw := signature_flaw(keys, end.key, end.signature, end.message(digest)):
                why = ": a line was changed, added or removed" if end.key in keys else ""
                report.add(f"the export {flaw}{why}")
            else:
                report.export_time, report.redacted_bodies = end.time, self._redacted
        elif header.format != lines.UNSIGNED_FORMAT or end != lines.End():
            report.add("the export's signature has been removed")
        else:
            report.not_checked.append(
                "the filter, redacted bodies, and whether bodies or whole chains were taken out. "
                "An export of format 1 has no signature to cover them, so make a new one"
            )
        report.unchecked_bodies = self._redacted - report.redacted_bodies

    def _flaw(self, line: lines.Given, entry: Entry) -> str:
        if line.view != lines.view(entry):
            return _newer(entry) or "it has been changed: its view is not what its data says"
        self._redacted += line.redacted_body is not None
        if line.body is None:
            self._report.omitted_bodies += bool(entry.commitment) and line.redacted_body is None
            return ""
        self._report.bodies += 1
        if commitment(line.body.data) != entry.commitment:
            return "its body is not the one that it commits to"
        mismatch = "its body's view is not what the body says"
        try:
            body = records.parse_body(entry, line.body.data)
        except DecodeError:
            return mismatch
        return "" if line.body.view == lines.view(body) else _newer(body) or mismatch


def _newer(message: Message) -> str:
    """So that a later release's export is not reported as tampered with."""
    known = copy.deepcopy(message)
    known.DiscardUnknownFields()
    if known.ByteSize() == message.ByteSize():
        return ""
    return "it has fields that this release does not know. Upgrade Toolcell to check its view"


def verify_store(
    driver: Driver,
    keys: PublicKeys,
    outside: Sequence[Path] = (),
    body_keys: BodyKeys | None = None,
    wanted: RecordFilter | None = None,
    as_of: int | None = None,
) -> Report:
    """Safe while the store is in use: checkpoints and heads are read before the entries."""
    try:
        with closing(driver.connect()) as db:
            if schema.revision(driver, db) is None:
                raise SetupError(f"There is no Toolcell store in {driver.name}.")
            with _verifier(keys, db.value("SELECT id FROM store"), outside, as_of) as verifier:
                chains = walk.chains(db)
                for chain in chains:
                    if chain.checkpoint:
                        where, line = (
                            f"chain {chain.id}'s checkpoint",
                            lines.parse(chain.checkpoint),
                        )
                        verifier.add_checkpoint(where, line, outside=False)
                source = _StoreSource(db, body_keys, wanted or RecordFilter(), verifier.report)
                verifier.check(link for chain in chains for link in source.links(chain))
                source.check_for_strays()
                return verifier.report
    except driver.error as error:
        raise SetupError(f"Cannot read the store ({driver.name}): {error}") from None


class _StoreSource:
    """Besides the chains, checks what readers trust: the bodies, and the table that is searched."""

    def __init__(
        self, db: Connection, keys: BodyKeys | None, wanted: RecordFilter, report: Report
    ) -> None:
        self._db = db
        self._keys = keys
        self._revision = db.value(f"SELECT version_num FROM {schema.VERSION_TABLE}")
        self._wanted = copy.deepcopy(wanted)
        if self._revision == "0001":
            # It cannot be searched by person, so every end user's calls are checked.
            self._wanted.ClearField("end_user")
        self._report = report
        self._erased_before = 0
        self._erasure_suspect = False

    def links(self, chain: walk.StoredChain) -> Iterator[Link]:
        length = 0
        while page := walk.page(self._db, chain.number, length, self._wanted):
            calls = self._calls(page)
            for stored in page:
                entry = stored.entry or Entry()
                # Checked for every entry, as this is what the filter itself relies on.
                call = calls.get(indexed(walk.call_id(entry)))
                flaw = _listing_flaw(stored, entry, call, self._revision)
                flaw = flaw or self._definition_flaw(stored, entry)
                if stored.wanted:
                    flaw = self._body_flaw(stored, entry) or flaw
                digest, given = sha256(stored.data).digest(), entry if stored.wanted else None
                yield Link(chain.id, stored.sequence, stored.hash, digest, given, flaw)
            length = page[-1].sequence
        if length < chain.length:
            reason = f"the chain is cut off: the store counts {chain.length} entries"
            self._report.add(reason, chain.id, length + 1)

    def check_for_strays(self) -> None:
        number = -1
        while first := self._db.value(
            "SELECT min(id) FROM entries WHERE id >= ?", entry_id(number + 1, 0)
        ):
            number = first >> SEQUENCE_BITS
            if not self._db.one("SELECT 1 FROM instances WHERE number = ?", number):
                self._report.add(f"the entries from id {first} on belong to no known chain")

    def _calls(self, page: list[walk.StoredEntry]) -> dict[str, Row]:
        ids = [indexed(walk.call_id(stored.entry)) for stored in page]
        rows = self._db.all(
            "SELECT entry, approval_entry, outcome_entry, outcome,"
            " call_id, time, caller, end_user, tool, trace_id, conversation_id"
            f" FROM calls WHERE call_id IN ({marks(ids)})",
            *ids,
        )
        return {row[4]: row for row in rows}

    def _definition_flaw(self, stored: walk.StoredEntry, entry: Entry) -> str:
        """Otherwise `audit show` could be made to give another version's grant or contract."""
        if entry.HasField("tool_version"):
            table, key = "tool_versions", entry.tool_version.version
        elif entry.HasField("contract_file"):
            table, key = "contract_files", entry.contract_file.digest
        else:
            return ""
        listed = self._db.value(f"SELECT entry FROM {table} WHERE id = ?", indexed(key))
        return "" if listed == stored.id else f"the table {table} does not agree with it"

    def _body_flaw(self, stored: walk.StoredEntry, entry: Entry) -> str:
        if not entry.commitment:
            return ""
        sealed = stored.sealed_body(self._db) if self._keys else None
        if not stored.has_body or (self._keys and sealed is None):
            return self._missing_body(entry)
        try:
            salted = self._keys.open(sealed, entry.commitment) if self._keys and sealed else None
        except (Refusal, TypeError):
            return "its body has been changed, or is under a body key that is not at hand"
        if self._keys and not sealed:
            return "its body is empty"
        if salted is None:
            self._report.unchecked_bodies += 1
            return ""
        self._report.bodies += 1
        matches = commitment(salted) == entry.commitment
        return "" if matches else "its body is not the one that it commits to"

    def _missing_body(self, entry: Entry) -> str:
        # Looked up again when it does not suffice, since retention may be at work right now.
        if entry.time_unix_nano >= self._erased_before and not self._erasure_suspect:
            self._erased_before = retention.erased_before(self._db)
        if entry.time_unix_nano >= self._erased_before:
            self._erasure_suspect = True
            return "its body is missing, and no erasure on the record accounts for that"
        self._report.erased_bodies += 1
        return ""


def _listing_flaw(stored: walk.StoredEntry, entry: Entry, call: Row | None, revision: str) -> str:
    subject = entry.WhichOneof("subject")
    if subject not in ("intent", "approval", "outcome"):
        listed = stored.listed_as_event == (subject == "event")
        return "" if listed else "the list of events does not agree with it"
    if call is None:
        return "its call is missing from the table of calls"
    intent_entry, approval_entry, outcome_entry, outcome, *columns = call
    if subject == "intent":
        agrees = (intent_entry, *columns) == (stored.id, *call_columns(entry.intent, revision))
        agrees &= (outcome_entry is None) == (outcome == records.RUNNING)
    elif subject == "approval":
        agrees = approval_entry == stored.id
    else:
        waited = entry.outcome.outcome == records.PENDING and approval_entry is not None
        current = (outcome_entry, outcome) == (stored.id, entry.outcome.outcome)
        agrees = current or waited or entry.outcome.late
    return "" if agrees else "the table of calls does not agree with it"
