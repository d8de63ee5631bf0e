"""Stores conversations: append-only lists of encrypted entries, each private to its owner."""

import json
import time
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import accumulate

from toolcell.v1.conversations_pb2 import Conversation
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError, malformed, not_found, unavailable
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.core.paging import LATEST, MAX_PAGE
from toolcell_runtime.core.people import person
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, escaped, indexed, unescaped
from toolcell_runtime.store.keys import damaged

MAX_ID_BYTES = 256
MAX_APPEND_ENTRIES = 10_000
MAX_APPEND_BYTES = 30 * MIB
MAX_ENTRIES = 1_000_000
MAX_BYTES = 1024 * MIB
PAGE_BYTES = 3 * MIB
ENTRY_BYTES = 100
"""About what an entry takes in the store besides its data."""
_ERASING = -1
"""The length of a conversation that is being deleted."""


def _digest(*parts: str) -> bytes:
    return sha256(json.dumps(parts).encode()).digest()


def _owner(caller: Caller) -> bytes:
    return _digest(caller.name, person(caller.end_user))


def owners(caller: str, end_user: str) -> set[bytes]:
    """What the column `owner` can hold for them. Format 0001 used the name as it was spelt."""
    return {_digest(caller, name) for name in (end_user, person(end_user))}


def stored_size(entries: Sequence[bytes]) -> int:
    return sum(map(len, entries)) + ENTRY_BYTES * len(entries)


def _context(key: bytes, position: int) -> bytes:
    """Binds an entry to its place, so that it cannot be moved to another conversation."""
    return key + position.to_bytes(8)


async def erase(database: Database, key: bytes, unchanged_since: int = LATEST) -> bool:
    """Hides a conversation at once, and deletes it in small writes that do not delay calls.

    Its update time becomes 0, so that retention finishes a deletion that was interrupted.
    """

    def hide(db: Connection) -> tuple[bool, bool]:
        sql = f"UPDATE conversations SET length = {_ERASING}, owner = ?, updated = 0"
        found = db.run(f"{sql} WHERE id = ? AND updated < ?", b"", key, unchanged_since) > 0
        return found, found and drop_some(db)

    def drop_some(db: Connection) -> bool:
        # Locks the row, and stops if a new conversation has taken the id since.
        if not db.run(
            f"UPDATE conversations SET size = 0 WHERE id = ? AND length = {_ERASING}", key
        ):
            return False
        rows = db.all(
            "SELECT position, length(data) FROM conversation_entries WHERE conversation = ?"
            f" ORDER BY position LIMIT {MAX_PAGE}",
            key,
        )
        count = _page_length(size for _, size in rows)
        if rows:
            sql = "DELETE FROM conversation_entries WHERE conversation = ? AND position <= ?"
            db.run(sql, key, rows[count - 1][0])
        if not (more := count < len(rows) or count == MAX_PAGE):
            db.run("DELETE FROM conversations WHERE id = ?", key)
        return more

    found, more = await database.write(hide)
    while more:
        more = await database.write(drop_some)
    return found


def _page_length(sizes: Iterable[int]) -> int:
    """How many entries make a page. The first always does."""
    return sum(total <= PAGE_BYTES or not at for at, total in enumerate(accumulate(sizes)))


def _summary(updated: int, name: str, length: int, created: int) -> Conversation:
    return Conversation(
        conversation_id=unescaped(name),
        length=length,
        create_unix_nano=created,
        update_unix_nano=updated,
    )


