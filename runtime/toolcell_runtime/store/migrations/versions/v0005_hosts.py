"""Indexes calls by the hosts that they reached or asked for, the calls already recorded too."""

import sqlalchemy as sa
from alembic import op
from google.protobuf.message import DecodeError

from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.store.drivers import indexed

revision = "0005"
down_revision = "0004"

# Every entry, since a paused script or a late outcome has more than the one that `calls` names.
_ENTRIES = sa.text("SELECT id, data FROM entries WHERE id > :after ORDER BY id LIMIT 2000")
_INSERT = sa.text(
    "INSERT INTO call_hosts (outcome_entry, host, time, entry)"
    " SELECT :position, :host, time, entry FROM calls WHERE call_id = :call_id"
)


def upgrade() -> None:
    op.create_table(
        "call_hosts",
        sa.Column("outcome_entry", sa.BigInteger, nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("time", sa.BigInteger, nullable=False),
        sa.Column("entry", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("outcome_entry", "host"),
        sqlite_with_rowid=False,
    )
    db, after = op.get_bind(), 0
    while entries := db.execute(_ENTRIES, {"after": after}).all():
        after = entries[-1].id
        if rows := [row for position, data in entries for row in _rows(position, data)]:
            db.execute(_INSERT, rows)
    op.create_index("call_hosts_by_host", "call_hosts", ["host", "time", "entry"])


def _rows(position: int, data: bytes) -> list[dict[str, object]]:
    try:
        outcome = Entry.FromString(data).outcome
    except (DecodeError, TypeError):
        return []  # The entry is damaged, which `verify` reports.
    return [
        {"position": position, "host": indexed(host), "call_id": indexed(outcome.call_id)}
        for host in {each.host for each in outcome.connections} - {""}
    ]
