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
from toolcell_runtime.core.errors import RequestError, SetupError
from toolcell_runtime.store import schema, sealed
from toolcell_runtime.store.audit import archived, lines, scan
from toolcell_runtime.store.blobs.placement import open_backend
from toolcell_runtime.store.config import BucketConfig
from toolcell_runtime.store.database.chain import SEQUENCE_BITS, Head, commitment
from toolcell_runtime.store.drivers import Connection, Driver, Sqlite
from toolcell_runtime.store.keys import BodyKeys, PublicKeys, signature_flaw
from toolcell_runtime.store.ledger import records
from toolcell_runtime.store.restore import bookmarks
from toolcell_runtime.store.verification.files import ExportedFileChecker, StoredFileChecker
from toolcell_runtime.store.verification.report import Boundary, VerificationReport
from toolcell_runtime.store.verification.tables import TableChecker
from toolcell_runtime.store.verification.verifier import Link, Verifier


@contextmanager
def _verifier(
    keys: PublicKeys,
    store_id: str,
    outside: Sequence[Path],
    as_of: int | None,
    known_good: bool = False,
) -> Iterator[Verifier]:
    with closing(Verifier(keys)) as verifier:
        verifier.report.store = store_id
        for path in outside:
            for where, line in lines.read(path):
                if not (as_of and isinstance(line, lines.Checkpoint) and line.time >= as_of):
                    verifier.add_checkpoint(where, line, outside=True, known_good=known_good)
        yield verifier


def verify_export(
    path: Path,
    keys: PublicKeys,
    outside: Sequence[Path] = (),
    as_of: int | None = None,
    *,
    joined_to_report: bool = False,
) -> VerificationReport:
    """Verifies an export or an archive, against the files of checkpoints in `outside`.

    `as_of`, in Unix seconds, leaves out the checkpoints from then on. `joined_to_report` skips
    their signatures, for a result that goes into a report which has checked those already.
    """
    digest = sha256()
    found = lines.read(path, digest.update)
    _, header = next(found, ("", "it is empty"))
    if not isinstance(header, lines.Header):
        why = header if isinstance(header, str) else "it has no header"
        raise SetupError(f"{path} is not a ledger export in UTF-8: {why}.")
    if header.format not in (lines.UNSIGNED_FORMAT, lines.FORMAT, lines.ARCHIVE_FORMAT):
        raise SetupError(f"{path} is in format {header.format}. Upgrade Toolcell to verify it.")
    with _verifier(keys, header.store, outside, as_of, joined_to_report) as verifier:
        rest: Iterator[tuple[str, lines.Line | str]] = found
        for where, line in found:
            if isinstance(line, lines.Checkpoint):
                verifier.add_checkpoint(where, line, outside=False)
            elif isinstance(line, lines.Cut) and line.sequence < 2**SEQUENCE_BITS:
                verifier.cuts[line.chain] = Head(line.sequence, bytes.fromhex(line.hash))
            else:
                rest = joined([(where, line)], found)
                break
        source, verifier.is_archive = _ExportSource(verifier.report), bool(header.archive)
        verifier.check(source.links(rest), header.follows)
        if header.archive:
            source.check_summary(header, keys, digest.digest(), verifier.heads)
        else:
            source.check_signature(header, keys, digest.digest())
        return verifier.report


