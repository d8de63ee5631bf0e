"""The tables that say which chunks make up each blob, and whose they are.

The rules, which let replicas share chunks and delete them without a common lock:
- A chunk gets its row, and a use, before its bytes are written. So a crash leaves nothing unlisted.
- A chunk with no uses loses its digest before its bytes are deleted, and so is never shared again.
  The same content then gets a new id, which a late deletion cannot hit.
- A new blob expires unless `keep` is called, in the transaction that writes what names the blob.
"""

import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

from toolcell_runtime.store import people
from toolcell_runtime.store.drivers import Connection, placeholders

_UNCLAIMED_NANOSECONDS = 86_400 * 10**9
_DELETED_AT_ONCE = 100


class Owner(NamedTuple):
    """Whose a blob is: a caller, and an end user's pseudonym. Owners share no chunks."""

    caller: str
    end_user: str


class Chunk(NamedTuple):
    id: str
    """Used only if the owner has no chunk with this digest."""
    digest: bytes
    size: int


def new_id() -> str:
    """The day, and then 112 random bits."""
    return f"{int(time.time()) // 86_400:04x}{secrets.token_hex(14)}"


def extend(
    db: Connection, blob_id: str, owner: Owner, position: int, chunks: Sequence[Chunk]
) -> list[str]:
    """Adds chunks to a blob, which is new if `position` is 0. Returns the id that each has.

    Adds none if the erasure of its end user has begun.
    """
    size, current = sum(chunk.size for chunk in chunks), people.current_sql(db, owner.end_user)
    if position:
        sql = f"UPDATE blobs SET size = size + ? WHERE id = ? AND {current}"
        added = db.run(sql, size, blob_id, owner.end_user)
    else:
        added = db.run(
            "INSERT INTO blobs (id, caller, end_user, size, expires)"
            f" SELECT ?, ?, ?, ?, ? WHERE {current}",
            *(blob_id, *owner, size, time.time_ns() + _UNCLAIMED_NANOSECONDS, owner.end_user),
        )
    if not added:
        return []
    db.run_many(
        "INSERT INTO chunks (id, digest, size, caller, end_user, uses) VALUES (?, ?, ?, ?, ?, 1)"
        " ON CONFLICT (digest) DO UPDATE SET uses = chunks.uses + 1",
        # In one order, or two replicas could deadlock.
        [(*chunk, *owner) for chunk in sorted(chunks, key=lambda chunk: chunk.digest)],
    )
    digests = [chunk.digest for chunk in chunks]
    sql = f"SELECT digest, id FROM chunks WHERE digest IN ({placeholders(digests)})"
    by_digest: dict[bytes, str] = dict(db.all(sql, *digests))
    ids = [by_digest[digest] for digest in digests]
    db.run_many(
        "INSERT INTO blob_chunks (blob, position, chunk) VALUES (?, ?, ?)",
        [(blob_id, at, chunk_id) for at, chunk_id in enumerate(ids, position)],
    )
    return ids


def keep(db: Connection, blob_id: str, entry: int | None = None) -> None:
    """Keeps the blob for as long as this entry has its body, or else until `release`."""
    db.run("UPDATE blobs SET expires = NULL, entry = ? WHERE id = ?", entry, blob_id)


def release(db: Connection, blob_id: str) -> None:
    db.run("UPDATE blobs SET expires = 0, entry = NULL WHERE id = ?", blob_id)


def of_erased_bodies(db: Connection) -> list[str]:
    rows = db.all(
        "SELECT id FROM blobs WHERE entry IS NOT NULL"
        " AND NOT EXISTS (SELECT 1 FROM bodies WHERE bodies.entry = blobs.entry)"
    )
    return [blob_id for (blob_id,) in rows]


def expired(db: Connection) -> list[str]:
    sql = f"SELECT id FROM blobs WHERE expires < ? LIMIT {_DELETED_AT_ONCE}"
    return [blob_id for (blob_id,) in db.all(sql, time.time_ns())]


def chunk_ids(db: Connection, blob_id: str) -> list[str] | None:
    """None if the blob has been deleted."""
    rows = db.all("SELECT chunk FROM blob_chunks WHERE blob = ? ORDER BY position", blob_id)
    return [chunk_id for (chunk_id,) in rows] or None


def drop(db: Connection, blob_id: str) -> None:
    """Deletes a blob if it has expired, and takes its uses off its chunks."""
    if not db.run("DELETE FROM blobs WHERE id = ? AND expires < ?", blob_id, time.time_ns()):
        return
    uses = db.all(
        "SELECT count(*), id FROM blob_chunks JOIN chunks ON id = chunk WHERE blob = ?"
        " GROUP BY id, digest ORDER BY digest",
        blob_id,
    )
    db.run_many("UPDATE chunks SET uses = uses - ? WHERE id = ?", uses)
    db.run("DELETE FROM blob_chunks WHERE blob = ?", blob_id)


def unused_chunks(db: Connection) -> list[str]:
    rows = db.all(f"SELECT id FROM chunks WHERE uses = 0 LIMIT {_DELETED_AT_ONCE}")
    return [chunk_id for (chunk_id,) in rows]


def stop_sharing(db: Connection, ids: Sequence[str]) -> list[str]:
    """Returns those of the chunks that are still unused. Their bytes can now be deleted."""
    sql = "UPDATE chunks SET digest = NULL WHERE id = ? AND uses = 0"
    return [chunk_id for chunk_id in ids if db.run(sql, chunk_id)]


def forget_chunks(db: Connection, ids: Sequence[str]) -> None:
    db.run_many("DELETE FROM chunks WHERE id = ?", [(chunk_id,) for chunk_id in ids])
