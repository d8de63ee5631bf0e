"""Gives the lines of an archive. They are an export's, with sealed bodies."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from toolcell.v1.audit_pb2 import RecordFilter
from toolcell.v1.record_pb2 import Entry, OutcomeBody, RequestBody
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import CHUNK_BYTES
from toolcell_runtime.store import people
from toolcell_runtime.store.archives import sealing
from toolcell_runtime.store.archives.plan import Plan, unverified
from toolcell_runtime.store.audit import archived, export, lines, scan
from toolcell_runtime.store.audit.checkpoints import Checkpoints
from toolcell_runtime.store.blobs.blob_store import BlobStore
from toolcell_runtime.store.database.chain import Head, commitment, link
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, indexed, placeholders
from toolcell_runtime.store.ledger import records


class _Files(NamedTuple):
    """Those of the last entry of some lines."""

    entry: int
    body: RequestBody | OutcomeBody
    salted: bytes


class _Page(NamedTuple):
    text: bytes
    done: int
    head: Head
    files: _Files | None


@dataclass
class ArchiveWriter:
    """Reads what a plan names from the store, a page at a time."""

    database: Database
    checkpoints: Checkpoints
    blobs: BlobStore
    plan: Plan
    secret: bytes
    """Empty unless the bodies must become unreadable in time."""
    summary: lines.Summary = field(init=False)
    """The last line. It is set once `contents` has given all the others."""

    async def contents(self) -> AsyncIterator[bytes]:
        plan, digest = self.plan, sha256()
        async for text in self._signed_lines():
            digest.update(text)
            yield text
        self.summary = self.checkpoints.sign_archive(
            plan.number, plan.before, plan.entries, digest.hexdigest(), plan.remains
        )
        yield lines.encode(self.summary) + b"\n"

    async def _signed_lines(self) -> AsyncIterator[bytes]:
        plan, store_id = self.plan, self.database.store_id
        header = lines.Header(lines.ARCHIVE_FORMAT, store_id, {}, plan.number, bool(self.secret))
        yield export.opening(header, plan.previous, plan.chains)
        for chain in plan.chains:
            done, head = 0, plan.previous.cut(chain.number)
            while done < chain.length:
                page = await self.database.read(partial(self._next_lines, chain, done, head))
                done, head = page.done, page.head
                yield page.text
                if page.files:
                    async for text in self._file_lines(page.files):
                        yield text
            if head != (chain.length, chain.head):
                raise unverified(f"the chain {chain.id} changed while it was being read")

    async def _file_lines(self, files: _Files) -> AsyncIterator[bytes]:
        cipher = sealing.file_cipher(files.salted)
        pieces = self.blobs.read(files.body.blob_id, records.files_of(files.body))
        try:
            async for _, data in pieces:
                if data:
                    yield lines.encode(lines.SealedFileData(sealing.seal(cipher, data))) + b"\n"
        except RequestError:
            # It is no fault if the body has been erased since it was read.
            if await self.database.query("SELECT 1 FROM bodies WHERE entry = ?", files.entry):
                raise

    def _next_lines(self, chain: scan.StoredChain, done: int, head: Head, db: Connection) -> _Page:
        start = self.plan.previous.cut(chain.number).sequence
        page = scan.page(db, chain.number, done, RecordFilter(), chain.length, start)
        owners = _end_users(db, [scan.call_id(stored.entry) for stored in page])
        text, done, files = bytearray(), chain.length, None
        for stored in page:
            entry, done = stored.entry or Entry(), stored.sequence
            if done > start:
                head = Head(head.sequence + 1, link(head.hash, sha256(stored.data).digest()))
            entry.ClearField("sealed")  # With no keys, the view shows only pseudonyms.
            line = lines.FullEntry(
                chain.id, done, stored.hash.hex(), stored.data, lines.view(entry)
            )
            if stored.has_body and (owner := owners.get(indexed(scan.call_id(entry)))):
                files = self._add_body(db, line, stored, entry, owner)
            text += lines.encode(line) + b"\n"
            if files or len(text) > CHUNK_BYTES:
                break
        archived.require_latest(db, self.plan.previous.number)
        return _Page(bytes(text), done, head, files)

    def _add_body(
        self,
        db: Connection,
        line: lines.FullEntry,
        stored: scan.StoredEntry,
        entry: Entry,
        owner: people.Person,
    ) -> _Files | None:
        keys, sealed = self.database.keys, stored.sealed_body(db)
        if sealed is None or (salted := keys.open(sealed, entry.commitment)) is None:
            return None
        if commitment(salted) != entry.commitment:
            raise unverified(f"the body of entry {line.sequence} of {line.chain} has been changed")
        cipher = sealing.body_cipher(owner.key, self.secret, entry.commitment)
        line.sealed_body, line.sealed_for = sealing.seal(cipher, sealed), owner.pseudonym
        body = records.parse_body(entry, salted)
        return _Files(stored.id, body, salted) if body.blob_id else None


def _end_users(db: Connection, call_ids: list[str]) -> dict[str, people.Person]:
    """By call. A call whose end user has been erased is left out."""
    if not (ids := [indexed(each) for each in set(call_ids) if each]):
        return {}
    rows = db.all(
        f"SELECT call_id, end_user FROM calls WHERE call_id IN ({placeholders(ids)})", *ids
    )
    known = {"": people.NOBODY, **people.load(db, (pseudonym for _, pseudonym in rows))}
    return {call_id: known[pseudonym] for call_id, pseudonym in rows if pseudonym in known}
