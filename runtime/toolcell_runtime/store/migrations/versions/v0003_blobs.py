"""Adds the blob store's tables. Bodies that hold their files themselves stay as they are."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def _columns(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in types.items()]


def _index(table: str, column: str, where: str) -> None:
    only = sa.text(where)
    op.create_index(
        f"{table}_by_{column}", table, [column], sqlite_where=only, postgresql_where=only
    )


def upgrade() -> None:
    op.create_table(
        "blobs",
        *_columns(id=sa.Text, caller=sa.Text, end_user=sa.Text, size=sa.BigInteger),
        sa.Column("entry", sa.BigInteger),
        sa.Column("expires", sa.BigInteger),
        sa.PrimaryKeyConstraint("id"),
    )
    _index("blobs", "expires", "expires IS NOT NULL")
    op.create_table(
        "blob_chunks",
        *_columns(blob=sa.Text, position=sa.Integer, chunk=sa.Text),
        sa.PrimaryKeyConstraint("blob", "position"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "chunks",
        *_columns(id=sa.Text, caller=sa.Text, end_user=sa.Text, size=sa.Integer),
        *_columns(uses=sa.BigInteger),
        sa.Column("digest", sa.LargeBinary),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("chunks_by_digest", "chunks", ["digest"], unique=True)
    _index("chunks", "uses", "uses = 0")
    for table in ("blobs", "chunks"):
        op.create_index(f"{table}_by_owner", table, ["caller", "end_user"])
    if op.get_bind().dialect.name == "postgresql":
        op.create_table(
            "chunk_data", *_columns(id=sa.Text, data=sa.LargeBinary), sa.PrimaryKeyConstraint("id")
        )
        # Encrypted bytes do not compress, so PostgreSQL need not try.
        op.execute("ALTER TABLE chunk_data ALTER COLUMN data SET STORAGE EXTERNAL")
