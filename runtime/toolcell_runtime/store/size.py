"""Measures how much the store holds, in a way that falls when data is deleted."""

from toolcell_runtime.store.drivers import Connection, Driver, Sqlite

_ROW_HEADER_BYTES = 28
_MOST_PAGES_READ = 10_000
# The chunks' bytes are counted from their index, wherever they are kept.
_POSTGRES_TABLES = """
    SELECT CAST(CAST(c.oid AS regclass) AS text),
        pg_relation_size(c.oid) / CAST(current_setting('block_size') AS integer),
        string_agg('coalesce(pg_column_size(' || quote_ident(attname) || '), 0)', ' + ')
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    WHERE relkind = 'r' AND relname <> 'chunk_data' AND has_table_privilege(c.oid, 'SELECT')
        AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = to_regclass('entries'))
    GROUP BY c.oid
"""


def used_bytes(driver: Driver, db: Connection) -> int:
    """The database and the files. Space that the database has freed for reuse is not counted."""
    files = int(db.value("SELECT coalesce(sum(size), 0) FROM chunks"))
    return files + (_sqlite_bytes(db) if isinstance(driver, Sqlite) else _postgres_bytes(db))


def _sqlite_bytes(db: Connection) -> int:
    return int(
        db.value(
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
    )


def _postgres_bytes(db: Connection) -> int:
    """The rows themselves, since a table's file does not shrink. A large table is sampled."""
    total = 0.0
    for table, pages, row_bytes in db.all(_POSTGRES_TABLES):
        share = min(1.0, _MOST_PAGES_READ / max(pages, 1))
        sampled = db.value(
            f"SELECT sum({_ROW_HEADER_BYTES} + {row_bytes}) FROM {table}"
            " TABLESAMPLE SYSTEM (CAST(? AS real)) REPEATABLE (0)",
            share * 100,
        )
        total += int(sampled or 0) / share
    return int(total)