class _ExportSource:
    """Besides the chains, checks what readers trust: the views, the bodies and the signature."""

    def __init__(self, report: VerificationReport) -> None:
        self._report = report
        self._end: lines.End | lines.Summary | None = None
        self._redacted = 0
        self._files = ExportedFileChecker(report)

    def links(self, found: Iterator[tuple[str, lines.Line | str]]) -> Iterator[Link]:
        for where, line in found:
            if not isinstance(line, lines.FileData):
                self._files.finish()
            if self._end or isinstance(line, str | lines.Header | lines.Cut | lines.Checkpoint):
                what = f"malformed: {line}" if isinstance(line, str) else "misplaced"
                self._report.add(f"{where} is {what}")
            elif isinstance(line, lines.End | lines.Summary):
                self._end = line
            elif isinstance(line, lines.SealedFileData):
                continue  # Only the signature covers it.
            elif isinstance(line, lines.FileData):
                self._files.add(where, line)
            elif isinstance(line, lines.WithheldEntry):
                digest = bytes.fromhex(line.digest)
                yield Link(line.chain, line.sequence, bytes.fromhex(line.hash), digest, None)
            else:
                entry = scan.parse(line.data) or Entry()
                digest, flaw = sha256(line.data).digest(), self._flaw(line, entry)
                yield Link(line.chain, line.sequence, bytes.fromhex(line.hash), digest, entry, flaw)

    def check_summary(
        self, header: lines.Header, keys: PublicKeys, digest: bytes, heads: dict[str, Head]
    ) -> None:
        report, end = self._report, self._end
        if not isinstance(end, lines.Summary):
            report.add("the archive is cut short: it has no summary")
        elif flaw := signature_flaw(keys, end.key, end.signature, end.message):
            report.add(f"the archive's summary {flaw}")
        elif (end.digest, end.store, end.number) != (digest.hex(), header.store, header.archive):
            report.add(
                "the archive is not what its summary signs: a line was changed, added or removed"
            )
        else:
            report.archive, report.export_time = Boundary.of(end, heads), end.time
            report.signed = report.entries

    def check_signature(self, header: lines.Header, keys: PublicKeys, digest: bytes) -> None:
        report, end = self._report, self._end
        if not isinstance(end, lines.End):
            report.add("the export is cut short: it has no end line")
        elif end.key and end.signature and end.time:
            if flaw := signature_flaw(keys, end.key, end.signature, end.message(digest)):
                why = ": a line was changed, added or removed" if end.key in keys else ""
                report.add(f"the export {flaw}{why}")
            else:
                report.export_time, report.redacted_bodies = end.time, self._redacted
        elif header.format != lines.UNSIGNED_FORMAT or end != lines.End() or report.vouching_chains:
            # Every release whose chains vouch for each other signs its exports.
            report.add("the export's signature has been removed")
        else:
            report.not_checked.append(
                "the filter, redacted bodies, and whether bodies or whole chains were taken out. "
                "An export of format 1 has no signature to cover them, so make a new one"
            )
        report.unchecked_bodies = self._redacted - report.redacted_bodies

    def _flaw(self, line: lines.FullEntry, entry: Entry) -> str:
        shown = copy.deepcopy(entry) if entry.sealed else entry
        try:
            sealed.open_with(shown, line.keys)
        except (RequestError, DecodeError):
            return "it has been changed: its keys do not open its sealed parts"
        if line.view != lines.view(shown):
            return (
                _unknown_fields(entry) or "it has been changed: its view is not what its data says"
            )
        self._redacted += line.redacted_body is not None
        if line.sealed_body:
            self._report.sealed_bodies += 1
            return ""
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
        if body.blob_id:
            self._files.expect(line, records.files_of(body))
        return "" if line.body.view == lines.view(body) else _unknown_fields(body) or mismatch


def _unknown_fields(message: Message) -> str:
    """So that a later release's export is not reported as tampered with."""
    known = copy.deepcopy(message)
    known.DiscardUnknownFields()
    if known.ByteSize() == message.ByteSize():
        return ""
    return "it has fields that this release does not know. Upgrade Toolcell to check its view"


def _archived(driver: Driver, db: Connection, report: VerificationReport) -> archived.Archived:
    try:
        return archived.read(db) if db.one(driver.has_table, "archives") else archived.Archived()
    except RequestError as error:
        report.add(str(error).removesuffix("."))
        return archived.Archived()


def verify_store(
    driver: Driver,
    keys: PublicKeys,
    outside: Sequence[Path] = (),
    body_keys: BodyKeys | None = None,
    wanted: RecordFilter | None = None,
    as_of: int | None = None,
    home: Path | None = None,
    bucket: BucketConfig | None = None,
) -> VerificationReport:
    """`home` is the state folder, whose bookmarks show how far the newest chains went.

    Safe while the store is in use: checkpoints and bookmarks are read first, and then one snapshot.
    """
    driver = driver.for_reading()
    try:
        with closing(driver.connect()) as db:
            if schema.revision(driver, db) is None:
                raise SetupError(f"There is no Toolcell store in {driver.name}.")
            store_id = str(db.value("SELECT id FROM store"))
            with (
                _verifier(keys, store_id, outside, as_of) as verifier,
                closing(open_backend(driver, store_id, bucket)) as backend,
            ):
                saved = bookmarks.of_database(home, store_id, driver) if home else []
                for mark in saved:
                    witness = "a bookmark in the state folder"
                    verifier.expect(mark.chain, mark.sequence, bytes.fromhex(mark.hash), witness)
                db.run(driver.snapshot)
                chains = scan.chains(db)
                for chain in chains:
                    if chain.checkpoint:
                        line = lines.parse(chain.checkpoint)
                        where = f"chain {chain.id}'s checkpoint"
                        verifier.add_checkpoint(where, line, outside=False)
                report = verifier.report
                files = StoredFileChecker(driver, db, backend, body_keys, report)
                state = _archived(driver, db, report)
                verifier.cuts = {
                    c.id: state.cuts[c.number] for c in chains if c.number in state.cuts
                }
                tables = TableChecker(db, body_keys, wanted or RecordFilter(), report, files, state)
                links = (link for chain in chains for link in tables.links(chain))
                verifier.check(links, state.summary)
                tables.check_remaining_rows()
                files.check_saved_files()
                # SQLite numbers the chains without gaps, even those that no other vouches for.
                if isinstance(driver, Sqlite) and chains and chains[-1].number > len(chains):
                    count = f"{len(chains):,} of the {chains[-1].number:,} chains"
                    report.add(f"the store holds only {count} that it has numbered")
                if not saved and not report.covered:
                    report.not_checked.append(
                        "whether the newest chains or entries were removed. That takes the state "
                        "folder that served this store, or --checkpoints"
                    )
                report.not_checked.append("spans and conversations, which are not in the chains")
                return report
    except (driver.error, OSError) as error:
        raise SetupError(f"Cannot read the store ({driver.name}): {error}") from None
