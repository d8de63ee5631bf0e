"""Indexes calls, request ids and conversations by person, where 0001 used the name as spelt.

The chained entries are not touched. Where two spellings used one request id, one call takes the
person's hash and the other keeps that of its spelling, which the ledger looks for first.
"""

import json
from collections.abc import Iterator
from hashlib import sha256

import sqlalchemy as sa
from alembic import op
from google.protobuf.message import DecodeError

from toolcell.v1.record_pb2 import Entry, Intent
from toolcell_runtime.core.people import person
from toolcell_runtime.store.drivers import indexed

revision = "0002"
down_revision = "0001"

# The column writes what is not ASCII with a backslash, and hashes what follows 200 characters.
_CALLS_TO_CHANGE = sa.text(
    "SELECT entry, data FROM calls JOIN entries ON id = entry WHERE entry > :after"
    " AND (end_user <> lower(replace(end_user, :backslash, '')) OR length(end_user) > 200)"
    " ORDER BY entry LIMIT 1000"
)
# Each changes only a value that agrees with the entry, so that `verify` still finds an edited one.
_RENAME = sa.text("UPDATE calls SET end_user = :new WHERE entry = :entry AND end_user = :old")
_REHASH = sa.text(
    "UPDATE calls SET request_hash = :new WHERE entry = :entry AND request_hash = :old"
    " AND NOT EXISTS (SELECT 1 FROM calls WHERE request_hash = :new)"
)
_REOWN = sa.text("UPDATE conversations SET owner = :new WHERE owner = :old")


def upgrade() -> None:
    # With the new name, a runtime of the last release that is still running cannot record a call.
    # Otherwise it would miss the new hashes, and run a repeated request again.
    op.execute("ALTER TABLE calls RENAME COLUMN request_key TO request_hash")
    op.create_index("conversations_by_owner_name", "conversations", ["owner", "name"])
    db = op.get_bind()
    for entry, intent in _intents(db):
        caller, spelt, folded = intent.caller, intent.end_user, person(intent.end_user)
        if spelt == folded:
            continue
        db.execute(_RENAME, {"entry": entry, "old": indexed(spelt), "new": indexed(folded)})
        # A conversation holds only a hash of its owner, so the calls supply the spellings.
        db.execute(_REOWN, {"old": _digest(caller, spelt), "new": _digest(caller, folded)})
        if intent.request_id:
            old, new = (_digest(caller, name, intent.request_id) for name in (spelt, folded))
            db.execute(_REHASH, {"entry": entry, "old": old, "new": new})


def _intents(db: sa.Connection) -> Iterator[tuple[int, Intent]]:
    after = 0
    while rows := db.execute(_CALLS_TO_CHANGE, {"after": after, "backslash": "\\"}).all():
        after = rows[-1].entry
        for entry, data in rows:
            try:
                yield entry, Entry.FromString(data).intent
            except (DecodeError, TypeError):
                continue  # The entry is damaged, which `verify` reports.


def _digest(*parts: str) -> bytes:
    return sha256(json.dumps(parts).encode()).digest()
