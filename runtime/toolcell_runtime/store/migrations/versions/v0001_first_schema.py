"""The first schema. Times are Unix nanoseconds, but for a lease's, which is in seconds."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

# Only INTEGER makes a key SQLite's row id, which needs no second tree. It has 64 bits there.
Number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _columns(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in types.items()]


def _key(name: str, *, counted: bool = False) -> sa.Column[int]:
    return sa.Column(name, Number, primary_key=True, autoincrement=counted)


def _index(
    table: str, *columns: str, where: str = "", name: str = "", unique: bool = False
) -> None:
    only = sa.text(where) if where else None
    op.create_index(
        name or "_".join([table, "by", *columns]),
        table,
        list(columns),
        unique=unique,
        sqlite_where=only,
        postgresql_where=only,
    )


def upgrade() -> None:
    _instances()
    _ledger()
    _spans()
    _conversations()


def _instances() -> None:
    store = op.create_table("store", *_columns(id=sa.Text, state_version=Number))
    op.bulk_insert(store, [{"id": secrets.token_hex(16), "state_version": 0}])
    op.create_table(
        "instances",
        _key("number", counted=True),
        *_columns(id=sa.Text, address=sa.Text, live=sa.Integer, expires=sa.Double),
        *_columns(sequence=Number, head=sa.LargeBinary, checkpointed=Number, checkpoint=sa.Text),
    )
    _index("instances", "id", unique=True)
    _index("instances", "live", where="live = 1")
    op.create_table(
        "used_keys", *_columns(id=sa.Text, purpose=sa.Text), sa.PrimaryKeyConstraint("id")
    )
    op.create_table(
        "state",
        *_columns(kind=sa.Text, name=sa.Text, value=sa.Text),
        sa.PrimaryKeyConstraint("kind", "name"),
    )


def _ledger() -> None:
    # An entry's id is its instance's number times 2^40, plus its sequence.
    op.create_table(
        "entries",
        _key("id"),
        sa.Column("event_time", Number),
        *_columns(hash=sa.LargeBinary, data=sa.LargeBinary),
    )
    _index("entries", "event_time", "id", where="event_time IS NOT NULL")
    op.create_table("bodies", _key("entry"), *_columns(time=Number, data=sa.LargeBinary))
    for table in ("tool_versions", "contract_files"):
        op.create_table(table, *_columns(id=sa.Text, entry=Number), sa.PrimaryKeyConstraint("id"))

    # How each call stands, and where its entries are. The chains can rebuild all of it.
    op.create_table(
        "calls",
        _key("entry"),
        *_columns(call_id=sa.Text, time=Number, caller=sa.Text, end_user=sa.Text, tool=sa.Text),
        *_columns(trace_id=sa.Text, conversation_id=sa.Text),
        *_columns(instance=Number, outcome=sa.Integer, filed=sa.Integer),
        sa.Column("request_key", sa.LargeBinary),
        sa.Column("approval_entry", Number),
        sa.Column("outcome_entry", Number),
    )
    _index("calls", "call_id", unique=True)
    _index("calls", "request_key", unique=True, where="request_key IS NOT NULL")
    _index("calls", "outcome", where="filed = 0", name="calls_unfiled")
    # A call enters these when it is filed, after its reply, so they cost the call nothing.
    for filters in (
        (),
        ("caller",),
        ("tool",),
        ("outcome",),
        ("caller", "tool"),
        ("caller", "outcome"),
        ("tool", "outcome"),
        ("caller", "tool", "outcome"),
    ):
        _index("calls", *filters, "time", "entry", where="filed = 1")
        _index("calls", "end_user", *filters, "time", "entry", where="filed = 1 AND end_user <> ''")
    for narrow in ("trace_id", "conversation_id"):
        _index("calls", narrow, "time", "entry", where=f"filed = 1 AND {narrow} <> ''")


def _spans() -> None:
    op.create_table(
        "spans",
        _key("id", counted=True),
        *_columns(time=Number, trace_id=sa.Text, caller=sa.Text, error=sa.Integer),
        *_columns(data=sa.LargeBinary),
    )
    _index("spans", "trace_id", "caller", "id")
    _index("spans", "caller", "id")
    _index("spans", "error", "id", where="error = 1")


def _conversations() -> None:
    op.create_table(
        "conversations",
        *_columns(id=sa.LargeBinary, owner=sa.LargeBinary, name=sa.Text),
        *_columns(length=Number, size=Number, created=Number, updated=Number),
        *_columns(last_start=Number),
        sa.PrimaryKeyConstraint("id"),
    )
    _index("conversations", "owner", "updated", "id")
    _index("conversations", "updated")
    op.create_table(
        "conversation_entries",
        *_columns(conversation=sa.LargeBinary, position=Number, data=sa.LargeBinary),
        sa.PrimaryKeyConstraint("conversation", "position"),
    )
