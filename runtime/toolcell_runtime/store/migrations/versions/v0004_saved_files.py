"""Adds the table of saved workspaces and snapshots."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    texts = ("id", "kind", "caller", "end_user", "holder", "blob")
    numbers = ("opened", "expires", "size", "running")
    op.create_table(
        "saved_files",
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in numbers),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    for name, columns in {
        "owner": ["caller", "end_user", "kind", "opened", "id", "size"],
        "opened": ["opened", "id"],
        "expires": ["expires"],
    }.items():
        op.create_index(f"saved_files_by_{name}", "saved_files", columns)
