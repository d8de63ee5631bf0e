"""Adds the usage totals, filled in from the calls so far, and what each replica holds."""

from collections import defaultdict

import sqlalchemy as sa
from alembic import op
from google.protobuf.message import DecodeError

from toolcell.v1.call_pb2 import OUTCOME_OK, OUTCOME_PENDING_APPROVAL
from toolcell.v1.record_pb2 import Entry

revision = "0009"
down_revision = "0008"

_KEY = ("day", "caller", "end_user", "tool", "role", "instance")
_SUMS = ("calls", "failures", "cpu_micros", "wall_micros")
_TEXTS = ("caller", "end_user", "tool", "role")
_OUTCOMES = sa.text(
    "SELECT entry, caller, end_user, tool, data FROM calls JOIN entries ON id = outcome_entry"
    " WHERE entry > :after ORDER BY entry LIMIT 5000"
)
_DAY_NANOSECONDS = 86_400 * 10**9


def _columns(*names: str) -> list[sa.Column[object]]:
    return [
        sa.Column(name, sa.Text if name in _TEXTS else sa.BigInteger, nullable=False)
        for name in names
    ]


def upgrade() -> None:
    usage = op.create_table(
        "usage",
        *_columns(*_KEY, "batch", *_SUMS),
        sa.PrimaryKeyConstraint(*_KEY),
        sqlite_with_rowid=False,
    )
    op.create_index("usage_by_caller", "usage", ["caller", "day"])
    op.create_table(
        "usage_held", *_columns("instance", "caller", "end_user", "role", "calls", "workspaces")
    )
    op.create_index("usage_held_by_instance", "usage_held", ["instance"])
    db, after = op.get_bind(), 0
    totals: defaultdict[tuple[object, ...], list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    while rows := db.execute(_OUTCOMES, {"after": after}).all():
        after = rows[-1].entry
        for _, caller, end_user, tool, data in rows:
            try:
                entry = Entry.FromString(data)
            except (DecodeError, TypeError):
                continue  # The entry is damaged, which `verify` reports.
            if (ended := entry.outcome).attempts:
                sums = totals[entry.time_unix_nano // _DAY_NANOSECONDS, caller, end_user, tool]
                sums[0] += 1
                sums[1] += ended.outcome not in (OUTCOME_OK, OUTCOME_PENDING_APPROVAL)
                sums[2] += round(ended.usage.cpu_seconds * 1e6)
                sums[3] += round(ended.usage.wall_seconds * 1e6)
    names, batch = (*_KEY, "batch", *_SUMS), []
    while totals:
        key, sums = totals.popitem()
        batch.append(dict(zip(names, (*key, "", 0, 0, *sums), strict=True)))
        if len(batch) == 5000 or not totals:
            op.bulk_insert(usage, batch)
            batch = []
