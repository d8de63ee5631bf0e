"""The saved files of workspaces and snapshots, and which replica may run each saved workspace.

A saved workspace has at most one holder. Another replica can take its place only after the holder
has let it go or lost its lease, and a holder that has lost its lease must stop running it.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec

from toolcell.v1.call_pb2 import File
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.store import people
from toolcell_runtime.store.blobs import index
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, Row, indexed
from toolcell_runtime.store.keys import BodyKeys

WORKSPACE, SNAPSHOT = "workspace", "snapshot"
ARCHIVE = "files.tar"
EMPTY_ARCHIVE_BYTES = 1024
"""The size of a tar file with no entries."""

COLUMNS = "id, opened, expires, running, data"
_HELD = "EXISTS (SELECT 1 FROM instances i WHERE i.id = saved_files.holder AND i.live = 1)"
_EXPIRED = f"expires < ? AND NOT (running = 1 AND {_HELD})"
WITHOUT_SANDBOX = (
    f"kind = '{WORKSPACE}' AND size <> {EMPTY_ARCHIVE_BYTES} AND expires >= ?"
    f" AND NOT (running = 1 AND {_HELD})"
)
"""Selects the workspaces that have saved files and no sandbox. Its parameter is the time."""


class Saved(msgspec.Struct, frozen=True):
    """One saved workspace or snapshot. Times are nanoseconds since the Unix epoch."""

    id: str
    opened: int
    expires: int
    caller: str = ""
    end_user: str = ""
    tool: str = ""
    tool_version: str = ""
    token_ids: tuple[str, ...] = ()
    time: int = 0
    blob_id: str = ""
    """Holds the work folder as one tar file. Empty if the key to this record has been retired."""
    size: int = 0
    sha256: str = ""
    notes: tuple[str, ...] = ()
    """What its next call is still to be told."""
    secrets: tuple[str, ...] = ()
    """The values of its tool's secrets that the files hold, to be masked even once replaced."""
    ran_since: bool = False
    """Whether a sandbox was started from these files and was not saved again."""

    @property
    def archive(self) -> File:
        return File(path=ARCHIVE, size=self.size, sha256=self.sha256)


class Usage(NamedTuple):
    """What one caller has saved.

    `workspaces` leaves out the empty ones, and `snapshots` counts those of one of its end users.
    """

    workspaces: int
    snapshots: int
    size: int
    empty_workspaces: int = 0


def parse(keys: BodyKeys, row: Row) -> Saved:
    """`row` has COLUMNS. Raises RequestError if it is damaged."""
    saved_id, opened, expires, running, sealed = row
    if (data := keys.open(sealed, _context(saved_id))) is None:
        return Saved(saved_id, opened, expires)
    return msgspec.structs.replace(msgspec.json.decode(data, type=Saved), ran_since=bool(running))


def _context(saved_id: str) -> bytes:
    return f"saved files {saved_id}".encode()


