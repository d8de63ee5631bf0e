"""Erases a person, in steps that survive a crash and reach every replica.

1. One transaction refuses if they have open calls, and otherwise marks their row in `people`. From
   then on every write for them is refused, on any replica.
2. Each replica notices the mark, ends their workspaces, erases them from its journal, and says so
   in its row of `instances`.
3. Once all have, `steps` deletes their data.
4. Their key and name are destroyed. Until then, any replica can find them and finish the work.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from toolcell.v1.erasure_pb2 import ErasePersonResponse, PersonalData
from toolcell_runtime.core.errors import ErrorCode, RequestError, unavailable
from toolcell_runtime.core.people import is_signed_in, person, stored_actor
from toolcell_runtime.store import people
from toolcell_runtime.store.blobs.blob_store import BlobStore
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, indexed, placeholders
from toolcell_runtime.store.erasure import compaction, steps, survey
from toolcell_runtime.store.ledger import spent
from toolcell_runtime.store.ledger.journal import Journal, StartedCall
from toolcell_runtime.store.ledger.ledger import request_hash

_RESTORE = "(restore)"
_log = logging.getLogger(__name__)


class Erased(NamedTuple):
    """People whose erasure has begun."""

    pseudonyms: frozenset[str]
    names: frozenset[str]
    """As `person` gives them, of those whose erasure has not ended."""


class Eraser:
    """The Store's part that erases people, and that follows other replicas' erasures."""

    def __init__(
        self, database: Database, blobs: BlobStore, journal: Journal, lease_seconds: float
    ) -> None:
        self._database = database
        self._blobs = blobs
        self._journal = journal
        # Long enough for a dead replica's lease to be revoked.
        self._patience = 2 * lease_seconds + 30
        self._seen = 0
        self._following = asyncio.Lock()
        self._listeners: list[Callable[[Erased], Awaitable[None]]] = []

    def on_erasure(self, listener: Callable[[Erased], Awaitable[None]]) -> None:
        """It must return only once this replica has nothing more to store for those people."""
        self._listeners.append(listener)

    async def preview(self, name: str, callers: Collection[str] = ()) -> PersonalData:
        """`callers` are those in the configuration, whose old conversations are looked for too."""

        def read(db: Connection) -> PersonalData:
            found = people.find(db, name)
            data = survey.count(db, found.pseudonym) if found else PersonalData()
            data.conversations += len(survey.old_conversations(db, name, callers))
            data.found |= data.conversations > 0
            return data

        return await self._database.read(read)

    async def erase(
        self, name: str, actor: str, callers: Collection[str] = (), disabled: Collection[str] = ()
    ) -> ErasePersonResponse:
        """`callers` is as for `preview`, and `disabled` are those that an operator has disabled."""
        reply, read = ErasePersonResponse(data=PersonalData()), self._database.read
        old = await read(partial(survey.old_conversations, name=name, configured=callers))
        found = await read(partial(people.find, name=name))
        if old and not found:
            found = await self._database.write(partial(self._database.people.enrolled, name=name))
        if found:
            accounts = await read(partial(survey.accounts, pseudonym=found.pseudonym))
            _check_accounts(accounts, actor, disabled)
            await self._begin(found.pseudonym, actor, old)
            reply.data.CopyFrom(await read(partial(survey.count, pseudonym=found.pseudonym)))
            await self._finish(found.pseudonym, actor, self._patience)
        # Even if nobody was found, since an earlier attempt may have stopped just before this.
        reply.leftovers.extend(await self._compact())
        return reply

    async def follow(self) -> None:
        """Does this replica's part of the erasures that have begun since it last did."""
        async with self._following:
            sql = "SELECT pseudonym, erasure FROM people WHERE erasure > ? AND erasure IS NOT NULL"
            begun: dict[str, int] = dict(await self._database.query(sql, self._seen))
            if not begun:
                return
            self._database.people.clear_cache()
            unfinished = await self._database.read(partial(people.load, pseudonyms=begun))
            # An account's row has its user's name, which a returned or other person may have now.
            names = (p.name for p in unfinished.values() if not is_signed_in(p.pseudonym))
            erased = Erased(frozenset(begun), frozenset(map(person, names)))
            for listener in self._listeners:
                await listener(erased)
            await self._erase_from_journal(erased)
            seen = max(begun.values())
            sql = "UPDATE instances SET erasure_seen = ? WHERE id = ?"
            await self._database.execute(sql, seen, self._database.chain.id)
            self._seen = seen

    async def finish_interrupted(self) -> None:
        sql = (
            "SELECT pseudonym FROM people WHERE erasure > 0 AND erasure IS NOT NULL"
            " AND key IS NOT NULL"
        )
        for (pseudonym,) in await self._database.query(sql):
            if not is_signed_in(pseudonym):
                await self._finish(pseudonym, "", self._patience)
                await self._compact()

    async def repeat_after_restore(self) -> bool:
        """Erases again whoever the state folder lists as erased. False if it must be repeated."""
        self._database.people.clear_cache()
        self._seen, listed = 0, await asyncio.to_thread(self._journal.erased)
        back = await self._database.read(partial(people.load, pseudonyms=listed))
        try:
            for each in back.values():
                if not is_signed_in(each.pseudonym):
                    find = partial(survey.old_conversations, name=each.name, configured=())
                    await self._begin(each.pseudonym, _RESTORE, await self._database.read(find))
                    await self._finish(each.pseudonym, _RESTORE, patience=0)
        except RequestError:  # The backup's calls and replicas count as live until a lease ends.
            return False
        if back:
            await self._compact()
        return True

    async def _begin(self, pseudonym: str, actor: str, old_conversations: Sequence[bytes]) -> None:
        old_calls = await self._database.read(
            partial(survey.calls_naming_them, pseudonym=pseudonym)
        )

        def work(db: Connection) -> RequestError | None:
            # The first lock puts all erasures in one order. The second waits for each transaction
            # that is storing something for this person, so that none of their calls is missed.
            db.run("UPDATE store SET state_version = state_version")
            db.run("UPDATE people SET erasure = erasure WHERE pseudonym = ?", pseudonym)
            marked = [pseudonym, *survey.accounts(db, pseudonym)]
            if call_ids := survey.open_calls(db, pseudonym):
                return _has_open_calls(call_ids)
            sql = "UPDATE conversations SET person = ? WHERE id = ? AND person IS NULL"
            db.run_many(sql, [(pseudonym, key) for key in old_conversations])
            # From the clock, so that it does not repeat a number that a restore has taken back.
            latest = db.value("SELECT max(erasure) FROM people WHERE erasure IS NOT NULL") or 0
            where = f"erasure IS NULL AND pseudonym IN ({placeholders(marked)})"
            number = max(latest + 1, time.time_ns())
            if db.run(f"UPDATE people SET erasure = ? WHERE {where}", number, *marked):
                details = {"pseudonyms": marked, "old_calls": old_calls}
                self._database.chain.append_event(db, people.ERASING, details, actor)
            return None

        if refusal := await self._database.write(work):
            raise refusal

    async def _finish(self, pseudonym: str, actor: str, patience: float) -> None:
        await self._wait_for_replicas(pseudonym, patience)
        request_ids = await steps.delete_everything(self._database, self._blobs, pseudonym)

        def work(db: Connection) -> None:
            destroy = (
                "UPDATE people SET key = NULL, name = NULL, lookup = NULL"
                " WHERE pseudonym = ? AND key IS NOT NULL"
            )
            erased = [pseudonym, *survey.accounts(db, pseudonym)]
            if db.run(destroy, pseudonym):
                db.run_many(destroy, [(account,) for account in erased[1:]])
                # Or an account's other name would lead to this pseudonym.
                db.run("DELETE FROM sign_ins WHERE end_user = ?", pseudonym)
                db.run_many("DELETE FROM sign_ins WHERE caller = ?", [(a,) for a in erased[1:]])
                details = {"pseudonyms": erased, "request_ids": request_ids}
                self._database.chain.append_event(db, people.ERASED, details, actor)

        await self._database.write(work)

    async def _wait_for_replicas(self, pseudonym: str, patience: float) -> None:
        await self.follow()
        deadline = time.monotonic() + patience
        sql = (
            "SELECT id FROM instances WHERE live = 1"
            " AND coalesce(erasure_seen, 0) < (SELECT erasure FROM people WHERE pseudonym = ?)"
        )
        while behind := await self._database.query(sql, pseudonym):
            if time.monotonic() >= deadline:
                raise unavailable(
                    "ERASURE_UNFINISHED",
                    f"The erasure is not finished, since the runtime {behind[0][0]} has not done "
                    "its part. Its log has the cause. Repeat the erasure afterwards.",
                )
            await asyncio.sleep(0.1)

    async def _erase_from_journal(self, erased: Erased) -> None:
        def replacements(calls: Sequence[StartedCall], db: Connection) -> list[bytes | None]:
            ids = [indexed(each.intent.call_id) for each in calls]
            sql = f"SELECT call_id, end_user FROM calls WHERE call_id IN ({placeholders(ids)})"
            owners: dict[str, str] = dict(db.all(sql, *ids)) if ids else {}
            # Once an erasure has ended, nothing says whose an archived call was, so all those go.
            gone = spent.archives_of(db, (each.request_hash for each in calls))
            hashes: list[bytes | None] = []
            for call_id, (intent, _, key) in zip(ids, calls, strict=True):
                name = person(intent.end_user)
                theirs = name in erased.names or owners.get(call_id) in erased.pseudonyms
                theirs |= call_id not in owners and key[: spent.HASH_BYTES] in gone
                key = key or request_hash(intent.caller, name, intent.request_id)
                hashes.append(key[: spent.HASH_BYTES] if theirs else None)
            return hashes

        try:
            if new := erased.pseudonyms - await asyncio.to_thread(self._journal.erased):
                pages = self._journal.pages()
                while page := await asyncio.to_thread(next, pages, None):
                    hashes = await self._database.read(partial(replacements, page.calls))
                    await asyncio.to_thread(page.replace, hashes)
                await asyncio.to_thread(self._journal.add_erased, new)
        except OSError as error:
            _log.error("An erased person cannot be removed from the journal: %s", error)
            message = "The erasure is not finished. The runtime's log has the cause."
            raise unavailable("ERASURE_UNFINISHED", message) from None

    async def _compact(self) -> list[str]:
        return await asyncio.to_thread(compaction.compact, self._database.driver)


def _check_accounts(accounts: Sequence[str], actor: str, disabled: Collection[str]) -> None:
    if stored_actor(actor) in accounts:
        message = "You have signed in as this person, so someone else must erase them."
        raise RequestError(ErrorCode.PERMISSION_DENIED, "OWN_ERASURE", message)
    if account := next((each for each in accounts if each in disabled), None):
        message = (
            f"Nothing was erased, since this person is disabled as {account}, and would sign in "
            "afterwards as someone new. Remove their access at the identity provider, and then "
            f"run `toolcell enable caller {account}`."
        )
        raise RequestError(ErrorCode.FAILED_PRECONDITION, "CALLER_DISABLED", message)


def _has_open_calls(call_ids: Sequence[str]) -> RequestError:
    message = (
        "Nothing was erased, since this person has calls that run or wait for approval: "
        f"{', '.join(call_ids)}. Wait for them, or end them with `toolcell calls cancel`."
    )
    return RequestError(ErrorCode.FAILED_PRECONDITION, "OPEN_CALLS", message)
