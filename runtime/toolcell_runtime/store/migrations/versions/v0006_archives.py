"""Adds the tables that say what has been archived."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

# Only INTEGER makes a key SQLite's row id, which needs no second tree. It has 64 bits there.
Number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _key(name: str) -> sa.Column[int]:
    return sa.Column(name, Number, primary_key=True, autoincrement=False)


def upgrade() -> None:
    op.create_table(
        "archives",
        _key("number"),
        sa.Column("summary", sa.Text, nullable=False),
        sa.Column("finished", sa.Integer, nullable=False),
        sa.Column("request_ids", sa.BigInteger, nullable=False),
        sa.Column("request_ids_sum", sa.Text, nullable=False),
        sa.Column("secret", sa.LargeBinary),
    )
    op.create_table(
        "archived_chains",
        _key("number"),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("hash", sa.LargeBinary, nullable=False),
    )
    op.create_table("kept_entries", _key("entry"))