class SavedFiles:
    """The Store's table of saved workspaces and snapshots. Their contents are in the blob store."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._us = database.chain.id
        self.on_lease_renewed: Callable[[], None] = lambda: None
        """Called after each renewal, which is when a lost lease is noticed at the latest."""

    @property
    def lease_losses(self) -> int:
        """How often this instance has lost its lease, and with it every workspace that it held."""
        return self._database.chain.lease_losses

    async def get(self, kind: str, saved_id: str, owner: Caller) -> Saved | None:
        """None unless it is the owner's and has not expired."""
        found = await self._select(kind, owner, "id = ?", indexed(saved_id))
        return next(iter(found), None)

    async def page(
        self, kind: str, owner: Caller | None, after: tuple[int, str], count: int
    ) -> list[Saved]:
        """Oldest first, of one owner or of all."""
        where = "(opened, id) > (?, ?) ORDER BY opened, id LIMIT ?"
        return await self._select(kind, owner, where, after[0], indexed(after[1]), count)

    async def usage(self, owner: Caller) -> Usage:
        return await self._database.read(partial(_usage, owner))

    async def holder(self, workspace_id: str) -> str | None:
        """The live instance that holds it, "" if none does, or None if it was never saved."""
        sql = f"SELECT CASE WHEN {_HELD} THEN holder ELSE '' END FROM saved_files WHERE id = ?"
        rows = await self._database.query(f"{sql} AND kind = ?", indexed(workspace_id), WORKSPACE)
        return str(rows[0][0]) if rows else None

    async def hold(self, workspace_id: str) -> str | None:
        """Becomes its holder unless another is. Returns the holder, or None if it is gone."""

        def work(db: Connection) -> str | None:
            key, select = indexed(workspace_id), "SELECT holder FROM saved_files WHERE id = ?"
            # Compared with what was read, so that of two replicas that try, only one succeeds.
            sql = f"UPDATE saved_files SET holder = ? WHERE id = ? AND holder = ? AND NOT {_HELD}"
            db.run(sql, self._us, key, db.value(select, key) or "")
            holder: str | None = db.value(select, key)
            return holder

        return await self._database.write(work)

    async def mark_running(self, workspace_id: str) -> bool:
        """False if this instance does not hold it."""
        sql = "UPDATE saved_files SET running = 1 WHERE id = ? AND holder = ?"
        return bool(await self._database.execute(sql, workspace_id, self._us))

    async def save_workspace(self, saved: Saved) -> bool:
        """Replaces its earlier files. False if another holds it. It stays held until `let_go`."""
        data = self._seal(saved)

        def work(db: Connection) -> bool:
            earlier = db.value("SELECT blob FROM saved_files WHERE id = ?", saved.id)
            if not earlier:
                _insert(db, WORKSPACE, saved, data, holder=self._us)
            elif db.run(
                "UPDATE saved_files SET blob = ?, size = ?, expires = ?, data = ?"
                " WHERE id = ? AND holder = ?",
                *(saved.blob_id, saved.size, saved.expires, data, saved.id, self._us),
            ):
                index.release(db, earlier)
                index.keep(db, saved.blob_id)
            else:
                return False
            return True

        return await self._database.write(work)

    async def let_go(self, workspace_id: str) -> None:
        """Its sandbox has ended with nothing unsaved, so any replica may bring it back."""
        sql = "UPDATE saved_files SET holder = '', running = 0 WHERE id = ? AND holder = ?"
        await self._database.execute(sql, workspace_id, self._us)

    async def add_snapshot(self, saved: Saved, actor: str, details: Mapping[str, Any]) -> None:
        data = self._seal(saved)

        def work(db: Connection) -> None:
            _insert(db, SNAPSHOT, saved, data, holder="")
            self._database.chain.append_event(db, "workspace.snapshot", details, actor)

        await self._database.write(work)

    async def delete(self, kind: str, saved_id: str, owner: Caller | None) -> None:
        """Does nothing unless it is the owner's, if one is given, and no other replica holds it."""
        where, values = _owned_by(kind, owner)
        where += f" AND (holder = ? OR NOT {_HELD})"
        await self._database.write(
            lambda db: _delete(db, indexed(saved_id), where, *values, self._us)
        )

    async def delete_expired(self) -> None:
        now = time.time_ns()
        sql = f"SELECT id FROM saved_files WHERE {_EXPIRED} LIMIT 100"

        def work(rows: list[Row], db: Connection) -> None:
            for (saved_id,) in rows:
                _delete(db, saved_id, _EXPIRED, now)

        while rows := await self._database.query(sql, now):
            await self._database.write(partial(work, rows))

    async def delete_oldest_empty(self, owner: Caller, keep: int) -> None:
        """Deletes the caller's empty workspaces that no replica holds, but for the newest."""
        where = f"caller = ? AND kind = ? AND size = ? AND NOT {_HELD}"
        values = indexed(owner.name), WORKSPACE, EMPTY_ARCHIVE_BYTES
        sql = f"SELECT id FROM saved_files WHERE {where} ORDER BY expires DESC LIMIT 100 OFFSET ?"

        def work(db: Connection) -> None:
            for (saved_id,) in rows:
                _delete(db, saved_id, where, *values)

        while rows := await self._database.query(sql, *values, keep):
            await self._database.write(work)

    def _seal(self, saved: Saved) -> bytes:
        return self._database.keys.seal(msgspec.json.encode(saved), _context(saved.id))

    async def _select(
        self, kind: str, owner: Caller | None, where: str, *values: object
    ) -> list[Saved]:
        owned, names = _owned_by(kind, owner)
        sql = f"SELECT {COLUMNS} FROM saved_files WHERE {owned} AND expires >= ? AND {where}"
        keys, values = self._database.keys, (*names, time.time_ns(), *values)
        return await self._database.read(lambda db: [parse(keys, r) for r in db.all(sql, *values)])


def _owned_by(kind: str, owner: Caller | None) -> tuple[str, tuple[object, ...]]:
    if not owner:
        return "kind = ?", (kind,)
    end_user, value = people.pseudonym_sql(owner.end_user)
    return f"kind = ? AND caller = ? AND end_user = {end_user}", (kind, indexed(owner.name), value)


def _usage(owner: Caller, db: Connection) -> Usage:
    end_user, value = people.pseudonym_sql(owner.end_user)
    [row] = db.all(
        "SELECT count(CASE WHEN kind = ? AND size <> ? THEN 1 END),"
        f" count(CASE WHEN kind = ? AND end_user = {end_user} THEN 1 END), coalesce(sum(size), 0),"
        " count(CASE WHEN kind = ? AND size = ? THEN 1 END) FROM saved_files WHERE caller = ?",
        *(WORKSPACE, EMPTY_ARCHIVE_BYTES, SNAPSHOT, value),
        *(WORKSPACE, EMPTY_ARCHIVE_BYTES, indexed(owner.name)),
    )
    return Usage(*map(int, row))


def _insert(db: Connection, kind: str, saved: Saved, data: bytes, holder: str) -> None:
    """Raises RequestError if the erasure of its end user has begun since its blob was stored."""
    pseudonym = db.value("SELECT end_user FROM blobs WHERE id = ?", saved.blob_id)
    if pseudonym is None or not people.is_current(db, pseudonym):
        raise people.being_erased()
    db.run(
        "INSERT INTO saved_files"
        " (id, kind, caller, end_user, opened, expires, holder, running, blob, size, data)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        *(saved.id, kind, indexed(saved.caller), pseudonym),
        *(saved.opened, saved.expires, holder, int(bool(holder)), saved.blob_id, saved.size, data),
    )
    index.keep(db, saved.blob_id)


def _delete(db: Connection, saved_id: str, where: str, *values: object) -> None:
    blob_id = db.value("SELECT blob FROM saved_files WHERE id = ?", saved_id)
    sql = f"DELETE FROM saved_files WHERE id = ? AND blob = ? AND {where}"
    if blob_id and db.run(sql, saved_id, blob_id, *values):
        index.release(db, blob_id)
