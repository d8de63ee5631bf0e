"""Files calls after they end: adds them to the search indexes and to the totals.

This happens in batches, which keeps it off a call's path. The column `filed` is 1 once it is done.
Any replica may file any call, and each call is filed exactly once.
"""

from collections.abc import Callable, Sequence

from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, placeholders
from toolcell_runtime.store.ledger.ended import EndedCall, ended_calls
from toolcell_runtime.store.ledger.records import PENDING, RUNNING

# Small, since a call's write may have to wait behind one batch.
_BATCH = 64

# Each is given the number of the instance that files, and runs in the batch's transaction.
_STEPS: tuple[Callable[[Connection, int, Sequence[EndedCall]], None], ...] = ()


async def index_ended(database: Database, batch: int = _BATCH) -> None:
    ended = (
        f"SELECT entry FROM calls WHERE filed = 0 AND outcome NOT IN ({RUNNING}, {PENDING})"
        f" LIMIT {batch}"
    )

    def file(db: Connection) -> int:
        if entries := [entry for (entry,) in db.all(f"{ended} {database.driver.skip_locked}")]:
            db.run(f"UPDATE calls SET filed = 1 WHERE entry IN ({placeholders(entries)})", *entries)
            calls = ended_calls(db, entries)
            for step in _STEPS:
                step(db, database.chain.number, calls)
        return len(entries)

    if await database.query(ended):
        while await database.write(file) == batch:
            pass
