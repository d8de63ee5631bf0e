"""Reads calls from archives, with no runtime. Names and bodies need the store and its keys."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from toolcell.v1.audit_pb2 import GetRecordResponse, Record, RecordFilter
from toolcell.v1.call_pb2 import File
from toolcell.v1.record_pb2 import EFFECT_REQUIRE_APPROVAL, ContractFile, Entry, ToolVersion
from toolcell_runtime.core.errors import RequestError, SetupError, not_found
from toolcell_runtime.core.paging import LATEST
from toolcell_runtime.core.people import person
from toolcell_runtime.store import history, keys, people, sealed
from toolcell_runtime.store.archives import sealing
from toolcell_runtime.store.audit import lines, log, scan
from toolcell_runtime.store.config import StoreConfig
from toolcell_runtime.store.drivers import Connection
from toolcell_runtime.store.keys import PublicKeys, signature_flaw
from toolcell_runtime.store.ledger import hosts, records, search


def files_in(paths: Sequence[Path]) -> list[Path]:
    """Each file, and the archives in each folder, once."""
    found: dict[Path, Path] = {}
    for path in paths:
        files = sorted(path.glob("[!.]*.jsonl")) if path.is_dir() else [path]
        if path.is_dir() and not (files := [each for each in files if _is_archive(each)]):
            raise SetupError(f"{path} holds no archive whose name ends in .jsonl.")
        found |= {each.resolve(): each for each in files}
    return list(found.values())


def _is_archive(path: Path) -> bool:
    _, header = next(lines.read(path), ("", ""))
    return isinstance(header, lines.Header) and header.archive > 0


@dataclass
class _Part:
    """One entry of a call, and the archive that it is in."""

    entry: Entry = field(default_factory=Entry)
    line: lines.FullEntry | None = None
    header: lines.Header | None = None
    path: Path = Path()


@dataclass
class _Call:
    intent: _Part = field(default_factory=_Part)
    approval: _Part = field(default_factory=_Part)
    outcome: _Part = field(default_factory=_Part)

    @property
    def has_ended(self) -> bool:
        return self.outcome.entry.outcome.outcome not in (records.RUNNING, records.PENDING)

    @property
    def is_whole(self) -> bool:
        waited = self.intent.entry.intent.decision.effect == EFFECT_REQUIRE_APPROVAL
        return bool(self.has_ended and self.intent.line and (self.approval.line or not waited))

    def add(self, part: _Part) -> None:
        if part.entry.HasField("intent"):
            self.intent = part
        elif part.entry.HasField("approval"):
            self.approval = part
        elif not (part.entry.outcome.late or self.has_ended):
            self.outcome = part


@contextmanager
def open_archives(
    paths: Sequence[Path], config: StoreConfig, home: Path
) -> Iterator["ArchiveReader"]:
    folder = config.keys_folder(home)
    with history.existing(config.driver(home)) as db:
        body_keys = keys.BodyKeys(folder, config.retired_body_keys)
        yield ArchiveReader(files_in(paths), db, body_keys, keys.trusted_keys(folder))


class ArchiveReader:
    """Reads its files from start to end for each question, and checks their signatures."""

    def __init__(
        self,
        paths: Sequence[Path],
        db: Connection | None,
        body_keys: keys.BodyKeys,
        trusted: PublicKeys,
    ) -> None:
        self._paths = paths
        self._db = db
        self._keys = body_keys
        self._trusted = trusted
        self._person = lru_cache(10_000)(lambda name: people.load(db, [name]) if db else {})
        self._versions: dict[str, ToolVersion] = {}
        self._sources: dict[str, ContractFile] = {}
        self._found = _Call()

    def list_records(self, wanted: RecordFilter, count: int) -> list[Record]:
        """Newest first."""
        host = wanted.host and hosts.for_search(wanted.host)
        newest: dict[str, Record] = {}
        for record in map(self._record, self._calls()):
            # A call that stayed in the store is in the next archive too, perhaps further on.
            earlier = newest.get(record.intent.call_id, record)
            if _matches(record, wanted, host) and record.end_unix_nano >= earlier.end_unix_nano:
                newest[record.intent.call_id] = record
            if len(newest) > 2 * count:
                newest = dict(heapq.nlargest(count, newest.items(), lambda e: _time_of(e[1])))
        return heapq.nlargest(count, newest.values(), _time_of)

    def record(self, call_id: str) -> GetRecordResponse:
        found = max(self._calls(call_id), key=lambda call: call.has_ended, default=None)
        if found is None:
            raise not_found("call", call_id)
        record, self._found = self._record(found), found
        version = self._versions.get(record.approval.tool_version or record.intent.tool_version)
        if version:
            files = filter(None, map(self._sources.get, version.files))
            version.sources.update({file.name: file.source for file in files if file.source})
        return log.full_record(record, self._stored(found), version, unmask=False)

    def files(self, *, sent: bool) -> Iterator[tuple[File, bytes]]:
        """The input or output files, in pieces, of the call that `record` returned last."""
        stored = self._stored(self._found)
        part = self._found.intent if sent else self._found.outcome
        log.require_no_sensitive_values(stored)
        body = self._body(part)
        if not (stored.body and body and (salted := self._keys.open(body, part.entry.commitment))):
            return
        opened, cipher = records.parse_body(part.entry, salted), sealing.file_cipher(salted)
        pieces = (sealing.unseal(cipher, data) for data in _sealed_files(part))
        for file in records.files_of(opened):
            if file.content or not file.size:  # Release 0.1.0 kept some contents in the body.
                yield file, file.content
            elif opened.blob_id:
                yield from ((file, piece) for piece in _pieces_of(file, pieces))

    def _record(self, call: _Call) -> Record:
        entries = [part.entry for part in (call.intent, call.approval, call.outcome)]
        for entry in entries:
            named = (self._person(name) for part in entry.sealed for name in part.pseudonyms)
            known = {name: each for found in named for name, each in found.items()}
            sealed.open_with(entry, sealed.keys_of(entry, known))
        return search.record_of(entries)

    def _stored(self, call: _Call) -> records.StoredCall:
        parts = call.intent, call.approval, call.outcome
        row = *(part.line for part in parts), "", self._body(call.intent), self._body(call.outcome)
        return records.stored_call(self._keys, [part.entry for part in parts], row)

    def _body(self, part: _Part) -> bytes | None:
        """As the store held it. None if it is absent, or a key to it is gone."""
        if not (part.line and part.header and part.line.sealed_body):
            return None
        name = part.line.sealed_for
        owner = self._person(name).get(name) if name else people.NOBODY
        secret = self._secret(part.header.archive) if part.header.has_secret else b""
        if owner is None or secret is None:
            return None
        cipher = sealing.body_cipher(owner.key, secret, part.entry.commitment)
        # After a restore, the secret with this number may be that of another archive.
        with suppress(RequestError):
            return sealing.unseal(cipher, part.line.sealed_body)
        return None

    def _secret(self, number: int) -> bytes | None:
        stored = self._db and self._db.value("SELECT secret FROM archives WHERE number = ?", number)
        return self._keys.open(stored, sealing.SECRET_CONTEXT) if stored else None

    def _calls(self, only: str = "") -> Iterator[_Call]:
        """It holds in memory only the calls of which it has not yet met every entry."""
        begun: dict[str, _Call] = {}
        for path in self._paths:
            for part in self._entries(path):
                if part.entry.HasField("tool_version"):
                    self._versions[part.entry.tool_version.version] = part.entry.tool_version
                elif part.entry.HasField("contract_file"):
                    self._sources[part.entry.contract_file.digest] = part.entry.contract_file
                elif (call_id := scan.call_id(part.entry)) and only in ("", call_id):
                    begun.setdefault(call_id, _Call()).add(part)
                    if begun[call_id].is_whole:
                        yield begun.pop(call_id)
        yield from (call for call in begun.values() if call.intent.line)

    def _entries(self, path: Path) -> Iterator[_Part]:
        digest, line = sha256(), None
        found = lines.read(path, digest.update)
        _, header = next(found, ("", ""))
        if not isinstance(header, lines.Header) or not header.archive:
            raise SetupError(f"{path} is not an archive.")
        for _, line in found:
            if isinstance(line, lines.FullEntry):
                yield _Part(scan.parse(line.data) or Entry(), line, header, path)
        if (
            not isinstance(line, lines.Summary)
            or line.digest != digest.hexdigest()
            or signature_flaw(self._trusted, line.key, line.signature, line.message)
        ):
            raise SetupError(
                f"{path} has been changed, or was not signed with this store's keys. "
                "`toolcell audit verify` on it says more."
            )


def _time_of(record: Record) -> int:
    return record.intent.time_unix_nano


def _matches(record: Record, wanted: RecordFilter, host: str) -> bool:
    intent, outcome = record.intent, record.outcome
    return (
        all(
            getattr(wanted, n) in ("", getattr(intent, n))
            for n in ("caller", "tool", "conversation_id")
        )
        and wanted.trace_id.lower() in ("", intent.trace_id)
        and (not wanted.end_user or person(wanted.end_user) == person(intent.end_user))
        and (not wanted.HasField("outcome") or wanted.outcome == outcome.outcome)
        and (not wanted.outcomes or outcome.outcome in wanted.outcomes)
        and wanted.since_unix_nano <= intent.time_unix_nano < (wanted.until_unix_nano or LATEST)
        and outcome.usage.wall_seconds >= wanted.min_seconds
        and (not host or host in hosts.named_by(outcome))
    )


def _sealed_files(part: _Part) -> Iterator[bytes]:
    """The lines that follow this entry's."""
    found = (line for _, line in lines.read(part.path))
    if any(line == part.line for line in found):
        for line in found:
            if not isinstance(line, lines.SealedFileData):
                return
            yield line.data


def _pieces_of(file: File, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """No piece holds bytes of two files."""
    digest, size = sha256(), 0
    while size < file.size and (piece := next(pieces, b"")):
        digest.update(piece)
        size += len(piece)
        yield piece
    if digest.hexdigest() != file.sha256:
        raise SetupError(f"The archive does not hold all of the file {file.path!r}.")
