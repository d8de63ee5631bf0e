"""Decides where an archive cuts each chain, and which entries stay in the store all the same.

It reads every entry in the store, a page at a time. The archive's signature must not cover an
entry that has been changed, so each chain's hashes are followed up to its signed checkpoint.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

from toolcell.v1.audit_pb2 import RecordFilter
from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.core.caller import SCRIPT_TOOL
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.store import people, retention, sealed
from toolcell_runtime.store.audit import archived, lines, scan
from toolcell_runtime.store.audit.events import CONFIGURATION_LOADED
from toolcell_runtime.store.database import chain as chains
from toolcell_runtime.store.database.chain import SEQUENCE_BITS, Head, entry_id, link
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, batches, indexed, placeholders
from toolcell_runtime.store.keys import PublicKeys, signature_flaw
from toolcell_runtime.store.ledger import records, search
from toolcell_runtime.store.verification.replay import Replay

# `verify` needs every event of these kinds, however old.
_KEPT_FOR_GOOD = (
    *("key.body", "key.signing", people.ERASING, people.ERASED),
    *(chains.DIVERGED, chains.RESTORED, chains.RESTORE_CONFIRMED),
)
_CALLS_AT_ONCE = 1000
_CALL_ENTRIES = "entry, approval_entry, outcome_entry"


@dataclass(frozen=True)
class Plan:
    """One archive, before it is written."""

    before: int
    previous: archived.Archived
    chains: Sequence[scan.StoredChain]
    """Each as it is in the archive: its length and its head are those of its new cut."""
    kept: Sequence[int]
    """The ids of the entries up to the new cuts that stay in the store."""
    remains: str
    """The digest of the new cuts and the kept entries."""

    @property
    def number(self) -> int:
        return self.previous.number + 1

    @property
    def entries(self) -> int:
        return sum(each.length - self.previous.cut(each.number).sequence for each in self.chains)


def unverified(problem: str) -> RequestError:
    message = f"Nothing was archived, since {problem}. Run `toolcell audit verify`."
    return RequestError(ErrorCode.DATA_LOSS, "LEDGER_DAMAGED", message)


def next_entry(db: Connection, chain: scan.StoredChain, cut: Head) -> Entry | None:
    """The first signed entry after the cut, if there is one."""
    if cut.sequence >= chain.checkpointed:
        return None
    page = scan.page(db, chain.number, cut.sequence, RecordFilter(), cut.sequence + 1)
    return page[0].entry if page else None


async def make_plan(
    database: Database, previous: archived.Archived, keys: PublicKeys, before: int
) -> Plan:
    """Raises RequestError if what it reads does not verify."""
    planner, cut_chains = _Planner(previous, keys, before), []
    for chain in await database.read(scan.chains):
        cut_chains.append(await planner.walk(database, chain))
    planner.check_previous()
    cuts = {chain.number: chain.length for chain in cut_chains}

    def is_taken(entry: int) -> bool:
        return entry - entry_id(entry >> SEQUENCE_BITS, 0) <= cuts.get(entry >> SEQUENCE_BITS, 0)

    # Open calls first. One that ends before the next step then has an entry after the cuts.
    kept = planner.needed() | await database.read(_needed_by_open_calls)
    after = 0
    while rows := await database.query(
        f"SELECT filed, {_CALL_ENTRIES} FROM calls WHERE entry > ?"
        f" ORDER BY entry LIMIT {_CALLS_AT_ONCE}",
        after,
    ):
        for filed, *entries in rows:
            taken = [each for each in entries if each and is_taken(each)]
            if not filed or len(taken) < sum(map(bool, entries)):
                kept.update(taken)
        after = rows[-1][1]
    ids = sorted(filter(is_taken, kept))
    remains = [archived.described(c.id, c.length, c.head) for c in cut_chains if c.length]
    names = {chain.number: chain.id for chain in cut_chains}
    for some in batches(ids, scan.PAGE):
        sql = f"SELECT id, hash, data FROM entries WHERE id IN ({placeholders(some)})"
        for id_, hash_, data in await database.query(sql, *some):
            number, sequence = divmod(id_, 2**SEQUENCE_BITS)
            remains.append(
                archived.described(names[number], sequence, hash_, sha256(data).digest())
            )
    return Plan(before, previous, cut_chains, ids, archived.digest_of(remains))


@dataclass
class _Walk:
    """How far one chain has been read."""

    chain: scan.StoredChain
    head: Head
    """The last entry whose hash has been followed."""
    cut: Head
    done: int = 0


class _Planner:
    """Reads the chains, and notes the entries that the store or `verify` will go on needing."""

    def __init__(self, previous: archived.Archived, keys: PublicKeys, before: int) -> None:
        self._previous = previous
        self._keys = keys
        self._before = before
        self._remains: list[str] = []
        self._finished: object = None
        self._numbers: dict[str, int] = {}
        self._kept: set[int] = set()
        self._latest: dict[object, tuple[int, int]] = {}
        """The rank and id of each event that stands for all the earlier ones like it."""
        self._all_changes, self._later_changes = Replay(), Replay()

    async def walk(self, database: Database, chain: scan.StoredChain) -> scan.StoredChain:
        """Returns the chain as it is up to its new cut."""
        start = self._previous.cut(chain.number)
        self._numbers[chain.id] = chain.number
        if start.sequence:
            self._remains.append(archived.described(chain.id, *start))
        walk = _Walk(chain, start, start)
        while await database.read(partial(self._read_page, walk)):
            pass
        if walk.head.sequence < chain.checkpointed:
            raise unverified(f"the chain {chain.id} is cut off")
        return chain._replace(length=walk.cut.sequence, head=walk.cut.hash)

    def check_previous(self) -> None:
        """What the last archive left in the store must still be what it signed."""
        if (summary := self._previous.summary) and (
            signature_flaw(self._keys, summary.key, summary.signature, summary.message)
            or summary.remains != archived.digest_of(self._remains)
            or self._finished != self._previous.finished_details
        ):
            raise unverified(f"what archive {summary.number} left in the store has been changed")

    def needed(self) -> set[int]:
        changes = self._all_changes.deciding(self._later_changes)
        return {
            *self._kept,
            *(entry for _, entry in self._latest.values()),
            *(entry_id(self._numbers[chain], sequence) for chain, sequence in changes),
        }

    def _read_page(self, walk: _Walk, db: Connection) -> bool:
        """False at the end of the chain."""
        chain, start = walk.chain, self._previous.cut(walk.chain.number).sequence
        page = scan.page(db, chain.number, walk.done, RecordFilter(), chain.length, start)
        archived.require_latest(db, self._previous.number)
        sealed.reveal(db, [s.entry for s in page if s.entry and s.entry.HasField("event")])
        # An outcome that is late, or that a script went on from, is not named in its call's row.
        ends = [s.entry.outcome for s in page if s.entry]
        unlisted = _entries_of(
            db, [e.call_id for e in ends if e.late or e.outcome == records.PENDING]
        )
        for stored in page:
            digest = sha256(stored.data).digest()
            if stored.entry is None:
                raise unverified(f"entry {stored.sequence} of the chain {chain.id} is damaged")
            if stored.sequence <= start:
                self._remains.append(
                    archived.described(chain.id, stored.sequence, stored.hash, digest)
                )
            else:
                self._follow(walk, stored, digest, stored.entry.time_unix_nano)
            if stored.sequence > walk.cut.sequence:
                self._later_changes.add(stored.entry)
                self._kept.update(
                    unlisted.get(indexed(stored.entry.outcome.call_id), ()) if unlisted else ()
                )
            self._note(stored, stored.entry)
            walk.done = stored.sequence
        return bool(page)

    def _follow(self, walk: _Walk, stored: scan.StoredEntry, digest: bytes, time: int) -> None:
        chain, is_next_after_cut = walk.chain, walk.head == walk.cut
        walk.head = Head(walk.head.sequence + 1, link(walk.head.hash, digest))
        if walk.head != (stored.sequence, stored.hash) or (
            stored.sequence == chain.checkpointed and not self._is_signed(chain, walk.head)
        ):
            raise unverified(f"the chain {chain.id} fails at or before entry {stored.sequence}")
        if is_next_after_cut and time < self._before and stored.sequence <= chain.checkpointed:
            walk.cut = walk.head

    def _is_signed(self, chain: scan.StoredChain, head: Head) -> bool:
        line = lines.parse(chain.checkpoint)
        return (
            isinstance(line, lines.Checkpoint)
            and (line.chain, line.sequence, line.hash) == (chain.id, head.sequence, head.hash.hex())
            and not signature_flaw(self._keys, line.key, line.signature, line.message)
        )

    def _note(self, stored: scan.StoredEntry, entry: Entry) -> None:
        subject = entry.WhichOneof("subject")
        if subject in ("tool_version", "contract_file"):
            self._kept.add(stored.id)
        if subject != "event":
            return
        self._all_changes.add(entry)
        kind, details = entry.event.kind, entry.event.details_json
        if kind in _KEPT_FOR_GOOD:
            self._kept.add(stored.id)
        elif kind == retention.ERASED:
            self._keep_latest(kind, int(json.loads(details)["before"]), stored.id)
        elif kind == CONFIGURATION_LOADED:
            settings = sha256(json.dumps(json.loads(details)["settings"]).encode()).digest()
            self._keep_latest(settings, entry.time_unix_nano, stored.id)
        elif kind == archived.FINISHED and json.loads(details)["number"] == self._previous.number:
            self._finished = json.loads(details)

    def _keep_latest(self, group: object, rank: int, entry: int) -> None:
        self._latest[group] = max(self._latest.get(group, (0, 0)), (rank, entry))


def _needed_by_open_calls(db: Connection) -> set[int]:
    """The entries of the calls that they stand in for, that made them, or that they made."""
    related = []
    for stored in records.select(db, None, records.IS_OPEN):
        related += [stored.intent.parent_call_id, stored.intent.fallback_for]
        if stored.intent.tool == SCRIPT_TOOL:
            related += [each.call_id for each in search.calls_of_script(db, stored.intent)]
    return {entry for entries in _entries_of(db, related).values() for entry in entries}


def _entries_of(db: Connection, call_ids: Sequence[str]) -> dict[str, list[int]]:
    sql = f"SELECT {_CALL_ENTRIES} FROM calls WHERE call_id = ?"
    wanted = map(indexed, filter(None, set(call_ids)))
    return {each: list(filter(None, db.one(sql, each) or ())) for each in wanted}
