"""The query_database tool. DATABASE_URL and MAX_ROWS come from the operator's grant."""

import difflib
import itertools
import json
import math
import os
from typing import Any
from urllib.parse import urlsplit

from statement import NotAQuery, check_reads_only
from toolcell_tool import ToolError

MAX_ROW_BYTES = 4 * 1024 * 1024

URL = urlsplit(os.environ.get("DATABASE_URL", ""))
MAX_ROWS = os.environ.get("MAX_ROWS", "1000")

# Here and not in the handler, so that the driver and the dialect load while the sandbox waits.
if URL.scheme == "sqlite" and URL.path.startswith("/") and not URL.netloc:
    import sqlite_reader as reader
elif URL.scheme in ("postgres", "postgresql"):
    import postgres_reader as reader  # type: ignore[no-redef]
else:
    raise ToolError(
        'The grant needs environment.DATABASE_URL: "sqlite:///data/FOLDER/FILE" or '
        '"postgresql://USER@HOST:PORT/DATABASE".'
    )
if not MAX_ROWS.isdecimal() or not int(MAX_ROWS):
    raise ToolError("The grant's environment.MAX_ROWS must be a positive whole number.")
for name in os.environ.keys() - {"MAX_ROWS"}:
    if difflib.get_close_matches(name.upper(), ["MAX_ROWS", "ROW_LIMIT"], cutoff=0.8):
        raise ToolError(f"The grant's environment.{name} would be ignored. Write MAX_ROWS.")
check_reads_only("SELECT 1", reader.DIALECT)


def query_database(
    sql: str, parameters: list[Any] | None = None, max_rows: int = 100
) -> dict[str, Any]:
    try:
        statement = check_reads_only(sql, reader.DIALECT)
    except NotAQuery as error:
        raise ToolError(str(error)) from None
    limit = min(max_rows, int(MAX_ROWS))
    rows: list[list[Any]] = []
    size, truncated = 0, False
    with reader.run(URL, statement, [_parameter(value) for value in parameters or ()]) as cursor:
        columns = [column[0] for column in cursor.description or ()]
        for found in itertools.islice(cursor, limit + 1):
            row = _plain(found)
            size += len(json.dumps(row, ensure_ascii=False).encode())
            if truncated := len(rows) == limit or size > MAX_ROW_BYTES:
                break
            rows.append(row)
    if truncated and not rows:
        raise ToolError(f"The first row is over {MAX_ROW_BYTES} bytes. Select less of it.")
    return {"columns": columns, "rows": rows, "truncated": truncated}


def _parameter(value: Any) -> Any:
    if isinstance(value, list | dict):
        raise ToolError("A parameter must be a string, a number, a boolean or null.")
    if isinstance(value, float) and value.is_integer():
        if abs(value) >= 2**53:
            raise ToolError("Give a number this large as a string, so that it is not rounded.")
        return int(value)
    return value


def _plain(value: Any) -> Any:
    """A value that JSON carries without rounding."""
    match value:
        case None | bool() | str():
            return value
        case int() if abs(value) <= 2**53:
            return value
        case float() if math.isfinite(value):
            return value
        case list() | tuple():
            return [_plain(item) for item in value]
        case bytes():
            return value.hex()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
