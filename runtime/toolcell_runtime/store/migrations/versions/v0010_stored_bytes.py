"""Adds the sizes of bodies with their totals by owner, and each conversation's caller and role."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from toolcell_runtime.store import body_sizes, conversations, people
from toolcell_runtime.store.drivers import Connection, unescaped

revision = "0010"
down_revision = "0009"

Number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

_OTHER_BODIES = (
    "SELECT entry, length(data), (SELECT data FROM entries WHERE id = b.entry) FROM bodies b"
    " WHERE entry > ? AND NOT EXISTS (SELECT 1 FROM body_sizes s WHERE s.entry = b.entry)"
    " ORDER BY entry LIMIT 900"
)


def _owner_and_size() -> list[sa.Column[Any]]:
    names = [sa.Column(name, sa.Text, nullable=False) for name in ("caller", "end_user")]
    return [*names, sa.Column("size", Number, nullable=False)]


def upgrade() -> None:
    op.create_table(
        "body_sizes",
        sa.Column("entry", Number, primary_key=True, autoincrement=False),
        *_owner_and_size(),
    )
    op.create_table(
        "body_totals",
        *_owner_and_size(),
        sa.PrimaryKeyConstraint("caller", "end_user"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "counted_chains",
        sa.Column("instance", Number, primary_key=True, autoincrement=False),
        sa.Column("counted", Number, nullable=False),
    )
    for name in "caller", "role":
        op.add_column("conversations", sa.Column(name, sa.Text))
    bind = op.get_bind()
    db = Connection(bind.connection, "?" if bind.dialect.name == "sqlite" else "%s")
    _count_bodies(db, is_postgres=bind.dialect.name != "sqlite")
    _name_owners_of_conversations(db)


def _count_bodies(db: Connection, is_postgres: bool) -> None:
    for column in "entry", "outcome_entry":
        db.run(
            "INSERT INTO body_sizes SELECT b.entry, caller, end_user, length(data)"
            f" FROM calls c JOIN bodies b ON b.entry = c.{column} WHERE true ON CONFLICT DO NOTHING"
        )
    if is_postgres:
        db.run("ANALYZE body_sizes")
    # No row of `calls` points to an outcome that a later one has replaced, or to a late one.
    after = 0
    while rows := db.all(_OTHER_BODIES, after):
        db.run_many("INSERT INTO body_sizes VALUES (?, ?, ?, ?)", body_sizes.with_owners(db, rows))
        after = rows[-1][0]
    db.run(
        "INSERT INTO body_totals SELECT caller, end_user, sum(size) FROM body_sizes"
        " GROUP BY caller, end_user"
    )
    db.run("INSERT INTO counted_chains SELECT number, sequence FROM instances UNION SELECT 0, 0")


def _name_owners_of_conversations(db: Connection) -> None:
    """A row has only a hash of both names, so it is compared with those who have made a call."""
    if not (owners := {owner for (owner,) in db.all("SELECT DISTINCT owner FROM conversations")}):
        return
    pairs = set(db.all("SELECT DISTINCT caller, end_user FROM calls"))
    pairs.update(db.all("SELECT DISTINCT caller, end_user FROM usage"))
    pairs |= {(caller, "") for caller, _ in pairs}
    known = people.load(db, (end_user for _, end_user in pairs)) | {"": people.NOBODY}
    rows = [
        (caller, end_user, owner)
        for caller, end_user in pairs
        if end_user in known and len(caller) <= 200  # A longer one cannot be read back.
        for owner in conversations.owners(unescaped(caller), known[end_user].name) & owners
    ]
    sql = "UPDATE conversations SET caller = ?, person = coalesce(person, ?) WHERE owner = ?"
    db.run_many(sql, rows)
