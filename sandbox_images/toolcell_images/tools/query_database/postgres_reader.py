"""Reads a PostgreSQL database through the broker."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import SplitResult, parse_qs

import psycopg
from postgres_values import register_loaders
from statement import Statement
from toolcell_tool import ToolError, current_call, local_port

DIALECT = "postgres"

_SYSTEM_CAS = "/etc/ssl/certs/ca-certificates.crt"


@contextlib.contextmanager
def run(url: SplitResult, statement: Statement, parameters: list[Any]) -> Iterator[psycopg.Cursor]:
    try:
        # Closed without a commit, so whatever the transaction did is undone.
        with contextlib.closing(_connect(url)) as connection:
            if connection.info.parameter_status("is_superuser") == "on":
                raise ToolError(
                    "DATABASE_URL names a superuser, whom a read-only transaction does not "
                    "confine. Use a role that may only SELECT."
                )
            register_loaders(connection.adapters)
            connection.read_only = True
            milliseconds = max(1, int((current_call().deadline - time.time()) * 900))
            connection.execute(f"SET LOCAL statement_timeout = {milliseconds}")
            # As the parser read the strings, whatever the server's setting.
            connection.execute("SET LOCAL standard_conforming_strings = on")
            # The driver reads only ISO dates, and a server can be set to round floats.
            connection.execute("SET LOCAL DateStyle = ISO; SET LOCAL extra_float_digits = 3")
            # A cursor takes one statement, refuses a writing CTE, and sends rows on demand.
            with psycopg.RawServerCursor(connection, "query") as cursor:
                cursor.execute(statement.query, parameters)
                if statement.explain:
                    # The server has accepted the query as a cursor's, which has not run it.
                    plan = psycopg.RawCursor(connection)
                    yield plan.execute(statement.explain + statement.query, parameters)
                else:
                    yield cursor
    except psycopg.Error as error:
        message = error.diag.message_primary or str(error)
        raise ToolError(f"PostgreSQL: {message}", transient=error.sqlstate == "40001") from None


def _connect(url: SplitResult) -> psycopg.Connection:
    secrets = list(current_call().secrets.values())
    if url.password or "password" in parse_qs(url.query) or len(secrets) > 1:
        raise ToolError("Grant the password as this tool's one secret, and not in DATABASE_URL.")
    host = url.hostname or ""
    local = host in ("localhost", "127.0.0.1", "::1")
    settings: dict[str, Any] = {"sslmode": "prefer" if local else "verify-full"}
    settings |= psycopg.conninfo.conninfo_to_dict(url.geturl())
    if settings["sslmode"].startswith("verify"):
        settings.setdefault("sslrootcert", _SYSTEM_CAS)
    # `host` stays, as the name that the server's certificate must carry.
    settings |= {"hostaddr": "127.0.0.1", "port": local_port(host, url.port or 5432)}
    settings["client_encoding"] = "utf8"
    return psycopg.connect(
        **settings,
        password=secrets[0] if secrets else None,
        fallback_application_name="toolcell",
    )
