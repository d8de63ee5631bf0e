"""Reads a SQLite file in a granted folder."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote

import sqlglot
from statement import Statement
from toolcell_tool import ToolError

DIALECT = "sqlite"

_WAL_FORMAT = b"\x02\x02"


def _with_backticks(sql: str) -> str:
    """SQLite takes a misspelt "name" for a string, and answers. It refuses a misspelt `name`."""
    parts, done = [], 0
    for token in sqlglot.tokenize(sql, DIALECT):
        if sql[token.start] == '"':
            parts += [sql[done : token.start], "`", token.text.replace("`", "``"), "`"]
            done = token.end + 1
    return "".join([*parts, sql[done:]])


@contextlib.contextmanager
def run(url: SplitResult, statement: Statement, parameters: list[Any]) -> Iterator[sqlite3.Cursor]:
    path = Path(unquote(url.path))
    try:
        changed = path.stat().st_mtime_ns
        with path.open("rb") as file:
            # On a read-only mount, SQLite cannot make the side files of a closed WAL database.
            closed = file.read(20)[18:] == _WAL_FORMAT and not Path(f"{path}-wal").exists()
        uri = f"{path.as_uri()}?mode=ro&immutable={int(closed)}"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            # SQLite stores any bytes as text, and one such value must not fail the whole query.
            connection.text_factory = lambda data: data.decode(errors="backslashreplace")
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            connection.execute("PRAGMA query_only = ON")
            named = {str(number): value for number, value in enumerate(parameters, 1)}
            connection.execute(f"EXPLAIN {_with_backticks(statement.query)}", named)
            yield connection.execute(statement.explain + statement.query, named)
        if closed and path.stat().st_mtime_ns != changed:
            raise ToolError("The database changed during the query. Try again.", transient=True)
    except OSError as error:
        raise ToolError(f"DATABASE_URL names {path}: {error.strerror}.") from None
    except sqlite3.ProgrammingError as error:
        raise ToolError(f"SQLite: {error} Write parameters as $1, $2 and so on.") from None
    except (sqlite3.Error, OverflowError) as error:
        raise ToolError(f"SQLite: {error}") from None
