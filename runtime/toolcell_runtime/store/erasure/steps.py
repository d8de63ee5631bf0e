"""Deletes what is stored for a person whose erasure has begun, so that nothing more is added.

Each write is small, so calls are not delayed. Every step can be repeated, also by two replicas at
once. A new table that holds a person's data needs a step here.
"""

import asyncio
from functools import partial

from toolcell.v1.call_pb2 import OUTCOME_UNKNOWN
from toolcell_runtime.core.caller import SCRIPT_TOOL
from toolcell_runtime.core.errors import unavailable
from toolcell_runtime.store import body_sizes, conversations, filing, people, retention
from toolcell_runtime.store.audit import scan
from toolcell_runtime.store.blobs.blob_store import BlobStore
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, batches, indexed, placeholders
from toolcell_runtime.store.erasure import survey
from toolcell_runtime.store.erasure.survey import OF_END_USER, OF_PERSON, PAGE, CallRow
from toolcell_runtime.store.ledger import spent

_SCAN_PAGE = 2000
_HAS_REQUEST_ID = "length(request_hash) > 0"


async def delete_everything(database: Database, blobs: BlobStore, pseudonym: str) -> int:
    """Returns how many request ids it moved out of their calls."""
    request_ids = await _erase_calls(database, pseudonym)
    await _delete_rows(database, "spans", OF_PERSON, pseudonym)
    sql = f"SELECT id FROM conversations WHERE {OF_PERSON} LIMIT {PAGE}"
    while rows := await database.query(sql, pseudonym):
        for (key,) in rows:
            await conversations.erase(database, key)
    # After the bodies, since `verify` expects the files of every body that exists.
    await _delete_rows(database, "saved_files", OF_END_USER, pseudonym)
    await _delete_files(database, blobs, pseudonym)
    return request_ids


async def _erase_calls(database: Database, pseudonym: str) -> int:
    while await database.read(partial(survey.has_unfiled_calls, pseudonym=pseudonym)):
        await filing.file_ended_calls(database)
        await asyncio.sleep(0.01)  # Another replica may be filing them.
    request_ids, last, with_other_outcomes = 0, None, set[str]()
    while calls := await database.read(partial(survey.calls_after, pseudonym=pseudonym, last=last)):
        last = calls[-1]
        # The outcome that said that a call waited for approval directly follows its intent.
        waits = [call.entry + 1 for call in calls if call.approval_entry]
        current = [entry for call in calls for entry in (call.entry, call.outcome_entry)]
        await _delete_bodies(database, [*waits, *current])
        request_ids += await database.write(partial(_clear_calls, calls))
        for some in batches(await database.read(partial(_spans_in_traces, calls)), PAGE):
            await database.execute(f"DELETE FROM spans WHERE id IN ({placeholders(some)})", *some)
        with_other_outcomes.update(
            c.call_id for c in calls if c.tool == SCRIPT_TOOL or c.outcome == OUTCOME_UNKNOWN
        )
    if with_other_outcomes:
        await _erase_other_outcomes(database, with_other_outcomes)
    await _unlink_old_calls(database, pseudonym)
    return request_ids


async def _unlink_old_calls(database: Database, pseudonym: str) -> None:
    """Their entries keep the name, so their rows would tell whose the pseudonym was."""

    def oldest(db: Connection) -> list[int]:
        return survey.unsealed(db, (c.entry for c in survey.calls_after(db, pseudonym, None)))

    while entries := await database.read(oldest):
        sql = f"UPDATE calls SET end_user = ? WHERE entry IN ({placeholders(entries)})"
        await database.execute(sql, people.UNLINKED, *entries)


def _clear_calls(calls: list[CallRow], db: Connection) -> int:
    """Clears the columns that the caller chose. The request ids stay used."""
    spent.add(db, (call.request_hash for call in calls))
    entries = [call.entry for call in calls]
    where = f"entry IN ({placeholders(entries)})"
    db.run(
        f"UPDATE calls SET conversation_id = '' WHERE {where} AND conversation_id || '' <> ''",
        *entries,
    )
    db.run(f"UPDATE calls SET request_hash = NULL WHERE {where} AND {_HAS_REQUEST_ID}", *entries)
    # An archive that is being deleted may have spent some first, and `verify` counts those apart.
    return list(spent.archives_of(db, (call.request_hash for call in calls)).values()).count(None)


def _spans_in_traces(calls: list[CallRow], db: Connection) -> list[int]:
    """Those that are known to be someone else's are left out."""
    sql = f"SELECT id FROM spans WHERE trace_id = ? AND caller = ? AND {survey.UNATTRIBUTED}"
    traces = {(call.trace_id, call.caller) for call in calls if call.trace_id}
    return [span_id for trace in traces for (span_id,) in db.all(sql, *trace)]


async def _erase_other_outcomes(database: Database, call_ids: set[str]) -> None:
    """No row points to a script's earlier pauses or to a late outcome, so every body is read."""

    def scan_after(after: int, db: Connection) -> tuple[int, list[int]]:
        rows = db.all(
            "SELECT id, e.data FROM bodies JOIN entries e ON id = entry"
            f" WHERE entry > ? AND id > ? ORDER BY entry LIMIT {_SCAN_PAGE}",
            *(after, after),
        )
        theirs = [id_ for id_, data in rows if indexed(scan.call_id(scan.parse(data))) in call_ids]
        return rows[-1][0] if rows else 0, theirs

    after, entries = await database.read(partial(scan_after, 0))
    while after:
        await _delete_bodies(database, entries)
        after, entries = await database.read(partial(scan_after, after))


async def _delete_bodies(database: Database, entries: list[int]) -> None:
    if not entries:
        return
    sql = f"SELECT entry, length(data) FROM bodies WHERE entry IN ({placeholders(entries)})"
    for some in retention.steps(dict(await database.query(sql, *entries))):
        await body_sizes.delete(database, some)


async def _delete_rows(database: Database, table: str, where: str, pseudonym: str) -> None:
    some = f"SELECT id FROM {table} WHERE {where} LIMIT {PAGE}"
    while await database.query(some, pseudonym):
        await database.execute(f"DELETE FROM {table} WHERE id IN ({some})", pseudonym)


async def _delete_files(database: Database, blobs: BlobStore, pseudonym: str) -> None:
    some = f"SELECT id FROM blobs WHERE {OF_END_USER} LIMIT {PAGE}"
    while await database.query(some, pseudonym):
        sql = f"UPDATE blobs SET expires = 0, entry = NULL WHERE id IN ({some})"
        await database.execute(sql, pseudonym)
        await blobs.delete_unused()
    await blobs.delete_unused()
    if await database.query(f"SELECT 1 FROM chunks WHERE {OF_END_USER} LIMIT 1", pseudonym):
        message = "The erasure is not finished, since no file can be deleted during a backup."
        raise unavailable("ERASURE_UNFINISHED", f"{message} Repeat it when that has ended.")
