"""The request ids whose calls were erased or archived. They never run again."""

from collections.abc import Iterable

from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.store.drivers import Connection, placeholders

HASH_BYTES = 16
IS_SPENT = "EXISTS (SELECT 1 FROM spent_requests WHERE hash = ?)"


def add(db: Connection, request_hashes: Iterable[bytes | None]) -> None:
    """Call it in the transaction that takes these values out of `calls.request_hash`."""
    # Sorted, so that a row's place does not tell which call it came from.
    hashes = sorted((each[:HASH_BYTES],) for each in request_hashes if each)
    db.run_many("INSERT INTO spent_requests (hash) VALUES (?) ON CONFLICT DO NOTHING", hashes)


def archives_of(db: Connection, request_hashes: Iterable[bytes | None]) -> dict[bytes, int | None]:
    """Those that are spent, cut to HASH_BYTES, each with its archive or None if it was erased."""
    hashes = [each[:HASH_BYTES] for each in request_hashes if each]
    sql = f"SELECT hash, archive FROM spent_requests WHERE hash IN ({placeholders(hashes)})"
    return dict(db.all(sql, *hashes)) if hashes else {}


def refusal(db: Connection, spent_hash: bytes | None) -> RequestError | None:
    """None unless it is spent."""
    if not (row := db.one("SELECT archive FROM spent_requests WHERE hash = ?", spent_hash)):
        return None
    fate = f"is in archive {row[0]}" if row[0] else "has been erased"
    message = (
        f"This request_id belongs to a call that {fate}. That call may have run. Use a new "
        "request_id only for a call that should run as well."
    )
    return RequestError(ErrorCode.ALREADY_EXISTS, "REQUEST_ID_USED", message)