class ConversationLog:
    """The store's conversations. Only the caller and end user who began one can reach it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def append(
        self, caller: Caller, conversation_id: str, expected_length: int, entries: list[bytes]
    ) -> int:
        """Returns the new length. Of two appends that expect the same length, one is refused."""
        key = await self._key(caller, conversation_id)
        start = min(expected_length, MAX_ENTRIES + 1)
        size, end = sum(map(len, entries)), start + len(entries)
        if not 1 <= len(entries) <= MAX_APPEND_ENTRIES or size > MAX_APPEND_BYTES:
            raise malformed(
                f"An append takes 1 to {MAX_APPEND_ENTRIES:,} entries, of at most "
                f"{MAX_APPEND_BYTES // MIB} MiB together."
            )

        def work(db: Connection) -> RequestError | None:
            now, keys = time.time_ns(), self._database.keys
            names = indexed(caller.name), caller.role
            if start == 0:
                appended = db.run(
                    "INSERT INTO conversations (id, owner, name, length, size, created, updated,"
                    " last_start, caller, role, person)"
                    " VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?) ON CONFLICT DO NOTHING",
                    *(key, _owner(caller), escaped(conversation_id)),
                    *(end, size, now, now, *names),
                    self._database.people.enrolled(db, caller.end_user).pseudonym,
                )
            else:
                appended = end <= MAX_ENTRIES and db.run(
                    "UPDATE conversations SET length = ?, size = size + ?, updated = ?,"
                    " last_start = length, caller = ?, role = ?"
                    " WHERE id = ? AND length = ? AND size <= ?",
                    *(end, size, now, *names, key, start, MAX_BYTES - size),
                )
                # One from before pseudonyms, whose end user the migration could not find.
                unknown = "id = ? AND person IS NULL"
                if appended and db.one(f"SELECT 1 FROM conversations WHERE {unknown}", key):
                    who = self._database.people.enrolled(db, caller.end_user).pseudonym
                    db.run(f"UPDATE conversations SET person = ? WHERE {unknown}", who, key)
            if not appended:
                return self._append_error(db, key, start, entries)
            db.run_many(
                "INSERT INTO conversation_entries (conversation, position, data) VALUES (?, ?, ?)",
                (
                    (key, position, keys.seal(entry, _context(key, position)))
                    for position, entry in enumerate(entries, start)
                ),
            )
            return None

        if refusal := await self._database.write(work):
            raise refusal
        return end

    async def is_latest_append(
        self, caller: Caller, conversation_id: str, start: int, entries: list[bytes]
    ) -> bool:
        """Whether `append` would only repeat the latest one, and so store nothing."""
        key = await self._key(caller, conversation_id)
        return await self._database.read(lambda db: not self._append_error(db, key, start, entries))

    async def read(
        self, caller: Caller, conversation_id: str, start: int, count: int
    ) -> tuple[list[bytes], int]:
        """Returns up to `count` entries, as many as fit a page, and the conversation's length."""
        key, start = await self._key(caller, conversation_id), min(start, MAX_ENTRIES)

        def read(db: Connection) -> tuple[list[bytes], int]:
            length = db.value("SELECT length FROM conversations WHERE id = ?", key)
            if length is None or length == _ERASING:
                raise not_found("conversation", conversation_id)
            sizes = db.all(
                "SELECT length(data) FROM conversation_entries"
                " WHERE conversation = ? AND position >= ? AND position < ? ORDER BY position",
                *(key, start, min(start + count, length)),
            )
            end = start + _page_length(size for (size,) in sizes)
            return self._entries(db, key, start, end), length

        return await self._database.read(read)

    async def recent(
        self, caller: Caller, before: tuple[int, bytes], count: int
    ) -> list[tuple[tuple[int, bytes], Conversation]]:
        """Most recently changed first, each with the value of `before` that lists the rest."""
        await self._migrate_owner(caller)
        rows = await self._database.query(
            "SELECT updated, id, name, length, created FROM conversations"
            " WHERE owner = ? AND (updated, id) < (?, ?)"
            " ORDER BY updated DESC, id DESC LIMIT ?",
            *(_owner(caller), *before, count),
        )
        return [((updated, key), _summary(updated, *rest)) for updated, key, *rest in rows]

    async def delete(self, caller: Caller, conversation_id: str) -> None:
        if not await erase(self._database, await self._key(caller, conversation_id)):
            raise not_found("conversation", conversation_id)

    async def _key(self, caller: Caller, conversation_id: str) -> bytes:
        """The key of the person's conversation with this id, or the key that a new one gets.

        Format 0001 made keys from the name as it was spelt, and the entries are encrypted for their
        key, so it stays. Where two spellings used one id, each finds its own conversation.
        """
        if not 1 <= len(conversation_id.encode()) <= MAX_ID_BYTES:
            raise malformed(f"conversation_id must have 1 to {MAX_ID_BYTES} bytes.")
        new = _digest(caller.name, person(caller.end_user), conversation_id)
        await self._migrate_owner(caller)
        rows = await self._database.query(
            "SELECT id FROM conversations WHERE owner = ? AND name = ? ORDER BY created, id",
            *(_owner(caller), escaped(conversation_id)),
        )
        keys: list[bytes] = [key for (key,) in rows]
        legacy = _digest(caller.name, caller.end_user, conversation_id)
        return legacy if legacy in keys else next(iter(keys), new)

    async def _migrate_owner(self, caller: Caller) -> None:
        """Gives the person the conversations that format 0001 stored for this spelling.

        The migration did so for each spelling that had made a call. It could not know the others.
        """
        legacy, owner = _digest(caller.name, caller.end_user), _owner(caller)
        if legacy == owner:
            return
        sql = "SELECT 1 FROM conversations WHERE owner = ? LIMIT 1"
        if await self._database.query(sql, legacy):
            update = "UPDATE conversations SET owner = ? WHERE owner = ?"
            await self._database.execute(update, owner, legacy)

    def _append_error(
        self, db: Connection, key: bytes, start: int, entries: list[bytes]
    ) -> RequestError | None:
        """Why an append was not made, or None if it only repeats the latest one."""
        found = db.one("SELECT last_start, length FROM conversations WHERE id = ?", key)
        end, length = start + len(entries), found[1] if found else 0
        if found == (start, end) and self._entries(db, key, start, end) == entries:
            return None
        if length == _ERASING:
            return unavailable("CONVERSATION_ERASING", "The conversation is still being deleted.")
        if length == start:
            return RequestError(
                ErrorCode.RESOURCE_EXHAUSTED,
                "CONVERSATION_FULL",
                f"A conversation holds at most {MAX_ENTRIES:,} entries and {MAX_BYTES // MIB} MiB.",
            )
        return RequestError(
            ErrorCode.ABORTED,
            "CONVERSATION_CHANGED",
            f"The conversation has {length} entries, not the number that was expected.",
            length=str(length),
        )

    def _entries(self, db: Connection, key: bytes, start: int, end: int) -> list[bytes]:
        entries = []
        for position, data in db.all(
            "SELECT position, data FROM conversation_entries"
            " WHERE conversation = ? AND position >= ? AND position < ? ORDER BY position",
            *(key, start, end),
        ):
            if (entry := self._database.keys.open(data, _context(key, position))) is None:
                raise damaged("of this conversation is encrypted with a body key that was retired")
            entries.append(entry)
        return entries
