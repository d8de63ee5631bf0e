"""Adds the table of people, and puts pseudonyms in the columns that held end users' names.

The chained entries are not touched, so those that exist keep the names.
"""

import sqlalchemy as sa
from alembic import op

from toolcell_runtime.store import people

revision = "0007"
down_revision = "0006"

_NAMING_TABLES = ("calls", "blobs", "chunks", "saved_files")


def _index(table: str, column: str, where: str) -> None:
    only = sa.text(where)
    op.create_index(
        f"{table}_by_{column}", table, [column], sqlite_where=only, postgresql_where=only
    )


def upgrade() -> None:
    op.create_table(
        "people",
        sa.Column("pseudonym", sa.Text, primary_key=True),
        *(sa.Column(name, sa.LargeBinary) for name in ("key", "name", "lookup")),
        sa.Column("erasure", sa.BigInteger),
    )
    op.create_index("people_by_lookup", "people", ["lookup"], unique=True)
    _index("people", "erasure", "erasure IS NOT NULL")
    op.create_table(
        "sign_ins",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("end_user", "caller")),
    )
    op.create_table(
        "spent_requests",
        sa.Column("hash", sa.LargeBinary, primary_key=True),
        sa.Column("archive", sa.Integer),
        sqlite_with_rowid=False,
    )
    op.add_column("instances", sa.Column("erasure_seen", sa.BigInteger))
    for table in ("spans", "conversations"):
        # NULL in the rows that exist, whose end user is not known.
        op.add_column(table, sa.Column("person", sa.Text))
        _index(table, "person", "person <> ''")
    _replace_names(op.get_bind())
    for table in _NAMING_TABLES[1:]:
        _index(table, "end_user", "end_user <> ''")


def _replace_names(db: sa.Connection) -> None:
    named = " UNION ".join(f"SELECT end_user FROM {table}" for table in _NAMING_TABLES)
    rows = []
    for (text,) in db.execute(sa.text(f"SELECT * FROM ({named}) AS n WHERE end_user <> ''")):
        # The column escapes a name, and hashes what follows 200 characters.
        name = text[:200].encode().decode("unicode_escape", "ignore")
        row = people.new_row(name, people.lookup_of_indexed(text))
        rows.append(dict(zip(("pseudonym", "key", "name", "lookup"), row, strict=True), old=text))
    if not rows:
        return
    op.execute("CREATE TEMPORARY TABLE renamed (old TEXT PRIMARY KEY, pseudonym TEXT)")
    db.execute(sa.text("INSERT INTO renamed VALUES (:old, :pseudonym)"), rows)
    db.execute(sa.text("INSERT INTO people VALUES (:pseudonym, :key, :name, :lookup, NULL)"), rows)
    # Building these again is several times as fast as changing each of their rows.
    indexes = _indexes_by_end_user(db)
    for name, _ in indexes:
        op.execute(f"DROP INDEX {name}")
    for table in _NAMING_TABLES:
        op.execute(
            f"UPDATE {table} SET end_user = (SELECT pseudonym FROM renamed WHERE old = end_user)"
            " WHERE end_user <> ''"
        )
    for _, definition in indexes:
        db.exec_driver_sql(definition)
    op.execute("DROP TABLE renamed")


def _indexes_by_end_user(db: sa.Connection) -> list[tuple[str, str]]:
    sql = "SELECT name, sql FROM sqlite_master WHERE type = 'index'"
    if db.dialect.name == "postgresql":
        sql = "SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = current_schema()"
    found = db.execute(sa.text(sql))
    return [(name, text) for name, text in found if name.startswith("calls_by_end_user")]
