"""This instance's hash chain, and the lease that lets it write.

The rules:
- Only the writer's thread calls in here, inside a transaction.
- Every transaction ends by moving the instance's row from the old head to the new, if the row is
  still live. That one statement renews the lease and fences off an instance that has lost it.
- A fenced instance joins again, with an event that says so, before it writes anything else. The
  outcomes that others gave its calls in the meantime are kept.
- An instance that stops cleanly closes its chain, and no entry is ever added after that.
"""

import json
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from toolcell.v1.record_pb2 import Entry, Event, OtherChains
from toolcell_runtime.core.errors import unavailable
from toolcell_runtime.store import sealed
from toolcell_runtime.store.drivers import Connection, Driver

SEQUENCE_BITS = 40
SALT_BYTES = 32
REJOINED = "lease.rejoined"
DIVERGED = "chain.diverged"
RESTORED = "store.restored"
RESTORE_CONFIRMED = "store.restore_confirmed"
CLOSING_SIGNER = "00"
"""The `signer` of the checkpoint with which an instance closes its own chain."""
WAS_CLOSED = f"""replace(checkpoint, '"signer":"{CLOSING_SIGNER}"', '') <> checkpoint"""
"""SQL about a row of `instances`."""

_RECORDED_HEADS = 16


class Head(NamedTuple):
    sequence: int
    hash: bytes


START = Head(0, bytes(32))


def link(previous: bytes, digest: bytes) -> bytes:
    """An entry's hash. It takes the entry's digest, so an export can withhold the entry itself."""
    return sha256(previous + digest).digest()


def commitment(salted_body: bytes) -> bytes:
    return sha256(salted_body).digest()


def entry_id(number: int, sequence: int) -> int:
    return (number << SEQUENCE_BITS) + sequence


def _records_heads(db: Connection, number: int) -> bool:
    """Whether this chain records the heads of others. Those of release 0.1.0 do not."""
    data = db.value("SELECT data FROM entries WHERE id = ?", entry_id(number, 1))
    # If the entry has been archived, the chain that did so has recorded those before it.
    return data is None or Entry.FromString(data).HasField("other_chains")


class Fenced(Exception):
    """The lease was revoked, or the stored head is not the one that this instance wrote."""


class Chain:
    """Appends entries for one instance, each hashed with the one before. The Writer drives it."""

    def __init__(self, driver: Driver, lease_seconds: float) -> None:
        self.id = secrets.token_hex(16)
        self.address = ""
        self.number = 0
        self.head = START
        """The last entry known to be committed."""
        self.divergences = 0
        """How often the store was found to lack what this instance had written."""
        self.lease_losses = 0
        """How often this instance has found that another had revoked its lease."""
        self.closed = False
        """Once it is set, no entry is added."""
        self.record_heads_next = False
        """Whether the next entry records the other chains' heads, as the first always does."""
        # The head when this transaction began, with its entries, and at the last COMMIT sent.
        self._base = self._pending = self._attempted = START
        self._joined = False
        self._live = 1
        self._expiry = f"{driver.now} + {lease_seconds}"
        self._advance = (
            f"UPDATE instances SET sequence = ?, head = ?, live = ?, expires = {self._expiry}"
            " WHERE number = ? AND head = ? AND live = 1"
        )

    @property
    def next_id(self) -> int:
        return entry_id(self.number, self._pending.sequence + 1)

    def append(self, db: Connection, entry: Entry) -> int:
        """Returns the entry's id."""
        if self.closed:
            raise unavailable("LEDGER_UNAVAILABLE", "The runtime is stopping.")
        position = self.next_id
        entry.chain = self.id
        entry.sequence = sequence = self._pending.sequence + 1
        entry.time_unix_nano = now = time.time_ns()
        if sequence == 1 or self.record_heads_next:
            self.record_heads_next = False
            entry.other_chains.CopyFrom(self._other_chains(db, first=sequence == 1))
        data = entry.SerializeToString()
        self._pending = Head(sequence, link(self._pending.hash, sha256(data).digest()))
        db.run(
            "INSERT INTO entries (id, event_time, hash, data) VALUES (?, ?, ?, ?)",
            *(position, now if entry.HasField("event") else None, self._pending.hash, data),
        )
        return position

    def append_event(
        self, db: Connection, kind: str, details: Mapping[str, Any], actor: str = ""
    ) -> None:
        text = json.dumps(dict(details), sort_keys=True, default=str)
        event = Event(kind=kind, actor=actor, details_json=text)
        self.append(db, sealed.seal_actor(db, Entry(event=event)))

    def release_lease(self) -> None:
        self._live = 0

    def begin(self, db: Connection) -> None:
        self._base = self._pending = self.head
        if not self._joined:
            self._join(db)

    def prepare_commit(self, db: Connection) -> None:
        if not db.run(self._advance, *self._pending, self._live, self.number, self._base.hash):
            self._joined = False
            raise Fenced("this instance's lease has ended")
        # Until the commit is confirmed it may or may not have happened, and only the row can tell.
        self._attempted, self._joined = self._pending, False

    def committed(self) -> None:
        self.head, self._joined = self._pending, True

    def _other_chains(self, db: Connection, first: bool) -> OtherChains:
        """The heads of the chains written most recently, which in turn record earlier ones."""
        others = (
            f"SELECT id, sequence, head, sequence = checkpointed AND {WAS_CLOSED}, number"
            " FROM instances WHERE sequence > 0 AND id <> ?"
        )
        rows = db.all(f"{others} ORDER BY expires DESC LIMIT {_RECORDED_HEADS}", self.id)
        seen = OtherChains()
        # The store may have been edited, which is for `verify` to report and must not stop calls.
        with suppress(DecodeError, TypeError, ValueError):
            if first and not any(_records_heads(db, number) for *_, number in rows):
                rows = db.all(others, self.id)
            for chain_id, sequence, head, closed, _ in rows:
                seen.heads.add(chain=chain_id, sequence=sequence, hash=head, closed=bool(closed))
        return seen

    def _join(self, db: Connection) -> None:
        was_live = db.value("SELECT live FROM instances WHERE id = ?", self.id)
        db.run(
            "INSERT INTO instances"
            " (id, address, live, expires, sequence, head, checkpointed, checkpoint)"
            f" VALUES (?, ?, 1, {self._expiry}, 0, ?, 0, '')"
            " ON CONFLICT (id) DO UPDATE SET live = 1",
            *(self.id, self.address, START.hash),
        )
        [(self.number, sequence, stored)] = db.all(
            "SELECT number, sequence, head FROM instances WHERE id = ?", self.id
        )
        self._base = self._pending = found = Head(sequence, stored)
        if found in (self.head, self._attempted):
            self.head = found
        else:
            self.divergences += 1
            details = {"wrote": self.head.sequence, "found": found.sequence}
            self.append_event(db, DIVERGED, details)
        if was_live == 0 and not self.closed:
            self.lease_losses += 1
            self.append_event(db, REJOINED, {})
