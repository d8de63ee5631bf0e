"""Writes the ledger out in the form of docs/reference/ledger-format.md."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256

from toolcell.v1.audit_pb2 import RecordFilter
from toolcell.v1.record_pb2 import Entry, OutcomeBody, RequestBody
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.limits import CHUNK_BYTES
from toolcell_runtime.store.audit import archived, lines, scan
from toolcell_runtime.store.audit.checkpoints import Checkpoints
from toolcell_runtime.store.blobs.blob_store import BlobStore
from toolcell_runtime.store.database.chain import commitment
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, indexed
from toolcell_runtime.store.keys import BodyKeys, damaged
from toolcell_runtime.store.ledger import records, redaction
from toolcell_runtime.store.sealed import reveal


async def export(
    database: Database,
    checkpoints: Checkpoints,
    blobs: BlobStore,
    wanted: RecordFilter,
    bodies: bool,
) -> AsyncIterator[bytes]:
    """Yields whole lines. The last one holds a signature of the others."""
    # An export is most needed when things are failing, so it goes ahead without a checkpoint.
    with suppress(RequestError):
        await checkpoints.publish()
    digest = sha256()
    async for text in _contents(database, blobs, wanted, bodies):
        digest.update(text)
        yield text
    yield lines.encode(checkpoints.sign_export(digest.digest())) + b"\n"


async def _contents(
    database: Database, blobs: BlobStore, wanted: RecordFilter, bodies: bool
) -> AsyncIterator[bytes]:
    """Entries that are written after the export began are left out."""
    state = await database.read(archived.read)
    chains = await database.read(scan.chains)
    keys = database.keys if bodies else None
    version = lines.ARCHIVE_FORMAT if state.summary else lines.FORMAT
    yield opening(lines.Header(version, database.store_id, lines.view(wanted)), state, chains)
    for chain in chains:
        done, cut = 0, state.cut(chain.number).sequence
        while done < chain.length:
            read = partial(_next_lines, chain, cut, done, wanted, keys)
            text, done, body = await database.read(read)
            yield text
            if body:
                async for file, data in blobs.read(body.blob_id, records.files_of(body)):
                    if data:
                        yield lines.encode(lines.FileData(file.path, data)) + b"\n"
    await database.read(lambda db: archived.require_latest(db, state.number))


def opening(
    header: lines.Header, state: archived.Archived, chains: Sequence[scan.StoredChain]
) -> bytes:
    """The lines before the entries, in an export or an archive."""
    header.follows = state.summary
    text = [lines.encode(header)]
    for chain in chains:
        if cut := state.cuts.get(chain.number):
            text.append(lines.encode(lines.Cut(chain.id, cut.sequence, cut.hash.hex())))
    text += [chain.checkpoint.encode() for chain in chains if chain.checkpoint]
    return b"\n".join([*text, b""])


def _next_lines(
    chain: scan.StoredChain,
    cut: int,
    done: int,
    wanted: RecordFilter,
    keys: BodyKeys | None,
    db: Connection,
) -> tuple[bytes, int, RequestBody | OutcomeBody | None]:
    """Also returns the sequence of their last entry, and its body if its files must follow."""
    text, last = bytearray(), chain.length
    page = scan.page(db, chain.number, done, wanted, chain.length, cut)
    shown = [stored.entry if stored.wanted and stored.entry else Entry() for stored in page]
    for stored, entry, its_keys in zip(page, shown, reveal(db, shown), strict=True):
        place = chain.id, stored.sequence, stored.hash.hex()
        line: lines.Line
        body = None
        if stored.wanted:
            line = lines.FullEntry(*place, stored.data, lines.view(entry), keys=its_keys)
            if keys and stored.entry and (sealed := stored.sealed_body(db)):
                body = _add_body(db, keys, line, stored.entry, sealed)
        else:
            line = lines.WithheldEntry(*place, sha256(stored.data).hexdigest())
        text += lines.encode(line) + b"\n"
        last = stored.sequence
        if body and body.blob_id:
            return bytes(text), last, body
        if len(text) > CHUNK_BYTES:
            break
    return bytes(text), last, None


def _add_body(
    db: Connection, keys: BodyKeys, line: lines.FullEntry, entry: Entry, sealed: bytes
) -> RequestBody | OutcomeBody | None:
    """Returns the body if it was added whole.

    A body with sensitive values is exported redacted, so its commitment cannot be checked.
    """
    if (salted := keys.open(sealed, entry.commitment)) is None:
        return None
    if commitment(salted) != entry.commitment:  # The signature must not cover such a body.
        raise damaged("is not the body that its entry commits to")
    body = records.parse_body(entry, salted)
    request = body if isinstance(body, RequestBody) else _request_of(db, keys, entry)
    if request is None:
        return None  # Without it there is no telling which values are sensitive.
    if not body.sensitive and not request.sensitive:
        line.body = lines.Body(salted, lines.view(body))
        return body
    if isinstance(body, RequestBody):
        line.redacted_body = lines.view(redaction.Redactor(request).request())
    else:
        call = redaction.Redactor(request, body.call, body.sensitive).call()
        http = body.http if body.HasField("http") else None  # It was redacted when it was written.
        line.redacted_body = lines.view(OutcomeBody(call=call, sensitive=body.sensitive, http=http))
    return None


def _request_of(db: Connection, keys: BodyKeys, outcome: Entry) -> RequestBody | None:
    row = db.one(
        "SELECT e.data, b.data FROM calls c JOIN entries e ON e.id = c.entry"
        " JOIN bodies b ON b.entry = c.entry WHERE c.call_id = ?",
        indexed(outcome.outcome.call_id),
    )
    if not row or (first := Entry.FromString(row[0])).intent.call_id != outcome.outcome.call_id:
        return None
    data = records.open_body(keys, first, row[1])
    return None if data is None else RequestBody.FromString(data)
