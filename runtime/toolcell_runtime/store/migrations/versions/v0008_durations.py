"""Adds the tables of durations and of each tool's totals, and fills them from the filed calls."""

from collections import defaultdict

import sqlalchemy as sa
from alembic import op

from toolcell_runtime.store.drivers import Connection
from toolcell_runtime.store.ledger import durations
from toolcell_runtime.store.ledger.ended import ended_calls
from toolcell_runtime.store.statistics import table, totals

revision = "0008"
down_revision = "0007"

Number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

# "+ 0" keeps the planner on the primary key, which is in the order that is needed.
_FILED = "SELECT entry FROM calls WHERE entry > ? AND filed + 0 = 1 ORDER BY entry LIMIT 900"
_NO_INSTANCE = 0


def upgrade() -> None:
    op.create_table(
        "call_durations",
        sa.Column("entry", Number, primary_key=True, autoincrement=False),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("band", sa.Integer, nullable=False),
        *(sa.Column(name, Number, nullable=False) for name in ("time", "micros")),
    )
    op.create_table(
        "tool_totals",
        *(sa.Column(name, Number, nullable=False) for name in ("width", "start", "instance")),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("width", "start", "tool", "instance"),
    )
    bind = op.get_bind()
    _fill(Connection(bind.connection, "?" if bind.dialect.name == "sqlite" else "%s"))
    for first in (["band"], ["tool", "band"]):
        name = f"call_durations_by_{first[0]}"
        op.create_index(name, "call_durations", [*first, "time", "entry", "micros"])


def _fill(db: Connection) -> None:
    rows: defaultdict[table.Key, totals.Totals] = defaultdict(totals.Totals)
    after = 0
    while entries := [entry for (entry,) in db.all(_FILED, after)]:
        calls, after = ended_calls(db, entries), entries[-1]
        durations.add(db, calls)
        table.tally(rows, (call.record for call in calls))
    db.run_many(
        "INSERT INTO tool_totals (width, start, tool, instance, data) VALUES (?, ?, ?, ?, ?)",
        [(*key, _NO_INSTANCE, totals.encode(each)) for key, each in sorted(rows.items())],
    )
